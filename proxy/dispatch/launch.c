// The kernels and variables that Python has loaded, and questions about launching them.
#include "internal.h"

typedef struct {
    CUfunction real;
    uint64_t address, initial_copy; // of a variable
    mg_function settings;           // as last applied
    uint32_t count, bytes;          // of its arguments
    uint16_t offsets[];
} function;

static function *functions[MG_MAX_DEVICES][MG_MAX_KERNELS];

void mg_set_function(uint32_t kernel, int device, void *function_handle, const mg_kernel_layout *layout) {
    function *loaded = must_allocate(sizeof *loaded + layout->count * sizeof *layout->offsets);
    *loaded = (function){.real = function_handle,
                         .settings = {kernel, -1, -1, -1},
                         .count = layout->count,
                         .bytes = layout->bytes};
    memcpy(loaded->offsets, layout->offsets, layout->count * sizeof *layout->offsets);
    free(functions[device][kernel]);
    functions[device][kernel] = loaded;
}

void mg_set_variable(uint32_t variable, int device, uint64_t address, uint64_t initial_copy) {
    function *loaded = functions[device][variable] = must_allocate(sizeof *loaded);
    *loaded = (function){.address = address, .initial_copy = initial_copy};
}

static bool apply(CUfunction real, CUfunction_attribute attribute, int32_t wanted, int32_t *current) {
    if (wanted == *current || wanted < 0)
        return true;
    if (!CALL(DRIVER, cuFuncSetAttribute, real, attribute, wanted))
        return false;
    *current = wanted;
    return true;
}

static outcome damaged(const char *flaw) {
    note_damage(state.cursor, flaw);
    return FAILED;
}

static outcome prepare(const mg_function *wanted, int device, bool is_variable, function **found) {
    function *loaded = *found = functions[device][wanted->kernel];
    if (!loaded) {
        state.kernel = wanted->kernel;
        state.device = device;
        return NO_KERNEL;
    }
    if (is_variable != !loaded->real)
        return damaged("a record takes a kernel for a variable, or a variable for a kernel");
    mg_function *has = &loaded->settings;
    bool applied = apply(loaded->real, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, wanted->max_shared,
                         &has->max_shared) &&
                   apply(loaded->real, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, wanted->carveout,
                         &has->carveout) &&
                   apply(loaded->real, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                         wanted->large_clusters, &has->large_clusters);
    return applied ? EXECUTED : FAILED;
}

bool lacks_kernel(const mg_launch *launch) {
    state.kernel = launch->function.kernel;
    state.device = launch->record.device;
    return !functions[state.device][state.kernel];
}

outcome execute_launch(const mg_launch *launch, cudaStream_t on) {
    function *loaded;
    outcome prepared = prepare(&launch->function, launch->record.device, false, &loaded);
    if (prepared != EXECUTED)
        return prepared;
    CUlaunchAttribute *attributes = (CUlaunchAttribute *)(launch + 1);
    char *buffer = (char *)(attributes + launch->attributes);
    if (launch->record.size != ROUND_UP((size_t)(buffer - (const char *)launch) + loaded->bytes, 8))
        return damaged("a launch does not have its kernel's arguments");
    void *arguments[MG_MAX_PARAMETERS];
    for (uint32_t i = 0; i < loaded->count; i++)
        arguments[i] = buffer + loaded->offsets[i];
    CUlaunchConfig config = {launch->grid[0],
                             launch->grid[1],
                             launch->grid[2],
                             launch->block[0],
                             launch->block[1],
                             launch->block[2],
                             launch->shared,
                             on,
                             launch->attributes ? attributes : NULL,
                             launch->attributes};
    return CALL(DRIVER, cuLaunchKernelEx, &config, loaded->real, arguments, NULL) ? EXECUTED : FAILED;
}

outcome copy_variable(const mg_variable_copy *call, cudaStream_t on) {
    function *loaded;
    outcome prepared =
        prepare(&(mg_function){call->variable, -1, -1, -1}, call->record.device, true, &loaded);
    if (prepared != EXECUTED)
        return prepared;
    uint64_t own = call->direction == MG_FROM_INITIAL ? loaded->initial_copy : loaded->address;
    bool inwards = call->direction == MG_TO_VARIABLE;
    return CALL(RUNTIME, cudaMemcpyAsync, (void *)(inwards ? own : call->shadow),
                (void *)(inwards ? call->shadow : own), call->bytes, cudaMemcpyDeviceToDevice, on)
               ? EXECUTED
               : FAILED;
}

static bool count_clusters(const mg_occupancy *request, CUfunction real) {
    const uint32_t *size = request->cluster;
    CUlaunchAttribute shape = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                               .value.clusterDim = {size[0], size[1], size[2]}};
    CUlaunchConfig config = {size[0] ? size[0] : 1,
                             size[1] ? size[1] : 1,
                             size[2] ? size[2] : 1,
                             (unsigned)request->block,
                             1,
                             1,
                             (unsigned)request->shared,
                             NULL,
                             &shape,
                             size[0] != 0};
    return CALL(DRIVER, cuOccupancyMaxActiveClusters, (int *)state.channel->reply, real, &config);
}

bool serve_tensor_map(const mg_tensor_map *r) {
    CUtensorMap map = {0};
    const uint32_t *modes = r->modes;
    bool encoded =
        mg_use_device(r->record.device) &&
        (r->im2col ? CALL(DRIVER, cuTensorMapEncodeIm2col, &map, modes[0], r->rank, (void *)r->address,
                          r->sizes, r->strides, r->lower, r->upper, r->box[0], r->box[1], r->steps, modes[1],
                          modes[2], modes[3], modes[4])
                   : CALL(DRIVER, cuTensorMapEncodeTiled, &map, modes[0], r->rank, (void *)r->address,
                          r->sizes, r->strides, r->box, r->steps, modes[1], modes[2], modes[3], modes[4]));
    memcpy(state.channel->reply, &map, sizeof map);
    return encoded;
}

outcome serve_occupancy(const mg_occupancy *request) {
    function *loaded;
    if (!mg_use_device(request->record.device))
        return FAILED;
    outcome prepared = prepare(&request->function, request->record.device, false, &loaded);
    if (prepared != EXECUTED)
        return prepared;
    if (request->of_clusters)
        return count_clusters(request, loaded->real) ? EXECUTED : FAILED;
    return CALL(DRIVER, cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *)state.channel->reply,
                loaded->real, request->block, request->shared, request->flags)
               ? EXECUTED
               : FAILED;
}
