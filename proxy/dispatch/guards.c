// Memory that was presumed dead and so not restored. Until the script lets go of it, any record that
// holds one of its addresses stops the loop before the device sees it.
#include "internal.h"

bool is_tainted(const mg_record *record) {
    state.address = address_named(record, (ranges){state.guards, state.guard_count}, (ranges){0});
    return state.address;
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
