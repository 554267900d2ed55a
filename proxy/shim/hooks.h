// What the step hooks call, through cffi, which reads this file.
#pragma once
#include "channel.h"

int mulligan_attached(void);
// Counts the calls logged so far, so that the hooks can tell whether another thread got in between.
uint64_t mulligan_calls(void);
void mulligan_update_begin(uint64_t step);
// Returns where the catalog now has the text.
uint64_t mulligan_add_template(const char *text, size_t bytes);
// The training state: a template in the catalog, and this step's values for its blanks.
typedef struct {
    uint64_t template_at, template_bytes;
    const uint64_t *words;
    size_t count;
} mg_state;
// The map counts only if no call has been logged since `calls`.
void mulligan_update_end(uint64_t step, uint64_t settings, uint64_t calls, const mg_block *blocks,
                         size_t count, const mg_state *state);
// Memory that the last end mark describes is about to be freed.
void mulligan_state_freed(void);
void mulligan_release(uint64_t address, uint64_t bytes);
size_t mulligan_take_workspaces(mg_block *blocks, size_t room);
// The segments and live blocks of cudaMallocAsync. Returns how many there are, which may be over `room`.
size_t mulligan_list_pools(mg_block *blocks, size_t room);
// How this thread will read its next answers. Returns the previous meaning.
int mulligan_expect(int meaning);
// The timeout that the script asked for: for the communicators that will be made from an ncclConfig_t, and
// for one that exists already, or 0.
void mulligan_set_timeout(uint64_t config, uint64_t comm, int64_t milliseconds);
void mulligan_scrub_stack(void);
