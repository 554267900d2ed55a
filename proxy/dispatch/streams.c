// Real streams and events, made when a record first names them. A new proxy therefore rebuilds only what is
// in use.
#include "internal.h"

static int current_device = -1;

static struct {
    uint32_t described;
    cudaStream_t real;
} streams[MG_MAX_STREAMS];

static struct {
    int device;
    cudaEvent_t real;
} events[MG_MAX_EVENTS];

bool mg_has_context(void) {
    return current_device >= 0;
}

int mg_ordinal(int64_t device) {
    return state.ordinals[device];
}

int answering_ordinal(int64_t device) {
    if (device < 0 || device >= MG_MAX_DEVICES)
        return (int)device; // for the driver to refuse
    return state.ordinals[device] < 0 ? 0 : state.ordinals[device];
}

static bool select_device(int device) {
    if (!CALL(RUNTIME, cudaSetDevice, mg_ordinal(device)))
        return false;
    current_device = device;
    return true;
}

static bool make_context(int device) {
    LOADING;
    if (!select_device(device))
        return false;
    const uint64_t *limits = state.channel->limits[device];
    for (int i = 0; i < MG_LIMITS; i++)
        if (limits[i] && !CALL(RUNTIME, cudaDeviceSetLimit, (enum cudaLimit)i, limits[i] - 1))
            return false;
    return true;
}

bool mg_use_device(int device) {
    if (device == current_device)
        return true;
    state.channel->devices_used |= 1U << device;
    static bool has_context[MG_MAX_DEVICES];
    if (!(has_context[device] ? select_device(device) : make_context(device)))
        return false;
    has_context[device] = true;
    return true;
}

bool set_limit(const mg_set_limit *request) {
    if (!mg_use_device(request->record.device) ||
        !CALL(RUNTIME, cudaDeviceSetLimit, (enum cudaLimit)request->limit, request->value))
        return false;
    state.channel->limits[request->record.device][request->limit] = request->value + 1;
    return true;
}

// Also makes the stream's device the current one.
bool real_stream(uint32_t stream, cudaStream_t *real) {
    uint32_t slot = stream_slot(stream);
    if (!mg_use_device(stream_device(stream)))
        return false;
    if (slot >= MG_FIRST_SERVICE_SLOT && streams[slot].described != stream) {
        if (streams[slot].described && !CALL(RUNTIME, cudaStreamDestroy, streams[slot].real))
            return false;
        streams[slot].described = 0;
        unsigned flags = stream & MG_STREAM_NON_BLOCKING ? cudaStreamNonBlocking : cudaStreamDefault;
        if (!CALL(RUNTIME, cudaStreamCreateWithPriority, &streams[slot].real, flags, stream_priority(stream)))
            return false;
        streams[slot].described = stream;
    }
    *real = streams[slot].real;
    return true;
}

// `device` must be the current one if the event is about to be recorded. NULL stands for an event that
// was last recorded before the recovery point, and so needs no waiting for.
bool real_event(uint32_t number, int device, cudaEvent_t *real) {
    if (events[number].device != device && events[number].real) {
        if (!CALL(RUNTIME, cudaEventDestroy, events[number].real))
            return false;
        events[number].real = NULL;
    }
    events[number].device = device;
    if (!events[number].real && device == current_device &&
        !CALL(RUNTIME, cudaEventCreateWithFlags, &events[number].real, cudaEventDisableTiming))
        return false;
    *real = events[number].real;
    return true;
}

bool mg_borrow_stream(int device, bool service, void **stream) {
    static uint64_t service_ticket;
    uint32_t described = default_stream(device);
    if (service)
        described = (described + MG_FIRST_SERVICE_SLOT) | MG_STREAM_NON_BLOCKING;
    if (!real_stream(described, (cudaStream_t *)stream))
        return false;
    note_work(described, service ? ++service_ticket : state.cursor);
    return true;
}
