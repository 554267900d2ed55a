// The NVML stand-in, a library of its own: enough to count and name the GPUs without the real driver.
// Every other NVML function is generated, and answers "not supported".
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdio.h>

#include "shim.h"

static nvmlReturn_t handle_for(int index, nvmlDevice_t *device) {
    if (!device || index < 0 || index >= machine_gpu_count())
        return NVML_ERROR_INVALID_ARGUMENT;
    *device = make_handle(CONTEXT_TAG, (uint32_t)index);
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlInit_v2(void) {
    return NVML_SUCCESS;
}
EXPORT nvmlReturn_t nvmlInit(void) {
    return NVML_SUCCESS;
}
EXPORT nvmlReturn_t nvmlShutdown(void) {
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return NVML_SUCCESS;
}

EXPORT const char *nvmlErrorString(nvmlReturn_t result) {
    return result == NVML_SUCCESS ? "Success" : "Not available inside a Mulligan job";
}

EXPORT nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    if (!count)
        return NVML_ERROR_INVALID_ARGUMENT;
    *count = (unsigned)machine_gpu_count();
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    return handle_for((int)index, device);
}

EXPORT nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    char known[96];
    for (int i = 0; uuid && machine_gpu_uuid(i, known); i++)
        if (!strcmp(known, uuid))
            return handle_for(i, device);
    return NVML_ERROR_NOT_FOUND;
}

// PyTorch asserts on this before it lists a GPU's processes for its out-of-memory message. Bus ids
// are known only to a proxy, so the handle answers nothing but that list.
EXPORT nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *pciBusId, nvmlDevice_t *device) {
    if (!pciBusId || !device)
        return NVML_ERROR_INVALID_ARGUMENT;
    *device = make_handle(CONTEXT_TAG, INT_MAX);
    return NVML_SUCCESS;
}

// No process of the job holds GPU memory itself.
EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *infoCount,
                                                         nvmlProcessInfo_v1_t *infos) {
    (void)infos;
    if (!has_tag(device, CONTEXT_TAG) || !infoCount)
        return NVML_ERROR_INVALID_ARGUMENT;
    *infoCount = 0;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    char known[96];
    if (!has_tag(device, CONTEXT_TAG) || !uuid || !machine_gpu_uuid((int)handle_number(device), known))
        return NVML_ERROR_INVALID_ARGUMENT;
    return (unsigned)snprintf(uuid, length, "%s", known) < length ? NVML_SUCCESS
                                                                  : NVML_ERROR_INSUFFICIENT_SIZE;
}

EXPORT nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *cudaDriverVersion) {
    if (!cudaDriverVersion)
        return NVML_ERROR_INVALID_ARGUMENT;
    *cudaDriverVersion = CUDA_VERSION;
    return NVML_SUCCESS;
}
