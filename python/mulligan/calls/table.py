"""Every vendor call that Mulligan knows. A declared call that is not here is refused by name."""

from mulligan.calls.kinds import Query, Queued, Record, Table

_TYPED = {"S": "4", "D": "8", "C": "8", "Z": "16"}
_SCALED = "gemm_v2 gemmStridedBatched gemmBatched gemv_v2 trsm_v2 trsmBatched axpy_v2 scal_v2"
_DOTS = {"Sdot": "4", "Ddot": "8", "Cdotu": "8", "Cdotc": "8", "Zdotu": "16", "Zdotc": "16"}
_COLLECTIVES = "AllReduce Broadcast Bcast Reduce AlltoAll Gather Scatter"
_ELEMENTS = "count * nccl_type_bytes(datatype)"

QUEUED = [
    Queued("cudaMemsetAsync", bytes="count"),
    Queued("cuMemsetD32Async", bytes="4 * N"),
    *(Queued(f"cublas{t}{name}", scalar=size) for t, size in _TYPED.items() for name in _SCALED.split()),
    *(Queued(f"cublas{t}{name}") for t in _TYPED for name in ("getrfBatched", "copy_v2", "swap_v2")),
    *(Queued(f"cublas{t}{name}Batched", host_info=True) for t in _TYPED for name in ("getrs", "geqrf", "gels")),
    *(Queued(f"cublas{name}_v2", result=size) for name, size in _DOTS.items()),
    Queued("cublasDotEx", result="data_type_bytes(resultType)"),
    Queued("cublasSgemmEx", scalar="4"),
    Queued("cublasGemmEx", scalar="gemm_scalar_bytes(computeType, Ctype)"),
    Queued("cublasGemmBatchedEx", scalar="gemm_scalar_bytes(computeType, Ctype)"),
    Queued("cublasGemmStridedBatchedEx", scalar="gemm_scalar_bytes(computeType, Ctype)"),
    *(Queued(f"nccl{name}", bytes=_ELEMENTS) for name in _COLLECTIVES.split()),
    Queued("ncclAllGather", bytes="send" + _ELEMENTS),
    Queued("ncclReduceScatter", bytes="recv" + _ELEMENTS),
    Queued("ncclSend", bytes=_ELEMENTS, balance=1),
    Queued("ncclRecv", bytes=_ELEMENTS, balance=-1),
]

QUERIES = [
    Query("cudaGetDeviceProperties"),
    Query("cudaDeviceGetAttribute"),
    Query("cuDeviceGetAttribute"),
    Query("cudaDeviceCanAccessPeer"),
    Query("cudaDeviceGetStreamPriorityRange", context=True),
    Query("cudaMemGetInfo", cached=False, context=True),
]

_MATMUL = "u64 A, u64 B, u64 C, u64 D, u64 workspace, u64 workspace_bytes, mg_scalar alpha, mg_scalar beta"
_SHAPE = "u32 grid[3], u32 block[3], u32 shared, u32 attributes"
_ANSWER = "u32 meaning, u32 whole_numbers, u64 hash, double sum, double magnitude"  # filled in on delivery
_PITCHED = "u64 dst, u64 dpitch, u64 src, u64 spitch, u64 width, u64 height"

# What follows a record's struct is given in brackets.
RECORDS = [
    Record("launch", "cudaLaunchKernel", f"mg_function function, {_SHAPE}"),  # [attributes, arguments]
    Record("upload", "cudaMemcpyAsync", "u64 dst, u64 bytes"),  # [the bytes]
    Record("download", "cudaMemcpyAsync", f"u64 pinned_offset, u64 src, u64 bytes, {_ANSWER}"),
    Record("copy", "cudaMemcpyAsync", "u64 dst, u64 src, u64 bytes"),
    Record("copy_2d", "cudaMemcpy2DAsync", _PITCHED),
    Record("matmul", "cublasLtMatmul", f"{_MATMUL}, u64 algo[8], u32 has_algo, u32 attributes"),  # [those]
    Record("group", "ncclGroupEnd"),  # [NCCL records]
    Record("event_record", "cudaEventRecord", "u32 event, u32 timed"),
    Record("event_wait", "cudaStreamWaitEvent", "u32 event, u32 event_device"),
    Record("fence", "cudaStreamSynchronize"),
    Record("observed", "hostSawCompletion", "u64 ticket, u64 slot"),
    Record("release", "release", "u64 address, u64 bytes"),
    Record("allocate", "cudaMalloc", "u64 address, u64 bytes", "python"),
    Record("free", "cudaFree", "u64 address", "python"),
    Record("expose", "exposePinnedMemory", "u64 address, u64 bytes", "python"),
    Record("peer_access", "cudaDeviceEnablePeerAccess", "u64 peer", "python"),
    # Both are followed by [NAME=VALUE strings: the configuration and the environment].
    Record("comm_init", "ncclCommInitRank", "u32 comm, i32 rank, i32 size, u64 name[2]", "python"),
    Record("comm_split", "ncclCommSplit", "u32 comm, u32 parent, i32 color, i32 key", "python"),
    Record("comm_end", "ncclCommDestroy", "u32 comm, u32 aborted", "python"),
    Record("update_begin", "optimizerStepBegin", "u64 step", "python"),
    Record("update_end", "optimizerStepEnd", "u64 step, u64 settings, u64 mapped", "python"),  # [mg_block]
    Record("reserve", "cudaMalloc", "u64 address, u64 bytes", "query"),
    Record("layout", "cuFuncGetParamInfo", "u64 kernel", "query"),
    Record("occupancy", "cuOccupancy", "mg_function function, i32 block, u32 flags, u64 shared", "query"),
    Record("heuristic", "cublasLtMatmulAlgoGetHeuristic", "u32 wanted, u32 attributes", "query"),  # [those]
]

LOCAL = """
    cudaGetDeviceCount cudaGetDevice cudaSetDevice cudaGetLastError cudaPeekAtLastError cudaDriverGetVersion
    cudaRuntimeGetVersion cudaDeviceGetPCIBusId cudaDeviceEnablePeerAccess cudaProfilerStart cudaProfilerStop
    cudaGetDriverEntryPointByVersion cudaDeviceSynchronize
    cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority cudaStreamDestroy
    cudaStreamGetPriority cudaStreamGetFlags cudaStreamQuery cudaStreamSynchronize cudaStreamWaitEvent
    cudaStreamIsCapturing cudaStreamGetCaptureInfo cudaThreadExchangeStreamCaptureMode
    cudaEventCreate cudaEventCreateWithFlags cudaEventDestroy cudaEventRecord cudaEventRecordWithFlags
    cudaEventQuery cudaEventSynchronize cudaEventElapsedTime
    cudaMalloc cudaFree cudaHostAlloc cudaMallocHost cudaFreeHost cudaHostRegister cudaHostUnregister
    cudaPointerGetAttributes cudaMemcpy cudaMemcpyAsync cudaMemcpyPeerAsync cudaMemcpy2DAsync cudaMemset
    cudaLaunchKernel cudaLaunchKernelExC cudaLaunchCooperativeKernel cudaFuncGetAttributes cudaFuncSetAttribute
    cudaOccupancyMaxActiveBlocksPerMultiprocessor cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags

    cuInit cuDriverGetVersion cuDeviceGet cuDeviceGetCount cuGetErrorString cuGetErrorName cuGetProcAddress_v2
    cuCtxGetCurrent cuCtxSetCurrent cuCtxGetDevice cuDevicePrimaryCtxGetState cuDevicePrimaryCtxRetain
    cuModuleLoadData cuModuleLoadDataEx cuModuleUnload cuModuleGetFunction cuFuncGetAttribute
    cuFuncSetAttribute cuFuncSetCacheConfig cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuPointerGetAttribute cuMemGetAddressRange_v2

    cublasCreate_v2 cublasDestroy_v2 cublasSetStream_v2 cublasGetStream_v2 cublasSetWorkspace_v2
    cublasSetMathMode cublasGetMathMode cublasSetPointerMode_v2 cublasGetPointerMode_v2 cublasSetAtomicsMode
    cublasGetAtomicsMode cublasSetSmCountTarget cublasGetSmCountTarget
    cublasLtCreate cublasLtDestroy cublasLtMatmul cublasLtMatmulAlgoGetHeuristic
    cublasLtMatmulDescCreate cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatrixLayoutCreate cublasLtMatrixLayoutDestroy cublasLtMatrixLayoutSetAttribute
    cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute

    ncclGetUniqueId ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable ncclCommSplit
    ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommGetAsyncError ncclCommCount ncclCommUserRank
    ncclCommCuDevice ncclCommRegister ncclCommDeregister ncclGroupStart ncclGroupEnd ncclGetLastError
    ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclMemAlloc ncclMemFree
""".split()

HOST_ONLY = """
    cudaGetErrorString cudaGetErrorName cublasGetStatusName cublasGetStatusString cublasGetProperty
    cublasGetCudartVersion cublasLtGetVersion cublasLtGetCudartVersion cublasLtGetProperty
    cublasLtGetStatusName cublasLtGetStatusString ncclGetVersion ncclGetErrorString
""".split()

PROBES = "cuGetExportTable cuModuleGetLoadingMode cuLogsRegisterCallback cuLogsUnregisterCallback".split()

PROXY_ONLY = """
    cuInit cuGetErrorString cuMemAddressReserve cuMemGetAllocationGranularity cuMemCreate cuMemMap
    cuMemSetAccess cuMemUnmap cuMemRelease cuModuleLoadData cuModuleGetFunction cuFuncGetParamInfo
    cuFuncGetAttribute cuFuncSetAttribute cuLaunchKernelEx cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cudaSetDevice cudaGetLastError cudaGetErrorString cudaStreamCreateWithPriority cudaStreamDestroy
    cudaStreamQuery cudaStreamWaitEvent cudaEventCreateWithFlags cudaEventDestroy cudaEventRecord cudaEventQuery
    cudaEventElapsedTime cudaMemcpyAsync cudaMemcpy2DAsync cudaMalloc cudaHostAlloc cudaHostRegister
    cudaHostUnregister
    cublasCreate_v2 cublasDestroy_v2 cublasSetStream_v2 cublasSetWorkspace_v2 cublasSetMathMode
    cublasSetPointerMode_v2 cublasSetAtomicsMode cublasSetSmCountTarget
    cublasLtCreate cublasLtMatmul cublasLtMatmulAlgoGetHeuristic
    cublasLtMatmulDescCreate cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatrixLayoutCreate cublasLtMatrixLayoutDestroy cublasLtMatrixLayoutSetAttribute
    cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute
    ncclGetVersion ncclGetUniqueId ncclCommInitRankConfig ncclCommFinalize ncclCommDestroy ncclCommAbort
    ncclCommGetAsyncError ncclGetErrorString ncclGroupStart ncclGroupEnd ncclRedOpCreatePreMulSum
    ncclRedOpDestroy
""".split()

# The first pattern that matches gives the reason.
REASONS = {
    r"Ipc": "CUDA IPC cannot share memory that lives in a proxy; send CPU tensors between processes",
    r"Managed|MemPrefetch|MemAdvise": "managed memory cannot cross into the proxy; use ordinary CUDA tensors",
    r"Graph|Capture|UserObject": "CUDA graphs are not forwarded; run the model without capturing it",
    r"MemPool|MallocAsync|FreeAsync": "take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF",
    r"^cuMem(Address|Create|Map|GetAlloc)": "take expandable_segments out of PYTORCH_CUDA_ALLOC_CONF",
    r"^cudnn": "cuDNN is not forwarded; set torch.backends.cudnn.enabled = False",
    r"^cu(fft|solver|sparse|rand)": "this library is not forwarded; compute that operator on the CPU",
    r"^ncclCommInitAll": "start one process for each GPU, as torchrun does",
    r"": "Mulligan does not forward it; run this job without Mulligan",
}

# Nothing in these libraries reaches a device without one of these handles.
UNDECLARED = """
    cudnnCreate cufftCreate cufftPlan1d cufftPlan2d cufftPlan3d cufftPlanMany cusolverDnCreate cusolverSpCreate
    cusparseCreate cusparseLtInit curandCreateGenerator cublasXtCreate cuFileDriverOpen cuFileHandleRegister
    cuFileBufRegister ncclDevCommCreate
""".split()

TABLE = Table(QUEUED, QUERIES, RECORDS, LOCAL, HOST_ONLY, PROBES, PROXY_ONLY, REASONS, UNDECLARED)
