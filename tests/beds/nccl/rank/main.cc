// One rank of an ordinary NCCL program, which does the steps on its command line. README.md lists them.
//
//     rank RANK RANKS FOLDER STEP...
//
// The ranks meet through files in FOLDER, which must start empty. LOCAL_RANK picks the GPU.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <unistd.h>
#include <vector>

#include "operations.h"

namespace {

// A step's name and then its arguments.
using Words = std::vector<std::string>;

// Either side of the plugin's eager limit, one stripe and several, uneven ones, and more than NCCL's buffers hold.
constexpr size_t SWEEP_LENS[] = {4, 1000, 8192, 8196, 65536, 300004, 1 << 20, (5 << 20) + 12, 32 << 20};

Words split_at(const char *separator, std::string text) {
    Words words;
    for (char *rest = text.data(); rest;)
        words.push_back(strsep(&rest, separator));
    return words;
}

double seconds_now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Rank {
  public:
    Rank(int rank, int ranks, std::string folder) : world_rank(rank), world_ranks(ranks), folder(std::move(folder)) {
        CHECK(cudaSetDevice(atoi(getenv("LOCAL_RANK") ?: "0")));
        CHECK(cudaStreamCreateWithFlags(&gpu.stream, CUDA_STREAM_NON_BLOCKING));
        CHECK(cudaMalloc((void **)&gpu.input, BUFFER_LEN));
        CHECK(cudaMalloc((void **)&gpu.output, BUFFER_LEN));
    }

    void run(const Words &step) {
        const std::string &name = step[0];
        auto number = [&](size_t place) { return std::stoul(argument(step, place)); };
        auto operation = [&]() -> const Operation & { return find_operation(argument(step, 1)); };
        if (name == "init")
            init();
        else if (name == "split" || name == "split-sharing")
            split(0, name == "split-sharing");
        else if (name == "split-by-host")
            split(world_rank - atoi(getenv("LOCAL_RANK") ?: "0"), false);
        else if (name == "swap")
            std::swap(comm(), comms.at(comms.size() - 2));
        else if (name == "destroy")
            destroy();
        else if (name == "abort")
            close(ncclCommAbort);
        else if (name == "barrier")
            barrier();
        else if (name == "register")
            register_buffers();
        else if (name == "window")
            make_windows();
        else if (name == "devcomm")
            make_device_communicator();
        else if (name == "wait-for-stop")
            wait_for("stop");
        else if (name == "never-poll")
            gpu.polls = false;
        else if (name == "post")
            start(operation(), gpu, comm(), number(2));
        else if (name == "loop")
            loop(argument(step, 1), number(2));
        else if (name == "loop-to-error")
            loop_to_error(argument(step, 1), number(2));
        else if (name == "bench")
            bench(operation(), number(2), number(3));
        else
            sweep(find_operation(name), step.size() > 1 ? number(1) : BUFFER_LEN);
    }

  private:
    static const std::string &argument(const Words &step, size_t place) {
        if (place >= step.size())
            throw std::invalid_argument("the step needs more arguments");
        return step[place];
    }

    // Steps act on the newest communicator.
    Communicator &comm() {
        if (comms.empty())
            throw std::invalid_argument("there is no communicator; begin with init");
        return comms.back();
    }

    void adopt(Comm handle) {
        Communicator &added = comms.emplace_back(handle);
        CHECK(ncclCommUserRank(handle, &added.rank));
        CHECK(ncclCommCount(handle, &added.ranks));
    }

    void init() {
        std::string path = folder + "/id" + std::to_string(inits++);
        UniqueId id;
        if (world_rank == 0) {
            CHECK(ncclGetUniqueId(&id));
            if (!std::ofstream(path).write(id.bytes, sizeof id).flush())
                throw std::runtime_error("cannot write " + path);
        }
        // The read fails until the file is whole.
        while (!std::ifstream(path).read(id.bytes, sizeof id))
            usleep(1000);
        Comm handle;
        CHECK(ncclCommInitRank(&handle, world_ranks, id, world_rank));
        adopt(handle);
    }

    // The new communicator has the ranks of that colour, in reverse.
    void split(int colour, bool shares_resources) {
        CommConfig config = {.split_shares_resources = shares_resources};
        Comm handle;
        CHECK(ncclCommSplit(comm().handle, colour, -comm().rank, &handle, &config));
        adopt(handle);
    }

    void destroy() {
        // The proxy of an older release drops the sends that it has not yet picked up, and the plugin never sees them.
        int version;
        CHECK(ncclGetVersion(&version));
        if (version < 22600)
            barrier();
        close(ncclCommDestroy);
    }

    void close(int (*destroy_or_abort)(Comm)) {
        CHECK(destroy_or_abort(comm().handle));
        comms.pop_back();
        CHECK(cudaStreamSynchronize(gpu.stream));
    }

    // Through files, since a collective may end at one rank before that rank's proxy has sent what the others need.
    void barrier() {
        std::string prefix = "barrier" + std::to_string(barriers++) + "-";
        std::ofstream(folder + "/" + prefix + std::to_string(world_rank)).flush();
        for (int rank = 0; rank < world_ranks; rank++)
            wait_for(prefix + std::to_string(rank));
    }

    void wait_for(const std::string &file) {
        while (!std::ifstream(folder + "/" + file))
            usleep(1000);
    }

    // Both buffers move to memory that can be a window.
    void make_windows() {
        if (!ncclPutSignal)
            throw std::invalid_argument("this release of NCCL has no puts");
        for (uint32_t **buffer : {&gpu.input, &gpu.output}) {
            CHECK(ncclMemAlloc((void **)buffer, BUFFER_LEN));
            CHECK(ncclCommWindowRegister(comm().handle, *buffer, BUFFER_LEN, &comm().window, NCCL_WIN_COLL_SYMMETRIC));
            if (!comm().window)
                throw std::runtime_error("NCCL gave a NULL window");
        }
    }

    // With GIN, as a program does whose kernels put. No kernel here does.
    void make_device_communicator() {
        DeviceNeeds needs = {.version = 0};
        std::vector<long> device_comm(1024);
        CHECK(ncclGetVersion(&needs.version));
        CHECK(ncclDevCommCreate(comm().handle, &needs, device_comm.data()));
        CHECK(ncclDevCommDestroy(comm().handle, device_comm.data()));
    }

    void register_buffers() {
        if (!ncclCommRegister)
            throw std::invalid_argument("this release of NCCL cannot register buffers");
        void *handle;
        CHECK(ncclCommRegister(comm().handle, gpu.input, BUFFER_LEN, &handle));
        CHECK(ncclCommRegister(comm().handle, gpu.output, BUFFER_LEN, &handle));
    }

    void sweep(const Operation &operation, size_t len_max) {
        for (size_t len : SWEEP_LENS)
            if (len <= len_max)
                run_verified(operation, gpu, comm(), len);
    }

    // Runs operations such as allreduce+sendrecv in turn, until the folder has a file called stop.
    void loop(const std::string &operations, size_t len) {
        std::string stop = folder + "/stop";
        do {
            for (const std::string &name : split_at("+", operations))
                run_verified(find_operation(name), gpu, comm(), len);
            puts("verified a lap");
        } while (!any_rank_says(access(stop.c_str(), F_OK) == 0, gpu, comm()));
    }

    void loop_to_error(const std::string &operations, size_t len) {
        try {
            loop(operations, len);
        } catch (const CallFailed &failure) {
            printf("as expected, %s\n", failure.what());
            return;
        }
        throw std::runtime_error("there was no error");
    }

    // The first run, which makes the connections, is not timed.
    void bench(const Operation &operation, size_t len, size_t runs) {
        start(operation, gpu, comm(), len);
        finish(gpu, comm());
        double began = seconds_now();
        for (size_t i = 0; i < runs; i++)
            start(operation, gpu, comm(), len);
        finish(gpu, comm());
        double each = (seconds_now() - began) / runs;
        printf("%zu bytes: %.1f us each, %.1f MB/s\n", len, each * 1e6, len / each / 1e6);
    }

    int world_rank, world_ranks;
    std::string folder;
    Gpu gpu;
    std::vector<Communicator> comms;
    int inits = 0;
    int barriers = 0;
};

} // namespace

int main(int argc, char **argv) {
    if (argc < 5) {
        fputs("usage: rank RANK RANKS FOLDER STEP...\n", stderr);
        return 2;
    }
    setlinebuf(stdout);
    int own_rank = atoi(argv[1]);
    const char *step = "the start";
    try {
        Rank rank(own_rank, atoi(argv[2]), argv[3]);
        for (int i = 4; i < argc; i++) {
            step = argv[i];
            // 1@STEP is for rank 1 alone.
            const char *at = strchr(step, '@');
            if (at && atoi(step) != own_rank)
                continue;
            double began = seconds_now();
            rank.run(split_at(":", at ? at + 1 : step));
            printf("rank %d did %s in %.3f s\n", own_rank, step, seconds_now() - began);
        }
    } catch (const std::exception &error) {
        printf("rank %d FAILED at %s: %s\n", own_rank, step, error.what());
        // NCCL's threads are still running, and may not survive exit's handlers.
        _exit(1);
    }
}
