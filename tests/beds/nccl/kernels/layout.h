// The structures through which NCCL's host code directs its kernels. They are private to NCCL, which declares them in
// src/include/device.h, and they change even between patch releases.
//
// What every pinned release has in common is a struct here. What differs is an offset in a Layout. Every pointer in
// them is an address on the GPU, and must go through gpu_view.
#pragma once

#include <cstddef>
#include <cstdint>

// A connection's buffer has this many slots, which it uses in turn. A step fills one.
constexpr int SLOTS = 8;

enum Protocol { LL, LL128, SIMPLE, PROTOCOLS };

// ncclDevWorkBatch: a list of work for one channel.
struct Batch {
    enum Type { POINT_TO_POINT, COLLECTIVE };

    // How many batches further on the channel's next one is, or 0.
    uint32_t next_jump : 14;
    // The next batch's work runs together with this one's.
    uint32_t next_extends : 1;
    uint32_t type : 2;
    uint32_t function : 11;
    uint32_t first_offset;
    // Bit N is set if the Nth piece of work from first_offset belongs to the batch.
    uint64_t members;
};

// ncclDevKernelArgs. The first batch of each channel follows it.
struct KernelArguments {
    const char *comm;
    uint64_t channel_mask;
    // Where the work is: after the batches, or in work_buffer.
    enum Storage : uint8_t { IN_ARGUMENTS, IN_FIFO } storage;
    uint32_t work_mask;
    const char *work_buffer;
};

// The start of ncclKernelComm, which is ncclDevComm before 2.28.
struct CommHeader {
    int rank, ranks, node, nodes;
    int buffer_len[PROTOCOLS];
    int point_to_point_chunk_len;
};

// ncclConnInfo: one end of a connection to a peer, in one direction.
struct ConnectionInfo {
    static constexpr int NIC_REACHES_GPU = 4;

    char *buffers[PROTOCOLS];
    void *registrations[PROTOCOLS];
    // How many steps have been written, and how many have been consumed.
    volatile uint64_t *tail, *head;
    int flags, shared, slot_len;
    void *unused[2];
    // An ncclConnFifo for each slot, if the other side is NCCL's proxy thread.
    char *fifo;
    // Where the last kernel left off.
    uint64_t step;
    char rest[40];
};

// ncclDevChannelPeer. Collectives use the first connection of each direction, and send/recv the second.
struct Peer {
    ConnectionInfo send[2], receive[2];
};

// The start of ncclDevChannel.
struct ChannelHeader {
    Peer **peers;
    int ring_previous, ring_next;
    // The ranks in the ring's order, from this one on.
    int *ring_ranks;
};

// ncclTree without its depth. An absent rank is -1.
struct Tree {
    int parent;
    int children[3];
};

// ncclDevWorkP2p: a send and a receive. Each is cut into parts, and a channel does one part.
struct PointToPointWork {
    char *send_address, *receive_address;
    long send_len, receive_len;
    int send_rank, receive_rank;
    uint8_t channels, first_channel;
    uint8_t send_parts, receive_parts;
    // As floating-point numbers, with 3 bits of mantissa.
    uint8_t send_chunk_len, receive_chunk_len;
    bool send_uses_ll : 1, receive_uses_ll : 1;
    bool send_is_registered : 1, receive_is_registered : 1;
};

// The start of ncclDevWorkColl. The two flags mean something else before 2.24.
struct CollectiveHeader {
    uint8_t first_channel, last_channel, warps;
    uint8_t : 2;
    bool is_registered : 1;
    uint8_t : 3;
    bool one_rank_per_node : 1;
    int root;
};

// Its recvbuff and sendbuff.
struct CollectiveBuffers {
    char *output;
    const char *input;
};

// Its member cbd: the shares of the first channel, of each one in between, and of the last.
struct CollectiveShares {
    long elements[3];
    // Three fields of 21 bits, which count the protocol's grains.
    uint64_t chunk_grains;
};

static_assert(sizeof(Batch) == 16 && sizeof(KernelArguments) == 32 && sizeof(ConnectionInfo) == 152 &&
              sizeof(PointToPointWork) == 48 && sizeof(CollectiveHeader) == 8);

// Offsets and sizes in bytes, under NCCL's names.
struct Layout {
    int version;
    // ncclKernelComm. Only some releases have workConsumed, and the others get 0.
    struct {
        int work_consumed, abort_flag, channels;
    } comm;
    // ncclDevChannel.
    struct {
        int size, ring_index, tree_up;
    } channel;
    // ncclDevWorkColl.
    struct {
        int size, recvbuff, cbd;
    } collective;
    // ncclConnFifo. Its first int is its mode.
    struct {
        int size, offset_field, size_field;
    } fifo;
    // From ncclDevFuncId: the first all-reduce's row in the table of functions, and the number of data types.
    struct {
        int all_reduce_row, types;
    } functions;
};

// That of the release in this process.
const Layout &layout();

template <class T> T &field(const void *structure, size_t offset) {
    return *(T *)((char *)structure + offset);
}
