// Uploads whose bytes are still in the trainer's pinned memory. The device copies straight from there, while
// a thread puts them into the log. The script may not reuse its buffer before it has seen the copy finish, so
// nothing from that ticket on finishes until the log has them.
#include <errno.h>
#include <pthread.h>

#include "internal.h"

enum { MOST_LOANS = 1024 };

static uint64_t positions[MOST_LOANS];
static uint32_t taken, settled; // the loop writes the first, and the thread the second
static int write_error;

typedef struct registration {
    struct registration *next;
    uint64_t address;
    bool succeeded;
} registration;
static registration *registrations;

static char *in_proxy(uint64_t pinned) {
    return state.pinned + pinned_offset(pinned);
}

const char *upload_bytes(const mg_upload *call) {
    uint64_t lent = LOAD(call->lent);
    return lent ? in_proxy(lent) : (const char *)(call + 1);
}

// By way of the file, whose new pages then need neither zeroing nor mapping. Each write holds its lock.
static int write_log(uint64_t position, const char *bytes, uint64_t count) {
    while (count) {
        uint64_t at = position % state.log_bytes, room = MG_LOG_CHUNK - at % MG_LOG_CHUNK;
        ssize_t written = pwrite(state.log_file, bytes, count < room ? count : room, (off_t)at);
        if (written < 0 && errno != EINTR)
            return errno;
        if (written > 0)
            position += (uint64_t)written, bytes += written, count -= (uint64_t)written;
    }
    return 0;
}

static void *settle(void *unused) {
    be_patient();
    while (!write_error) {
        while (LOAD(taken) == settled)
            futex_sleep(&taken, settled, 3600 * SECONDS);
        uint64_t position = positions[settled % MOST_LOANS];
        mg_upload *call = (mg_upload *)record_at(position);
        STORE(write_error, write_log(position + sizeof *call, upload_bytes(call), call->bytes));
        if (!write_error) {
            STORE(call->lent, 0);
            STORE(settled, settled + 1);
        }
        futex_bump(&state.channel->work);
    }
    return unused;
}

// If the driver refuses, the copy is staged like any other.
static bool is_registered(const mg_upload *call) {
    registration *known = registrations;
    while (known && known->address != call->owner)
        known = known->next;
    if (!known) {
        known = must_allocate(sizeof *known);
        cudaError_t status =
            NEED(cudaHostRegister)(in_proxy(call->owner), call->owner_bytes, cudaHostRegisterPortable);
        *known = (registration){registrations, call->owner, status == cudaSuccess};
        registrations = known;
    }
    return known->succeeded;
}

bool mg_forget_lender(uint64_t address) {
    registration **link = &registrations;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    registration *gone = *link;
    bool succeeded = !gone || !gone->succeeded || CALL(RUNTIME, cudaHostUnregister, in_proxy(address));
    if (gone)
        *link = gone->next;
    free(gone);
    return succeeded;
}

loan_kind loan_of(const mg_upload *call) {
    if (!LOAD(call->lent))
        return NO_LOAN;
    if (taken - LOAD(settled) == MOST_LOANS)
        return LOAN_MUST_WAIT;
    return is_registered(call) ? DIRECT_LOAN : STAGED_LOAN;
}

void take_loan(uint64_t position) {
    static bool started;
    pthread_t thread;
    int error = started ? 0 : pthread_create(&thread, NULL, settle, NULL);
    if (error)
        STORE(write_error, error);
    started = true;
    positions[taken % MOST_LOANS] = position;
    futex_bump(&taken);
}

uint64_t first_loan(void) {
    uint32_t first = LOAD(settled);
    return first == taken ? UINT64_MAX : positions[first % MOST_LOANS];
}

int mg_loan_error(void) {
    return LOAD(write_error);
}
