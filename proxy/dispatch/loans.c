// Uploads whose bytes are still in the trainer's pinned memory. The device copies straight from there, while
// a thread puts them into the log. The script may not reuse its buffer before it has seen the copy finish, so
// nothing from that ticket on finishes until the log has them.
//
// Another thread registers each lender with the driver, a piece at a time. Until it has, loans are staged.
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>

#include "internal.h"

enum { MOST_LOANS = 1024, PIECE_BYTES = 256 << 20 };

typedef struct {
    uint64_t position;
    const char *bytes;
    uint64_t count;
} loan;

static loan loans[MOST_LOANS];
static uint32_t taken, settled; // the loop writes the first, and the thread the second

typedef struct lender {
    struct lender *next;
    uint64_t address, bytes;
    uint64_t registered; // so many of its first bytes; the registering thread writes it
    int device;
    bool is_refused;
} lender;

static pthread_mutex_t lenders_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t lenders_changed = PTHREAD_COND_INITIALIZER;
static lender *lenders;     // only the loop changes the list, so only the other thread locks to read it
static lender *registering; // a piece of it is with the driver
static int refusal;

static char *in_proxy(uint64_t pinned) {
    return state.pinned + pinned_offset(pinned);
}

const char *upload_bytes(const mg_upload *call) {
    return is_on_loan(call) ? in_proxy(call->lent) : (const char *)(call + 1);
}

// By way of the file, whose new pages then need neither zeroing nor mapping. Each write holds its lock.
static void write_log(uint64_t position, const char *bytes, uint64_t count) {
    while (count) {
        uint64_t at = position % state.log_bytes, room = MG_LOG_CHUNK - at % MG_LOG_CHUNK;
        ssize_t written = pwrite(state.log_file, bytes, count < room ? count : room, (off_t)at);
        if (written > 0) {
            position += (uint64_t)written, bytes += written, count -= (uint64_t)written;
        } else if (errno == ENOSPC || errno == ENOMEM || errno == EINTR) {
            LOADING; // it is no hang
            usleep(10000);
        } else {
            perror("mulligan: cannot write to the log");
            abort();
        }
    }
}

static void *settle(void *unused) {
    be_patient();
    for (;;) {
        while (LOAD(taken) == settled)
            futex_sleep(&taken, settled, 3600 * SECONDS);
        const loan *next = &loans[settled % MOST_LOANS];
        mg_upload *call = (mg_upload *)record_at(next->position);
        write_log(next->position + sizeof *call, next->bytes, next->count);
        STORE(call->data_checksum, upload_checksum(call, next->bytes, next->count));
        STORE(settled, settled + 1);
        futex_bump(&state.channel->work);
    }
    return unused;
}

static cudaError_t register_piece(const lender *owner, uint64_t bytes) {
    char *start = in_proxy(owner->address + owner->registered);
    (void)madvise(start, bytes, MADV_POPULATE_WRITE); // or the driver would, with its lock held
    mg_begin_setup(MG_PINNING);
    cudaError_t status = NEED(cudaSetDevice)(owner->device);
    if (!status)
        status = NEED(cudaHostRegister)(start, bytes, cudaHostRegisterPortable);
    mg_end_setup(MG_PINNING);
    return status;
}

static void *register_lenders(void *unused) {
    be_patient();
    pthread_mutex_lock(&lenders_lock);
    for (;;) {
        lender *owner = lenders;
        while (owner && (owner->is_refused || owner->registered == owner->bytes))
            owner = owner->next;
        registering = owner;
        pthread_cond_broadcast(&lenders_changed);
        if (!owner) {
            pthread_cond_wait(&lenders_changed, &lenders_lock);
            continue;
        }
        pthread_mutex_unlock(&lenders_lock);
        uint64_t left = owner->bytes - owner->registered, bytes = left < PIECE_BYTES ? left : PIECE_BYTES;
        cudaError_t status = register_piece(owner, bytes);
        pthread_mutex_lock(&lenders_lock);
        owner->is_refused = status != cudaSuccess;
        if (status)
            STORE(refusal, (int)status);
        else
            STORE(owner->registered, owner->registered + bytes);
    }
    return unused;
}

static lender **link_to(uint64_t address) {
    lender **link = &lenders;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    return link;
}

static bool is_registered(const mg_upload *call) {
    static bool started;
    lender **link = link_to(call->owner);
    if (!*link) {
        pthread_t thread;
        started = started || !pthread_create(&thread, NULL, register_lenders, NULL);
        lender *added = must_allocate(sizeof *added);
        *added = (lender){
            .address = call->owner, .bytes = call->owner_bytes, .device = stream_device(call->record.stream)};
        pthread_mutex_lock(&lenders_lock);
        *link = added;
        pthread_cond_broadcast(&lenders_changed);
        pthread_mutex_unlock(&lenders_lock);
    }
    // The driver rejects a copy that spans two registrations.
    uint64_t start = call->lent - call->owner, end = start + call->bytes;
    return end <= LOAD((*link)->registered) && start / PIECE_BYTES == (end - 1) / PIECE_BYTES;
}

bool mg_forget_lender(uint64_t address) {
    lender **link = link_to(address), *gone = *link;
    if (!gone)
        return true;
    pthread_mutex_lock(&lenders_lock);
    *link = gone->next;
    while (registering == gone)
        pthread_cond_wait(&lenders_changed, &lenders_lock);
    pthread_mutex_unlock(&lenders_lock);
    bool succeeded = true;
    for (uint64_t at = 0; succeeded && at < gone->registered; at += PIECE_BYTES) {
        succeeded = CALL(RUNTIME, cudaHostUnregister, in_proxy(address + at));
        note_progress();
    }
    free(gone);
    return succeeded;
}

int mg_take_loan_refusal(void) {
    return __atomic_exchange_n(&refusal, 0, __ATOMIC_ACQ_REL);
}

loan_kind loan_of(const mg_upload *call) {
    if (!is_on_loan(call))
        return NO_LOAN;
    if (taken - LOAD(settled) == MOST_LOANS)
        return LOAN_MUST_WAIT;
    return is_registered(call) ? DIRECT_LOAN : STAGED_LOAN;
}

void take_loan(uint64_t position, const char *bytes, uint64_t count) {
    static bool started;
    pthread_t thread;
    if (!started && pthread_create(&thread, NULL, settle, NULL))
        abort();
    started = true;
    loans[taken % MOST_LOANS] = (loan){position, bytes, count};
    futex_bump(&taken);
}

uint64_t first_loan(void) {
    uint32_t first = LOAD(settled);
    return first == taken ? UINT64_MAX : loans[first % MOST_LOANS].position;
}
