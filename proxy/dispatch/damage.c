// The proxy's way to what the trainer has written. A replay would meet damage again, so it stops the job.
#include <sys/stat.h>

#include "internal.h"

bool note_damage(uint64_t position, const char *flaw) {
    state.error = (mg_error){.flaw = flaw, .position = position};
    return false;
}

static bool is_flawless(uint64_t position, const char *flaw) {
    return !flaw || note_damage(position, flaw);
}

// Files only grow, so `known` spares the system call.
static bool is_in_file(int file, uint64_t *known, uint64_t at, uint64_t bytes) {
    struct stat status;
    if ((at > *known || bytes > *known - at) && !fstat(file, &status))
        *known = (uint64_t)status.st_size;
    return at <= *known && bytes <= *known - at;
}

// Past the end of the file, the mapping gives a bus error.
static const char *pinned_flaw(const mg_record *record) {
    static uint64_t size;
    const mg_download *download = (const mg_download *)record;
    const mg_upload *upload = (const mg_upload *)record;
    bool is_there = true;
    if (record->op == MG_OP_download)
        is_there = is_in_file(state.pinned_file, &size, download->pinned_offset, download->bytes);
    else if (record->op == MG_OP_upload && LOAD(upload->lent))
        is_there = is_in_file(state.pinned_file, &size, pinned_offset(upload->owner), upload->owner_bytes);
    return is_there ? NULL : "a copy names pinned memory that does not exist";
}

mg_record *sound_record(uint64_t position, uint64_t end) {
    mg_record *record = record_at(position);
    const char *flaw = end - position > state.log_bytes
                           ? "its end is out of reach"
                           : mg_record_flaw(record, end - position, MG_IN_LOG, state.arena);
    return is_flawless(position, flaw ? flaw : pinned_flaw(record)) ? record : NULL;
}

const mg_record *sound_query(void) {
    const mg_record *request = (const mg_record *)state.channel->request;
    bool is_sound = !mg_record_flaw(request, MG_MAILBOX_BYTES, MG_IN_MAILBOX, state.arena) ||
                    note_damage(state.cursor, "the question in the mailbox is malformed");
    return is_sound ? request : NULL;
}

// The tail is read last, because the others follow it.
bool has_sound_counters(void) {
    const mg_channel *channel = state.channel;
    uint64_t head = LOAD(channel->head), reached = channel->reached, tail = LOAD(channel->tail);
    bool is_constant = channel->log_bytes == state.log_bytes && channel->arena == state.arena &&
                       channel->pinned == state.arena + ARENA_BYTES;
    return (is_constant && tail % 8 == 0 && head <= tail && reached <= tail && state.cursor <= tail) ||
           note_damage(state.cursor, "its counters contradict each other");
}

bool is_in_catalog(uint64_t at, uint64_t bytes) {
    static uint64_t size;
    return (bytes && is_in_file(state.catalog, &size, at, bytes)) ||
           note_damage(state.cursor, "a record names something that is not in the catalog");
}

static bool read_catalog(void *into, uint64_t at, uint64_t bytes) {
    return pread(state.catalog, into, bytes, (off_t)at) == (ssize_t)bytes ||
           note_damage(state.cursor, "the catalog cannot be read");
}

bool read_graph(char *records, const mg_graph_launch *call) {
    return read_catalog(records, call->kept_at, call->bytes) &&
           (!records_flaw(records, call->bytes, MG_IN_GRAPH, state.arena) ||
            note_damage(state.cursor, "a graph in the catalog is malformed"));
}

bool read_recipe(mg_item *recipe, const mg_kept *place) {
    return read_catalog(recipe, place->at, place->bytes) &&
           is_flawless(state.cursor, recipe_flaw(recipe, place));
}
