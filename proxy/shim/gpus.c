// Which GPUs there are, from the environment alone: counting them must not start a proxy.
// MULLIGAN_GPUS lists the machine's UUIDs in index order, with commas between them.
#include <stdio.h>

#include "shim.h"

static const char *list_item(const char *list, int index, size_t *length) {
    while (list && *list && index--) {
        list = strchr(list, ',');
        list += list != NULL;
    }
    if (!list || !*list)
        return NULL;
    list += strspn(list, " ");
    *length = strcspn(list, ", ");
    return list;
}

bool machine_gpu_uuid(int index, char uuid[96]) {
    size_t length;
    const char *item = index < 0 ? NULL : list_item(mulligan_variable("MULLIGAN_GPUS"), index, &length);
    return item && snprintf(uuid, 96, "%.*s", (int)length, item) > 0;
}

int machine_gpu_count(void) {
    char uuid[96];
    int count = 0;
    while (machine_gpu_uuid(count, uuid))
        count++;
    return count;
}

// An entry of CUDA_VISIBLE_DEVICES is an index or the start of a UUID.
static int find_gpu(const char *item, size_t length) {
    char *end;
    long index = strtol(item, &end, 10);
    if (end != item)
        return index >= 0 && index < machine_gpu_count() ? (int)index : -1;
    char uuid[96];
    for (int i = 0; length && machine_gpu_uuid(i, uuid); i++)
        if (!strncmp(uuid, item, length))
            return i;
    return -1;
}

int visible_gpus(int indices[MG_MAX_DEVICES]) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int machine = machine_gpu_count();
    for (int count = 0; count < MG_MAX_DEVICES; count++) {
        size_t length = 0;
        const char *item = list_item(visible, count, &length);
        if (!visible)
            indices[count] = count < machine ? count : -1;
        else
            indices[count] = item ? find_gpu(item, length) : -1;
        if (indices[count] < 0)
            return count; // as in CUDA, the list ends at the first entry that names no GPU
        for (int i = 0; i < count; i++)
            if (indices[i] == indices[count])
                return 0;
    }
    return MG_MAX_DEVICES;
}
