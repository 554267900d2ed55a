/* A handle holds a slot and its generation: it is no pointer, and a stale one is always noticed. */
#include "sim.h"

#include <unistd.h>

typedef struct {
    void *object;
    Kind kind;
    uint32_t generation, next_free;
} Slot;

static Slot *slots;
static uint32_t count, capacity, first_free; /* slot 0 is never used */

void *handle_create(Kind kind, void *object) {
    uint32_t index = first_free;
    if (index) {
        first_free = slots[index].next_free;
    } else {
        index = ++count;
        if (count >= capacity) {
            capacity = capacity ? 2 * capacity : 256;
            slots = resize(slots, capacity * sizeof *slots);
        }
        /* Another process's handles are not valid here either. */
        slots[index].generation = (uint32_t)mix((uint64_t)getpid()) >> 4;
    }
    slots[index].object = object;
    slots[index].kind = kind;
    return (void *)(((uintptr_t)slots[index].generation << 32) | ((uintptr_t)index << 4));
}

void *handle_find(Kind kind, const void *handle) {
    uint32_t index = (uint32_t)(uintptr_t)handle >> 4;
    if (!index || index > count || (uintptr_t)handle % 16)
        return NULL;
    const Slot *slot = &slots[index];
    return slot->kind == kind && slot->generation == (uintptr_t)handle >> 32 ? slot->object : NULL;
}

void handle_revoke(const void *handle) {
    uint32_t index = (uint32_t)(uintptr_t)handle >> 4;
    slots[index] = (Slot){.generation = slots[index].generation + 1, .next_free = first_free};
    first_free = index;
}

bool handle_destroy(Kind kind, const void *handle) {
    void *object = handle_find(kind, handle);
    if (!object)
        return false;
    handle_revoke(handle);
    free(object);
    return true;
}
