// Stream capture. Work for a capturing stream goes into its graph, and the proxy hears nothing of it.
#include "graphs.h"

enum { MAX_LANES = 64 };

// A point in a capture, as the number of each lane's nodes that come before it.
typedef struct {
    uint32_t nodes[MAX_LANES];
} progress;

typedef struct {
    uint32_t member;
    progress seen;
} mark;

typedef struct capture {
    struct capture *next;
    graph *graph;
    pthread_t thread;
    bool failed;
    uint32_t member_count, mark_count;
    struct {
        uint32_t stream, lane;
        progress seen;
    } members[MAX_LANES];
    mark *marks;
} capture;

static const domain_t domain = RUNTIME;
static THREAD_LOCAL enum cudaStreamCaptureMode capture_mode;
THREAD_LOCAL bool node_is_open;

// Guarded by capture_lock. All graphs share the lanes and events: a launch is logged in one piece.
static pthread_mutex_t capture_lock = PTHREAD_MUTEX_INITIALIZER;
uint32_t captures_active;
static capture *captures;
static uint32_t lanes[MG_MAX_DEVICES][MAX_LANES];
static uint32_t *mark_events, mark_event_count;

static void unlock(capture *const *unused) {
    (void)unused;
    pthread_mutex_unlock(&capture_lock);
}
#define LOCKED __attribute__((cleanup(unlock)))

// Takes the lock.
static capture *find_capture(uint32_t stream, uint32_t *member) {
    pthread_mutex_lock(&capture_lock);
    for (capture *each = captures; each; each = each->next)
        for (*member = 0; *member < each->member_count; ++*member)
            if (each->members[*member].stream == stream)
                return each;
    return NULL;
}

static uint32_t add_member(capture *into, uint32_t stream) {
    if (into->member_count == MAX_LANES)
        stop_job("a CUDA graph spans more than %d streams", MAX_LANES);
    uint32_t *lane = &lanes[stream_device(stream)][into->member_count];
    if (!*lane)
        *lane = private_stream(stream_device(stream));
    into->members[into->member_count].stream = stream;
    into->members[into->member_count].lane = *lane;
    return into->member_count++;
}

static void *add_node(capture *into, uint32_t member, int op, size_t bytes) {
    graph *grown = into->graph;
    bytes = ROUND_UP(bytes, 8);
    if (grown->bytes + bytes > grown->capacity) {
        grown->capacity = 2 * (grown->bytes + bytes);
        grown->records = must_allocate(grown->records, grown->capacity);
    }
    mg_record *node = memset(grown->records + grown->bytes, 0, bytes);
    grown->bytes += bytes;
    fill_header(node, (mg_op)op, bytes, into->members[member].lane, MG_ON_STREAM);
    if (op != MG_OP_event_record && op != MG_OP_event_wait) {
        into->members[member].seen.nodes[member]++;
        grown->nodes++;
    }
    grown->needs_host |= op >= MG_OP_COUNT || op == MG_OP_group;
    return node;
}

void *begin_node(int op, size_t bytes, uint32_t stream) {
    uint32_t member;
    capture *found = find_capture(stream, &member);
    node_is_open = found != NULL;
    if (found)
        return add_node(found, member, op, bytes);
    pthread_mutex_unlock(&capture_lock);
    return NULL;
}

void end_node(void) {
    node_is_open = false;
    pthread_mutex_unlock(&capture_lock);
}

bool capture_host_node(host_node_kind kind, uint32_t stream, void *target, const void *source, size_t bytes) {
    host_node *node = LOAD(captures_active) ? begin_node((int)kind, sizeof *node, stream) : NULL;
    if (!node)
        return false;
    *node = (host_node){node->record, target, source, bytes};
    end_node();
    return true;
}

bool capture_group(const char *records, size_t bytes, cudaError_t *status) {
    uint32_t member;
    if (!LOAD(captures_active))
        return false;
    LOCKED capture *found = find_capture(((const mg_record *)records)->stream, &member);
    if (!found)
        return false;
    mg_record *group = add_node(found, member, MG_OP_group, sizeof(mg_group) + bytes);
    char *first = memcpy(group + 1, records, bytes);
    *status = cudaSuccess;
    for (char *at = first; at < first + bytes; at += ((mg_record *)at)->size) {
        mg_record *call = (mg_record *)at;
        for (member = 0; member < found->member_count && found->members[member].stream != call->stream;)
            member++;
        if (member == found->member_count) {
            found->failed = true;
            *status = cudaErrorStreamCaptureIsolation;
            break;
        }
        call->stream = found->members[member].lane;
        found->members[member].seen.nodes[member]++;
    }
    return true;
}

bool capture_event(uint32_t stream, captured_event *event) {
    uint32_t member;
    if (!LOAD(captures_active))
        return false;
    LOCKED capture *found = find_capture(stream, &member);
    if (!found)
        return false;
    if (found->mark_count == mark_event_count) {
        mark_events = must_allocate(mark_events, ++mark_event_count * sizeof *mark_events);
        mark_events[found->mark_count] = private_event();
    }
    *event = (captured_event){found->graph->id, found->mark_count++};
    found->marks = must_allocate(found->marks, found->mark_count * sizeof *found->marks);
    found->marks[event->mark] = (mark){member, found->members[member].seen};
    mg_event_record *node = add_node(found, member, MG_OP_event_record, sizeof *node);
    node->event = mark_events[event->mark];
    return true;
}

static capture *capture_of(const captured_event *event) {
    capture *each = captures;
    while (each && each->graph->id != event->capture)
        each = each->next;
    return each;
}

bool is_being_captured(const captured_event *event) {
    if (!event->capture)
        return false;
    pthread_mutex_lock(&capture_lock);
    LOCKED capture *found = capture_of(event);
    return found;
}

cudaError_t join_capture(uint32_t stream, const captured_event *event) {
    uint32_t member;
    LOCKED capture *own = find_capture(stream, &member);
    capture *joined = capture_of(event);
    if (!joined)
        return cudaErrorCapturedEvent;
    if ((own && own != joined) || stream_slot(stream) < MG_FIRST_STREAM_SLOT) {
        joined->failed = true;
        return own ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureImplicit;
    }
    if (!own)
        member = add_member(joined, stream);
    const mark *awaited = &joined->marks[event->mark];
    uint32_t *seen = joined->members[member].seen.nodes;
    for (uint32_t i = 0; i < joined->member_count; i++)
        seen[i] = awaited->seen.nodes[i] > seen[i] ? awaited->seen.nodes[i] : seen[i];
    mg_event_wait *node = add_node(joined, member, MG_OP_event_wait, sizeof *node);
    node->event = mark_events[event->mark];
    node->event_device = (uint32_t)stream_device(joined->members[awaited->member].lane);
    return cudaSuccess;
}

uint64_t capture_id(uint32_t stream) {
    uint32_t member;
    if (!LOAD(captures_active))
        return 0;
    LOCKED capture *found = find_capture(stream, &member);
    return found ? found->graph->id : 0;
}

cudaError_t forbid_capture(uint32_t stream) {
    uint32_t member;
    if (!LOAD(captures_active))
        return cudaSuccess;
    LOCKED capture *found = find_capture(stream, &member);
    if (!found)
        return cudaSuccess;
    found->failed = true;
    return cudaErrorStreamCaptureUnsupported;
}

cudaError_t forbid_own_captures(void) {
    cudaError_t status = cudaSuccess;
    if (!LOAD(captures_active))
        return status;
    pthread_mutex_lock(&capture_lock);
    for (capture *each = captures; each; each = each->next)
        if (pthread_equal(each->thread, pthread_self())) {
            each->failed = true;
            status = cudaErrorStreamCaptureUnsupported;
        }
    pthread_mutex_unlock(&capture_lock);
    return status;
}

// The modes forbid calls that would disturb a real capture. None of them disturbs this one.
EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    uint32_t on, member;
    CHECK(VALID(mode <= cudaStreamCaptureModeRelaxed));
    CHECK(attach());
    CHECK(find_stream(stream, &on));
    CHECK(stream_slot(on) < MG_FIRST_STREAM_SLOT ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
    LOCKED capture *found = find_capture(on, &member);
    CHECK(found ? cudaErrorIllegalState : cudaSuccess);
    capture *begun = must_allocate(NULL, sizeof *begun);
    begun->next = captures;
    begun->graph = new_graph();
    begun->thread = pthread_self();
    add_member(begun, on);
    begun->graph->origin = begun->members[0].lane;
    captures = begun;
    ADD(captures_active, 1);
    return cudaSuccess;
}

static cudaError_t take_capture(uint32_t stream, capture **taken) {
    uint32_t member;
    LOCKED capture *found = find_capture(stream, &member);
    if (!found || member)
        return found ? cudaErrorStreamCaptureUnmatched : cudaErrorIllegalState;
    capture **link = &captures;
    while (*link != found)
        link = &(*link)->next;
    *link = found->next;
    ADD(captures_active, (uint32_t)-1);
    *taken = found;
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    uint32_t on;
    capture *ended;
    CHECK(VALID(pGraph));
    *pGraph = NULL;
    CHECK(find_stream(stream, &on));
    CHECK(take_capture(on, &ended));
    cudaError_t status = ended->failed ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    for (uint32_t i = 0; i < ended->member_count && !status; i++)
        if (ended->members[0].seen.nodes[i] != ended->members[i].seen.nodes[i])
            status = cudaErrorStreamCaptureUnjoined;
    if (status)
        release_graph(ended->graph);
    else
        *pGraph = (cudaGraph_t)ended->graph;
    free(ended->marks);
    free(ended);
    return runtime_result(status);
}

// Nodes have no handles, so a stream's dependencies are always given as none.
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                            enum cudaStreamCaptureStatus *captureStatus_out,
                                            unsigned long long *id_out, cudaGraph_t *graph_out,
                                            const cudaGraphNode_t **dependencies_out,
                                            const cudaGraphEdgeData **edgeData_out,
                                            size_t *numDependencies_out) {
    uint32_t on, member;
    CHECK(VALID(captureStatus_out));
    CHECK(find_stream(stream, &on));
    *captureStatus_out = cudaStreamCaptureStatusNone;
    if (!LOAD(captures_active))
        return cudaSuccess;
    LOCKED capture *found = find_capture(on, &member);
    if (!found)
        return cudaSuccess;
    *captureStatus_out = found->failed ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id_out)
        *id_out = found->graph->id;
    if (graph_out)
        *graph_out = (cudaGraph_t)found->graph;
    if (dependencies_out)
        *dependencies_out = NULL;
    if (edgeData_out)
        *edgeData_out = NULL;
    if (numDependencies_out)
        *numDependencies_out = 0;
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *pCaptureStatus) {
    return cudaStreamGetCaptureInfo(stream, pCaptureStatus, NULL, NULL, NULL, NULL, NULL);
}

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    CHECK(VALID(mode));
    enum cudaStreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}
