// What the proxy's threads ask of the scheduler.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "internal.h"

static void ask_for_turns(uint64_t ns) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t turn_ns, deadline, period;
    } wish = {.size = sizeof wish, .nice = getpriority(PRIO_PROCESS, 0), .turn_ns = ns};
    if (sched_getscheduler(0) == SCHED_OTHER)
        (void)syscall(SYS_sched_setattr, 0, &wish, 0);
}

// By default a nap may last 50 microseconds longer, and a thread that wakes on a busy core waits for
// milliseconds. Since Linux 6.12 one that asks for short turns goes first. It gets no larger a share.
void mg_be_punctual(void) {
    ask_for_turns(100 * MICROSECONDS);
    (void)prctl(PR_SET_TIMERSLACK, 1000UL);
}

void be_patient(void) {
    ask_for_turns(0);
}
