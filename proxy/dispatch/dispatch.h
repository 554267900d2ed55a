// The dispatch loop, as the proxy's Python sees it. cffi reads this file.
// Everything but the functions at the end belongs to the proxy's device thread.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "calls.h"

// Why mg_run came back.
typedef enum {
    MG_DONE,        // what the mode asked for has happened
    MG_MANUAL,      // the record at the cursor is for Python, which then calls mg_advance
    MG_QUERY,       // the query in the mailbox is for Python, which then calls mg_reply
    MG_NEED_KERNEL, // `kernel` is not loaded on `device`
    MG_TRAPPED,     // the record at the cursor is the one that the trap was set for
    MG_AT_CUT,      // between two operators: a place for a snapshot
    MG_CAUGHT_UP,   // a replay has confirmed everything that the host had seen
    MG_INTERRUPTED,
    MG_TIMED_OUT,
    MG_FROZEN,
    MG_FAILED,   // a vendor call failed, or the log is damaged: see `error`
    MG_TAINTED,  // the record at the cursor names memory that a recovery did not restore
    MG_DIVERGED, // a replayed answer differs from the host's by more than the leeway: see `change`
    MG_NAN_HELD, // an answer tells of a NaN, and is being kept back: see `held_nan`
    MG_EXPORT,   // the record at the cursor reads the weights back
    MG_UNTOLD,   // the record at the cursor must not run, because of mg_script_is_untold
} mg_stop;

enum {
    MG_UNTIL_LIMIT = 1,
    MG_UNTIL_DRAINED = 2, // at the limit, with the device idle
    MG_UNTIL_NEWS = 4,    // the log has grown past `seen`, or the host waits for something past the limit
    MG_SERVE = 8,         // answer queries that the cursor has reached
    MG_SERVE_EARLY = 16,  // and those that it has not: it is being held
    MG_SETTLE = 32,       // no collective is involved: ignore network errors, and go on when frozen
    MG_FIND_CUT = 64,
    MG_UNTIL_SERVICED = 128, // the proxy's own work is done
    MG_READS_ONLY = 256,     // dispatch only what leaves device memory as it is
};

typedef enum { MG_IN_LOG = 1, MG_IN_GROUP = 2, MG_IN_GRAPH = 4, MG_IN_MAILBOX = 8 } mg_place;

typedef enum { MG_RUNTIME, MG_DRIVER, MG_BLAS, MG_NCCL, MG_MATH } mg_domain;

typedef struct {
    mg_domain domain;
    int code;
    const char *call;
    bool missing;   // the library has no such function
    bool in_record; // the record at the cursor failed, as opposed to work that was already queued
    bool in_query;
    const char *flaw; // no call failed: the log is damaged in this way, at `position`
    uint64_t position;
} mg_error;

typedef struct {
    uint64_t address, bytes;
} mg_range;

// What one block of the checksum kernel adds up.
typedef struct {
    uint64_t address, bytes, first_word, sum_index;
} mg_piece;

// A block of the weights or of the optimizer's state.
typedef struct {
    uint64_t address, bytes;
    int device;
} mg_weight;

typedef struct {
    uint32_t index;
    bool is_explained; // a call has named the block that is not known only to read it
} mg_change;

enum { MG_CHECK_BYTES = 2097152 }; // on each device

// The calls that NCCL has been given on one of its communicators. Unlike the channel's counts, never rewound.
typedef struct {
    uint64_t collectives, balance;
} mg_issued;

typedef struct {
    uint64_t position, updates;
} mg_look_ahead;

// An answer that the host has not been given. No other is delivered until `ticket` is cleared.
typedef struct {
    uint64_t ticket, step;
    uint32_t slot;
    bool is_reported; // set by Python
    const mg_download *download;
    const char *bytes;
} mg_held_nan;

// Which answers may come out differently in a replay. None may if the logged calls would no longer fit.
typedef enum {
    MG_NO_LEEWAY,
    MG_FLOATS,
    MG_COUNTS,   // and indices and flags
    MG_PUT_BACK, // the same, and the device is given what was kept of them
} mg_leeway;

typedef struct {
    uint64_t ticket, step;
    mg_reading reading;
} mg_changed_answer;

// What one NCCL call on a communicator between stages wrote, or a part of that. The bytes follow it, padded
// to its own size. A call that writes nothing has one too.
typedef struct {
    uint64_t position; // of its group
    uint64_t address, bytes;
    uint32_t stream, gap;
} mg_message;

// Messages follow it.
enum { MG_MESSAGE_PAGE = 4194304 };
typedef struct {
    uint64_t used, last; // no message's position is after `last`
    uint64_t gap[2];
} mg_message_page;

typedef struct {
    bool has_crossings;
    mg_message_page **pages; // pinned, and owned by Python
    size_t page_count;
    mg_message_page *page;         // the one that is being filled
    uint64_t received;             // what keeping all would have taken, since Python last cleared it
    uint64_t exchanged, collected; // bytes between stages: of sends and receives, and of collectives
} mg_kept_messages;

typedef struct {
    mg_channel *channel;
    char *log, *pinned;
    int log_file, catalog, pinned_file;
    uint64_t log_bytes, arena; // as the channel first had them: the script cannot write here
    uint64_t cursor, calls;
    uint64_t seen;
    uint64_t host_state_at; // the last such record that the cursor has passed, or 0
    uint32_t epoch;
    bool validating;  // count answers that diverge, and go on: other ranks need the collectives
    bool catching_up; // MG_CAUGHT_UP is still to come
    bool amending;    // the first run may have been corrupt, so the log takes the replay's answers
    mg_leeway leeway;
    uint64_t first_suspect_step;
    bool common_lines[MG_LINE_KEYS]; // by key: those at which every rank reads
    mg_changed_answer change;        // the first that may end the replay
    uint64_t changes;                // a digest of all that have changed

    uint64_t step;
    uint64_t work_step; // of the last work that was dispatched: a loss may be read after its step has ended
    uint64_t first_wrong_step, last_wrong_step; // of the divergences

    bool holds_nans;
    mg_held_nan held_nan;
    uint64_t released_ticket; // its NaN is the model's

    bool is_resting;        // the weights are expected to keep their checksums
    bool has_exported;      // since the last update
    bool stops_any_read;    // any download is an MG_EXPORT
    bool has_check_budget;  // for the checks between two updates
    bool has_freed_weights; // since the last update
    bool is_glitching;      // an injected fault, which no check is to see
    uint64_t step_start;
    uint64_t thorough_until; // up to this position, a replay checks every step

    void *drag;           // an injected fault: this kernel goes around all work on `drag_device`
    uint64_t drag_clocks; // a word for each stream slot
    int drag_device;

    uint64_t trap_call; // stop before the call with this number; 0: none
    int trap_op;        // or before this operation, if its MG_BACKWARD flag equals trap_flags; -1: none
    int trap_flags;

    mg_range *guards; // sorted, and owned by Python
    size_t guard_count;

    mg_kept_messages messages;

    int ordinals[MG_MAX_DEVICES]; // the driver's number for each of the script's devices, or -1 if it is lost

    uint32_t kernel;
    int device;
    uint64_t address; // of MG_TAINTED
    uint64_t drifts;  // replayed answers that differed within the leeway
    uint64_t divergences;
    mg_error error;
} mg_dispatcher;

extern mg_dispatcher state;

// Loads one vendor library's functions. Returns the loader's complaint, or NULL.
const char *mg_load_library(const char *soname, const char *path);
// One that is loaded only if the job calls it, after `companion` if that is given.
void mg_offer_library(const char *soname, const char *path, const char *companion);
void mg_be_punctual(void); // this thread, and those that it starts
mg_stop mg_run(uint64_t limit, unsigned mode, int64_t timeout_ns);
void mg_advance(void);
void mg_reject(mg_record *record); // the vendor has refused it, so no replay makes the call
// Whether a call has been rejected, and the script came to the cursor without having got the error.
bool mg_script_is_untold(void);
void mg_reply(int status);
// Fills in the mailbox's reply and returns its size, or 0 if a vendor call failed.
size_t mg_serve_heuristic(const mg_heuristic *request);
bool mg_serve_math(const mg_math_query *request);
bool mg_kept_object(const mg_kept *place, int device, uint64_t *real);
bool mg_call_math(unsigned function, const uint64_t *words);
// Starts again from an earlier position. The device must be idle.
void mg_rewind(uint64_t position, uint64_t calls);
// The first record from `position` that is damaged or could keep an update from being skipped, or else the
// tail.
uint64_t mg_scan_update(uint64_t position, uint32_t thread, uint64_t *calls);
// A digest of an update's calls and kernels, or 0 if one is damaged.
uint64_t mg_update_shape(uint64_t position, uint64_t end);
bool mg_only_reads_follow(void); // from the cursor to the tail
int mg_ordinal(int64_t device);
bool mg_use_device(int device);
bool mg_has_context(void);
// A stream for Python to put work on. The next drain includes it.
bool mg_borrow_stream(int device, bool service, void **stream);
// Makes what comes next on the device's service stream wait for all that has been dispatched.
bool mg_follow_streams(int device);
// And what is dispatched next on the device wait for its service stream.
bool mg_lead_streams(int device);
void mg_offer_checks(int device, void *kernel, uint64_t room);
// Unless they are new, what has been learnt of the calls that name each block is kept.
void mg_list_weights(const mg_weight *places, size_t count, bool are_new);
void mg_expect_sums(const uint64_t *sums, bool is_new_step);
void mg_note_change(uint32_t index, uint64_t sum);
void mg_learn_calls(void); // once every changed block has been noted
void mg_begin_update(void);
void mg_enter_phase(mg_phase phase);
bool mg_has_freed_state(
    void); // a tensor of the model or the optimizer, between the last update and the cursor
void mg_post_round(mg_board *board, uint32_t place, uint64_t number);
// Whether all these places have come to the turn, with this proxy not yet frozen.
bool mg_await_round(mg_board *board, const uint32_t *places, size_t count, uint64_t number,
                    int64_t timeout_ns);
void mg_set_function(uint32_t kernel, int device, void *function, const mg_kernel_layout *layout);
void mg_set_variable(uint32_t variable, int device, uint64_t address, uint64_t initial_copy);
void mg_set_comm(uint32_t comm, void *real);
// The loop sets bit 0 for a collective, bit 1 + 2p for a send to rank p, and the next for a receive from it.
void mg_track_connections(uint32_t comm, uint8_t *bits, size_t bytes);
mg_issued *mg_issued_on(uint32_t comm); // guarded by the NCCL lock
// Goes a little further: MG_TIMED_OUT, or MG_NEED_KERNEL, or MG_DONE at the end of a step.
mg_stop mg_warm_up(mg_look_ahead *ahead);
size_t mg_free_message_pages(void);
bool mg_finish_message_copies(void);            // once the receives have finished; before memory is unmapped
bool mg_put_message(const mg_message *message); // in place of a call of the group at the cursor
bool mg_has_found_nan(void);                    // one of the script's tests has, since the last update
bool mg_device_is_idle(void);
bool mg_script_has_work(void);           // on the device
bool mg_forget_lender(uint64_t address); // a pinned allocation that is being freed
int mg_take_loan_refusal(void);          // the driver's reason for not pinning a lender, once

// Held around every NCCL call, so that an abort never meets another thread inside the library.
void mg_lock_nccl(void);
void mg_unlock_nccl(void);

// For any thread.
void mg_begin_setup(mg_setup kind);
void mg_end_setup(mg_setup kind);
uint64_t mg_await_hold(void); // until a check holds its stream; returns its step
void mg_release_checks(void);
size_t mg_list_changes(mg_change *changes, size_t room);
uint64_t mg_checksum(const char *bytes, size_t count);
size_t mg_select_blocks(const mg_block *blocks, size_t count, mg_role role, mg_range *selected);
// Returns how many there are. `pieces` may be NULL.
size_t mg_cut_pieces(const mg_range *blocks, size_t count, mg_piece *pieces);

// For the agent too.
// What is wrong with a record that has `room` bytes at most, or NULL.
const char *mg_record_flaw(const mg_record *record, uint64_t room, mg_place place, uint64_t arena);
// The same for its checksum. `offset` is its place in the log's file.
const char *mg_checksum_flaw(const mg_record *record, uint64_t room, uint64_t offset);
uint64_t mg_log_checksum(const char *bytes, size_t count, uint64_t offset); // of bytes at a place in a file
void mg_poke_trainer(mg_channel *channel);
void mg_interrupt(mg_channel *channel);
void mg_freeze(mg_channel *channel, uint32_t epoch);

// For the forwarders of a mirror.
typedef struct {
    uint64_t place; // an offset, plus 1 if the word has 4 bytes
    uint64_t value;
} mg_patch;
// Reads the ranges in order, and brings `known` up to date. Returns the number of words that had changed.
size_t mg_diff(const char *live, char *known, const mg_range *ranges, size_t count, mg_patch *patches);
// The last one first: what was read first, because it announces the rest, is written last.
void mg_apply_patches(char *base, const mg_patch *patches, size_t count);
// The first record that is rejected, is malformed or has one of these operations. Or else `end`.
uint64_t mg_find_record(const char *log, uint64_t log_bytes, uint64_t position, uint64_t end,
                        const bool *ops);
uint64_t mg_unwritten(void); // the data_checksum of a loan or a download that is still to be written
void mg_sleep_on(uint32_t *word, uint32_t seen, int64_t ns);
void mg_wake(uint32_t *word);
