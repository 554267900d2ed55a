// Uploads whose bytes are still in the trainer's pinned memory. The device copies straight from there, while
// threads put them into the log. The script may not reuse its buffer before it has seen the copy finish, so
// nothing from that ticket on finishes until the log has them.
//
// Until that memory has been registered with the driver, loans are staged.
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#include "internal.h"

enum { MOST_LOANS = 1024, MOST_THREADS = 4 /* together as fast as the link */ };

typedef struct {
    uint64_t position;
    const char *bytes;
    uint64_t count;
    bool is_in_log;
} loan;

static loan loans[MOST_LOANS];
static uint32_t taken;                                   // the loop writes it
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for the threads, which write these
static uint32_t begun, settled;

const char *upload_bytes(const mg_upload *call) {
    return is_on_loan(call) ? in_proxy(call->lent) : (const char *)(call + 1);
}

// Then no write to them can give SIGBUS. Asking the kernel would take as long as the copy.
static bool has_kept_pages(uint64_t position, uint64_t count) {
    return position + count <= LOAD(state.channel->kept_until) && LOAD(state.channel->kept_from) <= position;
}

// By way of the file, whose new pages then need neither zeroing nor mapping. Each write holds its lock.
static void write_new_pages(uint64_t position, const char *bytes, uint64_t count) {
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

static void put_in_log(const loan *next) {
    mg_upload *call = (mg_upload *)record_at(next->position);
    uint64_t start = next->position + sizeof *call, offset = next->position % state.log_bytes;
    if (has_kept_pages(start, next->count)) {
        STORE(call->data_checksum, copy_and_checksum((char *)(call + 1), next->bytes, next->count, offset));
    } else {
        write_new_pages(start, next->bytes, next->count);
        STORE(call->data_checksum, upload_checksum(call, next->bytes, next->count));
    }
}

static loan *await_loan(void) {
    for (;;) {
        pthread_mutex_lock(&lock);
        uint32_t seen = LOAD(taken);
        loan *next = begun == seen ? NULL : &loans[begun++ % MOST_LOANS];
        pthread_mutex_unlock(&lock);
        if (next)
            return next;
        futex_sleep(&taken, seen, 3600 * SECONDS);
    }
}

static void *settle(void *unused) {
    be_patient();
    for (;;) {
        loan *next = await_loan();
        put_in_log(next);
        pthread_mutex_lock(&lock);
        next->is_in_log = true;
        while (settled != begun && loans[settled % MOST_LOANS].is_in_log)
            STORE(settled, settled + 1);
        pthread_mutex_unlock(&lock);
        futex_bump(&state.channel->work);
    }
    return unused;
}

// They leave half the cores to the trainer and the loop, which are launching the step meanwhile.
static void start_threads(void) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) ? MOST_THREADS : (CPU_COUNT(&cores) + 1) / 2;
    pthread_t thread;
    for (int i = 0; i < count && i < MOST_THREADS; i++)
        if (pthread_create(&thread, NULL, settle, NULL) && !i)
            abort();
}

loan_kind loan_of(const mg_upload *call) {
    if (!is_on_loan(call))
        return NO_LOAN;
    if (taken - LOAD(settled) == MOST_LOANS)
        return LOAN_MUST_WAIT;
    mg_range lender = {call->owner, call->owner_bytes};
    bool is_direct = registration_of(lender, call->lent + call->bytes, call->record.stream) == REGISTERED &&
                     call->bytes <= room_in_piece(lender, call->lent);
    return is_direct ? DIRECT_LOAN : STAGED_LOAN;
}

void take_loan(uint64_t position, const char *bytes, uint64_t count) {
    static bool started;
    if (!started)
        start_threads();
    started = true;
    loans[taken % MOST_LOANS] = (loan){position, bytes, count, false};
    futex_bump(&taken);
}

bool has_loan_in(const char *bytes, uint64_t count) {
    for (uint32_t i = LOAD(settled); i != taken; i++)
        if (overlap(bytes, count, loans[i % MOST_LOANS].bytes, loans[i % MOST_LOANS].count))
            return true;
    return false;
}

uint64_t first_loan(void) {
    uint32_t first = LOAD(settled);
    return first == taken ? UINT64_MAX : loans[first % MOST_LOANS].position;
}
