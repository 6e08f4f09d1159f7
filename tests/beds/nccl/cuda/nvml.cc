// libnvidia-ml.so.1, from which NCCL learns how the GPUs are linked. Every NVLink leads to an NVSwitch.
#include <cstdint>
#include <cstring>

#include "devices.h"
#include "support.h"

namespace {

// A GPU's ordinal plus one, since null is no handle.
using Handle = intptr_t;

constexpr int NVML_NOT_SUPPORTED = 3;
constexpr int NVML_NOT_FOUND = 6;
constexpr int P2P_STATUS_OK = 0;
constexpr int P2P_STATUS_NOT_SUPPORTED = 5;
constexpr int REMOTE_IS_SWITCH = 2;
constexpr unsigned FIELD_NVLINK_STATE = 165;
constexpr uint32_t H100_PCI_ID = 0x233010de;

// nvmlPciInfo_t.
struct PciInfo {
    char short_address[16];
    uint32_t domain, bus, device;
    uint32_t pci_id, subsystem_id;
    char address[32];
};

// nvmlFieldValue_t.
struct FieldValue {
    unsigned field, scope;
    int64_t timestamp, latency;
    int type, status;
    uint64_t value;
};

int answer(int *out, int value) {
    *out = value;
    return SUCCESS;
}

} // namespace

NO_EFFECT(nvmlInit)
NO_EFFECT(nvmlInit_v2)
NO_EFFECT(nvmlShutdown)

API const char *nvmlErrorString() {
    return "an error of the stand-in for NVML";
}

API int nvmlDeviceGetCount(int *count) {
    return answer(count, gpu_addresses().size());
}
SAME_AS(nvmlDeviceGetCount_v2, nvmlDeviceGetCount)

API int nvmlDeviceGetHandleByIndex(unsigned gpu, Handle *handle) {
    *handle = gpu + 1;
    return SUCCESS;
}

API int nvmlDeviceGetHandleByPciBusId(const char *address, Handle *handle) {
    *handle = find_gpu(address) + 1;
    return *handle ? SUCCESS : NVML_NOT_FOUND;
}

API int nvmlDeviceGetIndex(Handle handle, int *gpu) {
    return answer(gpu, handle - 1);
}

API int nvmlDeviceGetCudaComputeCapability(Handle, int *major, int *minor) {
    *major = COMPUTE_CAPABILITY / 10;
    *minor = COMPUTE_CAPABILITY % 10;
    return SUCCESS;
}

// ---- PCI

API int nvmlDeviceGetPciInfo_v3(Handle handle, PciInfo *info) {
    const char *address = gpu_addresses().at(handle - 1).c_str();
    *info = {};
    snprintf(info->short_address, sizeof info->short_address, "%s", address);
    snprintf(info->address, sizeof info->address, "0000%s", address);
    info->pci_id = H100_PCI_ID;
    return SUCCESS;
}

API int nvmlDeviceGetCurrPcieLinkGeneration(Handle, int *generation) {
    return answer(generation, 4);
}

API int nvmlDeviceGetCurrPcieLinkWidth(Handle, int *lanes) {
    return answer(lanes, 16);
}

// ---- NVLink

// No NVLink leaves the host.
API int nvmlDeviceGetGpuFabricInfoV() {
    return NVML_NOT_SUPPORTED;
}

API int nvmlDeviceGetP2PStatus(Handle, Handle, int, int *status) {
    return answer(status, have_nvlink() ? P2P_STATUS_OK : P2P_STATUS_NOT_SUPPORTED);
}

API int nvmlDeviceGetNvLinkCapability(Handle, int, int, int *has) {
    return have_nvlink() ? answer(has, true) : NVML_NOT_SUPPORTED;
}

API int nvmlDeviceGetNvLinkState(Handle, int, int *active) {
    return answer(active, true);
}

API int nvmlDeviceGetFieldValues(Handle, int, FieldValue *first) {
    if (first->field != FIELD_NVLINK_STATE)
        return NVML_NOT_SUPPORTED;
    first->status = SUCCESS;
    first->value = true;
    return SUCCESS;
}

// NCCL takes this impossible address for a switch's.
API int nvmlDeviceGetNvLinkRemotePciInfo(Handle, int, PciInfo *info) {
    *info = {};
    strcpy(info->short_address, "fffffff:ffff:ff");
    strcpy(info->address, info->short_address);
    return SUCCESS;
}

API int nvmlDeviceGetNvLinkRemoteDeviceType(Handle, int, int *type) {
    return answer(type, REMOTE_IS_SWITCH);
}
