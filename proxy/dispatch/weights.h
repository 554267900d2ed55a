// Shared by weights.c, which follows the use of the weights, and checks.c, which checksums those in use.
#pragma once
#include "internal.h"

enum { KINDS_OF_CALL = 63 }; // that are told apart for one block; any more share the last bit

enum { MOST_BLOCKS = 4096 }; // of one check
#define NO_STREAM UINT32_MAX
#define MANY_STREAMS (UINT32_MAX - 1)

// A call that may write a block gets a check on either side. Then a change at any other time is unexplained.
typedef enum {
    ONLY_READ, // since its `sum` was taken
    TRACKED,   // every call that may have written it has had its two checks
    UNTRACKED,
} tracking;

// A kind of call is a kernel or function, with the place among its arguments at which it names the block.
typedef struct {
    mg_weight place;
    uint64_t sum;
    uint64_t latest;    // its checksum at the last check, unless it is untracked
    uint64_t unchecked; // a bit for each stream that has not checked it since its last use
    uint64_t calls;     // a bit for each kind that has named it since the last update
    uint64_t readers;   // those that have named it in a step, and left it unchanged
    uint64_t writers;   // those that are taken to have written it
    uint64_t trusted;   // those of `calls` that were taken for readers
    uint64_t proven;    // those of `calls` that changed it between their two checks
    uint64_t writing;   // those of the record at the cursor that may write it
    tracking tracking;
    uint32_t writer; // the stream of the calls that may have written it
    bool changed, is_unexplained, holds_results, is_freed;
    // The last step with an unexplained change. Its replay trusts the same calls, whatever was learnt since.
    struct {
        uint64_t step, trusted;
        bool is_rewound;
    } suspect;
    uint32_t kind_count, kinds[KINDS_OF_CALL];
} weight;

// What a check's sum is for.
typedef enum { AGAINST_SUM, AGAINST_LATEST, BEFORE_WRITE, AFTER_WRITE } purpose;

typedef struct {
    uint64_t kinds; // of a write
    uint32_t index;
    purpose purpose;
} checked_block;

typedef struct {
    weight *items; // in the order of Python's list
    size_t count;
    uint64_t unchecked;  // of all the items
    uint64_t generation; // of their sums
    uint64_t step;
    uint32_t written[MOST_BLOCKS], written_count; // the items that have `writing` set
} weight_table;
extern weight_table weights;

static inline uint64_t stream_bit(uint32_t stream) {
    return UINT64_C(1) << stream_slot(stream) % 64;
}

void note_uses(const mg_record *record);
bool is_reexamined(const weight *block); // this is a replay of its suspect step
void note_writer(weight *block, uint32_t stream);
void forget_writes(void); // those of the record at the cursor
void rewind_weights(void);
// For any thread.
bool note_sum(uint64_t generation, uint32_t stream, const checked_block *checked, uint64_t sum);
void accept_changes(void);
