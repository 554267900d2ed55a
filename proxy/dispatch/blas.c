// cuBLAS and cuBLASLt calls, each of which carries its own handle state and descriptors.
#include "internal.h"

typedef struct {
    cublasHandle_t real;
    int device;
    cudaStream_t stream;
    mg_blas state;
} handle_state;

typedef struct {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[MG_LT_DESCRIPTORS];
    cublasLtMatmulPreference_t preference;
} descriptors;

static handle_state handles[MG_MAX_BLAS_HANDLES];
static struct {
    bool is_warm;
    cublasHandle_t unused; // destroying one waits for the device, so the next that is needed is this
} first_handles[MG_MAX_DEVICES];
static cublasLtHandle_t light_handles[MG_MAX_DEVICES];

const void *unpack_scalar(const mg_scalar *scalar, scalar_space *space) {
    return scalar->device_pointer ? (void *)scalar->device_pointer
                                  : memcpy(space->value, scalar->value, sizeof space->value);
}

// The stream comes first, because setting it resets the workspace.
static bool apply_state(handle_state *has, const mg_blas *wanted, cudaStream_t on) {
    cublasHandle_t real = has->real;
    const mg_blas *old = &has->state;
    return CALL(BLAS, cublasSetStream_v2, real, on) &&
           (!wanted->has_workspace ||
            CALL(BLAS, cublasSetWorkspace_v2, real, (void *)wanted->workspace, wanted->workspace_bytes)) &&
           (wanted->math_mode == old->math_mode || CALL(BLAS, cublasSetMathMode, real, wanted->math_mode)) &&
           (wanted->pointer_mode == old->pointer_mode ||
            CALL(BLAS, cublasSetPointerMode_v2, real, wanted->pointer_mode)) &&
           (wanted->atomics_mode == old->atomics_mode ||
            CALL(BLAS, cublasSetAtomicsMode, real, wanted->atomics_mode)) &&
           (wanted->sm_count == old->sm_count || CALL(BLAS, cublasSetSmCountTarget, real, wanted->sm_count));
}

bool blas_handle(const mg_blas *wanted, cudaStream_t on, cublasHandle_t *handle) {
    handle_state *has = &handles[wanted->handle];
    int device = record_at(state.cursor)->device;
    if (has->real && has->device != device) {
        if (!CALL(BLAS, cublasDestroy_v2, has->real))
            return false;
        has->real = NULL;
    }
    if (!has->real) {
        LOADING;
        *has = (handle_state){first_handles[device].unused, .device = device, .state.handle = wanted->handle};
        first_handles[device].unused = NULL;
        first_handles[device].is_warm = true;
        if (!has->real && !CALL(BLAS, cublasCreate_v2, &has->real))
            return false;
    }
    *handle = has->real;
    if (has->stream == on && !memcmp(&has->state, wanted, sizeof *wanted))
        return true;
    if (!apply_state(has, wanted, on)) {
        has->device = -1; // half applied: start afresh next time
        return false;
    }
    has->state = *wanted;
    has->stream = on;
    return true;
}

// A descriptor's creation arguments are its first attributes. Returns how many entries it took, or 0.
static uint32_t apply_attribute(descriptors *built, const mg_lt_attribute *entry) {
    const void *value = &entry->value;
    if (entry->descriptor == MG_LT_PREFERENCE)
        return CALL(BLAS, cublasLtMatmulPreferenceSetAttribute, built->preference, entry->attribute, value,
                    entry->bytes);
    if (entry->descriptor == MG_LT_OPERATION) {
        if (built->operation)
            return CALL(BLAS, cublasLtMatmulDescSetAttribute, built->operation, entry->attribute, value,
                        entry->bytes);
        return 2 * CALL(BLAS, cublasLtMatmulDescCreate, &built->operation, entry[0].value, entry[1].value);
    }
    cublasLtMatrixLayout_t *layout = &built->layouts[entry->descriptor];
    if (*layout)
        return CALL(BLAS, cublasLtMatrixLayoutSetAttribute, *layout, entry->attribute, value, entry->bytes);
    return 4 * CALL(BLAS, cublasLtMatrixLayoutCreate, layout, entry[0].value, entry[1].value, entry[2].value,
                    (int64_t)entry[3].value);
}

static bool build(descriptors *built, int device, const mg_lt_attribute *entries, uint32_t count) {
    if (!light_handles[device]) {
        LOADING;
        if (!CALL(BLAS, cublasLtCreate, &light_handles[device]))
            return false;
    }
    for (uint32_t i = 0, taken; i < count; i += taken) {
        taken = apply_attribute(built, &entries[i]);
        if (!taken)
            return false;
    }
    return true;
}

void warm_up_blas(const mg_record *record) {
    int device = record->device;
    if (record->op == MG_OP_matmul) {
        (void)(mg_use_device(device) && build(NULL, device, NULL, 0));
    } else if (!first_handles[device].is_warm && mg_use_device(device)) {
        LOADING;
        first_handles[device].is_warm = true;
        if (!CALL(BLAS, cublasCreate_v2, &first_handles[device].unused))
            first_handles[device].unused = NULL;
    }
}

static void discard(const descriptors *built) {
    if (built->operation)
        vendor.cublasLtMatmulDescDestroy(built->operation);
    if (built->preference)
        vendor.cublasLtMatmulPreferenceDestroy(built->preference);
    for (int i = MG_LT_A; i <= MG_LT_D; i++)
        if (built->layouts[i])
            vendor.cublasLtMatrixLayoutDestroy(built->layouts[i]);
}

bool execute_matmul(const mg_matmul *call, cudaStream_t on) {
    descriptors built = {0};
    scalar_space alpha, beta;
    const cublasLtMatrixLayout_t *layouts = built.layouts;
    bool done = build(&built, call->record.device, (const mg_lt_attribute *)(call + 1), call->attributes) &&
                CALL(BLAS, cublasLtMatmul, light_handles[call->record.device], built.operation,
                     unpack_scalar(&call->alpha, &alpha), (void *)call->A, layouts[MG_LT_A], (void *)call->B,
                     layouts[MG_LT_B], unpack_scalar(&call->beta, &beta), (void *)call->C, layouts[MG_LT_C],
                     (void *)call->D, layouts[MG_LT_D], call->has_algo ? (const void *)call->algo : NULL,
                     (void *)call->workspace, call->workspace_bytes, on);
    discard(&built);
    return done;
}

size_t mg_serve_heuristic(const mg_heuristic *request) {
    struct {
        int32_t status, count;
        cublasLtMatmulHeuristicResult_t results[];
    } *reply = (void *)state.channel->reply;
    descriptors built = {0};
    const cublasLtMatrixLayout_t *layouts = built.layouts;
    int device = request->record.device;
    reply->status = reply->count = 0;
    bool done = mg_use_device(device) && CALL(BLAS, cublasLtMatmulPreferenceCreate, &built.preference) &&
                build(&built, device, (const mg_lt_attribute *)(request + 1), request->attributes) &&
                CALL(BLAS, cublasLtMatmulAlgoGetHeuristic, light_handles[device], built.operation,
                     layouts[MG_LT_A], layouts[MG_LT_B], layouts[MG_LT_C], layouts[MG_LT_D], built.preference,
                     (int)request->wanted, reply->results, &reply->count);
    discard(&built);
    if (done)
        return sizeof *reply + (size_t)reply->count * sizeof *reply->results;
    // PyTorch takes another path on "not supported", so it needs the very status.
    if (state.error.domain != MG_BLAS ||
        (state.error.code != CUBLAS_STATUS_NOT_SUPPORTED && state.error.code != CUBLAS_STATUS_INVALID_VALUE))
        return 0;
    reply->status = state.error.code;
    reply->count = 0;
    return sizeof *reply;
}
