// The proxy's way to what the trainer has written: nothing is used unless it has its checksum.
#include <sys/stat.h>

#include "internal.h"

bool note_damage(uint64_t position, const char *flaw) {
    state.error = (mg_error){.flaw = flaw, .position = position};
    return false;
}

static bool is_flawless(uint64_t position, const char *flaw) {
    return !flaw || note_damage(position, flaw);
}

const char *mg_checksum_flaw(const mg_record *record, uint64_t room, uint64_t offset) {
    uint64_t size = LOAD(record->size), found = LOAD(record->checksum);
    bool matches = size >= sizeof *record && size <= room &&
                   record_checksum(record, size, offset) == (found & 1 ? found ^ REJECTED : found);
    return matches ? NULL : "a record does not have its checksum";
}

static uint64_t offset_of(const void *record) {
    return (uint64_t)((const char *)record - state.log);
}

bool is_unchanged(const mg_record *record, uint64_t ticket) {
    return is_flawless(state.cursor, mg_checksum_flaw(record, ticket - state.cursor, offset_of(record)));
}

void mg_reject(mg_record *record) {
    STORE(record->checksum, record->checksum ^ REJECTED);
}

uint64_t upload_checksum(const mg_upload *call, const char *bytes, uint64_t count) {
    return checksum_of(bytes, count, offset_of(call));
}

bool has_sound_bytes(const mg_upload *call, const char *bytes, uint64_t count) {
    return upload_checksum(call, bytes, count) == LOAD(call->data_checksum) ||
           note_damage(state.cursor, "an upload's bytes do not have their checksum");
}

static uint64_t answer_checksum(const mg_download *download) {
    size_t start = offsetof(mg_download, data_checksum) + sizeof download->data_checksum;
    return checksum_of((const char *)download + start, download->record.size - start, offset_of(download));
}

void begin_proxy_write(mg_record *download) {
    STORE(((mg_download *)download)->data_checksum, UNWRITTEN);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

void end_proxy_write(mg_record *download) {
    STORE(((mg_download *)download)->data_checksum, answer_checksum((mg_download *)download));
}

static const char *answer_flaw(const mg_record *record) {
    const mg_download *download = (const mg_download *)record;
    bool matches = record->op != MG_OP_download || download->data_checksum == UNWRITTEN ||
                   download->data_checksum == answer_checksum(download);
    return matches ? NULL : "what was kept of an answer does not have its checksum";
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
    if (record->op == MG_OP_download && is_large(download))
        is_there =
            is_in_file(state.pinned_file, &size, pinned_offset(download->owner), download->owner_bytes);
    else if (record->op == MG_OP_download && !download->reading.is_hidden)
        is_there = is_in_file(state.pinned_file, &size, download->pinned_offset, download->bytes);
    else if (record->op == MG_OP_upload && is_on_loan(upload))
        is_there = is_in_file(state.pinned_file, &size, pinned_offset(upload->owner), upload->owner_bytes);
    return is_there ? NULL : "a copy names pinned memory that does not exist";
}

mg_record *sound_record(uint64_t position, uint64_t end) {
    mg_record *record = record_at(position);
    const char *flaw = end - position > state.log_bytes
                           ? "its end is out of reach"
                           : mg_record_flaw(record, end - position, MG_IN_LOG, state.arena);
    flaw = flaw ? flaw : mg_checksum_flaw(record, end - position, offset_of(record));
    flaw = flaw ? flaw : answer_flaw(record);
    return is_flawless(position, flaw ? flaw : pinned_flaw(record)) ? record : NULL;
}

const mg_record *sound_query(void) {
    const mg_record *request = (const mg_record *)state.channel->request;
    bool is_sound = !mg_record_flaw(request, MG_MAILBOX_BYTES, MG_IN_MAILBOX, state.arena) &&
                    !mg_checksum_flaw(request, MG_MAILBOX_BYTES, 0);
    return is_sound || note_damage(state.cursor, "the question in the mailbox has been overwritten") ? request
                                                                                                     : NULL;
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

uint64_t mg_log_checksum(const char *bytes, size_t count, uint64_t offset) {
    return checksum_of(bytes, count, offset);
}

static bool read_catalog(void *into, uint64_t at, uint64_t bytes) {
    return read_entry(state.catalog, into, at, bytes) ||
           note_damage(state.cursor, "an entry of the catalog does not have its checksum");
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
