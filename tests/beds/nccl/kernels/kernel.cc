// Finds each channel's work in a kernel's arguments.
#include "kernel.h"

#include <string>

#include "../cuda/memory.h"
#include "../cuda/support.h"
#include "work.h"

namespace {

constexpr int MASK_BITS = 64;

// Copies out a piece of work, which in a FIFO may wrap around the end and is overwritten once it has been consumed.
std::string fetch_work(const KernelArguments &arguments, const Channel &channel, uint32_t offset, uint32_t len) {
    if (arguments.storage == KernelArguments::IN_ARGUMENTS)
        return std::string((const char *)&arguments + offset, len);
    const char *buffer = gpu_view(arguments.work_buffer);
    std::string work;
    for (uint32_t i = 0; i < len; i++)
        work += buffer[(offset + i) & arguments.work_mask];
    if (arguments.storage == KernelArguments::IN_FIFO && layout().comm.work_consumed) {
        auto *consumed = gpu_view_of(field<volatile uint32_t *>(channel.comm, layout().comm.work_consumed));
        consumed[channel.id] = offset + len;
    }
    return work;
}

// Collectives run one after another. Sends and receives run at once, since they may wait for each other.
void run_works(const Channel &channel, const Batch &batch, const std::vector<std::string> &works) {
    Tasks transfers;
    for (const std::string &work : works) {
        if (batch.type == Batch::COLLECTIVE)
            run_collective(channel, work.data(), batch.function);
        else
            plan_point_to_point(channel, field<PointToPointWork>(work.data(), 0), transfers);
    }
    run_together(transfers);
}

void run_channel(const KernelArguments &arguments, const Channel &channel, const Batch *batch) {
    std::vector<std::string> works;
    for (;; batch += batch->next_jump) {
        if (batch->type > Batch::COLLECTIVE)
            DIE("the kernels lack work of type %d", batch->type);
        uint32_t len = batch->type == Batch::COLLECTIVE ? layout().collective.size : sizeof(PointToPointWork);
        for (int bit = 0; bit < MASK_BITS; bit++)
            if (batch->members >> bit & 1)
                works.push_back(fetch_work(arguments, channel, batch->first_offset + bit * len, len));
        if (!batch->next_extends) {
            run_works(channel, *batch, works);
            works.clear();
        }
        if (!batch->next_jump)
            return;
    }
}

} // namespace

void run_kernel(const char *bytes) {
    const auto &arguments = field<KernelArguments>(bytes, 0);
    auto *comm = (const CommHeader *)gpu_view(arguments.comm);
    const char *channels = gpu_view(field<char *>(comm, layout().comm.channels));
    auto *batches = (const Batch *)(bytes + sizeof arguments);
    Tasks tasks;
    for (int id = 0; id < MASK_BITS; id++) {
        if (!(arguments.channel_mask >> id & 1))
            continue;
        Channel channel = {id, comm, &field<ChannelHeader>(channels, id * layout().channel.size)};
        const Batch *first_batch = batches + tasks.size();
        tasks.push_back([=, &arguments] { run_channel(arguments, channel, first_batch); });
    }
    run_as_fibers(tasks, gpu_view_of(field<uint32_t *>(comm, layout().comm.abort_flag)));
}
