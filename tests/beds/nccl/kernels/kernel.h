// NCCL's kernels, on the CPU. They read NCCL's own descriptions of the work, and keep its counters as a GPU would, so
// its proxy thread and the plugin see no difference.
#pragma once

// Takes a copy of the launch's arguments, and returns when the kernel would have ended.
void run_kernel(const char *arguments);
