// What NIXL 1.0 to 1.5 expect in memory of a back end. No package has their headers, so the layout is declared here,
// and tests/nixl runs it against their binaries. Only order and size matter; the names are ours.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "multirail.h"

static_assert(sizeof(std::string) == 32, "NIXL is built with the C++11 ABI of libstdc++");

namespace layout {

constexpr int SUCCESS = 0;
constexpr int NOT_SUPPORTED = -9;

enum Medium : int { DRAM, VRAM };
enum Operation : int { READ, WRITE };

using Parameters = std::unordered_map<std::string, std::string>;
using Notices = std::vector<std::pair<std::string, std::string>>;

// More follows, which we have no use for.
struct Start {
    std::string agent;
    std::string backend;
    const Parameters *parameters;
};

// A range to register, or a peer's together with the text that its back end has published for it.
struct Published {
    uintptr_t start;
    size_t len;
    uint64_t device;
    std::string text;
};

struct Ranges {
    const void *methods;
    Medium medium;
    std::vector<multirail_range_t> ranges;
};

// More follows here too.
struct Options {
    std::string notice;
    bool has_notice;
};

// NIXL reads these fields itself.
struct Fields {
    std::string backend;
    Parameters parameters;
    std::vector<char> telemetry{};
    std::mutex telemetry_lock{};
    bool has_failed = false;
    std::string agent;
    bool has_telemetry = false;
};

struct Plugin {
    int version;
    void *(*create)(const Start *);
    void (*destroy)(void *);
    const char *(*name)();
    const char *(*release)();
    Parameters (*parameters)();
    std::vector<Medium> (*media)();
};

}  // namespace layout
