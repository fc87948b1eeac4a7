/* What Bevel's runtime gives to modules: a thread pool, and a profiler around it. */
#ifndef BEVEL_RUNTIME_H
#define BEVEL_RUNTIME_H

#include "bevel_module.h"

#pragma GCC visibility push(default)

typedef struct bevel_pool bevel_pool;

/* `threads` counts the caller. The others start with the first launch that is worth sharing. */
bevel_pool *bevel_pool_create(int64_t threads);
void bevel_pool_destroy(bevel_pool *pool);

/* A context's parallel_for, with the pool as its data. Several contexts may share a pool: a launch
 * that finds it busy is done by the calling thread alone. */
void bevel_pool_parallel_for(bevel_context *context, const bevel_launch *launch);

typedef struct {
    double seconds, operations, bytes;
} bevel_tally;

typedef struct {
    bevel_pool *pool;
    bevel_tally *tallies; /* One for each kernel in the manifest. Launches add to them. */
} bevel_profiler;

/* A context's parallel_for, with a bevel_profiler as its data. */
void bevel_profiler_parallel_for(bevel_context *context, const bevel_launch *launch);

/* The most float32 operations that one core does in a second. */
double bevel_measure_peak(void);

/* Seconds, on a clock that never goes back. */
double bevel_now(void);

#pragma GCC visibility pop

#endif
