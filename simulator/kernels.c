/* Launches. A few kernels are known by name and computed; all others are left to their bracket. */
#include "sim.h"

typedef struct {
    uint64_t address, bytes, first_word, sum_index;
} Piece;

typedef struct {
    uint64_t pieces, sums, count;
} Checksum;

#ifdef __x86_64__
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

FOR_EACH_CPU static uint64_t checksum(const uint32_t *words, size_t count, uint64_t first_word) {
    const uint64_t step = 0x9E3779B97F4A7C15;
    uint64_t position = first_word * step;
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        position += step;
        uint64_t x = words[i] + position;
        x ^= x >> 32;
        x *= 0xD6E8FEB86659FD93;
        sum += x ^ (x >> 32);
    }
    return sum;
}

static int add_piece(int device, uint64_t address, uint64_t sums) {
    const Piece *found = (const Piece *)kernel_bytes(device, address, sizeof *found);
    if (!found)
        return cudaErrorIllegalAddress;
    if (address % 8 || sums % 8 || found->address % 4)
        return cudaErrorMisalignedAddress;
    Piece piece = *found;
    const uint32_t *words = (const uint32_t *)kernel_bytes(device, piece.address, piece.bytes);
    uint64_t *sum = (uint64_t *)kernel_bytes(device, sums + (8 * piece.sum_index), 8);
    if ((!words && piece.bytes) || !sum)
        return cudaErrorIllegalAddress;
    release_lock();
    *sum += checksum(words, piece.bytes / 4, piece.first_word);
    take_lock();
    return 0;
}

static bool run_checksum(Work *work, Stream *stream) {
    const Checksum *call = (const Checksum *)work->data;
    for (uint64_t i = 0; i < call->count; i++) {
        int error = add_piece(stream->device, call->pieces + (i * sizeof(Piece)), call->sums);
        if (error) {
            raise_sticky(error);
            return false;
        }
    }
    return true;
}

static bool run_forever(Work *work, Stream *stream) {
    (void)work, (void)stream;
    return false;
}

static int check_shape(const Function *function, const Launch *how) {
    const unsigned *grid = how->grid;
    const unsigned *block = how->block;
    uint64_t threads = (uint64_t)block[0] * block[1] * block[2];
    if (!threads || threads > MAX_THREADS || block[2] > 64 || !grid[0] || !grid[1] || !grid[2] ||
        grid[0] > INT32_MAX || grid[1] > UINT16_MAX || grid[2] > UINT16_MAX ||
        how->shared > (size_t)function->shared_limit)
        return cudaErrorInvalidValue;
    for (uint32_t i = 0; i < function->parameter_count; i++)
        if (!how->arguments || !how->arguments[i])
            return cudaErrorInvalidValue;
    return 0;
}

static bool launch_bracket(const Function *function, Stream *stream, void **arguments) {
    if (strncmp(function->name, "sim_", 4) != 0 || function->parameter_count != 1)
        return false;
    const char *name = function->name + 4;
    bool closes = !strncmp(name, "close_", 6);
    if (!strcmp(name, "open"))
        bracket_open(stream, *(const uint64_t *)arguments[0]);
    else if (closes || !strcmp(name, "part"))
        bracket_append(stream, arguments[0], function->parameters[0].bytes);
    else
        return false;
    if (closes)
        bracket_close(stream);
    return true;
}

int launch(Function *function, const Launch *how) {
    Stream *stream = stream_find(how->stream);
    if (!function || !stream || function->device != stream->device)
        return cudaErrorInvalidResourceHandle;
    TRY(capture_check(stream));
    TRY(check_shape(function, how));
    if (launch_bracket(function, stream, how->arguments))
        return 0;
    /* The vendor's driver loads a function at its first launch, and waits for the device to do so. */
    if (!function->launched && machine()->hostile)
        TRY(drain_exclusively());
    function->launched = true;

    if (!strcmp(function->name, "mulligan_checksum") && function->parameter_count == 2) {
        Work *work = work_create(run_checksum, sizeof(Checksum));
        *(Checksum *)work->data =
            (Checksum){*(uint64_t *)how->arguments[0], *(uint64_t *)how->arguments[1], how->grid[0]};
        enqueue(stream, work);
    } else if (!strcmp(function->name, "mulligan_spin")) {
        enqueue(stream, work_create(run_forever, 0));
    } else if (!launch_program(function, how, stream)) {
        bracket_note_kernel(stream, function->name);
    }
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    LOCKED;
    TRY(enter());
    if (!config || (config->numAttrs && !config->attrs))
        return CUDA_ERROR_INVALID_VALUE;
    if (extra) {
        complain("cuLaunchKernel: arguments in `extra` are not simulated");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    Launch how = {{config->gridDimX, config->gridDimY, config->gridDimZ},
                  {config->blockDimX, config->blockDimY, config->blockDimZ},
                  config->sharedMemBytes,
                  config->hStream,
                  arguments,
                  config->attrs,
                  config->numAttrs};
    return launch(handle_find(FUNCTION, function), &how);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra) {
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream, NULL, 0};
    return cuLaunchKernelEx(&config, function, arguments, extra);
}
