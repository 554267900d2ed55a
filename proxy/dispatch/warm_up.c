// Makes ahead of a replay what its records would make at their first use, while the proxy waits for NCCL.
#include "internal.h"

enum { PIECE = 1024, UPDATES = 2 }; // the first may come at once, so only two cover a whole step

static bool is_blas(const mg_record *record) {
    return record_shapes[record->op].is_layer && record->op != MG_OP_math && record->op != MG_OP_graph_launch;
}

// What fails here fails again in the replay, which knows what to do about it.
mg_stop mg_warm_up(mg_look_ahead *ahead) {
    uint64_t tail = LOAD(state.channel->tail);
    int64_t deadline = now_ns() + 10 * MILLISECONDS;
    for (int count = 0; count < PIECE && now_ns() < deadline; count++) {
        bool is_over = ahead->position >= tail || ahead->updates == UPDATES;
        const mg_record *record = is_over ? NULL : sound_record(ahead->position, tail);
        if (!record)
            return MG_DONE;
        ahead->position += record->size;
        ahead->updates += record->op == MG_OP_update_end;
        if (is_rejected(record))
            continue;
        if (record->op == MG_OP_launch && lacks_kernel((const mg_launch *)record))
            return MG_NEED_KERNEL;
        if (record->op == MG_OP_math)
            warm_up_math((const mg_math *)record);
        else if (is_blas(record))
            warm_up_blas(record);
    }
    return MG_TIMED_OUT;
}
