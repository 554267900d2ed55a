// Events. One is a place in a stream, so asking about it is a read of shared memory.
#include "shim.h"

typedef struct {
    uint64_t ticket; // 0: never recorded
    uint32_t slot;
    uint32_t next_free;
    uint8_t device;
    bool live, timed;
} event_state;

static const domain_t domain = RUNTIME;
static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;
static event_state events[MG_MAX_EVENTS]; // number 0 is never used
static uint32_t first_free, numbers_used;

static cudaError_t read_event(cudaEvent_t handle, event_state *event) {
    TRY(attach());
    if (!has_tag(handle, EVENT_TAG) || handle_number(handle) >= MG_MAX_EVENTS)
        return cudaErrorInvalidResourceHandle;
    pthread_mutex_lock(&events_lock);
    *event = events[handle_number(handle)];
    pthread_mutex_unlock(&events_lock);
    return event->live ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

static bool has_finished(const event_state *event) {
    return LOAD(attachment.channel->done[event->slot]) >= event->ticket;
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    CHECK(VALID(event && flags < 2 * cudaEventInterprocess));
    CHECK(attach());
    pthread_mutex_lock(&events_lock);
    uint32_t number = first_free ? first_free : ++numbers_used;
    if (number == MG_MAX_EVENTS)
        stop_job("the trainer has more than %d events", MG_MAX_EVENTS - 1);
    first_free = events[number].next_free;
    events[number] = (event_state){
        .device = (uint8_t)use_device(), .live = true, .timed = !(flags & cudaEventDisableTiming)};
    pthread_mutex_unlock(&events_lock);
    *event = make_handle(EVENT_TAG, number);
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, 0);
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
    event_state state;
    CHECK(read_event(event, &state));
    pthread_mutex_lock(&events_lock);
    events[handle_number(event)] = (event_state){.next_free = first_free};
    first_free = handle_number(event);
    pthread_mutex_unlock(&events_lock);
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event_state state;
    uint32_t on;
    CHECK(read_event(event, &state));
    CHECK(find_stream(stream, &on));
    CHECK(stream_device(on) == state.device ? cudaSuccess : cudaErrorInvalidResourceHandle);
    mg_event_record *record = begin_record(MG_OP_event_record, sizeof *record, on, MG_ON_STREAM);
    record->event = handle_number(event);
    record->timed = state.timed;
    uint64_t ticket = end_record(&record->record);
    pthread_mutex_lock(&events_lock);
    events[handle_number(event)].ticket = ticket;
    events[handle_number(event)].slot = stream_slot(on);
    pthread_mutex_unlock(&events_lock);
    return cudaSuccess;
}

// The flags only matter during a capture.
EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    CHECK(VALID(flags <= cudaEventRecordExternal));
    return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    event_state state;
    uint32_t on;
    CHECK(VALID(flags <= cudaEventWaitExternal));
    CHECK(read_event(event, &state));
    CHECK(find_stream(stream, &on));
    if (!state.ticket)
        return cudaSuccess;
    mg_event_wait record = {.event = handle_number(event), .event_device = state.device};
    return runtime_result(log_work(MG_OP_event_wait, on, &record.record, sizeof record));
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
    event_state state;
    CHECK(read_event(event, &state));
    if (!has_finished(&state))
        return cudaErrorNotReady;
    // A deferred error is left for a thread that waits: PyTorch's watchdog only ever polls.
    observe(state.slot, state.ticket);
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    event_state state;
    CHECK(read_event(event, &state));
    return runtime_result(await_work(state.slot, state.ticket));
}

static cudaError_t event_time(cudaEvent_t handle, double *milliseconds) {
    event_state state;
    TRY(read_event(handle, &state));
    if (!state.ticket || !state.timed)
        return cudaErrorInvalidResourceHandle;
    if (!has_finished(&state))
        return cudaErrorNotReady;
    observe(state.slot, state.ticket);
    const mg_event_time *time = &attachment.channel->event_times[handle_number(handle)];
    *milliseconds = time->ticket == state.ticket ? time->milliseconds : attachment.channel->restored_at;
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    double from, to;
    CHECK(VALID(ms));
    CHECK(event_time(start, &from));
    CHECK(event_time(end, &to));
    *ms = (float)(to - from);
    return cudaSuccess;
}
