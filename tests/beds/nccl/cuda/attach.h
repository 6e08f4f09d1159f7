// What the stand-in knows of the libnccl.so.2 in this process.
#pragma once

// As ncclGetVersion gives it: 23007 is 2.30.7.
int nccl_version();

// NCCL's private table ncclDevFuncRowToId. Null in the releases that have none.
const int *nccl_function_ids();

// The stand-in's function of that name, or null.
void *own_function(const char *name);
