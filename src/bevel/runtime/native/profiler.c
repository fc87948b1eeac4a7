/* Timing: of each kernel, and of the hardware's own limit. BEVEL_LANES comes from the target. */
#define _GNU_SOURCE
#include <time.h>

#include "bevel_runtime.h"

#define CHAINS 12 /* Enough to hide the latency, and few enough for 16 registers. */
#define STEPS 100000
#define ATTEMPTS 20

double bevel_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

void bevel_profiler_parallel_for(bevel_context *context, const bevel_launch *launch) {
    bevel_profiler *profiler = context->parallel_for_data;
    bevel_tally *tally = &profiler->tallies[context->kernel];
    context->parallel_for_data = profiler->pool;
    double start = bevel_now();
    bevel_pool_parallel_for(context, launch);
    tally->seconds += bevel_now() - start;
    context->parallel_for_data = profiler;
    tally->operations += launch->operations;
    tally->bytes += launch->bytes;
}

typedef float vector __attribute__((ext_vector_type(BEVEL_LANES)));

static double time_multiply_adds(void) {
#pragma clang fp contract(on)
    volatile float unknown = 0.5f;
    vector factor = unknown, addend = unknown, sums[CHAINS], total = 0;
    double start = bevel_now();
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = unknown;
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = sums[chain] * factor + addend;
    }
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain) total += sums[chain];
    volatile vector kept __attribute__((unused)) = total;
    return bevel_now() - start;
}

double bevel_measure_peak(void) {
    double best = time_multiply_adds();
    for (int attempt = 1; attempt < ATTEMPTS; ++attempt) {
        double seconds = time_multiply_adds();
        if (seconds < best) best = seconds;
    }
    return 2.0 * BEVEL_LANES * CHAINS * STEPS / best;
}
