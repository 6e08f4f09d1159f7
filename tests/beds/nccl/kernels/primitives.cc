#include "primitives.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "../cuda/memory.h"
#include "../cuda/support.h"

namespace {

// The proxy has put this step's data at an offset of its choosing, in a buffer that connections share.
constexpr int FIFO_MODE_OFFSET = 1;
// What the proxy leaves as a slot's length once it has sent it.
constexpr long SLOT_IS_FREE = -1;

// A line is its data and then its flag. A chunk is padded to whole groups of lines.
struct LineFormat {
    long data_len, len, group_data_len;
};

LineFormat line_format(Protocol protocol) {
    return protocol == LL ? LineFormat{4, 8, 8} : LineFormat{120, 128, 1920};
}

// The first time that a job uses a protocol or a registered buffer, the log says so, for tests to check.
void announce(std::atomic<bool> &announced, const char *what) {
    if (!announced.exchange(true))
        fprintf(stderr, "stand-in GPU: %s is in use\n", what);
}

const char *const PROTOCOL_NAMES[PROTOCOLS] = {"protocol LL", "protocol LL128", "protocol Simple"};
std::atomic<bool> protocol_announced[PROTOCOLS];
std::atomic<bool> registered_announced;

// With several sources they are all uint32. The destination may be one of them.
void sum(const std::vector<const char *> &sources, char *destination, long len) {
    if (sources.size() == 1) {
        if (sources[0] != destination)
            memmove(destination, sources[0], len);
        return;
    }
    for (long offset = 0; offset < len; offset += sizeof(uint32_t)) {
        uint32_t total = 0;
        for (const char *source : sources)
            total += field<uint32_t>(source, offset);
        field<uint32_t>(destination, offset) = total;
    }
}

template <class Byte> Byte *advance(Byte *optional, long len) {
    return optional ? optional + len : nullptr;
}

} // namespace

char *Primitives::Connection::fifo_entry(uint64_t at_step) const {
    return fifo + at_step % SLOTS * layout().fifo.size;
}

volatile long &Primitives::Connection::len_for_proxy(uint64_t at_step) const {
    return field<volatile long>(fifo_entry(at_step), layout().fifo.size_field);
}

char *Primitives::Connection::slot() const {
    if (fifo && field<volatile int>(fifo_entry(step), 0) == FIFO_MODE_OFFSET)
        return buffer + field<volatile int>(fifo_entry(step), layout().fifo.offset_field);
    return buffer + step % SLOTS * slot_len;
}

Primitives::Primitives(const Channel &channel, const Route &route)
    : protocol(route.protocol), slices(protocol == SIMPLE ? route.slices : 1),
      step_len(protocol == SIMPLE && route.step_len ? route.step_len : channel.comm->buffer_len[protocol] / SLOTS) {
    announce(protocol_announced[protocol], PROTOCOL_NAMES[protocol]);
    auto peer = [&](int rank) { return gpu_view_of(gpu_view_of(channel.header->peers)[rank]); };
    for (int rank : route.receive_from)
        if (rank >= 0)
            incoming.push_back(open(peer(rank)->receive[route.point_to_point], route));
    for (int rank : route.send_to)
        if (rank >= 0)
            outgoing.push_back(open(peer(rank)->send[route.point_to_point], route));
    for (Connection &from : incoming) {
        // Gives back the steps that `open` skipped.
        if (protocol == SIMPLE)
            *from.head = from.step;
        // Tells the proxy that the kernel has begun, so the NIC may write to the caller's buffer.
        if (from.uses_registered)
            from.len_for_proxy(from.step) = 0;
    }
}

Primitives::Connection Primitives::open(ConnectionInfo &info, const Route &route) const {
    // The proxy starts each operation at a whole chunk's steps.
    info.step = round_up(info.step, slices * slices);
    // A send or a receive is marked as registered only if its connection can use that. A collective may have others.
    bool can_use_registered = route.point_to_point || (info.flags & ConnectionInfo::NIC_REACHES_GPU);
    bool uses_registered = route.registered && protocol == SIMPLE && can_use_registered;
    if (uses_registered)
        announce(registered_announced, "a registered buffer");
    return {
        .buffer = gpu_view(info.buffers[protocol]),
        .fifo = gpu_view(info.fifo),
        .tail = gpu_view_of(info.tail),
        .head = gpu_view_of(info.head),
        .step = info.step,
        .slot_len = info.slot_len,
        .uses_registered = uses_registered,
    };
}

void Primitives::move(Chunk chunk) {
    // A ring's last chunks may lie past the end. They take their steps all the same.
    chunk.len = std::max(chunk.len, 0l);
    if (protocol != SIMPLE)
        return move_lines(chunk);
    long slice_len = std::max(round_up(chunk.len, 16 * chunk.element_len * slices) / slices, step_len * slices / 32);
    for (int i = 0; i < slices; i++) {
        long offset = std::min(i * slice_len, chunk.len);
        Chunk slice = chunk;
        slice.input = advance(chunk.input, offset);
        slice.output = advance(chunk.output, offset);
        slice.registered = advance(chunk.registered, offset);
        slice.len = std::min(slice_len, chunk.len - offset);
        move_slice(slice);
    }
}

void Primitives::finish() {
    for (Connection &to : outgoing)
        if (to.uses_registered)
            wait_until([&] { return to.len_for_proxy(to.step - slices) == SLOT_IS_FREE; });
}

void Primitives::wait_for_room(const Connection &to) const {
    wait_until([&] { return *to.head + SLOTS >= to.step + slices; });
}

// ---- Simple

void Primitives::move_slice(const Chunk &slice) {
    std::vector<const char *> sources;
    std::vector<char *> destinations;
    if (slice.input)
        sources.push_back(slice.input);
    if (slice.output)
        destinations.push_back(slice.output);
    if (slice.receive) {
        for (Connection &from : incoming) {
            wait_until([&] { return *from.tail >= from.step + slices; });
            sources.push_back(from.uses_registered ? slice.registered : from.slot());
        }
    }
    if (slice.send) {
        for (Connection &to : outgoing) {
            wait_for_room(to);
            if (to.fifo)
                to.len_for_proxy(to.step) = slice.len;
            // What is only sent, the NIC reads from where the caller put it.
            if (!to.uses_registered || slice.receive)
                destinations.push_back(to.uses_registered ? slice.registered : to.slot());
        }
    }

    static const bool copies = !setting("STANDIN_NO_COPY", 0);
    if (copies && slice.len && !destinations.empty()) {
        sum(sources, destinations[0], slice.len);
        for (char *other : destinations)
            sum({destinations[0]}, other, slice.len);
    }

    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (slice.receive)
        for (Connection &from : incoming)
            *from.head = from.step += slices;
    if (slice.send)
        for (Connection &to : outgoing)
            *to.tail = to.step += slices;
}

// ---- LL and LL128

void Primitives::move_lines(const Chunk &chunk) {
    std::vector<char> total(round_up(chunk.len, line_format(protocol).group_data_len));
    std::vector<char> received(total.size());
    if (chunk.input)
        std::copy_n(chunk.input, chunk.len, total.begin());
    if (chunk.send)
        for (Connection &to : outgoing)
            wait_for_room(to);
    if (chunk.receive) {
        for (Connection &from : incoming) {
            read_lines(from, received);
            sum({total.data(), received.data()}, total.data(), total.size());
        }
    }
    if (chunk.output)
        std::copy_n(total.begin(), chunk.len, chunk.output);
    if (chunk.send)
        for (Connection &to : outgoing)
            write_lines(to, total);
}

void Primitives::read_lines(Connection &from, std::vector<char> &data) const {
    LineFormat format = line_format(protocol);
    const char *line = from.buffer + from.step % SLOTS * step_len;
    uint32_t flag = from.step + 1;
    for (size_t done = 0; done < data.size(); done += format.data_len, line += format.len) {
        wait_until([&] { return field<volatile uint32_t>(line, format.data_len) == flag; });
        memcpy(&data[done], line, format.data_len);
    }
    *from.head = ++from.step;
}

void Primitives::write_lines(Connection &to, const std::vector<char> &data) const {
    LineFormat format = line_format(protocol);
    char *line = to.buffer + to.step % SLOTS * step_len;
    uint64_t flag = to.step + 1;
    if (to.fifo)
        to.len_for_proxy(to.step) = data.size() / format.data_len * format.len;
    for (size_t done = 0; done < data.size(); done += format.data_len, line += format.len) {
        memcpy(line, &data[done], format.data_len);
        std::atomic_thread_fence(std::memory_order_release);
        memcpy(line + format.data_len, &flag, format.len - format.data_len);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    to.step++;
    // Under LL the proxy looks at the flags themselves.
    if (protocol == LL128)
        *to.tail = to.step;
}
