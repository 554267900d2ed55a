// Encoding a math library's calls, and reading them back.
#include "objects.h"

void add_bytes(items *list, const void *data, size_t bytes) {
    size_t padded = ROUND_UP(bytes, 8);
    if (!bytes)
        return;
    if (list->size + padded > list->capacity) {
        list->capacity = 2 * (list->size + padded) + 256;
        list->bytes = must_allocate(list->bytes, list->capacity);
    }
    memset(list->bytes + list->size + padded - 8, 0, 8);
    memcpy(list->bytes + list->size, data, bytes);
    list->size += padded;
}

void add_item(items *list, mg_item_kind kind, uint16_t function, const void *data, size_t bytes) {
    add_bytes(list, &(mg_item){(uint16_t)kind, function, (uint32_t)bytes}, sizeof(mg_item));
    add_bytes(list, data, bytes);
}

void add_object(items *list, const object *added) {
    if (added->kept)
        add_item(list, MG_KEPT, 0, place_kept(added->kept), sizeof(mg_kept));
    else
        add_item(list, MG_OBJECT, added->destroy, added->recipe.bytes, added->recipe.size);
}

cudaError_t add_argument(items *list, argument added, const object *self) {
    object *named;
    uint64_t bytes = added.bytes;
    TRY(VALID(bytes <= INT32_MAX)); // a negative count
    if (added.kind == SOME_ITEMS) {
        add_bytes(list, (void *)added.value, bytes);
    } else if (added.kind == MG_SELF || added.kind == MG_NEW || added.kind == MG_STREAM) {
        add_item(list, (mg_item_kind)added.kind, 0, NULL, 0);
    } else if (!added.value || added.kind == MG_VALUE || added.kind == AN_ADDRESS) {
        add_item(list, MG_VALUE, 0, &added.value, sizeof added.value);
    } else if (added.kind == MG_RESULT || added.kind == MG_SCRATCH) {
        add_item(list, (mg_item_kind)added.kind, 0, &bytes, sizeof bytes);
    } else if (added.kind == MG_OBJECT) {
        TRY(find_object((void *)added.value, &named));
        if (named == self)
            add_item(list, MG_SELF, 0, NULL, 0);
        else
            add_object(list, named);
    } else {
        TRY(VALID(!on_device((void *)added.value)));
        add_item(list, (mg_item_kind)added.kind, 0, (void *)added.value, bytes);
    }
    return cudaSuccess;
}

// A call that fails leaves the list as it was.
cudaError_t add_call(items *list, const library_call *call, const object *self) {
    size_t start = list->size;
    add_item(list, MG_CALL, call->function, NULL, 0);
    for (size_t i = 0; i < call->count; i++) {
        cudaError_t status = add_argument(list, call->arguments[i], self);
        if (status) {
            list->size = start;
            return status;
        }
    }
    ((mg_item *)(list->bytes + start))->bytes = (uint32_t)(list->size - start - sizeof(mg_item));
    return cudaSuccess;
}

const mg_item *next_call(const items *list, const mg_item *after, uint16_t function) {
    const mg_item *end = (const mg_item *)(list->bytes + list->size);
    for (const mg_item *call = after ? next_item(after) : (const mg_item *)list->bytes; call < end;
         call = next_item(call))
        if (call->function == function)
            return call;
    return NULL;
}

void remove_calls(items *list, uint16_t function) {
    for (const mg_item *call; (call = next_call(list, NULL, function));) {
        const char *rest = (const char *)next_item(call);
        size_t removed = (size_t)(rest - (const char *)call);
        memmove((void *)call, rest, (size_t)(list->bytes + list->size - rest));
        list->size -= removed;
    }
}

const mg_item *argument_of(const mg_item *call, size_t index) {
    const mg_item *found = call + 1;
    while (index--)
        found = next_item(found);
    return found;
}

void hash_bytes(const void *data, size_t bytes, uint64_t salt, uint64_t hash[2]) {
    hash[0] = mix(salt + 1);
    hash[1] = mix(bytes + 1);
    for (const uint64_t *word = data; word < (const uint64_t *)data + bytes / 8; word++) {
        hash[0] = mix(hash[0] + *word + 1);
        hash[1] = mix(hash[1] ^ hash[0]) + *word;
    }
}
