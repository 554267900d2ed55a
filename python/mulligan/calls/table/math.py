"""cuDNN, cuFFT, cuSOLVER and cuSPARSE. PyTorch draws random numbers in its own kernels, without cuRAND."""

from mulligan.calls.kinds import Ask, ByHand, Create, Describe, MathCall, Record, Setting, Table, Work

_DESCRIPTORS = "Tensor Filter Dropout RNN RNNData CTCLoss SpatialTransformer"
_SCALE = "scale_bytes(xDesc)"
_SEQUENCES = "batch_of(probsDesc)"

_CUDNN: list[MathCall] = [
    Create("cudnnCreate", destroy="cudnnDestroy", set_stream="cudnnSetStream"),
    *(
        Create(f"cudnnCreate{x}Descriptor", destroy=f"cudnnDestroy{x}Descriptor")
        for x in _DESCRIPTORS.split()
    ),
    Create("cudnnBackendCreateDescriptor", destroy="cudnnBackendDestroyDescriptor"),
    *(ByHand(f"cudnnBackend{name}") for name in ("SetAttribute", "GetAttribute", "Finalize", "Execute")),
    Describe("cudnnSetTensorNdDescriptor", {"dimA": "nbDims", "strideA": "nbDims"}),
    Describe("cudnnSetFilterNdDescriptor", {"filterDimA": "nbDims"}),
    Ask(
        "cudnnGetTensorNdDescriptor",
        results={"dataType": "1", "nbDims": "1", "dimA": "nbDimsRequested", "strideA": "nbDimsRequested"},
    ),
    Ask(
        "cudnnGetFilterNdDescriptor",
        results={"dataType": "1", "format": "1", "nbDims": "1", "filterDimA": "nbDimsRequested"},
    ),
    Ask("cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize"),
    Ask("cudnnGetBatchNormalizationBackwardExWorkspaceSize"),
    Ask("cudnnGetBatchNormalizationTrainingExReserveSpaceSize"),
    Work("cudnnBatchNormalizationForwardInference", scalar=_SCALE),
    Work("cudnnBatchNormalizationForwardTrainingEx", scalar=_SCALE),
    Work("cudnnBatchNormalizationBackwardEx", scalar=_SCALE),
    Ask("cudnnDropoutGetStatesSize"),
    ByHand("cudnnSetDropoutDescriptor"),
    Describe("cudnnRestoreDropoutDescriptor"),
    Describe("cudnnSetRNNDescriptor_v8"),
    Describe(
        "cudnnSetRNNDataDescriptor", {"seqLengthArray": "batchSize", "paddingFill": "element_bytes(dataType)"}
    ),
    Ask("cudnnGetRNNWeightSpaceSize"),
    Ask("cudnnGetRNNTempSpaceSizes"),
    ByHand("cudnnGetRNNWeightParams"),
    *(Work(f"cudnnRNN{name}") for name in ("Forward", "BackwardData_v8", "BackwardWeights_v8")),
    *(Describe(f"cudnnSetCTCLossDescriptor{version}") for version in ("Ex", "_v8", "_v9")),
    Ask(
        "cudnnGetCTCLossWorkspaceSize",
        {
            "labels": f"sum_of(labelLengths, {_SEQUENCES})",
            "labelLengths": _SEQUENCES,
            "inputLengths": _SEQUENCES,
        },
    ),
    Work(
        "cudnnCTCLoss",
        {
            "hostLabels": f"sum_of(hostLabelLengths, {_SEQUENCES})",
            "hostLabelLengths": _SEQUENCES,
            "hostInputLengths": _SEQUENCES,
        },
    ),
    Ask("cudnnGetCTCLossWorkspaceSize_v8"),
    Work("cudnnCTCLoss_v8"),
    Describe("cudnnSetSpatialTransformerNdDescriptor", {"dimA": "nbDims"}),
    *(Work(f"cudnnSpatialTfGridGenerator{name}") for name in ("Forward", "Backward")),
    *(Work(f"cudnnSpatialTfSampler{name}", scalar=_SCALE) for name in ("Forward", "Backward")),
]

_CUFFT: list[MathCall] = [
    Create("cufftCreate", destroy="cufftDestroy", set_stream="cufftSetStream"),
    Describe("cufftSetAutoAllocation"),
    Describe("cufftXtMakePlanMany", {"n": "rank", "inembed": "rank", "onembed": "rank"}),
    Setting("cufftSetWorkArea"),
    Work("cufftXtExec"),
]

_SIZED = "geqrf gesvd gesvdj gesvdjBatched gesvdaStridedBatched getrf potrf sytrf"
_REAL, _COMPLEX = "orgqr ormqr syevd syevj syevjBatched", "ungqr unmqr heevd heevj heevjBatched"
_SOLVERS = [
    *(f"{t}{name}" for t in "SDCZ" for name in f"{_SIZED} {_REAL if t in 'SD' else _COMPLEX}".split()),
    *(f"X{name}" for name in ("geev", "geqrf", "potrf", "syevBatched", "syevd", "sytrs")),
]
_HOST_BUFFER = {"bufferOnHost": "workspaceInBytesOnHost"}

_CUSOLVER: list[MathCall] = [
    Create("cusolverDnCreate", destroy="cusolverDnDestroy", set_stream="cusolverDnSetStream"),
    *(
        Create(f"cusolverDnCreate{name}", destroy=f"cusolverDnDestroy{name}")
        for name in ("Params", "GesvdjInfo", "SyevjInfo")
    ),
    *(
        Describe(f"cusolverDnX{method}Set{name}")
        for method in ("gesvdj", "syevj")
        for name in ("MaxSweeps", "SortEig", "Tolerance")
    ),
    *(Ask(f"cusolverDn{name}_bufferSize") for name in _SOLVERS),
    *(Work(f"cusolverDn{name}", scratch=_HOST_BUFFER if name[0] == "X" else {}) for name in _SOLVERS),
    *(
        Work(f"cusolverDn{t}{name}")
        for t in "SDCZ"
        for name in ("getrs", "potrs", "potrfBatched", "potrsBatched")
    ),
    Work("cusolverDnXpotrs"),
]

_COMPUTED = "data_type_bytes(computeType)"

_CUSPARSE: list[MathCall] = [
    Create("cusparseCreate", destroy="cusparseDestroy", set_stream="cusparseSetStream"),
    Setting("cusparseSetPointerMode"),
    *(Create(f"cusparseCreate{name}", destroy="cusparseDestroySpMat") for name in ("Coo", "Csr")),
    *(Create(f"cusparseCreate{x}", destroy=f"cusparseDestroy{x}") for x in ("DnMat", "DnVec", "MatDescr")),
    *(
        Describe(f"cusparse{name}")
        for name in ("CsrSetPointers", "CsrSetStridedBatch", "DnMatSetStridedBatch")
    ),
    *(Describe(f"cusparseSetMat{name}") for name in ("DiagType", "FillMode", "IndexBase", "Type")),
    *(Ask(f"cusparse{name}_bufferSize", scalar=_COMPUTED) for name in ("SpMM", "SpMV", "SDDMM")),
    *(Work(f"cusparse{name}", scalar=_COMPUTED) for name in ("SpMM", "SpMV", "SDDMM", "SDDMM_preprocess")),
    *(Work(f"cusparse{t}bsr{name}", scalar="sizeof *alpha") for t in "SDCZ" for name in ("mm", "mv")),
    *(Ask(f"cusparseX{name}sort_bufferSizeExt") for name in ("coo", "csr")),
    *(Work(f"cusparse{x}") for x in ("Xcoo2csr", "XcoosortByRow", "Xcsrsort", "CreateIdentityPermutation")),
]

RECORDS = [
    Record("math", "", "u32 function, u32 is_checked"),  # [mg_item: calls]
    Record("forget", "destroyDescriptor", "u64 kept_at", "note"),
    Record("math_query", "", "", "query"),  # [mg_item: calls]
    Record("engines", "cudnnBackendGetAttribute", "mg_kept heuristic", "query"),
]

HOST_ONLY = [
    "cudnnGetVersion",
    "cudnnGetMaxDeviceVersion",
    "cudnnGetCudartVersion",
    "cudnnGetProperty",
    "cudnnGetErrorString",
    "cufftGetVersion",
    "cufftGetProperty",
    "cusolverGetVersion",
    "cusolverGetProperty",
    "cusparseGetProperty",
    "cusparseGetErrorName",
    "cusparseGetErrorString",
    "curandGetVersion",
    "curandGetProperty",
]

REASONS = {
    r"^cudnn.*(Convolution|Activation)": "it is cuDNN's older interface; unset TORCH_CUDNN_V8_API_DISABLED",
    r"^cudnn.*Pooling": "cuDNN's pooling is for quantized tensors; pool before quantizing",
    r"^cudnnBackend\w+CudaGraph": "a graph cannot be edited; capture cudnnBackendExecute",
    r"^cusparseLt": "its plans are not forwarded; set SparseSemiStructuredTensor._FORCE_CUTLASS = True",
    r"^cusparse.*(SpGEMM|SpS[VM]|bsrs[vm]2|Bsrs[vm]2|csrgeam2|SpMat(Get|Set))": (
        "sparse solves, sums and sparse-by-sparse products keep state between calls that cannot be replayed; "
        "make one operand dense, or compute on the CPU"
    ),
    r"^curand": "a generator's state cannot be replayed; use torch.Generator, or cuRAND's device functions",
    r"^cuFile": "storage cannot reach memory in a proxy; use torch.save and torch.load",
    r"^cu(dnn|fft|solver|sparse)": "only what PyTorch uses of it is forwarded; use PyTorch's operator",
}

_UNDECLARED = {
    "cuFile": "DriverOpen HandleRegister HandleDeregister BufRegister BufDeregister Read Write "
    "ReadAsync WriteAsync",
    "cusparseLt": "Init DenseDescriptorInit StructuredDescriptorInit MatDescriptorDestroy Matmul "
    "MatmulSearch MatmulAlgGetAttribute MatmulAlgSetAttribute MatmulAlgSelectionInit MatmulDescSetAttribute "
    "MatmulDescriptorInit MatmulGetWorkspace MatmulPlanInit MatmulPlanDestroy SpMMACompress2 "
    "SpMMACompressedSize2",
}
UNDECLARED = [prefix + name for prefix, names in _UNDECLARED.items() for name in names.split()]

TABLE = Table(
    records=RECORDS,
    math=[*_CUDNN, *_CUFFT, *_CUSOLVER, *_CUSPARSE],
    shim_only=["cudnnGetStream"],
    host_only=HOST_ONLY,
    reasons=REASONS,
    undeclared=UNDECLARED,
)
