/* A module that measures the hardware's limits, so that any device finds them by profiling it.
 *
 * Its dimensions are the number of threads, the steps of arithmetic in a task, and the bytes of a
 * block that fits in each core's cache and of one that fits in no cache. BEVEL_LANES and
 * BEVEL_REGISTERS come from the target.
 */
#include "bevel_support.h"

#define CHAINS (BEVEL_REGISTERS - 3) /* Independent sums, to hide the latency of each. */
#define TASKS_FOR_A_THREAD 16
#define STREAMS 4

enum { THREADS, STEPS, CACHED_BYTES, UNCACHED_BYTES };
enum { ARITHMETIC, CACHE, MEMORY, FILLING };

typedef BEVEL_VECTOR_OF(float, BEVEL_LANES) vector;
typedef BEVEL_VECTOR_OF(uint32_t, BEVEL_LANES) bits;

static void multiply_add(const bevel_argument *arguments, int64_t first, int64_t end, void *unused) {
#pragma clang fp contract(on)
    volatile vector unknown = 0.5f;
    vector left = unknown, right = unknown, sums[CHAINS];
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = unknown;
    for (intptr_t steps = (end - first) * arguments[0].size; steps; --steps) {
#pragma unroll
        for (int chain = 0; chain < CHAINS; ++chain)
            sums[chain] = sums[chain] * left + right;
    }
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain) unknown = sums[chain];
}

static void read_through(const void *block, int64_t bytes) {
    const bits *items = block;
    bits seen[STREAMS] = {0};
    intptr_t length = bytes / sizeof(bits) / STREAMS;
    for (intptr_t item = 0; item < length; ++item) {
#pragma unroll
        for (int stream = 0; stream < STREAMS; ++stream)
            seen[stream] ^= items[stream * length + item];
    }
    volatile bits kept __attribute__((unused)) = seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
}

static void read_cache(const bevel_argument *arguments, int64_t first, int64_t end, void *scratch) {
    for (int64_t task = first; task < end; ++task) read_through(scratch, arguments[0].size);
}

static void read_memory(const bevel_argument *arguments, int64_t first, int64_t end, void *unused) {
    for (int64_t task = first, bytes = arguments[0].size; task < end; ++task)
        read_through((char *)arguments[1].pointer + task * bytes, bytes);
}

/* Pages that were never written are all one page of zeros, which stays in the cache. */
static void fill(const bevel_argument *arguments, int64_t first, int64_t end, void *scratch) {
    for (int64_t at = 0; at < arguments[2].size; at += 4096) ((volatile char *)scratch)[at] = 1;
    for (int64_t at = first * arguments[0].size; at < end * arguments[0].size; at += 4096)
        ((volatile char *)arguments[1].pointer)[at] = 1;
}

BEVEL_EXPORTED int32_t bevel_plan(const int64_t *dimensions, int64_t threads, bevel_needs *needs) {
    needs->arena_bytes = dimensions[UNCACHED_BYTES];
    needs->scratch_bytes = threads * dimensions[CACHED_BYTES];
    return BEVEL_OK;
}

BEVEL_EXPORTED int32_t bevel_run(bevel_context *context) {
    const int64_t *sizes = context->dimensions, tasks = sizes[THREADS] * TASKS_FOR_A_THREAD;
    const int64_t piece = sizes[UNCACHED_BYTES] / tasks / 4096 * 4096, reads = tasks * 8;
    const int64_t operations = 2 * BEVEL_LANES * CHAINS * sizes[STEPS] * tasks;
    bevel_argument steps = {.size = sizes[STEPS]}, cached = {.size = sizes[CACHED_BYTES]};
    bevel_argument blocks[] = {{.size = piece}, {.pointer = context->arena}, cached};
    launch(context, FILLING, fill, blocks, tasks, 1, 0, 0);
    launch(context, ARITHMETIC, multiply_add, &steps, tasks, 1, operations, 0);
    launch(context, CACHE, read_cache, &cached, reads, 1, 0, reads * cached.size);
    launch(context, MEMORY, read_memory, blocks, tasks, 1, 0, tasks * piece);
    return BEVEL_OK;
}
