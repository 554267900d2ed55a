// Delivering downloads, and judging replayed ones. The script may have overwritten what it was given,
// so the record keeps a digest of it, or the bytes themselves if they may have to be put back.
#include <math.h>

#include "internal.h"

typedef enum {
    DRIFT,    // floats, which the logged calls fit whatever they are
    DISCRETE, // a count, an index or a flag, which the script may only have logged
    MISFIT,   // the logged calls were made for another value
} change_kind;

// A count may steer the model if it is read in the middle of a forward pass, as a router's are.
static bool is_in_forward;
static uint64_t steering; // the ticket of such a count, until the backward pass

// Whether a test has found a NaN since the last update.
static bool has_found_nan;

static uint64_t hash_bytes(const char *bytes, size_t count) {
    uint64_t hash = count, word;
    size_t at = 0;
    for (; at + sizeof word <= count; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        hash += mix(word + at * UINT64_C(0x9E3779B97F4A7C15));
    }
    word = 0;
    memcpy(&word, bytes + at, count - at);
    return mix(hash ^ word);
}

static uint64_t hash_answer(const mg_download *download, const char *bytes) {
    return hash_bytes(bytes, is_large(download) ? sizeof(summary) : download->bytes);
}

// How many of its bytes are at hand, to tell what they are.
static size_t seen_bytes(const mg_download *download) {
    return is_large(download) ? SAMPLE_BYTES : download->bytes;
}

static double half_value(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double value = exponent == 31 ? (fraction ? NAN : INFINITY)
                                  : ldexp(exponent ? fraction + 1024 : 2 * fraction, exponent - 25);
    return bits >> 15 ? -value : value;
}

// Staging memory is aligned for any of these.
static double element(const void *bytes, mg_meaning meaning, size_t index) {
    if (meaning == MG_FLOAT64)
        return ((const double *)bytes)[index];
    if (meaning == MG_FLOAT32)
        return ((const float *)bytes)[index];
    uint16_t bits = ((const uint16_t *)bytes)[index];
    union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)bits << 16};
    return meaning == MG_BFLOAT16 ? wide.value : half_value(bits);
}

static size_t floats_in(const mg_download *download) {
    static const size_t widths[MG_MEANINGS] = {
        [MG_FLOAT16] = 2, [MG_BFLOAT16] = 2, [MG_FLOAT32] = 4, [MG_FLOAT64] = 8};
    size_t width = widths[download->reading.meaning];
    return width ? seen_bytes(download) / width : 0;
}

static bool is_set(const mg_download *download, const char *bytes) {
    for (size_t i = 0; i < seen_bytes(download); i++)
        if (bytes[i])
            return true;
    return false;
}

static bool is_unusual(const mg_download *flag, const char *bytes) {
    return is_set(flag, bytes) != flag->reading.is_usually_set;
}

static void note_test(const mg_download *download, const char *bytes) {
    if (download->reading.meaning == MG_NAN_TEST && is_unusual(download, bytes))
        has_found_nan = true;
}

bool mg_has_found_nan(void) {
    return has_found_nan;
}

// Native code does not say what it reads. As a float, a word that could be a size would be below 1e-33.
static bool may_be_sizes(const void *bytes, size_t count) {
    enum { LARGEST = 1 << 27 };
    const int32_t *words = bytes;
    for (size_t i = 0; i < count / sizeof *words; i++)
        if (words[i] < -LARGEST || words[i] > LARGEST)
            return false;
    return true;
}

static bool are_counts(const mg_download *download, const char *bytes) {
    mg_meaning meaning = (mg_meaning)download->reading.meaning;
    if (meaning == MG_UNKNOWN)
        return download->bytes % sizeof(int32_t) == 0 && may_be_sizes(bytes, seen_bytes(download));
    size_t count = floats_in(download);
    for (size_t i = 0; i < count; i++)
        if (element(bytes, meaning, i) != floor(element(bytes, meaning, i)))
            return false;
    return count || meaning == MG_INTEGERS;
}

// A hidden float is one that the script is testing.
static bool is_tested_and_finite(const mg_download *download, const char *bytes) {
    return download->reading.is_hidden && floats_in(download) &&
           isfinite(element(bytes, (mg_meaning)download->reading.meaning, 0));
}

static void remember(mg_download *download, const char *bytes) {
    begin_proxy_write(&download->record);
    download->hash = hash_answer(download, bytes);
    download->are_counts = are_counts(download, bytes);
    download->was_finite = is_tested_and_finite(download, bytes);
    if (download->reading.is_kept)
        memcpy(download + 1, bytes, download->bytes);
    end_proxy_write(&download->record);
}

static bool steers(const mg_download *download) {
    return download->are_counts && download->reading.has_graph && is_in_forward;
}

static void note_line(const mg_reading *reading) {
    enum { KEPT = 1, NEEDED_MASK = 2 };
    uint8_t *seen = &state.channel->kept_lines[reading->line_key];
    bool is_needed = reading->meaning == MG_MASK && reading->has_graph;
    if (is_needed && !(*seen & NEEDED_MASK))
        state.channel->mask_lines += mix(reading->line_key + 1);
    *seen |= KEPT | (is_needed ? NEEDED_MASK : 0);
}

void deliver_answer(mg_download *download, const char *bytes, uint64_t ticket) {
    const mg_reading *reading = &download->reading;
    remember(download, bytes);
    note_test(download, bytes);
    if (reading->is_kept && reading->meaning != MG_DECISION)
        note_line(reading);
    if (reading->is_hidden)
        return;
    if (!is_large(download))
        memcpy(state.pinned + download->pinned_offset, bytes, download->bytes);
    if (reading->is_binding || (reading->meaning == MG_UNKNOWN && download->are_counts))
        STORE(state.channel->last_binding, ticket);
    else if (steers(download))
        steering = ticket;
}

// Only losses and other figures are looked at. Larger tensors use NaN for padding and for missing values.
bool tells_of_nan(const mg_download *download, const char *bytes) {
    enum { FIGURES = 64 };
    mg_meaning meaning = (mg_meaning)download->reading.meaning;
    if (meaning == MG_NAN_FLAG)
        return is_unusual(download, bytes) && (has_found_nan || download->reading.is_joint);
    if (meaning == MG_OVERFLOW_FLAG)
        return is_unusual(download, bytes);
    size_t count = floats_in(download);
    for (size_t i = 0; count <= FIGURES && i < count; i++)
        if (isnan(element(bytes, meaning, i)))
            return true;
    return false;
}

// Where the first run may have been corrupt, its decisions are worth nothing.
static mg_leeway leeway_in(uint64_t step) {
    return step >= state.first_suspect_step ? MG_COUNTS : state.leeway;
}

// What only some ranks read is being logged. Put back on those alone, it could make replicas differ.
bool is_put_back(const mg_download *download, uint64_t ticket) {
    const mg_reading *reading = &download->reading;
    if (!reading->is_kept || ticket > state.channel->done[stream_slot(download->record.stream)])
        return false;
    if (state.validating)
        return reading->is_hidden;
    return leeway_in(state.work_step) == MG_PUT_BACK &&
           (reading->meaning == MG_DECISION || state.common_lines[reading->line_key]);
}

// The backward pass, whose line all ranks may share, would be given another mask than the forward pass.
static bool is_mask_withheld(const mg_reading *reading, uint64_t step) {
    return reading->has_graph && !state.validating && leeway_in(step) == MG_PUT_BACK &&
           !state.common_lines[reading->line_key];
}

static change_kind classify(const mg_download *download, const char *bytes) {
    bool is_count = download->are_counts && are_counts(download, bytes);
    switch (download->reading.meaning) {
    case MG_SIZE:
    case MG_MASK:
        return MISFIT;
    case MG_UNKNOWN:
        return is_count ? MISFIT : DRIFT;
    case MG_OVERFLOW_FLAG: // the logged update would apply infinite gradients
        return is_set(download, bytes) ? MISFIT : DISCRETE;
    case MG_NAN_FLAG: // likewise, where the script's own guard would have kept them out
        return has_found_nan && is_unusual(download, bytes) ? MISFIT : DISCRETE;
    default:
        if (download->was_finite && !is_tested_and_finite(download, bytes))
            return MISFIT;
        return is_count || tells_of_nan(download, bytes) ? DISCRETE : DRIFT;
    }
}

static void note_divergence(uint64_t step) {
    if (!state.divergences++ || step < state.first_wrong_step)
        state.first_wrong_step = step;
    if (state.divergences == 1 || step > state.last_wrong_step)
        state.last_wrong_step = step;
}

bool confirm_answer(mg_download *download, const char *bytes, uint64_t ticket, uint64_t step, uint64_t half) {
    uint64_t hash = hash_answer(download, bytes);
    mg_meaning meaning = (mg_meaning)download->reading.meaning;
    note_test(download, bytes);
    if (meaning == MG_DECISION || meaning == MG_NAN_TEST || hash == download->hash)
        return true;
    if (meaning == MG_MASK && !is_mask_withheld(&download->reading, step))
        return true;
    if (state.validating || (state.amending && !download->reading.is_hidden))
        note_divergence(step);
    if (state.validating)
        return true;
    if (state.amending && !download->reading.is_hidden && state.channel->last_corrected <= half)
        state.channel->last_corrected = half + 1;
    change_kind kind = classify(download, bytes);
    mg_changed_answer change = {.ticket = ticket, .step = step, .reading = download->reading};
    state.changes += mix(hash + ticket);
    if (kind == MISFIT || (kind == DISCRETE && leeway_in(step) == MG_FLOATS)) {
        state.change = change;
        return false;
    }
    // An exact replay goes on to its end, so that the next can be compared with all of it.
    bool is_stale = kind == DISCRETE && steers(download) && !is_only_logged(download);
    if ((state.leeway == MG_NO_LEEWAY || is_stale) && !state.change.ticket)
        state.change = change;
    if (!state.amending)
        state.drifts += !download->reading.is_hidden;
    else if (kind == DRIFT || (leeway_in(step) != MG_PUT_BACK && !is_stale))
        remember(download, bytes); // for later replays
    return true;
}

bool is_as_exact_as_asked(void) {
    return !state.change.ticket || state.leeway != MG_NO_LEEWAY;
}

bool fits_answers(const mg_record *next) {
    has_found_nan = has_found_nan && next->op != MG_OP_update_end;
    if (next->flags & MG_BACKWARD || next->op == MG_OP_update_begin) {
        is_in_forward = false;
        steering = 0;
        if (state.leeway != MG_NO_LEEWAY)
            state.change.ticket = 0;
    } else if (record_shapes[next->op].is_layer) {
        is_in_forward = true;
        if (steering)
            STORE(state.channel->last_binding, steering);
        return !state.change.ticket || state.leeway == MG_NO_LEEWAY;
    }
    return true;
}

void rewind_answers(void) {
    rewind_counts();
    is_in_forward = true; // for all that is known
    has_found_nan = false;
    steering = state.changes = state.change.ticket = 0;
}
