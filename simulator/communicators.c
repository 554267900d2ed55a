/* NCCL communicators: making, splitting, watching and ending them. */
#include "communicators.h"
#include "costs.h"

#include <sys/socket.h>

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

void communicator_lose_network(Communicator *communicator) {
    if (nic_has_failed(communicator->device))
        fail(communicator, ncclSystemError, "the network card has reported a fatal event to this process");
    else
        fail(communicator, ncclRemoteError, "the network failed");
}

/* All ranks have come, and now the work of setting up begins. */
static void become_ready(Communicator *communicator, const Reply *reply) {
    uint64_t end = time_after(costs()->communicator);
    for (uint64_t now = now_ns(); now < end && !communicator->closing; now = now_ns())
        await_change_for(end - now);
    if (communicator->closing)
        return;
    communicator->rank = (int)reply->values[0];
    communicator->size = (int)reply->values[1];
    communicator->name = reply->values[2];
    communicator->asked_peers = allocate(2 * sizeof(bool) * communicator->size);
    communicator->ready = true;
    join_local_peers(communicator);
    config_record(communicator);
}

static void take_reply(Communicator *communicator, const Reply *reply) {
    if (reply->verb == READY) {
        become_ready(communicator, reply);
    } else if (reply->verb == CONNECTED) {
        communicator->unanswered--;
        communicator->connected_ns = time_after(costs()->connection * communicator->rounds);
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
        communicator_lose_network(communicator);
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

static Communicator *create(const UniqueId *id, int device, const Config *config, Request request) {
    nccl_start_log();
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
    communicator->config = *config;
    communicator->awaits_local_peers = aborts_await_local_peers();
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

/* The ranks meet at the first id. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *handle, int size, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *given) {
    LOCKED;
    Config config;
    TRY(config_read(given, &config));
    if (!handle || rank < 0 || rank >= size)
        return nccl_reject(ncclInvalidArgument, "Invalid rank requested");
    if (!ids || count < 1 || count > size)
        return nccl_reject(ncclInvalidArgument, "there must be from one id to one for each rank");
    if (enter())
        return ncclUnhandledCudaError;
    UniqueId id;
    bool valid = true;
    for (int i = count - 1; i >= 0; i--) {
        memcpy(&id, &ids[i], sizeof id);
        valid &= id.tag == ID_TAG;
    }
    int64_t host = digest(getenv("NCCL_HOSTID")); /* ranks may share a GPU if it differs */
    Request join = {JOIN, {rank, size, digest(machine()->name), gpu_of(current_device), host}};
    Communicator *communicator = valid ? create(&id, current_device, &config, join) : NULL;
    if (!communicator)
        return nccl_reject(ncclSystemError, "nobody listens at this unique id");
    communicator->ids = count;
    *handle = communicator->handle;
    return await_creation(communicator, config.blocking);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return ncclCommInitRankScalable(handle, size, rank, 1, &id, config);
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
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t *out, ncclConfig_t *given) {
    LOCKED;
    Communicator *parent = NULL;
    TRY(communicator_find(handle, &parent));
    Config config = parent->config;
    if (given)
        TRY(config_read(given, &config));
    if (!out || color < NCCL_SPLIT_NOCOLOR)
        return ncclInvalidArgument;
    *out = NULL;
    Request split = {SPLIT, {parent->name, parent->rank, parent->splits++, color, key}};
    if (color == NCCL_SPLIT_NOCOLOR)
        return fabric_send(parent, split) ? ncclSuccess : ncclRemoteError;
    Communicator *child = create(&parent->id, parent->device, &config, split);
    if (!child)
        return ncclRemoteError;
    child->parent = parent;
    child->announce_at = out;
    parent->unfinished_splits++;
    return await_creation(parent, parent->config.blocking);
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
    announce_change();
    release_lock();
    pthread_join(communicator->reader, NULL);
    take_lock();
    service_close(communicator->socket);
    communicator->socket = -1;
    communicator->posted = NULL;
    communicator->aborted = true;
    wake_scheduler();
    announce_change();
    leave_local_peers(communicator, farewell == ABORT);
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
    if (!communicator->config.blocking)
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
    while (suffers(gpu_of(communicator->device), ABORT_HANGS))
        await_change();
    if (!communicator->closing)
        disconnect(communicator, ABORT);
    /* NCCL then synchronizes its streams, which hangs if something else holds them up. */
    if (machine()->hostile)
        await_point(communicator->last);
    await_graphs(communicator);
    charge(costs()->abort);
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
