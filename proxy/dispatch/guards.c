// Memory that was presumed dead and so not restored. Until the script lets go of it, any record that
// holds one of its addresses stops the loop before the device sees it.
#include "internal.h"

static bool names_guarded_memory(const void *start, size_t bytes) {
    for (size_t at = 0; at + 8 <= bytes; at += 8) {
        uint64_t word;
        memcpy(&word, (const char *)start + at, 8);
        if (word - state.channel->arena >= ARENA_BYTES)
            continue;
        size_t low = 0, high = state.guard_count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (state.guards[middle].address <= word)
                low = middle + 1;
            else
                high = middle;
        }
        if (low && word - state.guards[low - 1].address < state.guards[low - 1].bytes) {
            state.address = word;
            return true;
        }
    }
    return false;
}

bool is_tainted(const mg_record *record) {
    const mg_graph_launch *graph = (const mg_graph_launch *)record;
    if (record->op == MG_OP_graph_launch)
        return names_guarded_memory(graph_records(graph), graph->bytes);
    const mg_upload *upload = (const mg_upload *)record;
    if (record->op == MG_OP_upload)
        return names_guarded_memory(&upload->dst, 8) ||
               names_guarded_memory(upload_bytes(upload), upload->bytes);
    return (record->flags & MG_ON_STREAM || record->op == MG_OP_group) &&
           names_guarded_memory(record + 1, record->size - sizeof *record);
}

void release_guards(uint64_t address, uint64_t bytes) {
    size_t kept = 0;
    for (size_t i = 0; i < state.guard_count; i++) {
        const mg_range *guard = &state.guards[i];
        if (guard->address < address || guard->address + guard->bytes > address + bytes)
            state.guards[kept++] = *guard;
    }
    state.guard_count = kept;
}
