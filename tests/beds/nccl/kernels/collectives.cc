// All-gather, broadcast, reduce-scatter and all-reduce on a ring, and all-reduce on a tree. The only reduction is the
// sum of uint32.
#include <algorithm>

#include "../cuda/attach.h"
#include "../cuda/memory.h"
#include "../cuda/support.h"
#include "primitives.h"

namespace {

// What one channel does of a collective. Lengths are in bytes.
struct Share {
    const Channel &channel;
    const CollectiveHeader &header;
    Protocol protocol;
    const char *input;
    char *output;
    long len;
    long chunk_len;
    // The shares of all channels together. For all-gather and reduce-scatter that is one rank's block.
    long total_len;

    bool registered() const { return layout().version >= 22400 && header.is_registered; }
    int ranks() const { return channel.comm->ranks; }
    // The rank that is this many places further round the ring.
    int ring_rank(int places) const { return gpu_view_of(channel.header->ring_ranks)[places % ranks()]; }

    Primitives ring(int slices, long step_len = 0) const {
        return {channel,
                {.receive_from = {channel.header->ring_previous},
                 .send_to = {channel.header->ring_next},
                 .protocol = protocol,
                 .registered = registered(),
                 .slices = slices,
                 .step_len = step_len}};
    }
};

// The chunks of most ring collectives go in this many slices.
constexpr int RING_SLICES = 2;

void broadcast(const Share &share) {
    Primitives ring = share.ring(1);
    bool is_root = share.ring_rank(0) == share.header.root;
    for (long done = 0; done < share.len; done += share.chunk_len) {
        ring.move({
            .receive = !is_root,
            .send = share.ring_rank(1) != share.header.root,
            .input = is_root ? share.input + done : nullptr,
            .output = share.output + done,
            .len = std::min(share.chunk_len, share.len - done),
            .registered = share.output + done,
            .element_len = 1,
        });
    }
    ring.finish();
}

void all_gather(const Share &share) {
    // NCCL then leaves all the work to the NICs, in pieces as large as they take.
    bool offloaded = share.registered() && share.header.one_rank_per_node;
    Primitives ring = offloaded ? share.ring(1, REGISTERED_CHUNK_LEN) : share.ring(RING_SLICES);
    long chunk_len = offloaded ? REGISTERED_CHUNK_LEN : share.chunk_len;
    for (long done = 0; done < share.len; done += chunk_len) {
        for (int hop = 0; hop < share.ranks(); hop++) {
            char *output = share.output + share.ring_rank(share.ranks() - hop) * share.total_len + done;
            ring.move({
                .receive = hop > 0,
                .send = hop < share.ranks() - 1,
                .input = hop == 0 ? share.input + done : nullptr,
                .output = output,
                .len = std::min(chunk_len, share.len - done),
                .registered = output,
                .element_len = 1,
            });
        }
    }
    ring.finish();
}

void reduce_scatter(const Share &share) {
    Primitives ring = share.ring(RING_SLICES);
    int last_hop = share.ranks() - 1;
    for (long done = 0; done < share.len; done += share.chunk_len) {
        for (int hop = 0; hop <= last_hop; hop++) {
            ring.move({
                .receive = hop > 0,
                .send = hop < last_hop,
                .input = share.input + share.ring_rank(last_hop - hop) * share.total_len + done,
                .output = hop == last_hop ? share.output + done : nullptr,
                .len = std::min(share.chunk_len, share.len - done),
            });
        }
    }
    ring.finish();
}

// Each round takes a chunk for each rank. A chunk goes round the ring once to be summed, and again to be handed out.
void all_reduce_on_ring(const Share &share) {
    Primitives ring = share.ring(RING_SLICES);
    int ranks = share.ranks();
    int place = field<int>(share.channel.header, layout().channel.ring_index);
    int summed_at_hop = ranks - 1;
    for (long done = 0; done < share.len; done += ranks * share.chunk_len) {
        long left = share.len - done;
        long chunk_len = std::min(share.chunk_len, round_up(divide_up(left, ranks), 16));
        for (int hop = 0; hop <= 2 * summed_at_hop; hop++) {
            long offset = done + (place + 2 * ranks - 1 - hop) % ranks * chunk_len;
            ring.move({
                .receive = hop > 0,
                .send = hop < 2 * summed_at_hop,
                .input = hop <= summed_at_hop ? share.input + offset : nullptr,
                .output = hop >= summed_at_hop ? share.output + offset : nullptr,
                .len = std::min(chunk_len, share.len - offset),
                .registered = share.output + offset,
            });
        }
    }
    ring.finish();
}

// Sums go up the tree while results come down it.
void all_reduce_on_tree(const Share &share) {
    auto pass = [&share](const std::vector<int> &from, const std::vector<int> &to, bool reads, bool writes) {
        Primitives tree(share.channel, {.receive_from = from, .send_to = to, .protocol = share.protocol});
        for (long done = 0; done < share.len; done += share.chunk_len) {
            tree.move({
                .receive = true,
                .send = true,
                .input = reads ? share.input + done : nullptr,
                .output = writes ? share.output + done : nullptr,
                .len = std::min(share.chunk_len, share.len - done),
            });
        }
    };
    const auto &tree = field<Tree>(share.channel.header, layout().channel.tree_up);
    std::vector<int> parent = {tree.parent};
    std::vector<int> children(tree.children, std::end(tree.children));
    if (tree.parent < 0)
        pass(children, children, true, true);
    else
        run_together({[=] { pass(children, parent, true, false); }, [=] { pass(parent, children, false, true); }});
}

struct Algorithm {
    void (*run)(const Share &);
    // NCCL counts bytes for the collectives that reduce nothing.
    long element_len;
    // In NCCL's table of functions. Each protocol has a row, from this one on.
    int first_row;
};

// Undoes NCCL's ncclDevFuncId. Its table has rows by collective, reduction, data type, algorithm and protocol.
std::pair<Algorithm, Protocol> identify(int function_id) {
    constexpr int REDUCTIONS = 5, UINT32 = 3;
    constexpr int ALL_GATHER_ALGORITHMS = 4, ALL_REDUCE_ALGORITHMS = 6, REDUCE_ALGORITHMS = 1, SCATTER_ALGORITHMS = 4;
    auto [all_reduce_row, types] = layout().functions;
    int tree_row = all_reduce_row + UINT32 * ALL_REDUCE_ALGORITHMS * PROTOCOLS;
    int scatter_row = all_reduce_row + REDUCTIONS * types * (ALL_REDUCE_ALGORITHMS + REDUCE_ALGORITHMS) * PROTOCOLS;
    const Algorithm algorithms[] = {
        {all_gather, 1, 1},
        {broadcast, 1, 1 + ALL_GATHER_ALGORITHMS * PROTOCOLS},
        {all_reduce_on_tree, 4, tree_row},
        {all_reduce_on_ring, 4, tree_row + PROTOCOLS},
        {reduce_scatter, 4, scatter_row + UINT32 * SCATTER_ALGORITHMS * PROTOCOLS},
    };
    for (const Algorithm &algorithm : algorithms)
        for (Protocol protocol : {LL, LL128, SIMPLE})
            if (nccl_function_ids()[algorithm.first_row + protocol] == function_id)
                return {algorithm, protocol};
    DIE("the kernels lack function %d; set NCCL_PAT_ENABLE=0, and reduce only by summing uint32", function_id);
}

} // namespace

void run_collective(const Channel &channel, const char *work, int function_id) {
    constexpr long GRAIN_LEN[PROTOCOLS] = {16, 1920, 512};
    constexpr int GRAIN_BITS = 21;
    enum { FIRST, MIDDLE, LAST };

    auto [algorithm, protocol] = identify(function_id);
    const auto &header = field<CollectiveHeader>(work, 0);
    const auto &buffers = field<CollectiveBuffers>(work, layout().collective.recvbuff);
    const auto &shares = field<CollectiveShares>(work, layout().collective.cbd);
    auto len_of = [&, unit = algorithm.element_len](int place) { return shares.elements[place] * unit; };
    auto offset_of = [&](int id) {
        return id == header.first_channel ? 0 : len_of(FIRST) + (id - header.first_channel - 1) * len_of(MIDDLE);
    };
    int place = channel.id == header.first_channel ? FIRST : channel.id == header.last_channel ? LAST : MIDDLE;
    long grains = shares.chunk_grains >> (place * GRAIN_BITS) & ((1 << GRAIN_BITS) - 1);
    algorithm.run({
        .channel = channel,
        .header = header,
        .protocol = protocol,
        .input = gpu_view(buffers.input) + offset_of(channel.id),
        .output = gpu_view(buffers.output) + offset_of(channel.id),
        .len = len_of(place),
        .chunk_len = grains * GRAIN_LEN[protocol],
        .total_len = offset_of(header.last_channel + 1) - len_of(MIDDLE) + len_of(LAST),
    });
}
