// cuBLASLt. A descriptor is a list of attributes that stays here, and each call carries its lists by value.
#include "shim.h"

enum { MAX_ATTRIBUTES = 48, MAX_ALGORITHMS = 64, DESCRIPTOR_MAGIC = 0x4D4C5444 };

typedef struct {
    uint32_t magic, count;
    mg_lt_attribute attributes[MAX_ATTRIBUTES];
} descriptor;

static const domain_t domain = BLAS;

static bool is_descriptor(const descriptor *target) {
    return target && target->magic == DESCRIPTOR_MAGIC;
}

static uint32_t index_of(const descriptor *target, uint32_t attribute) {
    uint32_t index = 0;
    while (index < target->count && target->attributes[index].attribute != attribute)
        index++;
    return index;
}

static uint64_t value_of(const descriptor *target, uint32_t attribute) {
    uint32_t index = index_of(target, attribute);
    return index < target->count ? target->attributes[index].value : 0;
}

static cublasStatus_t set(void *handle, uint32_t attribute, const void *value, size_t bytes) {
    descriptor *target = handle;
    CHECK(VALID(is_descriptor(target) && value && bytes && bytes <= sizeof(uint64_t)));
    uint32_t index = index_of(target, attribute);
    CHECK(VALID(index < MAX_ATTRIBUTES));
    target->count += index == target->count;
    target->attributes[index] = (mg_lt_attribute){.bytes = (uint16_t)bytes, .attribute = attribute};
    memcpy(&target->attributes[index].value, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t create(void *handle) {
    CHECK(VALID(handle));
    descriptor *created = malloc(sizeof *created);
    if (!created)
        return CUBLAS_STATUS_ALLOC_FAILED;
    created->magic = DESCRIPTOR_MAGIC;
    created->count = 0;
    *(descriptor **)handle = created;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t destroy(void *handle) {
    CHECK(VALID(!handle || is_descriptor(handle)));
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

// The proxy has one handle of its own for each device, so this one holds nothing.
EXPORT cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
    CHECK(VALID(lightHandle));
    *lightHandle = make_handle(BLAS_TAG, MG_MAX_BLAS_HANDLES);
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
    return has_tag(lightHandle, BLAS_TAG) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

// The proxy relies on a descriptor's creation arguments being its first attributes, in this order.
EXPORT cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                               cublasComputeType_t computeType, cudaDataType_t scaleType) {
    cublasStatus_t status = create((void *)matmulDesc);
    if (status)
        return status;
    set(*matmulDesc, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, &computeType, sizeof computeType);
    return set(*matmulDesc, CUBLASLT_MATMUL_DESC_SCALE_TYPE, &scaleType, sizeof scaleType);
}

EXPORT cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                                 uint64_t rows, uint64_t cols, int64_t ld) {
    cublasStatus_t status = create((void *)matLayout);
    if (status)
        return status;
    set(*matLayout, CUBLASLT_MATRIX_LAYOUT_TYPE, &type, sizeof type);
    set(*matLayout, CUBLASLT_MATRIX_LAYOUT_ROWS, &rows, sizeof rows);
    set(*matLayout, CUBLASLT_MATRIX_LAYOUT_COLS, &cols, sizeof cols);
    return set(*matLayout, CUBLASLT_MATRIX_LAYOUT_LD, &ld, sizeof ld);
}

EXPORT cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
    return create((void *)pref);
}
EXPORT cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
    return destroy(matmulDesc);
}
EXPORT cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
    return destroy(matLayout);
}
EXPORT cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
    return destroy(pref);
}

EXPORT cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                                     cublasLtMatmulDescAttributes_t attr, const void *buf,
                                                     size_t sizeInBytes) {
    return set(matmulDesc, attr, buf, sizeInBytes);
}

EXPORT cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                       cublasLtMatrixLayoutAttribute_t attr, const void *buf,
                                                       size_t sizeInBytes) {
    return set(matLayout, attr, buf, sizeInBytes);
}

EXPORT cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                           cublasLtMatmulPreferenceAttributes_t attr,
                                                           const void *buf, size_t sizeInBytes) {
    return set(pref, attr, buf, sizeInBytes);
}

static cudaError_t count_attributes(const void *const *descriptors, int count, uint32_t *total) {
    for (int i = 0; i < count; i++) {
        TRY(VALID(is_descriptor(descriptors[i])));
        *total += ((const descriptor *)descriptors[i])->count;
    }
    return cudaSuccess;
}

static void write_attributes(const void *const *descriptors, int count, mg_lt_attribute *out) {
    for (int i = 0; i < count; i++) {
        const descriptor *source = descriptors[i];
        for (uint32_t j = 0; j < source->count; j++, out++) {
            *out = source->attributes[j];
            out->descriptor = (uint16_t)i;
        }
    }
}

EXPORT cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount) {
    const void *descriptors[] = {operationDesc, Adesc, Bdesc, Cdesc, Ddesc, preference};
    struct {
        mg_heuristic head;
        mg_lt_attribute attributes[MG_LT_DESCRIPTORS * MAX_ATTRIBUTES];
    } request;
    struct {
        int32_t status, count;
        cublasLtMatmulHeuristicResult_t results[MAX_ALGORITHMS];
    } reply;
    CHECK(VALID(has_tag(lightHandle, BLAS_TAG) && requestedAlgoCount > 0 && heuristicResultsArray &&
                returnAlgoCount));
    request.head =
        (mg_heuristic){.wanted = requestedAlgoCount < MAX_ALGORITHMS ? requestedAlgoCount : MAX_ALGORITHMS};
    CHECK(count_attributes(descriptors, MG_LT_DESCRIPTORS, &request.head.attributes));
    write_attributes(descriptors, MG_LT_DESCRIPTORS, request.attributes);
    // Of an address only the alignment counts, and the cache must not tell two biases apart.
    for (uint32_t i = 0; i < request.head.attributes; i++) {
        uint64_t *value = &request.attributes[i].value;
        if (request.attributes[i].descriptor == MG_LT_OPERATION && on_device((void *)*value))
            *value = attachment.channel->arena + *value % 256;
    }
    CHECK(ask_once(MG_OP_heuristic, use_device(), &request.head.record,
                   sizeof request.head + request.head.attributes * sizeof *request.attributes, &reply,
                   sizeof(uint64_t) + request.head.wanted * sizeof *reply.results));
    *returnAlgoCount = reply.count;
    memcpy(heuristicResultsArray, reply.results, (size_t)reply.count * sizeof *reply.results);
    return (cublasStatus_t)reply.status;
}

static cudaError_t pack_scales(const descriptor *operation, const void *alpha, const void *beta,
                               mg_matmul *call) {
    uint64_t mode = value_of(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE);
    size_t bytes = data_type_bytes((cudaDataType)value_of(operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE));
    TRY(pack_scalar(alpha, bytes, mode != CUBLASLT_POINTER_MODE_HOST, &call->alpha));
    if (mode == CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO)
        return cudaSuccess;
    bool is_device = mode == CUBLASLT_POINTER_MODE_DEVICE || mode == CUBLASLT_POINTER_MODE_DEVICE_VECTOR;
    return pack_scalar(beta, bytes, is_device, &call->beta);
}

EXPORT cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                                     const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc,
                                     const void *B, cublasLtMatrixLayout_t Bdesc, const void *beta,
                                     const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                                     cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                                     void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
    const void *descriptors[] = {computeDesc, Adesc, Bdesc, Cdesc, Ddesc};
    mg_matmul call = {.A = (uint64_t)A,
                      .B = (uint64_t)B,
                      .C = (uint64_t)C,
                      .D = (uint64_t)D,
                      .workspace = (uint64_t)workspace,
                      .workspace_bytes = workspaceSizeInBytes,
                      .has_algo = algo != NULL};
    uint32_t on;
    CHECK(VALID(has_tag(lightHandle, BLAS_TAG)));
    CHECK(attach());
    CHECK(find_stream(stream, &on));
    CHECK(count_attributes(descriptors, MG_LT_PREFERENCE, &call.attributes));
    CHECK(pack_scales(descriptors[0], alpha, beta, &call));
    if (algo)
        memcpy(call.algo, algo, sizeof call.algo);
    size_t bytes = sizeof call + call.attributes * sizeof(mg_lt_attribute);
    mg_matmul *record = begin_record(MG_OP_matmul, bytes, on, MG_ON_STREAM);
    call.record = record->record;
    *record = call;
    write_attributes(descriptors, MG_LT_PREFERENCE, (mg_lt_attribute *)(record + 1));
    end_record(&record->record);
    CHECK(end_launch(on));
    return CUBLAS_STATUS_SUCCESS;
}
