// What every part of the stand-in GPU uses.
#pragma once

#include <cstdio>
#include <cstdlib>

// Ends the process. The stand-in never carries on past something that it does not imitate.
#define DIE(format, ...) (fprintf(stderr, "stand-in GPU: " format "\n" __VA_OPT__(, ) __VA_ARGS__), abort())

// A function of NVIDIA's. Its definition leaves out the trailing arguments that it ignores, which x86-64 allows.
#define API extern "C"
// One that succeeds and has nothing to do here.
#define NO_EFFECT(name) \
    API int name() { return SUCCESS; }
// One that does just what another in the same file does.
#define SAME_AS(name, other) API decltype(other) name __attribute__((alias(#other)));

// CUDA's runtime and driver give these the same numbers.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
};

// A number from the environment. README.md lists them.
inline int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

constexpr long divide_up(long value, long unit) {
    return (value + unit - 1) / unit;
}

constexpr long round_up(long value, long unit) {
    return divide_up(value, unit) * unit;
}
