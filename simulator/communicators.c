/* NCCL communicators: making, splitting, watching and ending them. */
#include "communicators.h"

#include <sys/socket.h>

static const char *_Atomic last_reason = "";

ncclResult_t nccl_reject(ncclResult_t result, const char *reason) {
    last_reason = reason;
    return result;
}

const char *ncclGetLastError(ncclComm_t handle) {
    (void)handle;
    return last_reason;
}

ncclResult_t ncclGetVersion(int *version) {
    if (!version)
        return ncclInvalidArgument;
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

bool fabric_send(const Communicator *communicator, Request request) {
    return service_send(communicator->socket, &request, sizeof request);
}

static void end_split(Communicator *child) {
    if (!child->parent)
        return;
    child->parent->unfinished_splits--;
    if (child->announce_at && !child->parent->closing)
        __atomic_store_n(child->announce_at, child->handle, __ATOMIC_RELEASE);
    if (child->error && !child->parent->error)
        child->parent->error = child->error;
    child->parent = NULL;
}

static void fail(Communicator *communicator, ncclResult_t error, const char *reason) {
    if (!communicator->error && !communicator->closing)
        communicator->error = nccl_reject(error, reason);
}

static void take_reply(Communicator *communicator, const Reply *reply) {
    if (reply->verb == READY) {
        communicator->rank = (int)reply->values[0];
        communicator->size = (int)reply->values[1];
        communicator->name = reply->values[2];
        communicator->ready = true;
    } else if (reply->verb == CONNECTED) {
        communicator->connected = true;
    } else if (reply->verb == FAILED) {
        fail(communicator, (ncclResult_t)reply->values[0],
             reply->values[0] == ncclInvalidUsage
                 ? "Duplicate GPU detected, or the ranks disagree about who is who"
                 : "a peer is gone or out of reach, or the unique id is used up or has outlived its maker");
    } else if (!communicator->error) {
        for (Operation **link = &communicator->posted; *link; link = &(*link)->next_posted)
            if ((intptr_t)*link == reply->values[0]) {
                (*link)->done = true;
                *link = (*link)->next_posted;
                wake_scheduler();
                break;
            }
    }
}

static void *read_replies(void *argument) {
    Communicator *communicator = argument;
    for (bool open = true; open;) {
        Reply reply;
        open = service_receive(communicator->socket, &reply, sizeof reply);
        LOCKED;
        if (open)
            take_reply(communicator, &reply);
        else
            fail(communicator, ncclRemoteError, "the connection to the peers is closed");
        if (communicator->ready || communicator->error || !open)
            end_split(communicator);
        announce_change();
    }
    return NULL;
}

ncclResult_t communicator_state(Communicator *communicator) {
    if (machine()->board->gpus[gpu_of(communicator->device)].network_errors != communicator->network_errors)
        fail(communicator, ncclRemoteError, "the network failed");
    if (communicator->error)
        return communicator->error;
    if (communicator->closing)
        return ncclInternalError;
    bool busy = !communicator->ready || communicator->late || communicator->unfinished_splits;
    return busy ? ncclInProgress : ncclSuccess;
}

ncclResult_t communicator_find(ncclComm_t handle, Communicator **communicator) {
    *communicator = handle_find(COMMUNICATOR, handle);
    if (!*communicator)
        return nccl_reject(ncclInvalidArgument, "not a communicator");
    ncclResult_t state = communicator_state(*communicator);
    if (state == ncclInProgress)
        return nccl_reject(ncclInvalidArgument,
                           "Attempt to use communicator before the previous operation returned ncclSuccess");
    return state;
}

static ncclResult_t read_config(const ncclConfig_t *config, bool *blocking) {
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    if (config && config->magic != fresh.magic)
        return nccl_reject(ncclInvalidArgument,
                           "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
    if (config && config->blocking != NCCL_CONFIG_UNDEF_INT) {
        if (config->blocking != 0 && config->blocking != 1)
            return nccl_reject(ncclInvalidArgument, "Invalid config blocking attribute value");
        *blocking = config->blocking;
    }
    return ncclSuccess;
}

static Communicator *create(const UniqueId *id, int device, bool blocking, Request request) {
    /* Without a network, another machine's fabric can still be found if it is on this host. */
    int socket = service_connect(id->port ? machine()->name : id->machine, "fabric");
    if (!service_send(socket, &request, sizeof request) || !service_send(socket, id, sizeof *id) ||
        !service_send_file(socket, memory_file())) {
        service_close(socket);
        return NULL;
    }
    Communicator *communicator = allocate(sizeof *communicator);
    communicator->id = *id;
    communicator->socket = socket;
    communicator->device = device;
    communicator->blocking = blocking;
    communicator->network_errors = machine()->board->gpus[gpu_of(device)].network_errors;
    communicator->handle = handle_create(COMMUNICATOR, communicator);
    record_environment("communicator", gpu_of(device));
    start_thread(&communicator->reader, read_replies, communicator);
    return communicator;
}

static ncclResult_t await_creation(Communicator *communicator, bool blocking) {
    if (group_defer_creation(communicator))
        return ncclSuccess;
    if (!blocking)
        return ncclInProgress;
    while (communicator_state(communicator) == ncclInProgress)
        await_change();
    return communicator_state(communicator);
}

static int64_t digest(const char *text) {
    uint64_t value = 0;
    for (; text && *text; text++)
        value = mix(value + (unsigned char)*text);
    return (int64_t)value;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId unique, int rank,
                                    ncclConfig_t *config) {
    LOCKED;
    bool blocking = true;
    UniqueId id;
    memcpy(&id, &unique, sizeof id);
    TRY(read_config(config, &blocking));
    if (!handle || rank < 0 || rank >= size)
        return nccl_reject(ncclInvalidArgument, "Invalid rank requested");
    if (enter())
        return ncclUnhandledCudaError;
    int64_t host = digest(getenv("NCCL_HOSTID")); /* ranks may share a GPU if it differs */
    Request join = {JOIN, {rank, size, digest(machine()->name), gpu_of(current_device), host}};
    Communicator *communicator = id.tag == ID_TAG ? create(&id, current_device, blocking, join) : NULL;
    if (!communicator)
        return nccl_reject(ncclSystemError, "nobody listens at this unique id");
    *handle = communicator->handle;
    return await_creation(communicator, blocking);
}

ncclResult_t ncclCommInitRank(ncclComm_t *handle, int size, ncclUniqueId unique, int rank) {
    return ncclCommInitRankConfig(handle, size, unique, rank, NULL);
}

ncclResult_t ncclCommInitAll(ncclComm_t *handles, int count, const int *devices) {
    ncclUniqueId id;
    if (!handles || count < 0)
        return ncclInvalidArgument;
    TRY(ncclGetUniqueId(&id));
    int before = current_device;
    ncclResult_t result = ncclGroupStart();
    for (int rank = 0; rank < count && result == ncclSuccess; rank++) {
        current_device = devices ? devices[rank] : rank;
        result = ncclCommInitRank(&handles[rank], count, id, rank);
    }
    current_device = before;
    if (result != ncclSuccess)
        group_fail(result);
    return ncclGroupEnd();
}

/* As in NCCL, the parent is in progress until the split ends, and only then is `*out` written. */
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t *out, ncclConfig_t *config) {
    LOCKED;
    Communicator *parent = NULL;
    TRY(communicator_find(handle, &parent));
    bool blocking = parent->blocking;
    TRY(read_config(config, &blocking));
    if (!out || color < NCCL_SPLIT_NOCOLOR)
        return ncclInvalidArgument;
    *out = NULL;
    Request split = {SPLIT, {parent->name, parent->rank, parent->splits++, color, key}};
    if (color == NCCL_SPLIT_NOCOLOR)
        return fabric_send(parent, split) ? ncclSuccess : ncclRemoteError;
    Communicator *child = create(&parent->id, parent->device, blocking, split);
    if (!child)
        return ncclRemoteError;
    child->parent = parent;
    child->announce_at = out;
    parent->unfinished_splits++;
    return await_creation(parent, parent->blocking);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *state) {
    LOCKED;
    Communicator *communicator = handle_find(COMMUNICATOR, handle);
    if (!communicator || !state)
        return ncclInvalidArgument;
    if (communicator->late)
        group_poll(communicator->late);
    *state = communicator_state(communicator);
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t handle, int *count) {
    LOCKED;
    Communicator *communicator = NULL;
    TRY(communicator_find(handle, &communicator));
    *count = communicator->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int *rank) {
    LOCKED;
    Communicator *communicator = NULL;
    TRY(communicator_find(handle, &communicator));
    *rank = communicator->rank;
    return ncclSuccess;
}

/* The fabric closes its end once it has let go of this rank's memory, so nothing is written later. */
static void disconnect(Communicator *communicator, int farewell) {
    handle_revoke(communicator->handle);
    communicator->closing = true;
    if (communicator->late)
        group_cancel(communicator->late);
    fabric_send(communicator, (Request){farewell, {0}});
    shutdown(communicator->socket, SHUT_WR);
    release_lock();
    pthread_join(communicator->reader, NULL);
    take_lock();
    service_close(communicator->socket);
    communicator->socket = -1;
    communicator->posted = NULL;
    communicator->aborted = true;
    wake_scheduler();
    announce_change();
}

static void await_operations(const Communicator *communicator) {
    while (!reached(communicator->last) && !communicator->closing && !sticky_error()) {
        hurry();
        await_change();
    }
}

/* NCCL frees a communicator only when every graph that captured it is gone. */
static void await_graphs(const Communicator *communicator) {
    while (machine()->hostile && communicator->captured && !sticky_error()) {
        hurry();
        await_change();
    }
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    LOCKED;
    Communicator *communicator = NULL;
    TRY(communicator_find(handle, &communicator));
    if (communicator->finalized)
        return ncclInvalidArgument;
    communicator->finalized = true;
    if (!communicator->blocking)
        return ncclInProgress;
    await_operations(communicator);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    LOCKED;
    Communicator *communicator = handle_find(COMMUNICATOR, handle);
    if (!communicator)
        return handle ? ncclInvalidArgument : ncclSuccess;
    if (communicator_state(communicator) == ncclInProgress)
        return communicator_find(handle, &communicator);
    await_operations(communicator);
    if (!communicator->closing)
        disconnect(communicator, LEAVE);
    await_graphs(communicator);
    return ncclSuccess;
}

/* Abort is not cancel: the operations end with garbage in their outputs, and their streams go on. */
ncclResult_t ncclCommAbort(ncclComm_t handle) {
    LOCKED;
    Communicator *communicator = handle_find(COMMUNICATOR, handle);
    if (!communicator)
        return handle ? ncclInvalidArgument : ncclSuccess;
    while (machine()->board->gpus[gpu_of(communicator->device)].abort_hangs)
        await_change();
    if (!communicator->closing)
        disconnect(communicator, ABORT);
    /* NCCL then synchronizes its streams, which hangs if something else holds them up. */
    if (machine()->hostile)
        await_point(communicator->last);
    await_graphs(communicator);
    return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *reduction, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle) {
    LOCKED;
    Communicator *communicator = NULL;
    TRY(communicator_find(handle, &communicator));
    if (!reduction || !scalar || !nccl_type_bytes(type))
        return ncclInvalidArgument;
    for (size_t i = 0; i < COUNT(communicator->multipliers); i++) {
        Multiplier *multiplier = &communicator->multipliers[i];
        if (multiplier->exists)
            continue;
        *multiplier = (Multiplier){true, residence == ncclScalarDevice, type, 0};
        if (multiplier->on_device)
            multiplier->value = (uintptr_t)scalar;
        else
            memcpy(&multiplier->value, scalar, nccl_type_bytes(type));
        *reduction = (ncclRedOp_t)(ncclNumOps + i);
        return ncclSuccess;
    }
    return nccl_reject(ncclInternalError, "more than 16 reductions at a time are not simulated");
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t reduction, ncclComm_t handle) {
    LOCKED;
    Communicator *communicator = handle_find(COMMUNICATOR, handle);
    size_t index = (size_t)reduction - ncclNumOps;
    if (!communicator || index >= COUNT(communicator->multipliers) ||
        !communicator->multipliers[index].exists)
        return ncclInvalidArgument;
    communicator->multipliers[index].exists = false;
    return ncclSuccess;
}
