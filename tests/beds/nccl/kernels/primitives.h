// Moves chunks through a channel's connections in one of NCCL's three protocols, as its class Primitives does.
//
// Under Simple, counters say when a slot is full or free. Under LL and LL128 each line of data ends in a flag, and the
// reader takes a line as soon as its flag shows, whatever the proxy has been told. So bytes that the network lands in
// the wrong order give a wrong result, as on a GPU.
#pragma once

#include <vector>

#include "work.h"

// The largest piece of a registered buffer that NCCL hands to the plugin.
constexpr long REGISTERED_CHUNK_LEN = 1 << 30;

// Who takes part, and how.
struct Route {
    // A rank of -1 is ignored.
    std::vector<int> receive_from = {};
    std::vector<int> send_to = {};
    Protocol protocol = SIMPLE;
    bool point_to_point = false;
    // The caller has registered its buffer, so a NIC that reaches the GPU uses that in place of the slots.
    bool registered = false;
    // Under Simple a chunk goes in this many slices, and each slice takes this many steps.
    int slices = 1;
    // Under Simple, what one step holds. 0 for a slot of the communicator's buffer.
    long step_len = 0;
};

// The sum of `input` and of what is received goes to `output`, and is sent. Each of the four is optional.
struct Chunk {
    bool receive = false;
    bool send = false;
    const char *input = nullptr;
    char *output = nullptr;
    long len = 0;
    // The place in the registered buffer that the NIC uses.
    char *registered = nullptr;
    long element_len = sizeof(uint32_t);
};

class Primitives {
  public:
    Primitives(const Channel &channel, const Route &route);

    void move(Chunk chunk);

    // Waits until the NIC has done with a registered buffer.
    void finish();

  private:
    // A ConnectionInfo whose pointers the CPU can follow.
    struct Connection {
        char *buffer;
        char *fifo;
        volatile uint64_t *tail, *head;
        uint64_t &step;
        long slot_len;
        bool uses_registered;

        char *fifo_entry(uint64_t at_step) const;
        volatile long &len_for_proxy(uint64_t at_step) const;
        char *slot() const;
    };

    Connection open(ConnectionInfo &info, const Route &route) const;
    void wait_for_room(const Connection &connection) const;
    void move_slice(const Chunk &slice);
    void move_lines(const Chunk &chunk);
    void read_lines(Connection &from, std::vector<char> &data) const;
    void write_lines(Connection &to, const std::vector<char> &data) const;

    Protocol protocol;
    // Both the slices of a chunk and the steps of a slice.
    int slices;
    long step_len;
    std::vector<Connection> incoming, outgoing;
};
