// What NCCL has connected on each communicator, so that a rebuilt one can be connected in the same way.
// And what it has been given on each, which tells whether a recovery can keep it.
#include "internal.h"

enum { COLLECTIVES, SEND, RECEIVE };

static struct {
    uint8_t *bits; // owned by Python
    size_t bytes;
} connections[MG_MAX_COMMS];
static uint64_t made;
static mg_issued issued[MG_MAX_COMMS];

mg_issued *mg_issued_on(uint32_t comm) {
    return &issued[comm];
}

static uint64_t weight_of(int32_t sender, int32_t receiver) {
    return mix(((uint64_t)sender << 32 | (uint64_t)receiver) + 1);
}

void mg_track_connections(uint32_t comm, uint8_t *bits, size_t bytes) {
    connections[comm].bits = bits;
    connections[comm].bytes = bytes;
}

static void note(uint32_t comm, size_t kind, int32_t peer) {
    size_t bit = 2 * (size_t)peer + kind;
    if (peer < 0 || bit / 8 >= connections[comm].bytes)
        return;
    uint8_t *byte = &connections[comm].bits[bit / 8], mask = (uint8_t)(1U << bit % 8);
    made += !(*byte & mask);
    *byte |= mask;
}

static void note_message(uint32_t comm, size_t kind, int32_t peer) {
    int32_t rank = state.channel->comms[comm].rank;
    issued[comm].balance += kind == SEND ? weight_of(rank, peer) : -weight_of(peer, rank);
    note(comm, kind, peer);
}

static void note_all(uint32_t comm, size_t kind) {
    int32_t size = state.channel->comms[comm].size;
    for (int32_t peer = 0; peer < size && (size_t)peer / 4 < connections[comm].bytes; peer++)
        note(comm, kind, peer);
}

static void note_rooted(uint32_t comm, int32_t root, size_t by_all, size_t by_root) {
    issued[comm].collectives++;
    note(comm, by_all, root);
    if (root == state.channel->comms[comm].rank)
        note_all(comm, by_root);
}

#define FIELD(name, field) (((const mg_##name *)call)->field)
#define COLLECTIVE(name)                                                                                     \
    case MG_OP_##name:                                                                                       \
        issued[FIELD(name, comm)].collectives++;                                                             \
        note(FIELD(name, comm), COLLECTIVES, 0);                                                             \
        break

// NCCL makes an all-to-all, a gather and a scatter out of sends and receives.
bool note_connections(const mg_record *call) {
    uint64_t before = made;
    switch (call->op) {
        COLLECTIVE(ncclAllReduce);
        COLLECTIVE(ncclAllGather);
        COLLECTIVE(ncclReduceScatter);
        COLLECTIVE(ncclReduce);
        COLLECTIVE(ncclBroadcast);
        COLLECTIVE(ncclBcast);
    case MG_OP_ncclSend:
        note_message(FIELD(ncclSend, comm), SEND, FIELD(ncclSend, peer));
        break;
    case MG_OP_ncclRecv:
        note_message(FIELD(ncclRecv, comm), RECEIVE, FIELD(ncclRecv, peer));
        break;
    case MG_OP_ncclAlltoAll:
        issued[FIELD(ncclAlltoAll, comm)].collectives++;
        note_all(FIELD(ncclAlltoAll, comm), SEND);
        note_all(FIELD(ncclAlltoAll, comm), RECEIVE);
        break;
    case MG_OP_ncclGather:
        note_rooted(FIELD(ncclGather, comm), FIELD(ncclGather, root), SEND, RECEIVE);
        break;
    case MG_OP_ncclScatter:
        note_rooted(FIELD(ncclScatter, comm), FIELD(ncclScatter, root), RECEIVE, SEND);
        break;
    default:
        break;
    }
    return made != before;
}
