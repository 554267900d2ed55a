/* NCCL's state. Each communicator has a socket to the fabric, which matches the ranks' operations and
 * moves the data between their memory files, or relays both to the machine that made the unique id.
 * The library's one lock guards all of this too. */
#ifndef MULLIGAN_SIM_COMMUNICATORS_H
#define MULLIGAN_SIM_COMMUNICATORS_H

#include "sim.h"

/* These mirror `python/mulligan_sim/protocol.py` and `collectives.py`. */
enum { MAKE_ID, JOIN, SPLIT, CONNECT, POST, LEAVE, ABORT };
enum { READY, CONNECTED, DONE, FAILED };
enum {
    ALL_REDUCE,
    BROADCAST,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    GATHER,
    SCATTER,
    SEND,
    RECEIVE
};

typedef struct {
    int64_t verb, values[11];
} Request;

typedef struct {
    int64_t verb, values[3];
} Reply;

typedef struct {
    uint32_t tag, port; /* no port if the maker's machine is on no network */
    unsigned char token[16];
    char machine[SERVICE_NAME];
    uint32_t addresses[14]; /* IPv4, in network order; the rest are 0 */
} UniqueId;

enum { ID_TAG = 0x6E63636C };

typedef struct {
    bool exists, on_device;
    ncclDataType_t type;
    uint64_t value; /* the scalar's bytes, or its address */
} Multiplier;

typedef struct {
    bool blocking;
    char text[1024]; /* the fields that are set, each as a tab and name=value */
} Config;

typedef struct Group Group;
typedef struct Operation Operation;

/* Never freed: queued work may refer to one whose handle is gone. */
typedef struct Communicator {
    ncclComm_t handle;
    UniqueId id; /* its own, or that of the communicator it was split from */
    int socket, device, rank, size;
    int64_t name, splits;
    pthread_t reader;
    Config config;
    int ids; /* how many it was made with; 0 for a split */
    bool ready, finalized, closing, aborted, awaits_local_peers;
    bool asked, *asked_peers; /* to connect: for collectives; from and to each peer */
    int unanswered, rounds;   /* of connecting, one after another, in its last group */
    uint64_t connected_ns;    /* when the connections that were answered are ready */
    ncclResult_t error;
    uint32_t network_errors;     /* the board's count when it was made */
    struct Communicator *parent; /* while it is being split off */
    ncclComm_t *announce_at;
    int unfinished_splits;
    Group *late;       /* accepted with ncclInProgress, and not on its streams yet */
    Operation *posted; /* sent to the fabric, and not done */
    Point last;
    int captured; /* its operations in graphs that still exist */
    Multiplier multipliers[16];
} Communicator;

struct Operation {
    Communicator *communicator;
    Operation *next_posted;
    Stream *stream;
    int kind, root, reduction;
    ncclDataType_t type;
    size_t count;
    Span send, receive;
    Multiplier multiplier;
    bool is_posted, done;
};

bool fabric_send(const Communicator *communicator, Request request);
ncclResult_t communicator_state(Communicator *communicator);
ncclResult_t communicator_find(ncclComm_t handle, Communicator **communicator); /* only a usable one */
void communicator_lose_network(Communicator *communicator);
bool group_defer_creation(Communicator *communicator);
void group_fail(ncclResult_t error); /* the calling thread's; needs no lock */
void group_poll(Group *group);
void group_cancel(Group *group);
size_t nccl_type_bytes(ncclDataType_t type);

/* configs.c */
ncclResult_t config_read(const ncclConfig_t *given, Config *config);
void config_record(const Communicator *communicator);

/* connections.c */
void connect_for(const Operation *operations, size_t count);
bool is_connecting(const Communicator *communicator);
bool aborts_await_local_peers(void);
void join_local_peers(Communicator *communicator);
void leave_local_peers(const Communicator *communicator, bool waits);

/* warnings.c */
void nccl_start_log(void); /* NCCL reads its debugging variables once, at its first use */
ncclResult_t nccl_reject(ncclResult_t result, const char *reason);

#endif
