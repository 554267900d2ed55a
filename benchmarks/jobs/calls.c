// Times calls into whatever stands for the CUDA runtime in this process, and the least that a queue can cost.
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

typedef struct {
    unsigned x, y, z;
} dim3;
int cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared,
                     void *stream);
int cudaGetDevice(int *device);

enum { ARGUMENT_BYTES = 256, RING_BYTES = 1 << 20 };

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

// Each returns the nanoseconds for one call, or a negative number if a call failed.

// Like PyTorch's elementwise kernels: a count, a functor and a pointer.
double time_launches(const void *function, int count) {
    uint64_t size = 1, functor[(ARGUMENT_BYTES - 16) / 8] = {0}, pointer = 0;
    void *arguments[] = {&size, functor, &pointer};
    int failed = 0;
    double start = now_ns();
    for (int i = 0; i < count; i++, size++)
        failed |= cudaLaunchKernel(function, (dim3){1, 1, 1}, (dim3){32, 1, 1}, arguments, 0, NULL);
    return failed ? -1 : (now_ns() - start) / count;
}

double time_answers(int count) {
    int failed = 0, device;
    double start = now_ns();
    for (int i = 0; i < count; i++)
        failed |= cudaGetDevice(&device);
    return failed ? -1 : (now_ns() - start) / count;
}

char ring[RING_BYTES];
uint64_t ring_tail, payload[ARGUMENT_BYTES / 8];

double time_appends(int count) {
    double start = now_ns();
    for (int i = 0; i < count; i++) {
        memcpy(ring + ring_tail % RING_BYTES, payload, sizeof payload);
        __atomic_store_n(&ring_tail, ring_tail + sizeof payload, __ATOMIC_RELEASE);
    }
    return (now_ns() - start) / count;
}
