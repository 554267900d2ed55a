/* Disjoint address ranges, sorted for binary search. */
#include "sim.h"

static size_t first_ending_after(const Ranges *ranges, uint64_t address) {
    size_t low = 0;
    size_t high = ranges->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges->items[middle].start + ranges->items[middle].bytes > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

Range *ranges_find(const Ranges *ranges, uint64_t address) {
    size_t index = first_ending_after(ranges, address);
    return index < ranges->count && ranges->items[index].start <= address ? &ranges->items[index] : NULL;
}

bool ranges_overlap(const Ranges *ranges, uint64_t start, uint64_t bytes) {
    size_t index = first_ending_after(ranges, start);
    return index < ranges->count && ranges->items[index].start < start + bytes;
}

void ranges_add(Ranges *ranges, Range range) {
    size_t index = first_ending_after(ranges, range.start);
    ranges->items = resize(ranges->items, (ranges->count + 1) * sizeof range);
    memmove(&ranges->items[index + 1], &ranges->items[index], (ranges->count - index) * sizeof range);
    ranges->items[index] = range;
    ranges->count++;
}

void ranges_remove(Ranges *ranges, Range *range) {
    ranges->count--;
    memmove(range, range + 1, (size_t)(ranges->items + ranges->count - range) * sizeof *range);
}
