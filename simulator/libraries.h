/* What the generated entry points of the math libraries need: see `scripts/library_stubs.py`. */
#ifndef MULLIGAN_SIM_LIBRARIES_H
#define MULLIGAN_SIM_LIBRARIES_H

#include "sim.h"

#define DISABLE_CUSPARSE_DEPRECATED
#define DISABLE_CUSOLVER_DEPRECATED
#pragma GCC visibility push(default)
#include <cudnn.h>
#include <cufftXt.h>
#include <cusolverDn.h>
#include <cusparse.h>
#pragma GCC visibility pop

extern const char library_types[]; /* JSON: the headers' enumerations and opaque types */

/* Called without the lock. Returns `failure` if the machine does not answer. */
int64_t library_call(const char *signature, const uint64_t *arguments, uint32_t count, int64_t failure);
uint64_t real_bits(double value);

#endif
