// A stream is a queue of jobs, with a thread from its first job until it is destroyed.
#pragma once

#include <functional>

struct Stream;

// Runs a job after those before it: on this thread if there are none. So the job must not wait for anything.
void run_in_order(Stream *stream, std::function<void()> job);
