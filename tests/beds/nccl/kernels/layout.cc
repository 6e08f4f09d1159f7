// The releases of NCCL whose kernels the stand-in can run.
//
// To add one, print each structure that layout.h names from the library's debug information:
//
//     gdb -batch -ex 'ptype /o ncclDevWorkColl' "$(tests/beds/nccl/install RELEASE)/libnccl.so.2"
//
// Check the structs of layout.h against it too, and read ncclDevFuncId in that release's src/include/device.h. Where a
// library has no debug information, as 2.32.7 has none, take the offsets from that header or from the code that fills
// the structures. A wrong one shows as a crash or a hang in the first collective.
#include "layout.h"

#include "../cuda/attach.h"
#include "../cuda/support.h"

namespace {

// clang-format off
const Layout LAYOUTS[] = {
    // version  comm          channel        collective     fifo         functions
    {22304,     {40, 56, 64}, {368, 24, 36}, {96, 8, 56},   {24, 4, 8},  {16, 10}},
    {22602,     {40, 56, 64}, {368, 24, 36}, {96, 8, 56},   {24, 4, 8},  {16, 12}},
    {22707,     {0, 48, 56},  {368, 24, 36}, {96, 8, 56},   {24, 4, 8},  {16, 12}},
    {22809,     {0, 48, 56},  {368, 24, 36}, {96, 8, 56},   {24, 4, 8},  {16, 12}},
    {22907,     {0, 48, 56},  {368, 32, 44}, {96, 8, 56},   {24, 4, 8},  {19, 12}},
    {23007,     {0, 48, 56},  {368, 32, 44}, {128, 24, 80}, {24, 4, 8},  {19, 12}},
    {23207,     {0, 48, 56},  {400, 32, 44}, {96, 8, 56},   {32, 8, 16}, {19, 12}},
};
// clang-format on

const Layout &find_layout() {
    for (const Layout &known : LAYOUTS)
        if (known.version == nccl_version())
            return known;
    DIE("cannot run the kernels of NCCL %d; add its layout to tests/beds/nccl/kernels/layout.cc", nccl_version());
}

} // namespace

const Layout &layout() {
    static const Layout &found = find_layout();
    return found;
}
