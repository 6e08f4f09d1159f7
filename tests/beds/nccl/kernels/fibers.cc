#include "fibers.h"

#include <algorithm>
#include <list>
#include <memory>
#include <sched.h>
#include <ucontext.h>
#include <unistd.h>

#include "../cuda/support.h"

namespace {

constexpr size_t STACK_LEN = 128 << 10;

struct Fiber {
    std::function<void()> task;
    bool ended = false;
    ucontext_t context = {};
    std::unique_ptr<char[]> stack{new char[STACK_LEN]};
};

// Thrown to unwind a fiber.
struct Aborted {};

struct Scheduler {
    const volatile uint32_t *abort_flag;
    std::list<Fiber> fibers = {};
    Fiber *running = nullptr;
    bool progressed = false;
    ucontext_t context = {};
};

thread_local Scheduler *scheduler;

void fiber_main() {
    try {
        scheduler->running->task();
    } catch (Aborted) {
    }
    scheduler->running->ended = true;
    note_progress();
}

Fiber *spawn(const std::function<void()> &task) {
    Fiber *fiber = &scheduler->fibers.emplace_back(task);
    getcontext(&fiber->context);
    fiber->context.uc_stack = {.ss_sp = fiber->stack.get(), .ss_flags = 0, .ss_size = STACK_LEN};
    fiber->context.uc_link = &scheduler->context;
    makecontext(&fiber->context, fiber_main, 0);
    return fiber;
}

// Leaves the core to NCCL's proxy and to the plugin, which are what the fibers wait for.
void rest() {
    static const int microseconds = setting("STANDIN_NAP", 0);
    if (microseconds)
        usleep(microseconds);
    else
        sched_yield();
}

} // namespace

void run_as_fibers(const Tasks &tasks, const volatile uint32_t *abort_flag) {
    Scheduler own = {.abort_flag = abort_flag};
    scheduler = &own;
    for (const auto &task : tasks)
        spawn(task);
    while (!std::ranges::all_of(own.fibers, &Fiber::ended)) {
        own.progressed = false;
        for (Fiber &fiber : own.fibers) {
            own.running = &fiber;
            if (!fiber.ended)
                swapcontext(&own.context, &fiber.context);
        }
        if (!own.progressed)
            rest();
    }
    scheduler = nullptr;
}

void run_together(const Tasks &tasks) {
    std::vector<Fiber *> children;
    for (const auto &task : tasks)
        children.push_back(spawn(task));
    wait_until([&] { return std::ranges::all_of(children, &Fiber::ended); });
}

void yield_fiber() {
    if (*scheduler->abort_flag)
        throw Aborted();
    swapcontext(&scheduler->running->context, &scheduler->context);
}

void note_progress() {
    scheduler->progressed = true;
}
