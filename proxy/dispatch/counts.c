// Tells a count that the script only logs from one that steers the model, as a router's do. Both may be read
// in the middle of a forward pass. But the log holds many passes: if the count has varied between them and
// the calls after it never have, those calls fit any count.
#include "internal.h"

enum { FEWEST_PROOFS = 3, INPUT_SHAPES = 256, UPLOAD_SAMPLE = 4096 };

// A forward pass, from the first count that one line reads in it.
typedef struct {
    uint64_t input;  // the shape of the layer before that count; only passes that share it are compared
    uint64_t counts; // a digest of all that the line reads
    uint64_t calls;  // their shapes, up to the last layer
} pass;

typedef enum { NOT_ASKED, LOGGED, STEERING } verdict;
static uint8_t verdicts[MG_LINE_KEYS];
static uint64_t replay_start;

static uint64_t add_words(uint64_t shape, const void *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)start + at, bytes - at < 8 ? bytes - at : 8);
        shape = mix(shape + (word - state.arena < ARENA_BYTES ? 0 : word));
    }
    return shape;
}

// All but its addresses. A kernel's arguments are left out, since they hold random offsets and padding.
static uint64_t add_shape(uint64_t shape, const mg_record *record) {
    const mg_upload *upload = (const mg_upload *)record;
    switch (record->op) {
    case MG_OP_launch:
        return add_launch_shape(shape, (const mg_launch *)record);
    case MG_OP_upload: // the counts may go back to the device
        return add_words(shape + upload->bytes, upload_bytes(upload),
                         upload->bytes < UPLOAD_SAMPLE ? upload->bytes : UPLOAD_SAMPLE);
    case MG_OP_group:
        for (const char *at = (const char *)(record + 1); at < (const char *)record + record->size;
             at += ((const mg_record *)at)->size)
            shape = add_words(shape, at + sizeof *record, ((const mg_record *)at)->size - sizeof *record);
        return shape;
    case MG_OP_download:
    case MG_OP_fence:
        return shape;
    default:
        return record->flags & MG_ON_STREAM && !touches_no_memory(record)
                   ? add_words(shape + record->op, record + 1, record->size - sizeof *record)
                   : shape;
    }
}

static bool is_count_of(const mg_record *record, uint32_t line) {
    const mg_download *download = (const mg_download *)record;
    return record->op == MG_OP_download && download->reading.line_key == line &&
           download->reading.has_graph && !download->reading.is_hidden;
}

static verdict judge(uint32_t line) {
    pass earlier[INPUT_SHAPES] = {0}, current = {0};
    uint64_t last_layer = 0, calls = 0, tail = LOAD(state.channel->tail);
    unsigned proofs = 0;
    const mg_record *record;
    for (uint64_t at = replay_start; at < tail && (record = sound_record(at, tail)); at += record->size) {
        if (record->flags & MG_BACKWARD || record->op == MG_OP_update_begin) {
            pass *like = &earlier[current.input % INPUT_SHAPES];
            bool is_comparable = current.counts && like->counts && like->input == current.input;
            if (is_comparable && like->calls != current.calls)
                return STEERING;
            proofs += is_comparable && like->counts != current.counts;
            *like = current.counts ? current : *like;
            current = (pass){0};
            calls = 0;
        } else if (is_count_of(record, line)) {
            if (at + record->size > state.channel->done[stream_slot(record->stream)])
                break; // the script has yet to get it
            current.input = current.counts ? current.input : last_layer;
            current.counts = mix(current.counts + ((const mg_download *)record)->hash) | 1;
        } else {
            calls = current.counts ? add_shape(calls, record) : 0;
            if (record_shapes[record->op].is_layer) {
                last_layer = add_shape(0, record);
                current.calls = calls;
            }
        }
    }
    return proofs >= FEWEST_PROOFS ? LOGGED : STEERING;
}

bool is_only_logged(const mg_download *count) {
    uint8_t *known = &verdicts[count->reading.line_key];
    *known = *known == NOT_ASKED ? (uint8_t)judge(count->reading.line_key) : *known;
    return *known == LOGGED;
}

void rewind_counts(void) {
    memset(verdicts, NOT_ASKED, sizeof verdicts);
    replay_start = state.cursor;
}
