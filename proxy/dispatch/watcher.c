// Wakes the loop as soon as a fence that somebody waits for has finished. The loop itself may never block on
// the device, and its naps would add a millisecond to each wait. A lost wake-up costs no more than that.
#include <pthread.h>

#include "internal.h"

static uint32_t orders, served; // the loop writes an order only when the two are equal
static cudaEvent_t watched;
static int watched_device;

static void *watch(void *unused) {
    for (;;) {
        while (LOAD(orders) == served)
            futex_sleep(&orders, served, 3600 * SECONDS);
        // An error is the loop's to find.
        if (!vendor.cudaSetDevice(mg_ordinal(watched_device)))
            (void)vendor.cudaEventSynchronize(watched);
        STORE(served, served + 1);
        futex_bump(&state.channel->work);
    }
    return unused;
}

void wake_after(cudaEvent_t event, int device) {
    static bool started;
    pthread_t thread;
    started = started || !pthread_create(&thread, NULL, watch, NULL);
    if (LOAD(served) != orders)
        return;
    watched = event;
    watched_device = device;
    futex_bump(&orders);
}
