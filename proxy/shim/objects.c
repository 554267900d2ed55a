// The lives of the math libraries' objects.
#include <search.h>

#include "objects.h"

// Equal recipes share one entry, so the catalog does not grow with a job that makes a plan again and again.
struct kept {
    mg_kept place;
    uint32_t users;
};

// Guarded by objects_lock.
static pthread_mutex_t objects_lock = PTHREAD_MUTEX_INITIALIZER;
static object **objects; // by number, from 1
static uint32_t *spare_numbers, spare_count, last_number;
static void *kept_recipes; // a tree

cudaError_t find_object(const void *handle, object **found) {
    uint32_t number = handle_number(handle);
    pthread_mutex_lock(&objects_lock);
    *found = has_tag(handle, OBJECT_TAG) && number && number <= last_number ? objects[number] : NULL;
    pthread_mutex_unlock(&objects_lock);
    return *found ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

static void give_number(object *made) {
    pthread_mutex_lock(&objects_lock);
    if (!spare_count && !(last_number & (last_number + 1))) {
        size_t room = 2 * ((size_t)last_number + 1);
        objects = (object **)must_allocate((void *)objects, room * sizeof *objects);
        spare_numbers = must_allocate(spare_numbers, room * sizeof *spare_numbers);
    }
    made->number = spare_count ? spare_numbers[--spare_count] : ++last_number;
    objects[made->number] = made;
    pthread_mutex_unlock(&objects_lock);
}

static int compare_hashes(const void *left, const void *right) {
    return memcmp(((const mg_kept *)left)->hash, ((const mg_kept *)right)->hash, 2 * sizeof(uint64_t));
}

const mg_kept *place_kept(const kept *entry) {
    return &entry->place;
}

void keep_object(object *finished) {
    OWNED items whole = {0};
    mg_kept place = {0};
    if (finished->kept)
        return;
    add_object(&whole, finished);
    // A handle may own a workspace, so no two that are alive are the same.
    hash_bytes(whole.bytes, whole.size, finished->set_stream ? finished->number : 0, place.hash);
    pthread_mutex_lock(&objects_lock);
    kept **node = (kept **)tfind(&place, &kept_recipes, compare_hashes), *entry = node ? *node : NULL;
    if (!entry) {
        entry = must_allocate(NULL, sizeof *entry);
        place.at = keep_in_catalog(whole.bytes, whole.size);
        place.bytes = whole.size;
        entry->place = place;
        if (!tsearch(entry, &kept_recipes, compare_hashes))
            stop_job("the trainer is out of host memory");
    }
    entry->users++;
    pthread_mutex_unlock(&objects_lock);
    finished->kept = entry;
}

void unkeep_object(object *changed) {
    if (!changed->kept)
        return;
    mg_forget record = {.kept_at = changed->kept->place.at};
    pthread_mutex_lock(&objects_lock);
    bool was_last = !--changed->kept->users;
    pthread_mutex_unlock(&objects_lock);
    if (was_last && attachment.channel)
        (void)log_note(MG_OP_forget, &record.record, sizeof record, NULL);
    changed->kept = NULL;
}

cudaError_t create_object(const library_call *call, uint16_t destroy, uint16_t stream_setter) {
    const argument *out = call->arguments;
    while (out->kind != MG_NEW)
        out++;
    TRY(VALID(out->value));
    TRY(stream_setter ? attach() : cudaSuccess);
    items recipe = {0};
    cudaError_t status = add_call(&recipe, call, NULL);
    if (status) {
        free_items(&recipe);
        return status;
    }
    object *made = must_allocate(NULL, sizeof *made);
    *made = (object){.recipe = recipe, .destroy = destroy, .set_stream = stream_setter};
    give_number(made);
    if (stream_setter) {
        made->device = use_device();
        keep_object(made);
    }
    void *handle = make_handle(OBJECT_TAG, made->number);
    memcpy((void *)out->value, (void *)&handle, out->bytes); // cuFFT's have room for the number only
    return cudaSuccess;
}

cudaError_t destroy_object(const void *handle) {
    object *ended;
    if (!handle)
        return cudaSuccess;
    TRY(find_object(handle, &ended));
    unkeep_object(ended);
    pthread_mutex_lock(&objects_lock);
    objects[ended->number] = NULL;
    spare_numbers[spare_count++] = ended->number;
    pthread_mutex_unlock(&objects_lock);
    free_items(&ended->recipe);
    free_items(&ended->settings);
    free_items(&ended->by_value);
    free(ended);
    return cudaSuccess;
}

cudaError_t set_stream(const void *handle, cudaStream_t stream) {
    object *found;
    TRY(find_object(handle, &found));
    found->stream = stream;
    return cudaSuccess;
}

cudaError_t describe(const library_call *call) {
    object *changed;
    TRY(find_object((void *)call->arguments[0].value, &changed));
    // A call with a result is made now too, on a copy: what the proxy keeps must stay as its recipe says.
    unkeep_object(changed);
    cudaError_t status = cudaSuccess;
    for (size_t i = 0; i < call->count && !status; i++)
        if (call->arguments[i].kind == MG_RESULT)
            status = ask_library(call);
    if (!status) {
        remove_calls(&changed->recipe, call->function);
        status = add_call(&changed->recipe, call, changed);
    }
    if (changed->set_stream)
        keep_object(changed);
    return status;
}

cudaError_t keep_setting(const library_call *call) {
    object *changed;
    TRY(find_object((void *)call->arguments[0].value, &changed));
    remove_calls(&changed->settings, call->function);
    return add_call(&changed->settings, call, changed);
}
