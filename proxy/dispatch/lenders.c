// A lender is a pinned allocation of the trainer's that the device copies straight from or into. A thread
// registers each with the driver, a piece at a time, once a large copy has named it.
#include <pthread.h>

#include "internal.h"

enum { PIECE_BYTES = 256 << 20 };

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

static cudaError_t register_piece(const lender *owner, uint64_t bytes) {
    char *start = in_proxy(owner->address + owner->registered);
    (void)madvise(start, bytes, MADV_POPULATE_WRITE); // or the driver would, with its lock held
    mg_begin_setup(MG_PINNING);
    cudaError_t status = NEED(cudaSetDevice)(mg_ordinal(owner->device));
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
        STORE(owner->is_refused, status != cudaSuccess);
        if (status)
            STORE(refusal, (int)status);
        else
            STORE(owner->registered, owner->registered + bytes);
        futex_bump(&state.channel->work);
    }
    return unused;
}

static lender **link_to(uint64_t address) {
    lender **link = &lenders;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    return link;
}

registration registration_of(mg_range allocation, uint64_t end, uint32_t stream) {
    static bool started;
    lender **link = link_to(allocation.address), *found = *link;
    if (found && end - found->address <= LOAD(found->registered))
        return REGISTERED;
    if (found && (LOAD(found->is_refused) || end - found->address > found->bytes))
        return REFUSED;
    pthread_t thread;
    started = started || !pthread_create(&thread, NULL, register_lenders, NULL);
    pthread_mutex_lock(&lenders_lock);
    if (found) {
        *link = found->next;
    } else {
        found = must_allocate(sizeof *found);
        *found = (lender){
            .address = allocation.address, .bytes = allocation.bytes, .device = stream_device(stream)};
    }
    found->next = lenders; // the thread's next piece is of this one
    lenders = found;
    pthread_cond_broadcast(&lenders_changed);
    pthread_mutex_unlock(&lenders_lock);
    return started ? REGISTERING : REFUSED;
}

uint64_t room_in_piece(mg_range allocation, uint64_t address) {
    return PIECE_BYTES - (address - allocation.address) % PIECE_BYTES;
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
