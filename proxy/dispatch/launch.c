// Launching the kernels that Python has loaded.
#include "internal.h"

typedef struct {
    CUfunction real;
    mg_function settings; // as last applied
    uint32_t count;
    uint16_t offsets[];
} function;

static function *functions[MG_MAX_DEVICES][MG_MAX_KERNELS];

void mg_set_function(uint32_t kernel, int device, void *function_handle, const mg_kernel_layout *layout) {
    function *loaded = must_allocate(sizeof *loaded + layout->count * sizeof *layout->offsets);
    *loaded = (function){function_handle, {kernel, -1, -1, -1}, layout->count};
    memcpy(loaded->offsets, layout->offsets, layout->count * sizeof *layout->offsets);
    free(functions[device][kernel]);
    functions[device][kernel] = loaded;
}

static bool apply(CUfunction real, CUfunction_attribute attribute, int32_t wanted, int32_t *current) {
    if (wanted == *current || wanted < 0)
        return true;
    if (!CALL(DRIVER, cuFuncSetAttribute, real, attribute, wanted))
        return false;
    *current = wanted;
    return true;
}

static outcome prepare(const mg_function *wanted, int device, function **found) {
    function *loaded = *found = functions[device][wanted->kernel];
    if (!loaded) {
        state.kernel = wanted->kernel;
        state.device = device;
        return NO_KERNEL;
    }
    mg_function *has = &loaded->settings;
    bool applied = apply(loaded->real, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, wanted->max_shared,
                         &has->max_shared) &&
                   apply(loaded->real, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, wanted->carveout,
                         &has->carveout) &&
                   apply(loaded->real, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                         wanted->large_clusters, &has->large_clusters);
    return applied ? EXECUTED : FAILED;
}

outcome execute_launch(const mg_launch *launch, cudaStream_t on) {
    function *loaded;
    outcome prepared = prepare(&launch->function, launch->record.device, &loaded);
    if (prepared != EXECUTED)
        return prepared;
    CUlaunchAttribute *attributes = (CUlaunchAttribute *)(launch + 1);
    char *buffer = (char *)(attributes + launch->attributes);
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

outcome serve_occupancy(const mg_occupancy *request) {
    function *loaded;
    if (!mg_use_device(request->record.device))
        return FAILED;
    outcome prepared = prepare(&request->function, request->record.device, &loaded);
    if (prepared != EXECUTED)
        return prepared;
    return CALL(DRIVER, cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *)state.channel->reply,
                loaded->real, request->block, request->shared, request->flags)
               ? EXECUTED
               : FAILED;
}
