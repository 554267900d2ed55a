/* What things take on real hardware. `python/mulligan_sim/costs.py` has the table, with the units. */
#ifndef MULLIGAN_SIM_COSTS_H
#define MULLIGAN_SIM_COSTS_H

#include <stdint.h>

/* A cost that was not asked for is 0. */
typedef struct {
    double driver, context, module, library, plan, communicator, connection, abort, pin, unpin;
    double queue, launch, group, kernel, product, memory, host, peer;
} Costs;

const Costs *costs(void);             /* needs a machine, and no lock */
uint64_t time_after(double seconds);  /* by now_ns(); needs no lock */
void charge(double seconds);          /* sleeps, and releases the lock meanwhile unless it is 0 */
void charge_unlocked(double seconds); /* for a caller that does not hold the lock */

#endif
