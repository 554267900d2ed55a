// Memory that was presumed dead and so not restored. Until the script lets go of it, any record that
// holds one of its addresses stops the loop before the device sees it.
#include "internal.h"

bool is_tainted(const mg_record *record) {
    if (!(record->flags & MG_ON_STREAM) && record->op != MG_OP_group)
        return false;
    const uint64_t *end = (const uint64_t *)((const char *)record + record->size);
    for (const uint64_t *word = (const uint64_t *)(record + 1); word < end; word++) {
        if (*word - state.channel->arena >= ARENA_BYTES)
            continue;
        size_t low = 0, high = state.guard_count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (state.guards[middle].address <= *word)
                low = middle + 1;
            else
                high = middle;
        }
        if (low && *word - state.guards[low - 1].address < state.guards[low - 1].bytes) {
            state.address = *word;
            return true;
        }
    }
    return false;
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
