/* The process's view of the machine: its visible devices, their contexts, and the error that ends them. */
#include "costs.h"
#include "sim.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { SHORTEST_CONTEXT_NS = 300000000 };

typedef struct {
    int gpu;
    bool open;
    uint32_t ecc_errors, resets, nic_errors; /* the board's counts when the context was opened */
    int calls_left;                          /* on a flaky GPU */
    size_t limits[8];
} Context;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Context contexts[MAX_GPUS];
static int visible = -1;
static int sticky;
static int driver_error;
static int exclusive; /* calls that keep other threads' calls waiting */
static bool forked;
static uint64_t dice;
static bool launches_block, aborts_on_exception;
static int device_file = -1;
static uint64_t first_context_ns;
_Thread_local int current_device;
static _Thread_local int last_error;

int take_lock(void) {
    return pthread_mutex_lock(&lock);
}

void release_lock(void) {
    pthread_mutex_unlock(&lock);
}

void drop_lock(const int *unused) {
    (void)unused;
    release_lock();
}

void await_on(pthread_cond_t *condition, uint64_t timeout_ns) {
    if (!timeout_ns) {
        pthread_cond_wait(condition, &lock);
        return;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now); /* glibc 2.28 has no pthread_cond_clockwait() */
    uint64_t end = (uint64_t)now.tv_nsec + timeout_ns;
    struct timespec deadline = {now.tv_sec + (time_t)(end / 1000000000), (long)(end % 1000000000)};
    pthread_cond_timedwait(condition, &lock, &deadline);
}

/* Sabotage comes from another process and announces nothing, hence the timeout. */
void await_change(void) {
    await_change_for(100000000);
}

void await_change_for(uint64_t timeout_ns) {
    await_on(&changed, timeout_ns);
}

void announce_change(void) {
    pthread_cond_broadcast(&changed);
}

uint32_t roll(uint32_t sides) {
    return (uint32_t)(mix(dice++) % sides);
}

bool hostile_chance(uint32_t one_in) {
    return machine()->hostile && roll(one_in) == 0;
}

static void after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    forked = true;
    service_forget_all();
    memory_forget();
    budget_forget();
}

static int gpu_named(const char *name, size_t length) {
    for (int gpu = 0; gpu < machine()->gpus; gpu++) {
        unsigned char bytes[16];
        char uuid[UUID_TEXT];
        char index[16];
        gpu_uuid(gpu, bytes, uuid);
        snprintf(index, sizeof index, "%d", gpu);
        if ((length > 4 && !strncmp(name, uuid, length)) ||
            (length == strlen(index) && !strncmp(name, index, length)))
            return gpu;
    }
    return -1;
}

/* As with the vendor's driver, the list ends at its first invalid entry, and a repeat voids it. The driver
   does not find a GPU that has fallen off the bus. */
static void read_visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    visible = 0;
    if (!list) {
        for (int gpu = 0; gpu < MAX_GPUS; gpu++)
            contexts[gpu].gpu = gpu;
        visible = machine()->gpus;
        return;
    }
    for (; list; list = strchr(list, ',')) {
        list += strspn(list, visible ? ", " : " ");
        int gpu = gpu_named(list, strcspn(list, ", "));
        if (gpu < 0 || (machine()->board && suffers(gpu, LOST)))
            return;
        for (int device = 0; device < visible; device++)
            if (contexts[device].gpu == gpu) {
                visible = 0;
                return;
            }
        contexts[visible++].gpu = gpu;
    }
}

static bool is_switched_on(const char *name) {
    const char *value = getenv(name);
    return value && strtol(value, NULL, 10);
}

static void read_switches(void) {
    const char *flags = getenv("CUDA_COREDUMP_GENERATION_FLAGS");
    launches_block = is_switched_on("CUDA_LAUNCH_BLOCKING");
    aborts_on_exception =
        is_switched_on("CUDA_ENABLE_COREDUMP_ON_EXCEPTION") && !(flags && strstr(flags, "skip_abort"));
}

int end_of_launch(Stream *stream) {
    return launches_block && !stream->capture ? await_point(stream_end(stream)) : 0;
}

int find_devices(void) {
    if (forked)
        return cudaErrorInitializationError;
    if (visible < 0) {
        read_visible_devices();
        read_switches();
        pthread_atfork(NULL, NULL, after_fork);
        if (machine()->board) {
            device_file = open_in_folder("nvidia-uvm", O_RDONLY);
            dice = mix(mix(machine()->seed) + machine()->board->processes++);
            driver_error = suffers(0, NO_DRIVER) ? cudaErrorSystemNotReady : 0;
            charge_unlocked(costs()->driver); /* the lock stays held: every other call needs the driver too */
        }
    }
    TRY(driver_error);
    return visible ? 0 : cudaErrorNoDevice;
}

int device_count(void) {
    return visible;
}

int check_device(int device) {
    TRY(find_devices());
    return device >= 0 && device < visible ? 0 : cudaErrorInvalidDevice;
}

int gpu_of(int device) {
    return contexts[device].gpu;
}

bool context_is_open(int device) {
    return contexts[device].open;
}

void raise_sticky(int error) {
    if (aborts_on_exception && (error == cudaErrorAssert || error == cudaErrorIllegalAddress))
        abort();
    if (!sticky) {
        sticky = error;
        wake_scheduler();
        announce_change();
    }
}

int sticky_error(void) {
    for (int device = 0; device < visible && !sticky; device++) {
        const Context *context = &contexts[device];
        const Gpu *gpu = &machine()->board->gpus[context->gpu];
        if (!context->open)
            continue;
        if (gpu->ecc_errors != context->ecc_errors || context->calls_left <= 0)
            raise_sticky(cudaErrorECCUncorrectable);
        else if (gpu->resets != context->resets)
            raise_sticky(cudaErrorLaunchFailure);
    }
    return sticky;
}

void charge_exclusively(double seconds) {
    if (seconds > 0) {
        exclusive++;
        charge(seconds);
        exclusive--;
        announce_change();
    }
}

/* As with the vendor's driver, cuInit opens this file and a context maps it. Others tell a GPU's users so. */
static void map_device_file(void) {
    if (first_context_ns)
        return;
    first_context_ns = now_ns();
    void *page = mmap(NULL, 1, PROT_NONE, MAP_SHARED, device_file, 0);
    if (page != MAP_FAILED)
        madvise(page, 1, MADV_DONTFORK);
}

/* Even where a context is free, no process is done with one sooner than hardware takes to make it. */
__attribute__((destructor)) static void outlast_context(void) {
    uint64_t age = now_ns() - first_context_ns;
    if (first_context_ns && !forked && age < SHORTEST_CONTEXT_NS)
        usleep((SHORTEST_CONTEXT_NS - age) / 1000);
}

static int open_context(Context *context) {
    int index = context->gpu;
    const Gpu *gpu = &machine()->board->gpus[index];
    /* Nothing can hold up a killed process's exit, so its successor waits for its memory to be unpinned. */
    charge_exclusively(costs()->context + (costs()->unpin * (double)budget_take_pins_of_dead(index) / GIB));
    /* The counts come first: a sabotage raises them after it has begun a condition. */
    Context opened = {index, true, gpu->ecc_errors, gpu->resets, gpu->nic_errors, 500 + (int)roll(1000), {0}};
    if (suffers(index, LOST) || suffers(index, NEEDS_RESET) || suffers(index, NO_CONTEXT) ||
        suffers(index, NO_PERMISSION) || suffers(0, NO_DRIVER))
        return cudaErrorDevicesUnavailable;
    *context = opened;
    map_device_file();
    record_environment("context", index);
    return 0;
}

int enter(void) {
    if (in_callback)
        return cudaErrorNotPermitted;
    TRY(check_device(current_device));
    while (exclusive)
        await_change();
    Context *context = &contexts[current_device];
    if (!context->open)
        TRY(open_context(context));
    if (suffers(context->gpu, FLAKY) && context->calls_left > 0)
        context->calls_left--;
    return sticky_error();
}

int enter_and_flush(void) {
    int error = enter();
    flush_device_messages();
    return error;
}

/* The vendor's driver waits for the device with a lock held that other threads' calls need. */
int drain_exclusively(void) {
    exclusive += machine()->hostile;
    int error = await_device(current_device);
    exclusive -= machine()->hostile;
    announce_change();
    return error;
}

int report(int error) {
    if (error && error != cudaErrorNotReady)
        last_error = error;
    return error;
}

cudaError_t cudaPeekAtLastError(void) {
    LOCKED;
    return sticky ? sticky : last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last_error = 0;
    return error;
}

CUresult cuInit(unsigned flags) {
    LOCKED;
    return flags ? CUDA_ERROR_INVALID_VALUE : find_devices();
}

cudaError_t cudaGetDeviceCount(int *count) {
    LOCKED;
    *count = 0;
    RUNTIME_TRY(find_devices());
    *count = visible;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    LOCKED;
    RUNTIME_TRY(find_devices());
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    LOCKED;
    RUNTIME_TRY(check_device(device));
    current_device = device;
    return contexts[device].open ? cudaSuccess : report(enter());
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    LOCKED;
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    LOCKED;
    TRY(check_device(device));
    *flags = 0;
    *active = contexts[device].open;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    LOCKED;
    *context = contexts[current_device].open ? (CUcontext)&contexts[current_device] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    LOCKED;
    for (int device = 0; device < visible; device++)
        if (context == (CUcontext)&contexts[device]) {
            current_device = device;
            return CUDA_SUCCESS;
        }
    return context ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOCKED;
    int before = current_device;
    current_device = device;
    int error = enter();
    current_device = before;
    if (!error)
        *context = (CUcontext)&contexts[device];
    return error;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return (CUresult)cudaGetDevice(device);
}

CUresult cuDeviceGetCount(int *count) {
    return (CUresult)cudaGetDeviceCount(count);
}

/* Limits are kept, and limit nothing. */
static int find_limit(int limit, size_t **value) {
    TRY(enter());
    if ((unsigned)limit >= COUNT(contexts->limits))
        return cudaErrorUnsupportedLimit;
    *value = &contexts[current_device].limits[limit];
    return 0;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    LOCKED;
    size_t *kept = NULL;
    TRY(find_limit(limit, &kept));
    *kept = value;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    LOCKED;
    size_t *kept = NULL;
    TRY(find_limit(limit, &kept));
    *value = *kept ? *kept : MIB;
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceSetLimit(enum cudaLimit limit, size_t value) {
    return report(cuCtxSetLimit((CUlimit)limit, value));
}

cudaError_t cudaDeviceGetLimit(size_t *value, enum cudaLimit limit) {
    return report(cuCtxGetLimit(value, (CUlimit)limit));
}

bool device_is_slow(int device) {
    return suffers(contexts[device].gpu, SLOW);
}

bool nic_has_failed(int device) {
    return machine()->board->gpus[contexts[device].gpu].nic_errors != contexts[device].nic_errors;
}
