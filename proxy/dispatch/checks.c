// Checks weights before anything that was computed from them leaves the GPU, by a download or a collective.
// A check goes on that call's own stream, and ends in a host function. If a block has changed, that function
// holds the stream until the agent has decided, so that neither this rank's script nor another's sees a
// result. A call that may write weights gets a check on either side, which holds only later results.
#include "weights.h"

enum { LANES = 8, PIECES = 2048, SMALLEST_PIECE = 16 << 10, THREADS = 256 };
enum { LANE_BYTES = MG_CHECK_BYTES / LANES };
_Static_assert(LANE_BYTES >= (PIECES + MOST_BLOCKS) * sizeof(mg_piece) + (MOST_BLOCKS + 1) * sizeof(uint64_t),
               "a lane holds the pieces and the sums of the largest check");

// The budget is 0.5% of the time, by what a check takes on an H100. What is not used is kept for an
// evaluation.
enum { TIME_PER_COST = 200, BYTES_PER_NANOSECOND = 3000 };
#define FIXED_COST (25 * MICROSECONDS)
#define FIRST_CREDIT (10 * SECONDS)
#define CREDIT_FOR_RESULTS (FIRST_CREDIT / 2) // the checks around writes leave this much
#define MOST_CREDIT (3600 * SECONDS)
#define FREEZE_POLL (5 * MILLISECONDS)

// Room on the device, for the checks of one stream at a time.
typedef struct {
    uint32_t stream;
    uint64_t queued, finished; // serial numbers; the host function writes the second
} lane;

// In staging memory, and followed by the pieces and the sums.
typedef struct {
    uint64_t serial, generation, position, step, half_step;
    uint32_t stream, count;
    bool may_hold, must_hold;
    lane *lane;
    const uint64_t *sums;
    checked_block blocks[];
} check;

static struct {
    void *kernel;
    uint64_t room;
    lane lanes[LANES];
    cudaEvent_t barrier;
    uint64_t barrier_count;
} devices[MG_MAX_DEVICES];
static uint64_t barriers_seen[MG_MAX_STREAMS];
static uint64_t serial, guarded_until;
static int64_t affordable_at;
static bool has_unchecked_gradients, reads_after_gradients;
static uint64_t second_half; // of the last step that has sent gradients

// Between the host functions and the threads that report and release them.
static uint32_t reports, releases; // futexes
static uint64_t released_serial;
static bool has_reporter;
static struct {
    uint64_t position, step;
    uint32_t stream;
} held; // until it is released, or a replay has come to it

void mg_offer_checks(int device, void *kernel, uint64_t room) {
    devices[device].kernel = kernel;
    devices[device].room = room;
}

void *checksum_kernel(int device) {
    return devices[device].kernel;
}

uint64_t half_step(void) {
    // A copy or a collective may be the first use of the new weights.
    uint64_t first_half = 2 * (state.is_resting && weights.unchecked ? state.step : state.work_step);
    return second_half == first_half + 1 ? second_half : first_half;
}

static void note_unchecked(uint64_t half) {
    if (LOAD(state.channel->last_unchecked[half % 2]) <= half)
        STORE(state.channel->last_unchecked[half % 2], half + 1);
}

static void hold(const check *failed) {
    bool is_reporter = false;
    for (uint32_t seen = LOAD(releases); failed->serial > LOAD(released_serial) && !is_frozen();
         seen = LOAD(releases)) {
        if (!is_reporter && !__atomic_exchange_n(&has_reporter, true, __ATOMIC_SEQ_CST)) {
            is_reporter = true;
            held.step = failed->step;
            held.stream = failed->stream;
            STORE(held.position, failed->position);
            futex_bump(&reports);
        }
        futex_sleep(&releases, seen, FREEZE_POLL);
    }
    if (is_reporter)
        STORE(has_reporter, false);
}

uint64_t mg_await_hold(void) {
    static uint32_t seen;
    while (LOAD(reports) == seen)
        futex_sleep(&reports, seen, 3600 * SECONDS);
    seen = LOAD(reports);
    return held.step;
}

// Also those behind the held one, which would only find the rest of what the script has written.
void mg_release_checks(void) {
    accept_changes();
    STORE(held.position, 0);
    STORE(released_serial, LOAD(serial));
    futex_bump(&releases);
}

static void compare(void *argument) {
    const check *done = argument;
    bool has_changed = false;
    for (uint32_t i = 0; i < done->count; i++)
        has_changed |= note_sum(done->generation, done->stream, &done->blocks[i], done->sums[i]);
    if (done->must_hold || (has_changed && done->may_hold))
        hold(done);
    if (has_changed && done->may_hold && !is_frozen()) // the agent has let it go
        note_unchecked(done->half_step);
    STORE(done->lane->finished, done->serial);
}

// A replay that is to show whether a change comes back must see all that the first run may have seen.
static bool is_thorough(void) {
    return state.validating || state.cursor < state.thorough_until;
}

static bool is_affordable(int64_t reserve) {
    int64_t now = now_ns();
    affordable_at = affordable_at ? affordable_at : now - FIRST_CREDIT;
    affordable_at = affordable_at > now - MOST_CREDIT ? affordable_at : now - MOST_CREDIT;
    return !state.has_check_budget || affordable_at + reserve <= now;
}

static bool can_check(const weight *block, uint32_t stream) {
    // The last bytes of an odd block are added on the host, so only an update's checks cover it.
    return block->place.device == stream_device(stream) && block->place.bytes % 4 == 0;
}

static bool is_tracked_on(const weight *block, uint32_t stream) {
    return block->tracking == ONLY_READ || (block->tracking == TRACKED && block->writer == stream);
}

static bool is_due(const weight *block, uint32_t stream) {
    return block->unchecked & stream_bit(stream) && can_check(block, stream) &&
           (is_tracked_on(block, stream) || is_thorough() || !(block->calls & LOAD(block->writers)));
}

static lane *find_lane(uint32_t stream) {
    lane *lanes = devices[stream_device(stream)].lanes, *idle = NULL;
    for (lane *each = lanes; each < lanes + LANES; each++) {
        if (LOAD(each->finished) == each->queued)
            idle = each;
        else if (each->stream == stream)
            return each;
    }
    return idle;
}

static bool launch_check(check *next, mg_piece *pieces, size_t piece_count, cudaStream_t on) {
    int device = stream_device(next->stream);
    size_t table_bytes = piece_count * sizeof *pieces, sum_bytes = (next->count + 1) * sizeof *next->sums;
    uint64_t table = devices[device].room + (uint64_t)(next->lane - devices[device].lanes) * LANE_BYTES;
    uint64_t sums = table + table_bytes, nan = sums + sum_bytes - sizeof nan;
    CUlaunchConfig config = {(unsigned)piece_count, 1, 1, THREADS, 1, 1, 0, on, NULL, 0};
    void *results = pieces + piece_count;
    memset(results, 0, sum_bytes);
    next->sums = results;
    return !piece_count ||
           (CALL(RUNTIME, cudaMemcpyAsync, (void *)table, pieces, table_bytes + sum_bytes,
                 cudaMemcpyHostToDevice, on) &&
            CALL(DRIVER, cuLaunchKernelEx, &config, devices[device].kernel, (void *[]){&table, &sums, &nan},
                 NULL) &&
            CALL(RUNTIME, cudaMemcpyAsync, results, (void *)sums, sum_bytes, cudaMemcpyDeviceToHost, on));
}

static outcome queue_check(uint32_t stream, lane *own, const checked_block *blocks, uint32_t count,
                           bool must_hold) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < count; i++)
        bytes += weights.items[blocks[i].index].place.bytes;
    // Small pieces, because one block of threads takes a tenth of a millisecond for a large one.
    uint64_t piece_bytes = ROUND_UP(bytes / PIECES + 1, (uint64_t)SMALLEST_PIECE);
    size_t most_pieces = bytes / piece_bytes + count, piece_count = 0;
    staging staged;
    cudaStream_t on;
    size_t head_bytes = sizeof(check) + count * sizeof *blocks;
    if (!real_stream(stream, &on) ||
        !stage(head_bytes + most_pieces * sizeof(mg_piece) + (count + 1) * sizeof(uint64_t), &staged))
        return FAILED;
    if (!staged.memory)
        return BLOCKED;
    check *next = (check *)staged.memory;
    mg_piece *pieces = (mg_piece *)(staged.memory + head_bytes);
    STORE(serial, serial + 1);
    *next = (check){serial, weights.generation, state.cursor, state.step, half_step(), stream,
                    count,  !is_thorough(),     must_hold,    own,        NULL};
    for (uint32_t i = 0; i < count; i++) {
        weight *block = &weights.items[blocks[i].index];
        if (blocks[i].purpose == AGAINST_SUM || blocks[i].purpose == AGAINST_LATEST)
            block->unchecked &= ~stream_bit(stream);
        next->blocks[i] = blocks[i];
        for (uint64_t at = 0, end = block->place.bytes; at < end; at += piece_bytes)
            pieces[piece_count++] = (mg_piece){block->place.address + at,
                                               end - at < piece_bytes ? end - at : piece_bytes, at / 4, i};
    }
    if (!is_thorough())
        affordable_at += TIME_PER_COST * (FIXED_COST + (int64_t)(bytes / BYTES_PER_NANOSECOND));
    own->stream = stream;
    own->queued = serial;
    note_work(stream, state.cursor);
    return launch_check(next, pieces, piece_count, on) &&
                   CALL(RUNTIME, cudaLaunchHostFunc, on, compare, next) && add_fence(stream, 0, &staged, NULL)
               ? EXECUTED
               : FAILED;
}

// A block that goes unchecked here stays due, and the result counts as unchecked.
static outcome check_stream(uint32_t stream) {
    static checked_block due[MOST_BLOCKS];
    // The replay of a check that held its stream tells the agent what it has found, even if that is nothing.
    bool must_hold =
        state.cursor < state.thorough_until && LOAD(held.position) == state.cursor && held.stream == stream;
    bool is_wanted = is_thorough() || (state.cursor >= state.channel->reached && is_affordable(0));
    lane *own = must_hold || (is_wanted && weights.unchecked & stream_bit(stream)) ? find_lane(stream) : NULL;
    if (!own || !devices[stream_device(stream)].kernel)
        return EXECUTED;
    for (uint32_t index = 0; index < weights.count;) {
        uint32_t count = 0;
        for (; index < weights.count && count < MOST_BLOCKS; index++) {
            if (is_due(&weights.items[index], stream))
                due[count++] = (checked_block){
                    0, index, is_tracked_on(&weights.items[index], stream) ? AGAINST_LATEST : AGAINST_SUM};
            else if (weights.items[index].unchecked & stream_bit(stream) && !is_thorough())
                note_unchecked(half_step());
        }
        bool holds = must_hold && index == weights.count;
        outcome result = count || holds ? queue_check(stream, own, due, count, holds) : EXECUTED;
        if (result != EXECUTED)
            return result;
    }
    weights.unchecked &= ~stream_bit(stream);
    return EXECUTED;
}

// Those of the record at the cursor that have had their first check.
static checked_block writes[MOST_BLOCKS];
static uint32_t write_count, write_stream;

// Until a step has shown which calls only read a block, every call would need two checks.
static bool is_worth_tracking(const weight *block) {
    return is_reexamined(block) ||
           (!is_thorough() && state.cursor >= state.channel->reached &&
            (block->readers || LOAD(block->writers)) && is_affordable(CREDIT_FOR_RESULTS));
}

static outcome begin_writes(uint32_t stream) {
    bool is_possible = stream != MANY_STREAMS && !state.is_glitching && devices[stream_device(stream)].kernel;
    lane *own = is_possible ? find_lane(stream) : NULL;
    uint32_t count = 0;
    for (uint32_t i = 0; i < weights.written_count; i++) {
        weight *block = &weights.items[weights.written[i]];
        bool is_tracked =
            own && is_tracked_on(block, stream) && can_check(block, stream) && is_worth_tracking(block);
        note_writer(block, stream);
        block->tracking = is_tracked ? TRACKED : UNTRACKED;
        if (is_tracked)
            writes[count++] = (checked_block){block->writing, weights.written[i], BEFORE_WRITE};
    }
    outcome result = count ? queue_check(stream, own, writes, count, false) : EXECUTED;
    if (result == EXECUTED) {
        forget_writes();
        write_count = count;
        write_stream = stream;
    }
    return result;
}

outcome end_writes(void) {
    uint32_t count = write_count;
    write_count = 0;
    for (uint32_t i = 0; i < count; i++)
        writes[i].purpose = AFTER_WRITE;
    lane *own = count && !state.is_glitching ? find_lane(write_stream) : NULL;
    outcome result = own ? queue_check(write_stream, own, writes, count, false) : BLOCKED;
    // The call has been made, and must not be made again.
    for (uint32_t i = 0; i < count && result == BLOCKED; i++)
        weights.items[writes[i].index].tracking = UNTRACKED;
    return result == FAILED ? FAILED : EXECUTED;
}

bool mg_lead_streams(int device) {
    cudaStream_t service;
    cudaEvent_t *barrier = &devices[device].barrier;
    devices[device].barrier_count++;
    return mg_borrow_stream(device, true, (void **)&service) &&
           (*barrier || CALL(RUNTIME, cudaEventCreateWithFlags, barrier, cudaEventDisableTiming)) &&
           CALL(RUNTIME, cudaEventRecord, *barrier, service);
}

static bool await_barrier(uint32_t stream) {
    cudaStream_t on;
    int device = stream_device(stream);
    uint64_t latest = devices[device].barrier_count * MG_MAX_DEVICES + (uint64_t)device;
    if (!devices[device].barrier_count || barriers_seen[stream_slot(stream)] == latest)
        return true;
    barriers_seen[stream_slot(stream)] = latest;
    return real_stream(stream, &on) && CALL(RUNTIME, cudaStreamWaitEvent, on, devices[device].barrier, 0);
}

static bool sends_result(const mg_record *record, const mg_record *call) {
    if (record->op == MG_OP_download)
        return !((const mg_download *)record)->reading.is_hidden;
    return record->op == MG_OP_group && call->op != MG_OP_ncclRecv;
}

// Gradients go into the update, which has a check of its own. So they wait for one only in a script that
// reads something back in between, such as their norm.
static bool must_wait(const mg_record *result) {
    if (result->op == MG_OP_download)
        reads_after_gradients = reads_after_gradients || has_unchecked_gradients;
    if (result->op == MG_OP_download || !(result->flags & MG_BACKWARD))
        return true;
    has_unchecked_gradients = true;
    second_half = 2 * state.step + 1;
    return reads_after_gradients;
}

static outcome guard_result(const mg_record *record, uint32_t stream) {
    bool is_checked = must_wait(record) && state.is_resting && !state.is_glitching;
    outcome result = is_checked ? check_stream(stream) : EXECUTED;
    if (result == EXECUTED && weights.unchecked & stream_bit(stream) && !is_thorough())
        note_unchecked(half_step());
    return result;
}

void mg_begin_update(void) {
    state.is_resting = state.has_exported = has_unchecked_gradients = false;
}

void rewind_checks(void) {
    rewind_weights();
    write_count = 0;
    guarded_until = second_half = 0;
    has_unchecked_gradients = false;
}

outcome guard_weights(const mg_record *record) {
    bool is_group = record->op == MG_OP_group;
    if (state.cursor < guarded_until || !(is_group || record->flags & MG_ON_STREAM))
        return EXECUTED;
    if (state.is_resting)
        note_uses(record);
    const char *end = (const char *)record + record->size;
    uint32_t stream = NO_STREAM;
    for (const mg_record *call = is_group ? record + 1 : record; (const char *)call < end;
         call = (const mg_record *)((const char *)call + call->size)) {
        stream = stream == NO_STREAM || stream == call->stream ? call->stream : MANY_STREAMS;
        if (!await_barrier(call->stream))
            return FAILED;
        outcome result = sends_result(record, call) ? guard_result(record, call->stream) : EXECUTED;
        if (result != EXECUTED)
            return result;
    }
    outcome result = weights.written_count ? begin_writes(stream) : EXECUTED;
    if (result != EXECUTED)
        return result;
    if (state.cursor >= state.thorough_until && LOAD(held.position) == state.cursor && !LOAD(has_reporter))
        STORE(held.position, 0);
    guarded_until = state.cursor + record->size; // the record itself may have to wait for its turn
    return EXECUTED;
}
