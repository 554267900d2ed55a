/* Modules and their functions. Of an image only the kernels' names and parameter layouts are kept. */
#include "sim.h"

#include <elf.h>

enum { FATBIN_PTX = 1, FATBIN_ELF = 2, ARCHITECTURE = 80 };
#define FATBIN_MAGIC 0xBA55ED50U

typedef struct {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
} Fatbin;

typedef struct {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t bytes;
    uint32_t compressed_bytes, reserved, code_version, architecture;
    uint32_t name_offset, name_bytes;
    uint64_t flags, reserved_too, plain_bytes;
} FatbinEntry;

/* What `python/mulligan_sim/layouts.py` is asked; the code follows. */
typedef struct {
    uint64_t bytes, flags, plain_bytes;
} Question;

typedef struct {
    int device;
    char *layouts; /* "\nNAME OFFSET BYTES OFFSET BYTES ..." for each kernel */
    Function *functions;
} Module;

static const FatbinEntry *best_entry(const Fatbin *fatbin) {
    const FatbinEntry *best = NULL;
    const char *at = (const char *)fatbin + fatbin->header_bytes;
    for (const char *end = at + fatbin->bytes; at < end;) {
        const FatbinEntry *entry = (const FatbinEntry *)at;
        if (entry->kind == FATBIN_ELF && entry->architecture == ARCHITECTURE)
            return entry;
        if (entry->kind == FATBIN_PTX && entry->architecture <= ARCHITECTURE)
            best = entry;
        if (!entry->header_bytes)
            break;
        at += entry->header_bytes + entry->bytes;
    }
    return best;
}

static const void *find_code(const void *image, Question *question) {
    const uint32_t magic = FATBIN_MAGIC;
    if (!strncmp(image, (const char *)&magic, sizeof magic)) {
        const FatbinEntry *entry = best_entry(image);
        if (!entry)
            return NULL;
        *question = (Question){entry->compressed_bytes ? entry->compressed_bytes : entry->bytes, entry->flags,
                               entry->plain_bytes};
        return (const char *)entry + entry->header_bytes;
    }
    if (!strncmp(image, ELFMAG, SELFMAG)) {
        const Elf64_Ehdr *elf = image;
        question->bytes = elf->e_shoff + ((uint64_t)elf->e_shnum * elf->e_shentsize);
    } else {
        question->bytes = strlen(image);
    }
    return image;
}

/* Called without the lock. */
static int ask_layouts(const void *image, char **layouts) {
    Question question = {0};
    const void *code = find_code(image, &question);
    if (!code)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    int service = service_connect(machine()->name, "layouts");
    uint64_t bytes = 0;
    int error = CUDA_ERROR_UNKNOWN;
    if (service_send(service, &question, sizeof question) && service_send(service, code, question.bytes) &&
        service_receive(service, &bytes, sizeof bytes)) {
        *layouts = allocate(bytes + 1);
        if (service_receive(service, *layouts, bytes))
            error = bytes ? 0 : CUDA_ERROR_INVALID_IMAGE;
        if (error)
            free(*layouts);
    }
    service_close(service);
    return error;
}

int module_load(CUmodule *handle, const void *image) {
    if (!handle || !image)
        return CUDA_ERROR_INVALID_VALUE;
    char *layouts = NULL;
    release_lock();
    int error = ask_layouts(image, &layouts);
    take_lock();
    TRY(error);
    Module *module = allocate(sizeof *module);
    *module = (Module){.device = current_device, .layouts = layouts};
    *handle = handle_create(MODULE, module);
    return 0;
}

static char *find_layout(char *layouts, const char *name) {
    size_t length = strlen(name);
    for (char *line = strchr(layouts, '\n'); line; line = strchr(line + 1, '\n'))
        if (length && !strncmp(line + 1, name, length) && strchr(" \n", line[1 + length]))
            return line + 1 + length;
    return NULL;
}

int module_function(CUfunction *handle, CUmodule module_handle, const char *name) {
    Module *module = handle_find(MODULE, module_handle);
    if (!module)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!handle || !name)
        return CUDA_ERROR_INVALID_VALUE;
    for (const Function *known = module->functions; known; known = known->next)
        if (!strcmp(known->name, name)) {
            *handle = known->handle;
            return 0;
        }
    char *layout = find_layout(module->layouts, name);
    if (!layout)
        return CUDA_ERROR_NOT_FOUND;
    Function *function = allocate(sizeof *function);
    *function = (Function){.next = module->functions,
                           .name = strdup(name),
                           .device = module->device,
                           .shared_limit = SHARED_DEFAULT,
                           .carveout = -1};
    while (*layout == ' ') {
        function->parameters =
            resize(function->parameters, (function->parameter_count + 1) * sizeof(Parameter));
        Parameter *parameter = &function->parameters[function->parameter_count++];
        parameter->offset = (uint32_t)strtoul(layout, &layout, 10);
        parameter->bytes = (uint32_t)strtoul(layout, &layout, 10);
    }
    module->functions = function;
    *handle = function->handle = handle_create(FUNCTION, function);
    return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    LOCKED;
    TRY(enter());
    return module_load(module, image);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    LOCKED;
    TRY(enter());
    return module_function(function, module, name);
}

static int enter_function(CUfunction handle, Function **function) {
    TRY(enter());
    *function = handle_find(FUNCTION, handle);
    return *function ? 0 : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t *offset, size_t *bytes) {
    LOCKED;
    Function *function = NULL;
    TRY(enter_function(handle, &function));
    if (index >= function->parameter_count || !offset)
        return CUDA_ERROR_INVALID_VALUE;
    *offset = function->parameters[index].offset;
    if (bytes)
        *bytes = function->parameters[index].bytes;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    LOCKED;
    Function *function = NULL;
    TRY(enter_function(handle, &function));
    if ((unsigned)attribute >= CU_FUNC_ATTRIBUTE_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    const int values[CU_FUNC_ATTRIBUTE_MAX] = {
        [CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MAX_THREADS,
        [CU_FUNC_ATTRIBUTE_NUM_REGS] = REGISTERS,
        [CU_FUNC_ATTRIBUTE_PTX_VERSION] = ARCHITECTURE,
        [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = ARCHITECTURE,
        [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = function->shared_limit,
        [CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = function->carveout,
    };
    *value = values[attribute];
    return CUDA_SUCCESS;
}

int function_set(Function *function, int attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0 && value <= SHARED_OPT_IN)
        function->shared_limit = value;
    else if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 && value <= 100)
        function->carveout = value;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return 0;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    LOCKED;
    Function *function = NULL;
    TRY(enter_function(handle, &function));
    return function_set(function, attribute, value);
}

int function_occupancy(const Function *function, int *blocks, int threads, size_t shared) {
    if (threads <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    int by_threads = 2048 / (threads < 64 ? 64 : threads);
    int by_shared = (int)((SHARED_OPT_IN + 1024) / (shared + 1024));
    *blocks = by_threads < by_shared ? by_threads : by_shared;
    if (threads > MAX_THREADS || shared > (size_t)function->shared_limit)
        *blocks = 0;
    return 0;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction handle, int threads,
                                                              size_t shared, unsigned flags) {
    LOCKED;
    Function *function = NULL;
    TRY(enter_function(handle, &function));
    return flags > 1 ? CUDA_ERROR_INVALID_VALUE : function_occupancy(function, blocks, threads, shared);
}
