/* Host functions in stream order. Each runs on a thread of its own, so it holds up only its stream. */
#include "sim.h"

typedef struct {
    cudaHostFn_t function;
    cudaStreamCallback_t callback; /* the older form, if `function` is NULL */
    cudaStream_t stream;
    void *argument;
    pthread_t thread;
    bool started, done;
} Callback;

_Thread_local bool in_callback;

static void *call_back(void *argument) {
    Callback *call = argument;
    in_callback = true;
    if (call->function)
        call->function(call->argument);
    else
        call->callback(call->stream, cudaSuccess, call->argument);
    LOCKED;
    call->done = true;
    wake_scheduler();
    return NULL;
}

static bool run_callback(Work *work, Stream *stream) {
    (void)stream;
    Callback *call = (Callback *)work->data;
    if (!call->started) {
        call->started = true;
        start_thread(&call->thread, call_back, call);
        pthread_detach(call->thread);
    }
    return call->done;
}

static int add_callback(Callback call) {
    Stream *stream = NULL;
    TRY(enter_stream(call.stream, &stream));
    if (!call.function && !call.callback)
        return cudaErrorInvalidValue;
    if (call.callback)
        TRY(capture_refuse_stream(stream));
    bracket_settle(stream);
    Work *work = work_create(run_callback, sizeof call);
    *(Callback *)work->data = call;
    enqueue(stream, work);
    return 0;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    LOCKED;
    return report(add_callback((Callback){.function = function, .stream = stream, .argument = argument}));
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    LOCKED;
    return add_callback((Callback){.function = function, .stream = stream, .argument = argument});
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *argument,
                                  unsigned flags) {
    LOCKED;
    if (flags)
        return report(cudaErrorInvalidValue);
    return report(add_callback((Callback){.callback = callback, .stream = stream, .argument = argument}));
}
