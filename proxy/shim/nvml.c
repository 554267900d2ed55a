// The NVML stand-in, a library of its own. It counts and names the GPUs itself, and passes questions about
// one to the agent. Every other NVML function is generated, and answers "not supported".
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <errno.h>
#include <nvml.h>
#include <stdio.h>
#include <sys/socket.h>

#include "shim.h"

static nvmlReturn_t handle_for(int index, nvmlDevice_t *device) {
    if (!device || index < 0 || index >= machine_gpu_count())
        return NVML_ERROR_INVALID_ARGUMENT;
    *device = make_handle(CONTEXT_TAG, (uint32_t)index);
    return NVML_SUCCESS;
}

// `python/mulligan/agent/nvml_server.py` is the other end.
static nvmlReturn_t ask_agent(const char *function, const char *gpu, const char *numbers, void *result,
                              size_t bytes) {
    enum { LARGEST_RESULT = 256 };
    unsigned char reply[1 + LARGEST_RESULT];
    char hex[2 * LARGEST_RESULT + 1], question[sizeof hex + 256];
    bytes = bytes < LARGEST_RESULT ? bytes : LARGEST_RESULT;
    if (!result || !bytes)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (size_t i = 0; i < bytes; i++)
        (void)snprintf(hex + 2 * i, 3, "%02x", ((unsigned char *)result)[i]);
    (void)snprintf(question, sizeof question, "%s %.64s %s %s", function, gpu, hex, numbers);
    int connection = connect_to_agent();
    if (connection < 0)
        return NVML_ERROR_UNKNOWN;
    const char *request[] = {"nvml", question, ""};
    for (size_t i = 0; i < 3; i++)
        send_string(connection, request[i]);
    size_t got = 0;
    for (ssize_t part = 1; got <= bytes && (part > 0 || (part < 0 && errno == EINTR));) {
        part = recv(connection, reply + got, 1 + bytes - got, 0);
        got += part > 0 ? (size_t)part : 0;
    }
    close(connection);
    if (got <= bytes)
        return NVML_ERROR_UNKNOWN;
    memcpy(result, reply + 1, bytes);
    return reply[0] == UCHAR_MAX ? NVML_ERROR_UNKNOWN : (nvmlReturn_t)reply[0];
}

// `count` of the two numbers are passed on.
static nvmlReturn_t ask_about(const char *function, nvmlDevice_t device, int count, unsigned first,
                              unsigned second, void *result, size_t bytes) {
    char gpu[16], numbers[32] = "";
    if (!has_tag(device, CONTEXT_TAG))
        return NVML_ERROR_INVALID_ARGUMENT;
    (void)snprintf(gpu, sizeof gpu, "%u", handle_number(device));
    if (count)
        (void)snprintf(numbers, sizeof numbers, count == 1 ? "%u" : "%u %u", first, second);
    return ask_agent(function, gpu, numbers, result, bytes);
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

EXPORT nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *pciBusId, nvmlDevice_t *device) {
    int index = 0;
    if (!pciBusId || !*pciBusId || strchr(pciBusId, ' '))
        return NVML_ERROR_INVALID_ARGUMENT;
    nvmlReturn_t status = ask_agent(__func__, pciBusId, "", &index, sizeof index);
    return status ? status : handle_for(index, device);
}

EXPORT nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    if (!has_tag(device, CONTEXT_TAG) || !index)
        return NVML_ERROR_INVALID_ARGUMENT;
    *index = handle_number(device);
    return NVML_SUCCESS;
}

// No process of the job holds GPU memory itself.
static nvmlReturn_t no_processes(nvmlDevice_t device, unsigned *count) {
    if (!has_tag(device, CONTEXT_TAG) || !count)
        return NVML_ERROR_INVALID_ARGUMENT;
    *count = 0;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *infoCount,
                                                         nvmlProcessInfo_v1_t *infos) {
    (void)infos;
    return no_processes(device, infoCount);
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *infoCount,
                                                            nvmlProcessInfo_t *infos) {
    (void)infos;
    return no_processes(device, infoCount);
}

// PyTorch asks this before it makes memory that other machines can map, and a proxy's cannot be shared.
EXPORT nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *gpuFabricInfo) {
    if (!has_tag(device, CONTEXT_TAG) || !gpuFabricInfo)
        return NVML_ERROR_INVALID_ARGUMENT;
    gpuFabricInfo->state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    return ask_about(__func__, device, 0, 0, 0, name, length);
}

EXPORT nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    return ask_agent(__func__, "-", "", version, length);
}

EXPORT nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t errorType,
                                                nvmlEccCounterType_t counterType,
                                                unsigned long long *eccCounts) {
    return ask_about(__func__, device, 2, errorType, counterType, eccCounts, sizeof *eccCounts);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define GETTER(name, type)                                                                                   \
    EXPORT nvmlReturn_t name(nvmlDevice_t device, type *result) {                                            \
        return ask_about(#name, device, 0, 0, 0, result, sizeof *result);                                    \
    }
#define GETTER_BY(name, selector, type)                                                                      \
    EXPORT nvmlReturn_t name(nvmlDevice_t device, selector which, type *result) {                            \
        return ask_about(#name, device, 1, which, 0, result, sizeof *result);                                \
    }
// NOLINTEND(bugprone-macro-parentheses)

GETTER(nvmlDeviceGetMemoryInfo, nvmlMemory_t)
GETTER(nvmlDeviceGetMemoryInfo_v2, nvmlMemory_v2_t)
GETTER(nvmlDeviceGetUtilizationRates, nvmlUtilization_t)
GETTER(nvmlDeviceGetPowerUsage, unsigned)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned)
GETTER(nvmlDeviceGetPowerManagementLimit, unsigned)
GETTER(nvmlDeviceGetTotalEnergyConsumption, unsigned long long)
GETTER(nvmlDeviceGetFanSpeed, unsigned)
GETTER(nvmlDeviceGetPerformanceState, nvmlPstates_t)
GETTER(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long)
GETTER(nvmlDeviceGetPciInfo_v3, nvmlPciInfo_t)
GETTER(nvmlDeviceGetMinorNumber, unsigned)
GETTER(nvmlDeviceGetNumGpuCores, unsigned)
GETTER(nvmlDeviceGetArchitecture, nvmlDeviceArchitecture_t)
GETTER(nvmlDeviceGetTemperatureV, nvmlTemperature_t)
GETTER_BY(nvmlDeviceGetTemperature, nvmlTemperatureSensors_t, unsigned)
GETTER_BY(nvmlDeviceGetClockInfo, nvmlClockType_t, unsigned)
GETTER_BY(nvmlDeviceGetMaxClockInfo, nvmlClockType_t, unsigned)
GETTER_BY(nvmlDeviceGetPcieThroughput, nvmlPcieUtilCounter_t, unsigned)
GETTER_BY(nvmlDeviceGetNvLinkState, unsigned, nvmlEnableState_t)
GETTER_BY(nvmlDeviceGetNvLinkRemoteDeviceType, unsigned, nvmlIntNvLinkDeviceType_t)
GETTER_BY(nvmlDeviceGetNvLinkRemotePciInfo_v2, unsigned, nvmlPciInfo_t)

EXPORT nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    char known[96];
    if (!has_tag(device, CONTEXT_TAG) || !uuid || !machine_gpu_uuid((int)handle_number(device), known))
        return NVML_ERROR_INVALID_ARGUMENT;
    return (unsigned)snprintf(uuid, length, "%s", known) < length ? NVML_SUCCESS
                                                                  : NVML_ERROR_INSUFFICIENT_SIZE;
}

EXPORT nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *cudaDriverVersion) {
    return ask_agent(__func__, "-", "", cudaDriverVersion, sizeof *cudaDriverVersion);
}
