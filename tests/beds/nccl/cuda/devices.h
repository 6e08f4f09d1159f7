// The GPUs of the imitated host, and which of them each thread is using. A GPU is known by its ordinal.
#pragma once

#include <string>
#include <vector>

// Their PCI addresses, such as 0000:fe:00.0.
const std::vector<std::string> &gpu_addresses();

// -1 if there is none at that PCI address.
int find_gpu(const char *address);

// As major * 10 + minor. Before Hopper, which is 90, NCCL asks the plugin to flush what it receives.
constexpr int COMPUTE_CAPABILITY = 80;

// Whether an NVSwitch joins the GPUs.
bool have_nvlink();

// Each GPU has one context, its primary one.
struct Context;
Context *primary_context(int gpu);

// Null on a new thread.
Context *current_context();

// The GPU of the current context. With no context it is the first, as in CUDA's runtime.
int current_gpu();
