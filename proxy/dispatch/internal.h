// Shared by the parts of the dispatch loop. A function that returns false has filled in state.error.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"
#include "log_checksums.h"
#include "sync.h"
#include "vendor_table.h"

typedef struct {
    const char *library, *name;
    void **slot;
} vendor_symbol;
extern const vendor_symbol vendor_symbols[];

typedef struct {
    uint32_t bytes; // without its trailer
    uint8_t places; // mg_place bits
    bool is_work, is_manual, has_pointer_arrays;
    bool is_layer; // a matrix product, another library's work, or a graph
} record_shape;
extern const record_shape record_shapes[MG_OP_COUNT];

typedef struct {
    const char *library, *name;
    int (*call)(void *function, const uint64_t *words);
    size_t arguments;
    void *address; // once it has been looked up
} math_function;
extern math_function math_functions[];

// library.c
void *find_function(const char *library, const char *name); // loads a library that was offered
_Noreturn void missing_function(const char *name);
bool note_status(mg_domain domain, const char *call, int code);
bool note_missing(mg_domain domain, const char *call);
bool unknown_record(void);
void *must_allocate(size_t bytes);
#define NEED(name) (vendor.name ? vendor.name : (missing_function(#name), vendor.name))
#define CALL(domain, name, ...)                                                                              \
    (vendor.name ? note_status(MG_##domain, #name, (int)vendor.name(__VA_ARGS__))                            \
                 : note_missing(MG_##domain, #name))

static inline mg_record *record_at(uint64_t position) {
    return (mg_record *)(state.log + position % state.log_bytes);
}

static inline bool is_on_loan(const mg_upload *call) {
    return call->lent && LOAD(call->data_checksum) == UNWRITTEN;
}

static inline uint64_t pinned_offset(uint64_t address) {
    return address - state.arena - ARENA_BYTES;
}

static inline uint64_t pinned_address(uint64_t offset) {
    return state.arena + ARENA_BYTES + offset;
}

static inline char *in_proxy(uint64_t pinned) {
    return state.pinned + pinned_offset(pinned);
}

static inline bool overlap(const char *one, uint64_t one_count, const char *other, uint64_t other_count) {
    return one < other + other_count && other < one + one_count;
}

static inline bool is_large(const mg_download *call) {
    return call->bytes > MG_COPY_CHUNK;
}

// Sequentially consistent, so that an answer read before this says "no" was there before any abort.
static inline bool is_frozen(void) {
    return __atomic_load_n(&state.channel->epoch, __ATOMIC_SEQ_CST) != state.epoch;
}

static inline void note_progress(void) {
    STORE(state.channel->progress, state.channel->progress + 1);
}

static inline void end_loading(const mg_setup *kind) {
    mg_end_setup(*kind);
}
// The rest of the block may be slow, and is not to be taken for a hang.
#define LOADING                                                                                              \
    __attribute__((cleanup(end_loading))) const mg_setup loading = (mg_begin_setup(MG_LOADING), MG_LOADING)

// records.c
const char *records_flaw(const void *first, uint64_t bytes, mg_place place, uint64_t arena);
const char *recipe_flaw(const mg_item *recipe, const mg_kept *place);
bool has_sound_indices(const mg_record *record); // generated

// damage.c
bool note_damage(uint64_t position, const char *flaw);
mg_record *sound_record(uint64_t position, uint64_t end); // or NULL
bool is_unchanged(const mg_record *record,
                  uint64_t ticket); // the one at the cursor, since it was found sound
uint64_t upload_checksum(const mg_upload *call, const char *bytes, uint64_t count);
bool has_sound_bytes(const mg_upload *call, const char *bytes, uint64_t count); // a copy of its own
// Around every write to what follows a download's data_checksum.
void begin_proxy_write(mg_record *download);
void end_proxy_write(mg_record *download);
const mg_record *sound_query(void);
bool has_sound_counters(void);
bool is_in_catalog(uint64_t at, uint64_t bytes);
bool read_graph(char *records, const mg_graph_launch *call);
bool read_recipe(mg_item *recipe, const mg_kept *place);

// streams.c
bool set_limit(const mg_set_limit *request);
bool real_stream(uint32_t stream, cudaStream_t *real);
// For a question about a device. PyTorch asks about them all, so another GPU answers for one that is lost.
int answering_ordinal(int64_t device);
bool real_event(uint32_t number, int device, cudaEvent_t *real);

// spans.c
typedef struct span span;
void begin_span(const mg_record *work, uint32_t stream, uint32_t owner); // `owner` gets the record's fence
void end_spans(bool is_queued);
span *take_spans(uint32_t slot, uint64_t ticket); // for a fence
void finish_spans(span **list);                   // and empties it
void mark_phase(mg_channel *channel, mg_phase phase);
static inline bool is_traced(const mg_record *record) {
    return __builtin_expect(record->flags & MG_TRACED, false);
}
// These two go right around the vendor's call.
static inline void begin_trace(const mg_record *record) {
    if (is_traced(record))
        begin_span(record, record->stream, record->stream);
}
static inline bool end_trace(const mg_record *record, bool is_queued) {
    if (is_traced(record))
        end_spans(is_queued);
    return is_queued;
}

// fences.c
typedef struct {
    char *memory;
    uint64_t end; // in the staging ring
} staging;
void note_work(uint32_t stream, uint64_t ticket);
void note_queued(uint32_t stream, unsigned calls); // the proxy's own, which take room in the stream's queue
bool stage(size_t bytes, staging *claimed);        // `memory` is NULL if there is no room yet
bool add_fence(uint32_t stream, uint32_t timed_event, const staging *staged, mg_download *download);
bool fence_all(void);
bool fence_bubble(uint32_t stream); // behind a receive, when all work before that has been fenced
bool has_unfenced_work(void);
bool has_fences(void);
bool would_delay_answer(uint32_t stream);
bool has_staged_answer_in(const char *bytes, uint64_t count); // of pinned memory, and not yet delivered
bool is_serviced(void);
void watch_fences(uint64_t until); // the last up to this ticket, or else a service stream's last
bool has_completed(uint32_t slot, uint64_t ticket, bool *completed);
mg_stop retire_fences(bool settling); // MG_DONE if all is well
bool replay_fences(void);
bool is_caught_up(void);
uint64_t oldest_needed(void);
void rewind_fences(uint64_t position);

// loans.c
typedef enum { NO_LOAN, DIRECT_LOAN, STAGED_LOAN, LOAN_MUST_WAIT } loan_kind;
loan_kind loan_of(const mg_upload *call);
const char *upload_bytes(const mg_upload *call);
void take_loan(uint64_t position, const char *bytes, uint64_t count);
bool has_loan_in(const char *bytes, uint64_t count); // one that the log lacks
uint64_t first_loan(void);                           // the position of the first such, or UINT64_MAX

// lenders.c
typedef enum { REGISTERED, REGISTERING, REFUSED } registration;
registration registration_of(mg_range allocation, uint64_t end, uint32_t stream); // up to the address `end`
uint64_t room_in_piece(mg_range allocation, uint64_t address); // the driver rejects a copy that spans two

// threads.c
void be_patient(void); // undoes mg_be_punctual, for a thread that works in bulk

// watcher.c
void wake_after(cudaEvent_t event, int device);

// answers.c. For a large download, `bytes` is its summary.
enum { SAMPLE_BYTES = 16 << 10, SUMMARY_SUMS = 512 };
typedef struct {
    char sample[SAMPLE_BYTES]; // taken evenly from all of it
    uint64_t tail, sums[SUMMARY_SUMS];
} summary;
void deliver_answer(mg_download *download, const char *bytes, uint64_t ticket);
bool tells_of_nan(const mg_download *download, const char *bytes);
bool is_put_back(const mg_download *download, uint64_t ticket);
// These three are false if the replay must end.
bool confirm_answer(mg_download *download, const char *bytes, uint64_t ticket, uint64_t step, uint64_t half);
bool fits_answers(const mg_record *next);
bool is_as_exact_as_asked(void);
void rewind_answers(void);

// timings.c
void restart_timing_count(void);                       // at a place that all ranks have in common
bool record_time(cudaEvent_t *event, cudaStream_t on); // makes the event if it is NULL
bool before_work(const mg_record *record, cudaStream_t on);
bool after_work(const mg_record *record, cudaStream_t on);

// meter.c
bool meter_before(const mg_record *work, cudaStream_t on);
bool meter_after(const mg_record *work, cudaStream_t on);
void meter_traffic(const mg_record *record); // once it has been executed
void rewind_meter(void);

// execute.c
typedef enum { EXECUTED, BLOCKED, FAILED, NO_KERNEL } outcome;
static inline outcome as_outcome(bool succeeded) {
    return succeeded ? EXECUTED : FAILED;
}
outcome execute(mg_record *record, uint64_t ticket);
// Only what involves neither the host nor other ranks.
outcome enqueue_device_work(const mg_record *record, cudaStream_t on);
outcome serve(const mg_record *request);
bool execute_generated(const mg_record *record, cudaStream_t on);
bool serve_generated(const mg_record *record);

// downloads.c
outcome execute_download(mg_download *call, cudaStream_t on, uint64_t ticket);

// counts.c
bool is_only_logged(const mg_download *count);
void rewind_counts(void);

// weights.c
bool is_export(const mg_record *record);
bool frees_weights(const mg_record *record);
void release_weights(uint64_t address);

// checks.c
outcome guard_weights(const mg_record *record); // before it is executed
outcome end_writes(void);                       // and after
void rewind_checks(void);
void *checksum_kernel(int device);
uint64_t half_step(void); // of the last work that was dispatched: see channel.h

// launch.c
outcome execute_launch(const mg_launch *launch, cudaStream_t on);
bool lacks_kernel(const mg_launch *launch); // if so, names it as for MG_NEED_KERNEL
outcome copy_variable(const mg_variable_copy *call, cudaStream_t on);
outcome serve_occupancy(const mg_occupancy *request);
bool serve_tensor_map(const mg_tensor_map *request);

// graphs.c
outcome execute_graph(const mg_graph_launch *call);
const char *graph_records(const mg_graph_launch *call); // NULL if they are damaged
bool end_graph(uint64_t kept_at);
void rewind_graphs(void);

// scans.c
bool touches_no_memory(const mg_record *record);
uint64_t add_launch_shape(uint64_t shape, const mg_launch *launch);

// guards.c
bool is_tainted(const mg_record *record);
void release_guards(uint64_t address, uint64_t bytes);

// blas.c
typedef struct {
    _Alignas(16) uint64_t value[2];
} scalar_space;
const void *unpack_scalar(const mg_scalar *scalar, scalar_space *space);
bool blas_handle(const mg_blas *wanted, cudaStream_t on, cublasHandle_t *handle);
bool execute_matmul(const mg_matmul *call, cudaStream_t on);
void warm_up_blas(const mg_record *record);

// math.c
bool execute_math(const mg_math *call, cudaStream_t on);
void warm_up_math(const mg_math *call);
bool forget_object(uint64_t kept_at);

// connections.c
bool note_connections(const mg_record *call); // whether it needs a new one

// messages.c
const mg_record *bubble_of(const mg_record *group); // its receive from another stage, if those are marked
bool keep_messages(const mg_record *group);         // once it is on its streams
uint64_t bytes_received(const mg_record *group);

// nccl.c
static inline const mg_record *next_record(const mg_record *record) { // in a group
    return (const mg_record *)((const char *)record + record->size);
}
outcome execute_group(const mg_record *group, uint64_t ticket);
ncclComm_t count_nccl_call(uint32_t comm, int direction, int peer);
bool reduction(const mg_reduction *wanted, int type, ncclComm_t comm, ncclRedOp_t *op);
bool check_comms(void);
