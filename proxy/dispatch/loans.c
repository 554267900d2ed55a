// Uploads whose bytes are still in the trainer's pinned memory. The device copies straight from there, while
// a thread puts them into the log. The script may not reuse its buffer before it has seen the copy finish, so
// nothing from that ticket on finishes until the log has them.
//
// Until that memory has been registered with the driver, loans are staged.
#include <errno.h>
#include <pthread.h>
#include <stdio.h>

#include "internal.h"

enum { MOST_LOANS = 1024 };

typedef struct {
    uint64_t position;
    const char *bytes;
    uint64_t count;
} loan;

static loan loans[MOST_LOANS];
static uint32_t taken, settled; // the loop writes the first, and the thread the second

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

static void *settle(void *unused) {
    be_patient();
    for (;;) {
        while (LOAD(taken) == settled)
            futex_sleep(&taken, settled, 3600 * SECONDS);
        const loan *next = &loans[settled % MOST_LOANS];
        mg_upload *call = (mg_upload *)record_at(next->position);
        if (has_kept_pages(next->position + sizeof *call, next->count))
            memcpy(call + 1, next->bytes, next->count);
        else
            write_new_pages(next->position + sizeof *call, next->bytes, next->count);
        STORE(call->data_checksum, upload_checksum(call, next->bytes, next->count));
        STORE(settled, settled + 1);
        futex_bump(&state.channel->work);
    }
    return unused;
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
    pthread_t thread;
    if (!started && pthread_create(&thread, NULL, settle, NULL))
        abort();
    started = true;
    loans[taken % MOST_LOANS] = (loan){position, bytes, count};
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
