// ncclSend and ncclRecv.
#include <algorithm>
#include <cstring>

#include "../cuda/memory.h"
#include "../cuda/support.h"
#include "primitives.h"

namespace {

// Parts begin at multiples of this.
constexpr long PART_ALIGNMENT = 4096;

// One direction of a PointToPointWork.
struct Transfer {
    bool sends;
    char *address;
    long len;
    int peer;
    int parts;
    uint8_t chunk_len_code;
    bool uses_ll;
    bool is_registered;
};

Transfer send_of(const PointToPointWork &work) {
    return {true, gpu_view(work.send_address), work.send_len, work.send_rank, work.send_parts,
            work.send_chunk_len, work.send_uses_ll, work.send_is_registered};
}

Transfer receive_of(const PointToPointWork &work) {
    return {false, gpu_view(work.receive_address), work.receive_len, work.receive_rank, work.receive_parts,
            work.receive_chunk_len, work.receive_uses_ll, work.receive_is_registered};
}

// NCCL's u32fp8Decode.
long decode_len(uint8_t code) {
    int exponent = code >> 3;
    long mantissa = code & 7;
    return exponent ? (mantissa | 8) << (exponent - 1) : mantissa;
}

// NCCL's ncclP2pChannelToPart.
int part_of(const Channel &channel, const PointToPointWork &work) {
    int place = (channel.id - work.first_channel) & (work.channels - 1);
    if (layout().version >= 22800)
        return place;
    int reversed = 0;
    for (int bit = 1; bit < work.channels; bit *= 2)
        reversed = 2 * reversed + bool(place & bit);
    return reversed;
}

void move_part(const Channel &channel, const Transfer &transfer, char *start, long len) {
    Route route = {
        .protocol = transfer.uses_ll ? LL : SIMPLE,
        .point_to_point = true,
        .registered = transfer.is_registered,
        .step_len = transfer.is_registered ? REGISTERED_CHUNK_LEN : channel.comm->point_to_point_chunk_len,
    };
    (transfer.sends ? route.send_to : route.receive_from).push_back(transfer.peer);
    Primitives primitives(channel, route);
    long chunk_len = transfer.is_registered ? REGISTERED_CHUNK_LEN : decode_len(transfer.chunk_len_code);
    // An empty transfer is one empty chunk.
    for (long done = 0; done == 0 || done < len; done += chunk_len) {
        primitives.move({
            .receive = !transfer.sends,
            .send = transfer.sends,
            .input = transfer.sends ? start + done : nullptr,
            .output = transfer.sends ? nullptr : start + done,
            .len = std::min(chunk_len, len - done),
            .registered = start + done,
            .element_len = 1,
        });
    }
    primitives.finish();
}

} // namespace

void plan_point_to_point(const Channel &channel, const PointToPointWork &work, Tasks &tasks) {
    int part = part_of(channel, work);
    for (Transfer transfer : {send_of(work), receive_of(work)}) {
        if (part >= transfer.parts)
            continue;
        long part_len = round_up(divide_up(transfer.len, transfer.parts), PART_ALIGNMENT);
        long offset = std::min(part * part_len, transfer.len);
        long len = std::min(part_len, transfer.len - offset);
        if (transfer.peer != channel.comm->rank)
            tasks.push_back([=] { move_part(channel, transfer, transfer.address + offset, len); });
        else if (transfer.sends)
            memcpy(gpu_view(work.receive_address) + offset, transfer.address + offset, len);
    }
}
