/* NCCL connects at first use, on the host: for collectives, and for each peer in each direction. */
#include "communicators.h"

#include <fcntl.h>

static void ask(Communicator *communicator, bool *asked, int kind, int peer) {
    if (!*asked) {
        *asked = true;
        communicator->unanswered++;
        fabric_send(communicator, (Request){CONNECT, {kind, peer}});
    }
}

static void connect_peer(Communicator *communicator, int kind, int peer) {
    if (peer != communicator->rank)
        ask(communicator, &communicator->asked_peers[(2 * peer) + (kind == SEND)], kind, peer);
}

static void connect_one(const Operation *operation) {
    Communicator *communicator = operation->communicator;
    int kind = operation->kind;
    if (suffers(gpu_of(communicator->device), CABLE) || nic_has_failed(communicator->device)) {
        communicator_lose_network(communicator);
    } else if (kind >= SEND) {
        connect_peer(communicator, kind, operation->root);
    } else if (kind >= ALL_TO_ALL) { /* NCCL makes these three of sends and receives */
        for (int peer = 0; peer < communicator->size; peer++) {
            int receiver = kind == GATHER ? peer : communicator->rank;
            int sender = kind == GATHER ? communicator->rank : peer;
            if (kind == ALL_TO_ALL || receiver == operation->root)
                connect_peer(communicator, SEND, peer);
            if (kind == ALL_TO_ALL || sender == operation->root)
                connect_peer(communicator, RECEIVE, peer);
        }
    } else if (communicator->size > 1) {
        ask(communicator, &communicator->asked, ALL_REDUCE, 0);
    }
}

/* A group connects for all its messages at once, and then for each communicator's collectives in turn. */
void connect_for(const Operation *operations, size_t count) {
    int for_messages = 0;
    int for_collectives = 0;
    for (const Operation *operation = operations; operation < operations + count; operation++) {
        int before = operation->communicator->unanswered;
        if (operation->stream)
            connect_one(operation);
        if (operation->kind >= ALL_TO_ALL)
            for_messages |= operation->communicator->unanswered > before;
        else
            for_collectives += operation->communicator->unanswered > before;
    }
    for (const Operation *operation = operations; operation < operations + count; operation++)
        operation->communicator->rounds = for_messages + for_collectives;
}

bool is_connecting(const Communicator *communicator) {
    return communicator->unanswered || now_ns() < communicator->connected_ns;
}

/* Without cuMem host allocations, NCCL's service thread stays while ranks on its host are connected to it.
 * Each of those shares a lock on one byte of a file, which the kernel drops when the process dies. */
static int members_file = -1;

static bool is_off(const char *variable) {
    const char *value = getenv(variable);
    return value && !strcmp(value, "0");
}

static struct flock ask_for_lock(const Communicator *communicator, int command, short type) {
    struct flock lock = {.l_type = type, .l_start = communicator->name / 2, .l_len = 1};
    if (fcntl(members_file, command, &lock)) {
        complain("cannot lock %s/members", machine()->folder);
        abort();
    }
    return lock;
}

void join_local_peers(Communicator *communicator) {
    if (!communicator->awaits_local_peers)
        return;
    if (members_file < 0)
        members_file = open_in_folder("members", O_RDWR | O_CREAT);
    ask_for_lock(communicator, F_SETLK, F_RDLCK);
}

bool aborts_await_local_peers(void) {
    return is_off("NCCL_CUMEM_HOST_ENABLE") || is_off("NCCL_CUMEM_ENABLE");
}

void leave_local_peers(const Communicator *communicator, bool waits) {
    if (!communicator->awaits_local_peers || !communicator->name)
        return;
    ask_for_lock(communicator, F_SETLK, F_UNLCK);
    while (waits && ask_for_lock(communicator, F_GETLK, F_WRLCK).l_type != F_UNLCK)
        await_change();
}
