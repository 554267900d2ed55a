// Round trips outside the log, and the cache that keeps them out of a steady step.
// A question stays in the mailbox until it is answered, so it outlives a proxy.
#include "shim.h"

enum { BUCKETS = 4096 };

typedef struct answer {
    struct answer *next;
    size_t bytes;
    cudaError_t status;
    uint64_t data[]; // the request, then the reply
} answer;

static pthread_mutex_t mailbox_lock = PTHREAD_MUTEX_INITIALIZER;
static answer *answers[BUCKETS]; // only ever pushed to, under mailbox_lock

static void address(mg_record *request, mg_op op, int device, size_t bytes) {
    *request = (mg_record){.size = (uint32_t)bytes, .op = (uint16_t)op, .device = (uint8_t)device};
}

static cudaError_t exchange(const mg_record *request, void *reply, size_t reply_bytes) {
    mg_channel *channel = attachment.channel;
    memcpy(channel->request, request, request->size);
    channel->asked_at = LOAD(channel->tail);
    STORE(channel->asked, channel->asked + 1);
    TRY(await(&channel->served, channel->asked));
    if (reply_bytes)
        memcpy(reply, channel->reply, reply_bytes);
    return (cudaError_t)channel->reply_status;
}

cudaError_t ask(mg_op op, int device, mg_record *request, size_t bytes, void *reply, size_t reply_bytes) {
    TRY(attach());
    address(request, op, device, bytes);
    pthread_mutex_lock(&mailbox_lock);
    cudaError_t status = exchange(request, reply, reply_bytes);
    pthread_mutex_unlock(&mailbox_lock);
    return status;
}

cudaError_t ask_at_length(mg_op op, int device, mg_record *request, size_t bytes, char **reply,
                          size_t *length) {
    TRY(attach());
    address(request, op, device, bytes);
    pthread_mutex_lock(&mailbox_lock);
    cudaError_t status = exchange(request, NULL, 0);
    if (!status) {
        *length = attachment.channel->reply_bytes;
        *reply = memcpy(must_allocate(NULL, *length + 1), attachment.channel->reply, *length);
    }
    pthread_mutex_unlock(&mailbox_lock);
    return status;
}

static const answer *remembered(answer **bucket, const mg_record *request) {
    for (const answer *known = LOAD(*bucket); known; known = known->next)
        if (known->bytes == request->size && !memcmp(known->data, request, known->bytes))
            return known;
    return NULL;
}

// The first answer is final: a later proxy might choose another algorithm, and with it other bits.
// The request must have no padding.
cudaError_t ask_once(mg_op op, int device, mg_record *request, size_t bytes, void *reply,
                     size_t reply_bytes) {
    TRY(attach());
    address(request, op, device, bytes);
    uint64_t hash = 0;
    for (size_t at = 0; at + sizeof hash <= bytes; at += sizeof hash) {
        uint64_t word;
        memcpy(&word, (char *)request + at, sizeof word);
        hash = mix(hash + word);
    }
    answer **bucket = &answers[hash % BUCKETS];
    const answer *known = remembered(bucket, request);
    if (!known) {
        pthread_mutex_lock(&mailbox_lock);
        known = remembered(bucket, request);
        if (!known) {
            answer *fresh = must_allocate(NULL, sizeof *fresh + bytes + reply_bytes);
            fresh->next = *bucket;
            fresh->bytes = bytes;
            memcpy(fresh->data, request, bytes);
            fresh->status = exchange(request, (char *)fresh->data + bytes, reply_bytes);
            STORE(*bucket, fresh);
            known = fresh;
        }
        pthread_mutex_unlock(&mailbox_lock);
    }
    memcpy(reply, (const char *)known->data + bytes, reply_bytes);
    return known->status;
}
