/* What the device says it is: an sm_80 part. */
#include "sim.h"

enum { SIMULATED_VERSION = 13000 };

/* Attributes that are not listed are zero. The driver numbers them as the runtime does. */
static const int attributes[cudaDevAttrMax] = {
    [cudaDevAttrMaxThreadsPerBlock] = MAX_THREADS,
    [cudaDevAttrMaxBlockDimX] = 1024,
    [cudaDevAttrMaxBlockDimY] = 1024,
    [cudaDevAttrMaxBlockDimZ] = 64,
    [cudaDevAttrMaxGridDimX] = INT32_MAX,
    [cudaDevAttrMaxGridDimY] = UINT16_MAX,
    [cudaDevAttrMaxGridDimZ] = UINT16_MAX,
    [cudaDevAttrMaxSharedMemoryPerBlock] = SHARED_DEFAULT,
    [cudaDevAttrTotalConstantMemory] = 65536,
    [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrMaxPitch] = INT32_MAX,
    [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrClockRate] = 1410000,
    [cudaDevAttrTextureAlignment] = 512,
    [cudaDevAttrMultiProcessorCount] = 108,
    [cudaDevAttrCanMapHostMemory] = 1,
    [cudaDevAttrConcurrentKernels] = 1,
    [cudaDevAttrEccEnabled] = 1,
    [cudaDevAttrMemoryClockRate] = 1215000,
    [cudaDevAttrGlobalMemoryBusWidth] = 5120,
    [cudaDevAttrL2CacheSize] = 40 * MIB,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
    [cudaDevAttrAsyncEngineCount] = 3,
    [cudaDevAttrUnifiedAddressing] = 1,
    [cudaDevAttrComputeCapabilityMajor] = 8,
    [cudaDevAttrStreamPrioritiesSupported] = 1,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = SHARED_OPT_IN + 1024,
    [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
    [cudaDevAttrCanUseHostPointerForRegisteredMem] = 1,
    [cudaDevAttrCooperativeLaunch] = 1,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = SHARED_OPT_IN,
    [cudaDevAttrHostRegisterSupported] = 1,
    [cudaDevAttrMemoryPoolsSupported] = 1,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
    [cudaDevAttrMaxBlocksPerMultiprocessor] = 32,
    [CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED] = 1,
    [cudaDevAttrReservedSharedMemoryPerBlock] = 1024,
};

static int get_attribute(int *value, int attribute, int device) {
    TRY(check_device(device));
    if (!value || attribute <= 0 || attribute >= cudaDevAttrMax)
        return cudaErrorInvalidValue;
    *value = attribute == cudaDevAttrPciBusId ? gpu_of(device) + 1 : attributes[attribute];
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    LOCKED;
    return report(get_attribute(value, attribute, device));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    LOCKED;
    return get_attribute(value, attribute, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    LOCKED;
    RUNTIME_TRY(check_device(device));
#define OF(name) attributes[cudaDevAttr##name]
    *properties = (struct cudaDeviceProp){
        .name = GPU_NAME,
        .totalGlobalMem = machine()->memory[gpu_of(device)],
        .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
        .regsPerBlock = OF(MaxRegistersPerBlock),
        .warpSize = OF(WarpSize),
        .memPitch = OF(MaxPitch),
        .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
        .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
        .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
        .totalConstMem = OF(TotalConstantMemory),
        .major = OF(ComputeCapabilityMajor),
        .minor = OF(ComputeCapabilityMinor),
        .textureAlignment = OF(TextureAlignment),
        .multiProcessorCount = OF(MultiProcessorCount),
        .canMapHostMemory = OF(CanMapHostMemory),
        .concurrentKernels = OF(ConcurrentKernels),
        .ECCEnabled = OF(EccEnabled),
        .pciBusID = gpu_of(device) + 1,
        .asyncEngineCount = OF(AsyncEngineCount),
        .unifiedAddressing = OF(UnifiedAddressing),
        .memoryBusWidth = OF(GlobalMemoryBusWidth),
        .l2CacheSize = OF(L2CacheSize),
        .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
        .streamPrioritiesSupported = OF(StreamPrioritiesSupported),
        .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
        .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
        .canUseHostPointerForRegisteredMem = OF(CanUseHostPointerForRegisteredMem),
        .cooperativeLaunch = OF(CooperativeLaunch),
        .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
        .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
        .reservedSharedMemPerBlock = OF(ReservedSharedMemoryPerBlock),
        .memoryPoolsSupported = OF(MemoryPoolsSupported),
        .hostRegisterSupported = OF(HostRegisterSupported),
    };
#undef OF
    char text[UUID_TEXT];
    gpu_uuid(gpu_of(device), (unsigned char *)properties->uuid.bytes, text);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    LOCKED;
    RUNTIME_TRY(check_device(device));
    if (!text || length <= 0)
        return report(cudaErrorInvalidValue);
    snprintf(text, length, "0000:%02X:00.0", gpu_of(device) + 1);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = SIMULATED_VERSION;
    return cudaSuccess;
}

CUresult cuDriverGetVersion(int *version) {
    *version = SIMULATED_VERSION;
    return CUDA_SUCCESS;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = SIMULATED_VERSION;
    return cudaSuccess;
}
