// A GPU runs a kernel's channels, and a channel's sends and receives, side by side. Here each is a fiber of the
// stream's thread, and runs until it has to wait.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

using Tasks = std::vector<std::function<void()>>;

// Returns when every task has ended. Once NCCL sets the abort flag, each ends where it next has to wait.
void run_as_fibers(const Tasks &tasks, const volatile uint32_t *abort_flag);

// The rest are for fibers to call.

// Runs more fibers, and waits for them.
void run_together(const Tasks &tasks);

// Gives the other fibers a turn.
void yield_fiber();

// Keeps the thread from resting after this round of turns.
void note_progress();

template <class Condition> void wait_until(Condition holds) {
    while (!holds())
        yield_fiber();
    note_progress();
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
