// Which calls name which weights between two updates. A check then needs to cover only the blocks that have
// been used, and a change while none but known readers ran is unlikely to be the script's.
#include <pthread.h>

#include "weights.h"

weight_table weights;
// The device thread holds it to change the table's size or generation, and other threads to use the table.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static weight **by_address;
static uint64_t last_used_bytes; // since the last update, as is the next
static bool has_computed;

static int compare_addresses(const void *left, const void *right) {
    uint64_t a = (*(weight *const *)left)->place.address, b = (*(weight *const *)right)->place.address;
    return a < b ? -1 : a > b;
}

void forget_writes(void) {
    while (weights.written_count)
        weights.items[weights.written[--weights.written_count]].writing = 0;
}

void mg_list_weights(const mg_weight *places, size_t count, bool are_new) {
    pthread_mutex_lock(&lock);
    weights.generation++;
    forget_writes();
    weight *old = weights.items;
    weights.items = must_allocate((count + 1) * sizeof *weights.items);
    free((void *)by_address);
    by_address = (weight **)must_allocate((count + 1) * sizeof *by_address);
    for (size_t i = 0; i < count; i++) {
        // A later optimizer's blocks come after the others, and some optimizers move their state at each
        // step.
        if (!are_new && i < weights.count &&
            (count == weights.count || old[i].place.address == places[i].address))
            weights.items[i] = old[i];
        weights.items[i].place = places[i];
        by_address[i] = &weights.items[i];
    }
    weights.count = count;
    free(old);
    if (count)
        qsort((void *)by_address, count, sizeof *by_address, compare_addresses);
    pthread_mutex_unlock(&lock);
}

void mg_expect_sums(const uint64_t *sums, bool is_new_step) {
    pthread_mutex_lock(&lock);
    weights.generation++;
    for (size_t i = 0; i < weights.count; i++) {
        weight *each = &weights.items[i];
        each->sum = each->latest = sums[i];
        each->unchecked = each->proven = 0;
        each->tracking = ONLY_READ;
        each->writer = NO_STREAM;
        each->changed = each->is_unexplained = each->holds_results = false;
        if (is_new_step) {
            each->calls = each->trusted = 0;
            each->is_freed = false;
        }
    }
    weights.unchecked = 0;
    if (is_new_step) {
        forget_writes();
        weights.step = state.step;
        state.has_freed_weights = false;
        last_used_bytes = 0;
        has_computed = false;
    }
    pthread_mutex_unlock(&lock);
}

static weight *weight_at(uint64_t address) {
    size_t low = 0, high = address - state.arena < ARENA_BYTES ? weights.count : 0;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (by_address[middle]->place.address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    weight *below = low ? by_address[low - 1] : NULL;
    return below && address - below->place.address < below->place.bytes && !below->is_freed ? below : NULL;
}

bool frees_weights(const mg_record *record) {
    return record->op == MG_OP_release && weight_at(((const mg_release *)record)->address);
}

void release_weights(uint64_t address) {
    weight *freed = state.is_resting ? weight_at(address) : NULL;
    if (freed) {
        STORE(freed->is_freed, true);
        freed->unchecked = 0;
        state.has_freed_weights = true;
    }
}

void rewind_weights(void) {
    forget_writes();
    for (weight *each = weights.items; each < weights.items + weights.count; each++)
        each->suspect.is_rewound = each->suspect.step;
}

bool is_reexamined(const weight *block) {
    return block->suspect.is_rewound && block->suspect.step == weights.step;
}

void note_writer(weight *block, uint32_t stream) {
    STORE(block->writer, block->writer == NO_STREAM || block->writer == stream ? stream : MANY_STREAMS);
}

static void note_use(weight *used, uint32_t kind, bool may_write) {
    uint32_t index = 0;
    while (index < used->kind_count && used->kinds[index] != kind)
        index++;
    if (index == used->kind_count && index < KINDS_OF_CALL)
        used->kinds[used->kind_count++] = kind;
    uint64_t bit = UINT64_C(1) << index;
    uint64_t trusted = is_reexamined(used) ? used->suspect.trusted : used->readers & ~LOAD(used->writers);
    STORE(used->calls, used->calls | bit);
    used->unchecked = weights.unchecked = UINT64_MAX;
    last_used_bytes = used->place.bytes;
    if (!may_write || trusted & bit) {
        STORE(used->trusted, used->trusted | bit);
    } else if (used->writing || weights.written_count < MOST_BLOCKS) {
        if (!used->writing)
            weights.written[weights.written_count++] = (uint32_t)(used - weights.items);
        used->writing |= bit;
    } else {
        note_writer(used, MANY_STREAMS);
        used->tracking = UNTRACKED;
    }
}

static void scan(const void *start, size_t bytes, uint64_t caller) {
    for (size_t at = 0; at + 8 <= bytes; at += 8) {
        uint64_t word;
        memcpy(&word, (const char *)start + at, 8);
        weight *used = weight_at(word);
        if (used)
            note_use(used, (uint32_t)mix(caller + at), true);
    }
}

static bool only_moves_data(const mg_record *record) {
    return record->op == MG_OP_launch || record->op == MG_OP_copy || record->op == MG_OP_copy_2d ||
           record->op == MG_OP_cudaMemsetAsync || record->op == MG_OP_group;
}

void note_uses(const mg_record *record) {
    const mg_graph_launch *graph = (const mg_graph_launch *)record;
    uint64_t caller = mix(record->op);
    if (record->op == MG_OP_download) {
        uint64_t source = ((const mg_download *)record)->src;
        weight *used = weight_at(source);
        if (used &&
            source - used->place.address < MG_COPY_CHUNK) // once for a large block, and not for each part
            note_use(used, (uint32_t)caller, false);
    } else if (record->op == MG_OP_upload) {
        scan(&((const mg_upload *)record)->dst, 8, caller);
    } else if (record->op == MG_OP_graph_launch) {
        const char *records = graph_records(graph);
        scan(records, records ? graph->bytes : 0, mix(caller + graph->kept_at));
        has_computed = true;
    } else if (!touches_no_memory(record) && record->op != MG_OP_fence) {
        if (record->op == MG_OP_launch)
            caller = mix(caller + ((const mg_launch *)record)->function.kernel);
        scan(record + 1, record->size - sizeof *record, caller);
        has_computed = has_computed || !only_moves_data(record);
    }
}

// A few numbers are only being logged. What a gather or a conversion has made of a weight is about as large,
// and no forward pass comes before it.
bool is_export(const mg_record *record) {
    enum { FEW_BYTES = 64, MOST_SHRINKAGE = 4 };
    const mg_download *download = (const mg_download *)record;
    if (record->op != MG_OP_download || download->reading.is_hidden || state.cursor < state.channel->reached)
        return false;
    if (state.stops_any_read)
        return true;
    if (state.has_exported || download->bytes <= FEW_BYTES)
        return false;
    bool is_as_large =
        download->bytes >= MG_COPY_CHUNK || download->bytes * MOST_SHRINKAGE >= last_used_bytes;
    return weight_at(download->src) || (state.is_resting && last_used_bytes && is_as_large && !has_computed);
}

bool mg_has_freed_state(void) {
    uint64_t freed = LOAD(state.channel->first_freed[(state.step - 1) % MG_WATCHED_STEPS]);
    return state.step && state.step_start <= freed && freed <= state.cursor;
}

static void compare_with_latest(weight *block, uint64_t sum) {
    if (sum == block->latest)
        return;
    block->latest = sum;
    block->changed = block->is_unexplained = block->holds_results = true;
    if (!is_reexamined(block)) {
        block->suspect.step = weights.step;
        block->suspect.trusted = LOAD(block->trusted);
        block->suspect.is_rewound = false;
    }
}

static bool judge(weight *block, uint32_t stream, const checked_block *checked, uint64_t sum) {
    uint32_t writer = LOAD(block->writer);
    bool is_for_result = checked->purpose == AGAINST_SUM || checked->purpose == AGAINST_LATEST;
    // A later write on another stream, or by the next owner of the memory, may have overtaken this check.
    if (LOAD(block->is_freed) && writer != stream)
        return false;
    if (checked->purpose == AGAINST_SUM || (writer != NO_STREAM && writer != stream)) {
        bool differs = is_for_result && sum != block->sum;
        block->changed = block->changed || differs;
        return differs || (is_for_result && block->holds_results);
    }
    if (checked->purpose == AFTER_WRITE) {
        block->proven |= sum != block->latest ? checked->kinds : 0;
        block->latest = sum;
    }
    compare_with_latest(block, sum);
    return is_for_result && block->holds_results;
}

// Returns whether a result of the block must wait for the agent.
bool note_sum(uint64_t generation, uint32_t stream, const checked_block *checked, uint64_t sum) {
    pthread_mutex_lock(&lock);
    bool holds =
        generation == weights.generation && judge(&weights.items[checked->index], stream, checked, sum);
    pthread_mutex_unlock(&lock);
    return holds;
}

void mg_note_change(uint32_t index, uint64_t sum) {
    pthread_mutex_lock(&lock);
    weight *block = &weights.items[index];
    block->changed = block->changed || !block->is_freed;
    if (!block->is_freed && block->tracking != UNTRACKED)
        compare_with_latest(block, sum);
    pthread_mutex_unlock(&lock);
}

static uint64_t possible_writers(const weight *block) {
    return LOAD(block->calls) & (block->is_unexplained ? UINT64_MAX : ~block->readers | block->writers);
}

void accept_changes(void) {
    pthread_mutex_lock(&lock);
    for (weight *each = weights.items; each < weights.items + weights.count; each++) {
        if (each->changed)
            STORE(each->writers, each->writers | possible_writers(each));
        each->holds_results = false;
    }
    pthread_mutex_unlock(&lock);
}

// A replay is asked whether an unexplained change comes back, and the script's tracked writes are no answer.
static bool is_cleared(const weight *block) {
    return is_reexamined(block) && block->tracking == TRACKED && !block->is_unexplained;
}

size_t mg_list_changes(mg_change *changes, size_t room) {
    size_t count = 0;
    pthread_mutex_lock(&lock);
    for (uint32_t i = 0; i < weights.count && count < room; i++)
        if (weights.items[i].changed && !is_cleared(&weights.items[i]))
            changes[count++] = (mg_change){i, !weights.items[i].is_unexplained};
    pthread_mutex_unlock(&lock);
    return count;
}

void mg_learn_calls(void) {
    pthread_mutex_lock(&lock);
    for (weight *each = weights.items; each < weights.items + weights.count; each++) {
        uint64_t known = each->calls & ~(UINT64_C(1) << KINDS_OF_CALL);
        if (each->proven && each->tracking == TRACKED && !each->is_unexplained) {
            each->writers = (each->writers & ~(known & ~each->trusted)) | each->proven;
            each->readers |= known & ~each->proven;
        } else if (!each->changed) {
            each->writers |= each->proven;
            each->readers |= known;
        } else if (!each->is_unexplained || is_reexamined(each)) { // or else it may be the hardware's
            each->writers |= possible_writers(each);
        }
    }
    pthread_mutex_unlock(&lock);
}
