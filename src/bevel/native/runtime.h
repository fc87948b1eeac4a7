/* What Bevel's runtime gives to modules on Linux and Android: a thread pool. */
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

/* On a clock that never goes back. */
int64_t bevel_nanoseconds(void);

#pragma GCC visibility pop

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

#endif
