// Device variables. Their addresses change with every proxy, and no recovery point saves a module's memory.
// So each has a shadow in the arena, which is what the host sees and what a recovery restores. It is copied
// to the variable before each launch from its module and, unless it is constant, back afterwards.
#include "shim.h"

enum { ALIGNMENT = 256 };

static const domain_t domain = RUNTIME;
// Guards the shadows, and keeps a launch together with its copies.
static pthread_mutex_t variables_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    uint64_t next, end;
} room[MG_MAX_DEVICES];

// The empty objects of C++ libraries, and the tables that cuRAND's header gives every module that includes
// it. Nothing writes these, and copying them around PyTorch's own kernels would cost every step.
bool is_read_only(const char *name, size_t bytes) {
    static const char *const tables[] = {"mrg32k3aM", "precalc_xorwow_", "__cr_lgamma_table"};
    static const char *const namespaces[] = {"4cuda3std", "6thrust", "4cute", "3cub", "7cutlass"};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        if (!strncmp(name, tables[i], strlen(tables[i])))
            return true;
    for (size_t i = 0; bytes <= 1 && i < sizeof namespaces / sizeof *namespaces; i++)
        if (strstr(name, namespaces[i]))
            return true;
    return false;
}

static cudaError_t log_copy(const kernel *variable, uint32_t stream, mg_direction direction) {
    mg_variable_copy record = {.variable = variable->function.kernel,
                               .direction = direction,
                               .shadow = variable->shadows->addresses[stream_device(stream)],
                               .bytes = variable->layout->bytes};
    return log_work(MG_OP_variable_copy, stream, &record.record, sizeof record);
}

static cudaError_t make_shadow(kernel *variable, int device) {
    if (variable->shadows->addresses[device])
        return cudaSuccess;
    uint64_t bytes = ROUND_UP((uint64_t)variable->layout->bytes, ALIGNMENT);
    if (room[device].end - room[device].next < bytes) {
        TRY(allocate_on(device, (void **)&room[device].next, bytes));
        room[device].end = room[device].next + ROUND_UP(bytes, MG_GRANULE);
    }
    variable->shadows->addresses[device] = room[device].next;
    room[device].next += bytes;
    // On a stream of its own, because the script's may be capturing, or waiting for other ranks.
    static uint32_t streams[MG_MAX_DEVICES];
    if (!streams[device])
        streams[device] = private_stream(device);
    TRY(log_copy(variable, streams[device], MG_FROM_INITIAL));
    return await_stream(streams[device]);
}

// A kernel that reached a variable both by name and through its shadow would see two different objects.
static void check_arguments(const kernel *variable, int device, const mg_launch *launch) {
    const uint64_t *end = (const uint64_t *)((const char *)launch + launch->record.size);
    for (const uint64_t *word = (const uint64_t *)(launch + 1); word < end; word++)
        if (*word - variable->shadows->addresses[device] < variable->layout->bytes)
            stop_job("passing the address of the device variable %s to a kernel of the same module is not "
                     "supported: use the variable by name, or keep the data in a tensor",
                     variable->name);
}

static cudaError_t launch_between_copies(kernel *first, uint32_t stream, mg_launch *launch) {
    int device = stream_device(stream);
    for (kernel *each = first; each; each = each->next) {
        if (each->shadows->is_unused)
            continue;
        cudaError_t status = learn_layout(each);
        each->shadows->is_unused = status == cudaErrorSymbolNotFound; // the linker dropped it
        if (each->shadows->is_unused)
            continue;
        TRY(status);
        TRY(make_shadow(each, device));
        // Two launches that overlapped would each copy back over the other's writes.
        if (!each->shadows->is_constant && each->shadows->last_slot != stream_slot(stream))
            TRY(await_work(each->shadows->last_slot, each->shadows->last_ticket));
        if (!each->shadows->is_constant)
            check_arguments(each, device, launch);
        TRY(log_copy(each, stream, MG_TO_VARIABLE));
    }
    TRY(log_work(MG_OP_launch, stream, &launch->record, launch->record.size));
    for (kernel *each = first; each; each = each->next)
        if (!each->shadows->is_constant && each->shadows->addresses[device]) {
            TRY(log_copy(each, stream, MG_FROM_VARIABLE));
            each->shadows->last_slot = stream_slot(stream);
            each->shadows->last_ticket = LOAD(last_work[stream_slot(stream)]);
        }
    return cudaSuccess;
}

cudaError_t launch_with_variables(kernel *first, uint32_t stream, mg_launch *launch) {
    pthread_mutex_lock(&variables_lock);
    cudaError_t status = launch_between_copies(first, stream, launch);
    pthread_mutex_unlock(&variables_lock);
    return status;
}

cudaError_t shadow_of(kernel *variable, uint64_t *address, size_t *bytes) {
    pthread_mutex_lock(&variables_lock);
    cudaError_t status = make_shadow(variable, use_device());
    pthread_mutex_unlock(&variables_lock);
    if (address)
        *address = variable->shadows->addresses[current_device];
    if (bytes)
        *bytes = variable->layout->bytes;
    return status;
}

static cudaError_t find_part(const void *symbol, size_t offset, size_t count, char **part) {
    kernel *variable;
    uint64_t address;
    size_t bytes;
    TRY(find_variable(symbol, &variable));
    TRY(shadow_of(variable, &address, &bytes));
    *part = (char *)address + offset;
    return VALID(offset <= bytes && count <= bytes - offset);
}

EXPORT cudaError_t cudaGetSymbolAddress(void **devPtr, const void *symbol) {
    CHECK(VALID(devPtr));
    return runtime_result(find_part(symbol, 0, 0, (char **)devPtr));
}

EXPORT cudaError_t cudaGetSymbolSize(size_t *size, const void *symbol) {
    kernel *variable;
    CHECK(VALID(size));
    CHECK(find_variable(symbol, &variable));
    *size = variable->layout->bytes;
    return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpyToSymbolAsync(const void *symbol, const void *src, size_t count, size_t offset,
                                           enum cudaMemcpyKind kind, cudaStream_t stream) {
    char *part;
    CHECK(find_part(symbol, offset, count, &part));
    return cudaMemcpyAsync(part, src, count, kind, stream);
}

EXPORT cudaError_t cudaMemcpyFromSymbolAsync(void *dst, const void *symbol, size_t count, size_t offset,
                                             enum cudaMemcpyKind kind, cudaStream_t stream) {
    char *part;
    CHECK(find_part(symbol, offset, count, &part));
    return cudaMemcpyAsync(dst, part, count, kind, stream);
}

EXPORT cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *src, size_t count, size_t offset,
                                      enum cudaMemcpyKind kind) {
    char *part;
    CHECK(find_part(symbol, offset, count, &part));
    return cudaMemcpy(part, src, count, kind);
}

EXPORT cudaError_t cudaMemcpyFromSymbol(void *dst, const void *symbol, size_t count, size_t offset,
                                        enum cudaMemcpyKind kind) {
    char *part;
    CHECK(find_part(symbol, offset, count, &part));
    return cudaMemcpy(dst, part, count, kind);
}
