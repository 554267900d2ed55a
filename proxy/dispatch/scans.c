// What can be told of records without running them.
#include "internal.h"

bool touches_no_memory(const mg_record *record) {
    return !is_call(record) || record->op == MG_OP_release || record->op == MG_OP_forget ||
           record->op == MG_OP_event_record || record->op == MG_OP_event_wait;
}

uint64_t add_launch_shape(uint64_t shape, const mg_launch *launch) {
    shape = mix(shape + state.channel->kernels[launch->function.kernel].name_hash);
    for (int axis = 0; axis < 3; axis++)
        shape = mix(shape + ((uint64_t)launch->grid[axis] << 32 | launch->block[axis]));
    return shape;
}

uint64_t mg_scan_update(uint64_t position, uint32_t thread, uint64_t *calls) {
    for (uint64_t tail = LOAD(state.channel->tail); position < tail;) {
        const mg_record *record = sound_record(position, tail);
        if (!record)
            break;
        bool talks_to_host =
            record->op == MG_OP_upload || record->op == MG_OP_download || record->op == MG_OP_fence;
        if (!touches_no_memory(record) &&
            (!(record->flags & MG_ON_STREAM) || talks_to_host || record->thread != thread))
            break;
        *calls += is_call(record);
        position += record->size;
    }
    return position;
}

uint64_t mg_update_shape(uint64_t position, uint64_t end) {
    uint64_t shape = 0;
    for (const mg_record *record; position < end; position += record->size) {
        record = sound_record(position, end);
        if (!record)
            return 0;
        if (!(record->flags & MG_ON_STREAM) || touches_no_memory(record))
            continue;
        shape = mix(shape + record->op + 1);
        if (record->op == MG_OP_launch)
            shape = add_launch_shape(shape, (const mg_launch *)record);
    }
    return shape | 1;
}
