/* Streams and events, as the runtime presents them. */
#include "sim.h"

enum { GREATEST_PRIORITY = -5 };

typedef struct {
    int device;
    bool timed;
    Point point;
    uint64_t time_ns;
} Event;

static Stream legacy_streams[MAX_GPUS];

Stream *stream_find(cudaStream_t handle) {
    if (handle && handle != cudaStreamLegacy)
        return handle_find(STREAM, handle);
    Stream *stream = &legacy_streams[current_device];
    stream->device = current_device;
    stream->legacy = stream->blocking = true;
    return stream;
}

static int enter_stream(cudaStream_t handle, Stream **stream) {
    TRY(enter());
    *stream = stream_find(handle);
    return *stream ? 0 : cudaErrorInvalidResourceHandle;
}

static int enter_event(cudaEvent_t handle, Event **event) {
    TRY(find_devices());
    *event = handle_find(EVENT, handle);
    if (!*event)
        return cudaErrorInvalidResourceHandle;
    /* An event brings its own context: a thread that only polls opens none. */
    int before = current_device;
    current_device = (*event)->device;
    int error = enter();
    current_device = before;
    return error;
}

static int query(Point point) {
    if (reached(point))
        return 0;
    hurry();
    return cudaErrorNotReady;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    LOCKED;
    RUNTIME_TRY(enter());
    if (least)
        *least = 0;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned flags, int priority) {
    LOCKED;
    RUNTIME_TRY(enter());
    if (flags & ~cudaStreamNonBlocking)
        return report(cudaErrorInvalidValue);
    Stream *stream = allocate(sizeof *stream);
    stream->device = current_device;
    stream->blocking = !flags;
    if (priority < 0)
        stream->priority = priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
    *handle = handle_create(STREAM, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *handle) {
    return cudaStreamCreateWithPriority(handle, 0, 0);
}

/* The stream itself stays: its work goes on, and events refer to it. */
cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    LOCKED;
    RUNTIME_TRY(enter());
    if (!handle_find(STREAM, handle))
        return report(cudaErrorInvalidResourceHandle);
    handle_revoke(handle);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority) {
    LOCKED;
    Stream *stream = NULL;
    RUNTIME_TRY(enter_stream(handle, &stream));
    *priority = stream->priority;
    return cudaSuccess;
}

static Point ordered_end(Stream *stream) {
    if (stream->legacy)
        enqueue_wait(stream, (Point){0});
    return stream_end(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    LOCKED;
    Stream *stream = NULL;
    RUNTIME_TRY(enter_stream(handle, &stream));
    return query(stream->first ? stream_end(stream) : ordered_end(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    LOCKED;
    Stream *stream = NULL;
    RUNTIME_TRY(enter_stream(handle, &stream));
    bracket_settle(stream);
    return report(await_point(ordered_end(stream)));
}

cudaError_t cudaDeviceSynchronize(void) {
    LOCKED;
    RUNTIME_TRY(enter());
    bracket_settle(stream_find(NULL));
    return report(await_device(current_device));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned flags) {
    LOCKED;
    Stream *stream = NULL;
    RUNTIME_TRY(enter_stream(handle, &stream));
    const Event *event = handle_find(EVENT, event_handle);
    if (!event)
        return report(cudaErrorInvalidResourceHandle);
    if (flags)
        return report(cudaErrorInvalidValue);
    enqueue_wait(stream, event->point);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned flags) {
    LOCKED;
    RUNTIME_TRY(enter());
    if (flags > 7 || ((flags & cudaEventInterprocess) && !(flags & cudaEventDisableTiming)))
        return report(cudaErrorInvalidValue);
    Event *event = allocate(sizeof *event);
    *event = (Event){.device = current_device, .timed = !(flags & cudaEventDisableTiming)};
    *handle = handle_create(EVENT, event);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *handle) {
    return cudaEventCreateWithFlags(handle, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    LOCKED;
    Event *event = NULL;
    RUNTIME_TRY(enter_event(handle, &event));
    handle_destroy(EVENT, handle);
    return cudaSuccess;
}

static bool stamp_event(Work *work, Stream *stream) {
    Event *event = handle_find(EVENT, *(cudaEvent_t *)work->data);
    if (event && event->point.stream == stream && event->point.count == stream->finished + 1)
        event->time_ns = now_ns();
    return true;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle, unsigned flags) {
    LOCKED;
    Stream *stream = NULL;
    RUNTIME_TRY(enter_stream(stream_handle, &stream));
    Event *event = handle_find(EVENT, handle);
    if (!event || event->device != stream->device)
        return report(cudaErrorInvalidResourceHandle);
    if (flags)
        return report(cudaErrorInvalidValue);
    Work *work = work_create(stamp_event, sizeof(cudaEvent_t));
    *(cudaEvent_t *)work->data = handle;
    enqueue(stream, work);
    event->point = stream_end(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
    return cudaEventRecordWithFlags(handle, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
    LOCKED;
    Event *event = NULL;
    RUNTIME_TRY(enter_event(handle, &event));
    return query(event->point);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    LOCKED;
    Event *event = NULL;
    RUNTIME_TRY(enter_event(handle, &event));
    return report(await_point(event->point));
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start_handle, cudaEvent_t end_handle) {
    LOCKED;
    Event *start = NULL;
    Event *end = NULL;
    RUNTIME_TRY(enter_event(start_handle, &start));
    RUNTIME_TRY(enter_event(end_handle, &end));
    if (!start->timed || !end->timed || !start->point.stream || !end->point.stream)
        return report(cudaErrorInvalidResourceHandle);
    TRY(query(start->point));
    TRY(query(end->point));
    *milliseconds = (float)(int64_t)(end->time_ns - start->time_ns) / 1e6F;
    return cudaSuccess;
}

/* Graphs are not simulated, so no stream is ever capturing. */

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode) {
    (void)handle, (void)mode;
    complain("cudaStreamBeginCapture: CUDA graphs are not simulated");
    return report(cudaErrorNotSupported);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, enum cudaStreamCaptureStatus *status) {
    (void)handle;
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

// NOLINTBEGIN(readability-non-const-parameter): the vendor's prototypes
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    (void)id, (void)graph, (void)dependencies, (void)edges, (void)count;
    return cudaStreamIsCapturing(handle, status);
}
// NOLINTEND(readability-non-const-parameter)

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    static _Thread_local enum cudaStreamCaptureMode current;
    enum cudaStreamCaptureMode before = current;
    current = *mode;
    *mode = before;
    return cudaSuccess;
}
