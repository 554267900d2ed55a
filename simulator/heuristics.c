/* Which algorithm a library offers first. A problem's first user always gets the same one, so equal runs give
 * equal bits. Any later process is offered another, so choosing a second time does not. */
#include "sim.h"

#include <unistd.h>

/* The process that first ran this problem on this GPU, or 0. With `claim`, that may become this one. */
static int first_user(uint64_t problem, bool claim) {
    Gpu *gpu = &machine()->board->gpus[gpu_of(current_device)];
    for (size_t probe = 0; probe < COUNT(gpu->first_users); probe++) {
        size_t i = (mix(problem) + probe) % COUNT(gpu->first_users);
        uint64_t found = 0;
        if (claim && atomic_compare_exchange_strong(&gpu->first_users[i].problem, &found, problem))
            gpu->first_users[i].process = getpid();
        found = gpu->first_users[i].problem;
        if (!found || found == problem)
            return gpu->first_users[i].process;
    }
    return 0;
}

int heuristic_shift(uint64_t problem, bool claim, int choices) {
    /* Two trainers must not disturb each other's choice. A trainer's proxies all inherit this variable. */
    const char *trainer = getenv("MULLIGAN_SIM_TRAINER");
    problem = (mix(problem) + mix(trainer ? strtoull(trainer, NULL, 10) : 0)) | 1;
    int first = first_user(problem, claim);
    if (!machine()->hostile || !first || first == getpid())
        return 0;
    return 1 + (int)(mix(problem + machine()->seed) % (uint64_t)(choices - 1));
}
