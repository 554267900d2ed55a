// The current device, the last error, and other answers that need no proxy.
#include <stdio.h>

#include "shim.h"

static const domain_t domain = RUNTIME;
THREAD_LOCAL int current_device;
static THREAD_LOCAL cudaError_t last_error;
static bool in_use[MG_MAX_DEVICES];

int fail(domain_t caller, cudaError_t error) {
    bool invalid = error == cudaErrorInvalidValue || error == cudaErrorInvalidResourceHandle;
    switch (caller) {
    case RUNTIME:
        if (error != cudaErrorNotReady)
            last_error = error;
        return (int)error;
    case DRIVER: // the two share their numbers, except for the launch errors that only the runtime tells
                 // apart
        return error == cudaErrorInvalidConfiguration ? CUDA_ERROR_INVALID_VALUE : (int)error;
    case BLAS:
        if (error == cudaErrorNotSupported)
            return CUBLAS_STATUS_NOT_SUPPORTED;
        return invalid ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_EXECUTION_FAILED;
    default:
        return invalid ? ncclInvalidArgument : ncclUnhandledCudaError;
    }
}

int device_count(void) {
    // CUDA reads CUDA_VISIBLE_DEVICES once. Here that is when the proxy starts.
    static int fixed;
    if (LOAD(fixed))
        return fixed;
    int gpus[MG_MAX_DEVICES];
    int count = visible_gpus(gpus);
    if (attachment.channel)
        STORE(fixed, count);
    return count;
}

int use_device(void) {
    if (!in_use[current_device])
        in_use[current_device] = true;
    return current_device;
}

bool device_in_use(int device) {
    return in_use[device];
}

cudaError_t select_device(int device) {
    if (device < 0 || device >= MG_MAX_DEVICES || (!in_use[device] && device >= device_count()))
        return cudaErrorInvalidDevice;
    current_device = device;
    use_device();
    return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceCount(int *count) {
    CHECK(VALID(count));
    *count = device_count();
    return runtime_result(*count ? cudaSuccess : cudaErrorNoDevice);
}

EXPORT cudaError_t cudaGetDevice(int *device) {
    CHECK(VALID(device));
    *device = current_device;
    return cudaSuccess;
}

EXPORT cudaError_t cudaSetDevice(int device) {
    return runtime_result(select_device(device));
}

EXPORT cudaError_t cudaPeekAtLastError(void) {
    mg_channel *channel = attachment.channel;
    return last_error || !channel ? last_error : (cudaError_t)LOAD(channel->script_error);
}

EXPORT cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

// The version of the interface that the shim stands in for, whatever the proxy has loaded.
EXPORT cudaError_t cudaDriverGetVersion(int *driverVersion) {
    CHECK(VALID(driverVersion));
    *driverVersion = CUDA_VERSION;
    return cudaSuccess;
}

EXPORT cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    return cudaDriverGetVersion(runtimeVersion);
}

EXPORT cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device) {
    struct cudaDeviceProp properties;
    CHECK(VALID(pciBusId && len > 0));
    CHECK(cudaGetDeviceProperties(&properties, device));
    (void)snprintf(pciBusId, (size_t)len, "%04X:%02X:%02X.0", properties.pciDomainID, properties.pciBusID,
                   properties.pciDeviceID);
    return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags) {
    static bool enabled[MG_MAX_DEVICES][MG_MAX_DEVICES];
    int possible = 0;
    CHECK(VALID(!flags));
    CHECK(cudaDeviceCanAccessPeer(&possible, use_device(), peerDevice));
    CHECK(possible ? cudaSuccess : cudaErrorInvalidDevice);
    if (__atomic_exchange_n(&enabled[current_device][peerDevice], true, __ATOMIC_RELAXED))
        return runtime_result(cudaErrorPeerAccessAlreadyEnabled);
    mg_peer_access record = {.peer = (uint64_t)peerDevice};
    return runtime_result(log_note(MG_OP_peer_access, &record.record, sizeof record, NULL));
}

// They only tell an attached profiler when to record, and the trainer has nothing for one to see.
EXPORT cudaError_t cudaProfilerStart(void) {
    return cudaSuccess;
}
EXPORT cudaError_t cudaProfilerStop(void) {
    return cudaSuccess;
}
