// The math libraries' calls, and the objects that their recipes describe.
#include <search.h>

#include "internal.h"

enum { MAX_ARGUMENTS = 64 };

// What must last as long as an object, or as a record: other objects, and host memory.
typedef struct part {
    struct part *next;
    struct object *object;
    _Alignas(16) uint64_t memory[];
} part;

typedef struct object {
    uint64_t kept_at;
    int device;
    uint32_t references;
    uint16_t destroy;
    uint64_t real;
    part *parts;
} object;

typedef struct {
    object *self;
    part **parts;
    cudaStream_t stream;
    int device;
    bool replies; // results go to the mailbox
} scope;

static void *kept_objects; // a tree, which holds a reference to each

bool mg_call_math(unsigned function, const uint64_t *words) {
    math_function *called = &math_functions[function];
    if (!called->address) {
        LOADING;
        called->address = find_function(called->library, called->name);
    }
    return called->address ? note_status(MG_MATH, called->name, called->call(called->address, words))
                           : note_missing(MG_MATH, called->name);
}

static part *add_part(part **parts, object *held, size_t bytes) {
    part *added = must_allocate(sizeof *added + bytes);
    added->next = *parts;
    added->object = held;
    return *parts = added;
}

// NOLINTBEGIN(misc-no-recursion): as deep as descriptors nest
static void release(object *released);

static void release_parts(part *parts) {
    for (part *next; parts; parts = next) {
        next = parts->next;
        if (parts->object)
            release(parts->object);
        free(parts);
    }
}

static void release(object *released) {
    if (--released->references)
        return;
    mg_error earlier = state.error;
    if (released->real)
        (void)mg_call_math(released->destroy, &released->real);
    state.error = earlier;
    release_parts(released->parts);
    free(released);
}

static bool evaluate(const mg_item *item, const scope *within, uint64_t *word);

static bool evaluate_all(const mg_item *list, const scope *within, uint64_t *words, size_t room) {
    size_t count = 0;
    for (const mg_item *item = list + 1; item < next_item(list) && count < room; item = next_item(item))
        if (!evaluate(item, within, &words[count++]))
            return false;
    return true;
}

// A call of no function only builds its arguments.
static bool run_call(const mg_item *call, const scope *within) {
    uint64_t words[MAX_ARGUMENTS];
    return evaluate_all(call, within, words, MAX_ARGUMENTS) &&
           (call->function == MG_FN_NONE || mg_call_math(call->function, words));
}

static object *begin_object(int device) {
    object *built = must_allocate(sizeof *built);
    built->device = device;
    built->references = 1;
    return built;
}

static bool build(object *built, const mg_item *recipe, cudaStream_t stream) {
    const scope within = {built, &built->parts, stream, built->device, false};
    built->destroy = recipe->function;
    for (const mg_item *call = recipe + 1; call < next_item(recipe); call = next_item(call))
        if (!run_call(call, &within))
            return false;
    return true;
}

static int compare_objects(const void *left, const void *right) {
    const object *a = left, *b = right;
    if (a->kept_at != b->kept_at)
        return a->kept_at < b->kept_at ? -1 : 1;
    return a->device - b->device;
}

static object *find_kept(const mg_kept *place, int device) {
    object **node =
        (object **)tfind(&(object){.kept_at = place->at, .device = device}, &kept_objects, compare_objects);
    if (node)
        return *node;
    if (!is_in_catalog(place->at, place->bytes))
        return NULL;
    LOADING;
    object *built = begin_object(device);
    built->kept_at = place->at;
    void *recipe = add_part(&built->parts, NULL, place->bytes)->memory;
    if (!read_recipe(recipe, place) || !build(built, recipe, NULL)) {
        release(built);
        return NULL;
    }
    if (!tsearch(built, &kept_objects, compare_objects))
        abort();
    return built;
}

static object *hold(const mg_item *item, const scope *within) {
    object *held = item->kind == MG_KEPT ? find_kept((const mg_kept *)(item + 1), within->device)
                                         : begin_object(within->device);
    if (!held)
        return NULL;
    held->references += item->kind == MG_KEPT;
    add_part(within->parts, held, 0);
    return item->kind == MG_KEPT || build(held, item, within->stream) ? held : NULL;
}

static uint64_t *room_for_result(const scope *within, uint64_t bytes) {
    mg_channel *channel = state.channel;
    bytes = ROUND_UP(bytes, 8);
    if (!within->replies || channel->reply_bytes + bytes > sizeof channel->reply)
        return add_part(within->parts, NULL, bytes)->memory;
    channel->reply_bytes += (uint32_t)bytes;
    return memset((char *)channel->reply + channel->reply_bytes - bytes, 0, bytes);
}

static bool evaluate(const mg_item *item, const scope *within, uint64_t *word) {
    const object *held;
    switch (item->kind) {
    case MG_VALUE:
        *word = item_word(item);
        return true;
    case MG_HOST: // a double complex number needs more alignment than the log has
        *word = (uint64_t)(item->bytes == 16 ? memcpy(add_part(within->parts, NULL, 16)->memory, item + 1, 16)
                                             : item + 1);
        return true;
    case MG_RESULT:
        *word = (uint64_t)room_for_result(within, item_word(item));
        return true;
    case MG_SCRATCH:
        *word = (uint64_t)add_part(within->parts, NULL, item_word(item))->memory;
        return true;
    case MG_STREAM:
        *word = (uint64_t)within->stream;
        return true;
    case MG_SELF:
    case MG_NEW:
        if (!within->self)
            abort();
        *word = item->kind == MG_SELF ? within->self->real : (uint64_t)&within->self->real;
        return true;
    case MG_ARRAY:
        *word = (uint64_t)add_part(within->parts, NULL, item->bytes)->memory;
        return evaluate_all(item, within, (uint64_t *)*word, item->bytes / sizeof *word);
    default:
        held = hold(item, within);
        *word = held ? held->real : 0;
        return held != NULL;
    }
}
// NOLINTEND(misc-no-recursion)

// An object among the calls is the handle that they are made on.
static bool run_items(const mg_record *record, const void *first, cudaStream_t on, bool replies) {
    part *parts = NULL;
    scope within = {NULL, &parts, on, record->device, replies};
    bool done = true;
    for (const mg_item *item = first; done && (const char *)item < (const char *)record + record->size;
         item = next_item(item)) {
        if (item->kind == MG_CALL) {
            done = run_call(item, &within);
        } else {
            within.self = hold(item, &within);
            done = within.self != NULL;
        }
    }
    release_parts(parts);
    return done;
}

bool execute_math(const mg_math *call, cudaStream_t on) {
    if (!call->is_checked)
        return run_items(&call->record, call + 1, on, false);
    LOADING; // a plan's first run may compile it
    return run_items(&call->record, call + 1, on, false);
}

// Items that have others inside are followed by them, so one pass meets all.
void warm_up_math(const mg_math *call) {
    const char *end = (const char *)call + call->record.size;
    for (const mg_item *item = (const mg_item *)(call + 1); (const char *)item < end;) {
        uint64_t real;
        if (item->kind == MG_KEPT)
            (void)mg_kept_object((const mg_kept *)(item + 1), call->record.device, &real);
        bool has_items = item->kind == MG_OBJECT || item->kind == MG_ARRAY || item->kind == MG_CALL;
        item = has_items ? item + 1 : next_item(item);
    }
}

bool mg_serve_math(const mg_math_query *request) {
    state.channel->reply_bytes = 0;
    return mg_use_device(request->record.device) && run_items(&request->record, request + 1, NULL, true);
}

bool mg_kept_object(const mg_kept *place, int device, uint64_t *real) {
    const object *found = mg_use_device(device) ? find_kept(place, device) : NULL;
    *real = found ? found->real : 0;
    return found != NULL;
}

bool forget_object(uint64_t kept_at) {
    for (int device = 0; device < MG_MAX_DEVICES; device++) {
        object **node =
            (object **)tfind(&(object){.kept_at = kept_at, .device = device}, &kept_objects, compare_objects);
        if (!node)
            continue;
        object *forgotten = *node;
        if (!mg_use_device(device))
            return false;
        tdelete(forgotten, &kept_objects, compare_objects);
        release(forgotten);
    }
    return true;
}
