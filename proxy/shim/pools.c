// The stream-ordered allocator, behind cudaMallocAsync. It carves up ordinary allocations, so the proxy knows
// nothing of it. A freed block can be had at once by the stream that freed it, and by others when that stream
// has been seen to get there.
//
// What a capture allocates belongs to its graph until the graph ends: any launch may use it again.
#include <search.h>

#include "graphs.h"

enum { ALIGNMENT = 512, SMALLEST_SEGMENT = 32 << 20, POOL_TAG = 0x4D540000 };

typedef struct block {
    uint64_t address, bytes;
    uint64_t requested; // 0: free
    uint64_t graph;
    uint32_t slot; // free: where it was last used
    uint64_t ticket;
    struct block *before, *after;  // in its segment
    struct block *previous, *next; // in its pool's list of free or of used blocks
} block;

typedef struct {
    block *free, *used;
    uint64_t attributes[cudaMemPoolAttrUsedMemHigh + 1];
} pool;

static const domain_t domain = RUNTIME;
// Held across round trips, so that two threads do not both grow or trim a pool.
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static pool pools[MG_MAX_DEVICES];
static void *in_use; // a tree of blocks

static int compare_addresses(const void *left, const void *right) {
    uint64_t a = ((const block *)left)->address, b = ((const block *)right)->address;
    return a < b ? -1 : a > b;
}

static void link_block(block **list, block *added) {
    added->previous = NULL;
    added->next = *list;
    if (*list)
        (*list)->previous = added;
    *list = added;
}

static void unlink_block(block **list, const block *removed) {
    *(removed->previous ? &removed->previous->next : list) = removed->next;
    if (removed->next)
        removed->next->previous = removed->previous;
}

// Each high-water mark follows its current value among the attributes.
static void count(pool *owner, enum cudaMemPoolAttr current, uint64_t change) {
    uint64_t *value = &owner->attributes[current];
    value[0] += change;
    value[1] = value[0] > value[1] ? value[0] : value[1];
}

static bool is_idle(const block *freed) {
    return !freed->graph && LOAD(attachment.channel->done[freed->slot]) >= freed->ticket;
}

static bool suits(const block *freed, uint32_t slot, uint64_t graph) {
    return (freed->graph == graph && freed->slot == slot) || is_idle(freed);
}

static void settle(block *freed) {
    observe(freed->slot, freed->ticket);
    freed->ticket = 0;
}

// Takes the next block of the segment into this one, unless that would lose what either must wait for.
static bool merge(pool *owner, block *low) {
    block *high = low->after;
    if (!high || low->requested || high->requested || low->graph != high->graph)
        return false;
    if (low->slot != high->slot) {
        if (!is_idle(low) && !is_idle(high))
            return false;
        settle(is_idle(high) ? high : low);
    }
    if (high->ticket > low->ticket) {
        low->slot = high->slot;
        low->ticket = high->ticket;
    }
    low->bytes += high->bytes;
    low->after = high->after;
    if (low->after)
        low->after->before = low;
    unlink_block(&owner->free, high);
    free(high);
    return true;
}

static void merge_all(pool *owner) {
    for (block *each = owner->free; each; each = each->next)
        while (merge(owner, each)) {
        }
}

static cudaError_t trim(pool *owner, uint64_t keep) {
    merge_all(owner);
    for (block *each = owner->free, *next; each; each = next) {
        next = each->next;
        if (each->before || each->after || !is_idle(each) ||
            owner->attributes[cudaMemPoolAttrReservedMemCurrent] <= keep)
            continue;
        TRY(free_device((void *)each->address));
        count(owner, cudaMemPoolAttrReservedMemCurrent, -each->bytes);
        unlink_block(&owner->free, each);
        free(each);
    }
    return cudaSuccess;
}

static block *best_fit(const pool *owner, uint64_t bytes, uint32_t slot, uint64_t graph) {
    block *best = NULL;
    for (block *each = owner->free; each && !(best && best->bytes == bytes); each = each->next)
        if (each->bytes >= bytes && (!best || each->bytes < best->bytes) && suits(each, slot, graph))
            best = each;
    return best;
}

static cudaError_t grow(int device, uint64_t bytes, block **added) {
    void *address;
    bytes = ROUND_UP(bytes, (uint64_t)MG_GRANULE);
    TRY(allocate_on(device, &address, bytes));
    *added = must_allocate(NULL, sizeof **added);
    **added = (block){.address = (uint64_t)address, .bytes = bytes};
    link_block(&pools[device].free, *added);
    count(&pools[device], cudaMemPoolAttrReservedMemCurrent, bytes);
    return cudaSuccess;
}

static cudaError_t find_room(uint64_t bytes, uint32_t stream, uint64_t graph, block **found) {
    int device = stream_device(stream);
    pool *owner = &pools[device];
    if ((*found = best_fit(owner, bytes, stream_slot(stream), graph)))
        return cudaSuccess;
    merge_all(owner);
    if ((*found = best_fit(owner, bytes, stream_slot(stream), graph)))
        return cudaSuccess;
    cudaError_t status = grow(device, bytes < SMALLEST_SEGMENT ? SMALLEST_SEGMENT : bytes, found);
    if (status != cudaErrorMemoryAllocation)
        return status;
    TRY(await_streams(-1));
    TRY(trim(owner, 0));
    *found = best_fit(owner, bytes, stream_slot(stream), graph);
    return *found ? cudaSuccess : grow(device, bytes, found);
}

static cudaError_t take(void **pointer, uint64_t requested, uint32_t stream) {
    pool *owner = &pools[stream_device(stream)];
    uint64_t bytes = ROUND_UP(requested, (uint64_t)ALIGNMENT), graph = capture_id(stream);
    block *taken;
    TRY(find_room(bytes, stream, graph, &taken));
    if (taken->slot != stream_slot(stream) || graph != taken->graph)
        settle(taken);
    if (taken->bytes > bytes) {
        block *rest = memcpy(must_allocate(NULL, sizeof *rest), taken, sizeof *rest);
        rest->address += bytes;
        rest->bytes -= bytes;
        rest->before = taken;
        if (rest->after)
            rest->after->before = rest;
        taken->after = rest;
        taken->bytes = bytes;
        link_block(&owner->free, rest);
    }
    unlink_block(&owner->free, taken);
    link_block(&owner->used, taken);
    taken->requested = requested;
    taken->graph = graph;
    if (!tsearch(taken, &in_use, compare_addresses))
        stop_job("the trainer is out of host memory");
    count(owner, cudaMemPoolAttrUsedMemCurrent, bytes);
    *pointer = (void *)taken->address;
    return cudaSuccess;
}

bool free_pooled(void *pointer, uint32_t stream) {
    allocation segment;
    block key = {.address = (uint64_t)pointer};
    if (!LOAD(in_use))
        return false;
    uint64_t graph = capture_id(stream);
    pthread_mutex_lock(&pools_lock);
    block **node = tfind(&key, &in_use, compare_addresses), *freed = node ? *node : NULL;
    if (freed && find_allocation(pointer, 0, &segment)) {
        pool *owner = &pools[segment.device];
        tdelete(freed, &in_use, compare_addresses);
        unlink_block(&owner->used, freed);
        link_block(&owner->free, freed);
        count(owner, cudaMemPoolAttrUsedMemCurrent, -freed->bytes);
        freed->requested = 0;
        freed->graph = graph ? graph : freed->graph;
        freed->slot = stream_slot(stream);
        freed->ticket = LOAD(last_work[freed->slot]);
        merge(owner, freed);
        if (freed->before)
            merge(owner, freed->before);
    }
    pthread_mutex_unlock(&pools_lock);
    return freed;
}

void release_graph_memory(uint64_t graph, uint32_t slot, uint64_t ticket) {
    pthread_mutex_lock(&pools_lock);
    for (pool *owner = pools; owner < pools + MG_MAX_DEVICES; owner++)
        for (int used = 0; used < 2; used++)
            for (block *each = used ? owner->used : owner->free; each; each = each->next)
                if (each->graph == graph) {
                    (void)await_done(slot, ticket);
                    each->graph = 0;
                }
    pthread_mutex_unlock(&pools_lock);
}

static size_t list_blocks(const block *first, mg_block *blocks, size_t room, size_t found) {
    for (const block *each = first; each; each = each->next) {
        uint64_t segment_bytes = 0, live_bytes = each->graph ? each->bytes : each->requested;
        for (const block *part = each; !each->before && part; part = part->after)
            segment_bytes += part->bytes;
        if (segment_bytes && found++ < room)
            blocks[found - 1] = (mg_block){each->address, segment_bytes, MG_ROLE_SEGMENT};
        if (live_bytes && found++ < room)
            blocks[found - 1] =
                (mg_block){each->address, live_bytes, each->graph ? MG_ROLE_PRIVATE : MG_ROLE_INPUT};
    }
    return found;
}

size_t list_pools(mg_block *blocks, size_t room) {
    size_t found = 0;
    pthread_mutex_lock(&pools_lock);
    for (const pool *owner = pools; owner < pools + MG_MAX_DEVICES; owner++)
        found = list_blocks(owner->used, blocks, room, list_blocks(owner->free, blocks, room, found));
    pthread_mutex_unlock(&pools_lock);
    return found;
}

EXPORT cudaError_t cudaMallocAsync(void **devPtr, size_t size, cudaStream_t hStream) {
    uint32_t on;
    CHECK(VALID(devPtr));
    CHECK(attach());
    CHECK(find_stream(hStream, &on));
    *devPtr = NULL;
    if (!size || size > ARENA_BYTES)
        return runtime_result(size ? cudaErrorMemoryAllocation : cudaSuccess);
    pthread_mutex_lock(&pools_lock);
    cudaError_t status = take(devPtr, size, on);
    pthread_mutex_unlock(&pools_lock);
    return runtime_result(status);
}

EXPORT cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream) {
    uint32_t on;
    CHECK(attach());
    CHECK(find_stream(hStream, &on));
    return free_pooled(devPtr, on) ? cudaSuccess : runtime_result(free_device(devPtr));
}

EXPORT cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *memPool, int device) {
    CHECK(VALID(memPool));
    CHECK(device >= 0 && device < device_count() ? cudaSuccess : cudaErrorInvalidDevice);
    *memPool = make_handle(POOL_TAG, (uint32_t)device);
    return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *memPool, int device) {
    return cudaDeviceGetDefaultMemPool(memPool, device);
}

static cudaError_t find_pool(cudaMemPool_t handle, pool **found) {
    TRY(VALID(has_tag(handle, POOL_TAG) && handle_number(handle) < MG_MAX_DEVICES));
    *found = &pools[handle_number(handle)];
    return attach();
}

static size_t attribute_bytes(enum cudaMemPoolAttr attr) {
    return attr < cudaMemPoolAttrReleaseThreshold ? sizeof(int) : sizeof(uint64_t);
}

// The policies are only remembered. A pool gives memory back when it is trimmed, or when it runs out.
EXPORT cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value) {
    pool *found;
    CHECK(find_pool(memPool, &found));
    CHECK(VALID(value && attr && attr <= cudaMemPoolAttrUsedMemHigh &&
                attr != cudaMemPoolAttrReservedMemCurrent && attr != cudaMemPoolAttrUsedMemCurrent));
    if (attr > cudaMemPoolAttrReleaseThreshold)
        STORE(found->attributes[attr], LOAD(found->attributes[attr - 1]));
    else
        memcpy(&found->attributes[attr], value, attribute_bytes(attr));
    return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value) {
    pool *found;
    CHECK(find_pool(memPool, &found));
    CHECK(VALID(value && attr && attr <= cudaMemPoolAttrUsedMemHigh));
    memcpy(value, &found->attributes[attr], attribute_bytes(attr));
    return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep) {
    pool *found;
    CHECK(find_pool(memPool, &found));
    pthread_mutex_lock(&pools_lock);
    cudaError_t status = trim(found, minBytesToKeep);
    pthread_mutex_unlock(&pools_lock);
    return runtime_result(status);
}

EXPORT cudaError_t cudaMemPoolSetAccess(cudaMemPool_t memPool, const struct cudaMemAccessDesc *descList,
                                        size_t descriptors) {
    pool *found;
    CHECK(find_pool(memPool, &found));
    CHECK(VALID(descList || !descriptors));
    for (size_t i = 0; i < descriptors; i++)
        if (descList[i].flags)
            CHECK(grant_access(descList[i].location.id, (int)(found - pools)));
    return cudaSuccess;
}

// A graph's memory comes from the pool, and is counted there.
EXPORT cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attr,
                                                  void *value) {
    CHECK(VALID(value && attr <= cudaGraphMemAttrReservedMemHigh && device >= 0 && device < device_count()));
    *(uint64_t *)value = 0;
    return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attr,
                                                  void *value) {
    return cudaDeviceGetGraphMemAttribute(device, attr, value ? &(uint64_t){0} : NULL);
}
