/* The worker: memory and threads for the core, and the requests that only this port answers. */
#include "agent.h"

#define FRAME_CAPACITY (128 * 1024)
#define BLOCK_HEADER 64

static struct {
    void *start;
    int64_t bytes;
} regions[REGION_COUNT];

void *port_memory(region which, int64_t bytes) {
    if (!regions[which].start || bytes > regions[which].bytes) {
        free_pages(regions[which].start, regions[which].bytes);
        regions[which].start = allocate_pages(regions[which].bytes = bytes);
    }
    return regions[which].start;
}

void port_release_memory(void) {
    for (int which = 0; which < REGION_COUNT; ++which) {
        free_pages(regions[which].start, regions[which].bytes);
        regions[which].start = NULL;
    }
}

/* Blocks whose size depends on data are in a ring, so that those of a failed run can be found. */
typedef struct block {
    struct block *previous, *next;
    int64_t capacity;
} block;

static block blocks = {&blocks, &blocks, 0};

static void free_block(block *old) {
    old->previous->next = old->next;
    old->next->previous = old->previous;
    free(old);
}

static void *resize_block(bevel_context *context, void *contents, int64_t bytes) {
    (void)context;
    block *old = contents ? (block *)((char *)contents - BLOCK_HEADER) : NULL, *new;
    if (old && bytes && bytes <= old->capacity) return contents;
    if (old && !bytes) free_block(old);
    if (!bytes || bytes > INTPTR_MAX / 2) return NULL;
    /* With room to spare, so that a growing stack is seldom copied. */
    int64_t capacity = old && bytes < old->capacity * 3 / 2 ? old->capacity * 3 / 2 : bytes;
    if (!(new = realloc(old, BLOCK_HEADER + capacity))) return NULL;
    if (!old) *new = (block){&blocks, blocks.next, 0};
    new->previous->next = new->next->previous = new;
    new->capacity = capacity;
    return (char *)new + BLOCK_HEADER;
}

void port_free_blocks(void) {
    while (blocks.next != &blocks) free_block(blocks.next);
}

/* One module runs at a time, so there is one pool, for the module that ran last. */
static bevel_pool *pool;
static int64_t pool_owner;

void restart_threads(void) {
    if (pool) bevel_pool_destroy(pool);
    pool = NULL;
}

bevel_context *port_context(const port_module *port) {
    const module *loaded = (const module *)port;
    if (!pool || pool_owner != loaded->handle) {
        restart_threads();
        /* The pool's threads inherit it. Where the system refuses, they run on any core. */
        syscall(__NR_sched_setaffinity, 0, sizeof loaded->cores, loaded->cores);
        pool = bevel_pool_create(port->threads);
        pool_owner = loaded->handle;
    }
    progress->context = (bevel_context){
        .parallel_for = pool ? bevel_pool_parallel_for : NULL,
        .parallel_for_data = pool,
        .resize = resize_block,
        .kernel = -1,
    };
    return &progress->context;
}

bool port_answer(channel *link, int kind) {
    static void (*const answers[])(channel *) = {
        [REQUEST_DESCRIBE] = answer_describe,
        [REQUEST_READ] = answer_read,
        [REQUEST_LOAD] = answer_load,
        [REQUEST_UNLOAD] = answer_unload,
        [REQUEST_OPEN_COUNTERS] = answer_open_counters,
        [REQUEST_CLOSE_COUNTERS] = answer_close_counters,
        [REQUEST_CLEAR_STORE] = answer_clear_store,
    };
    if ((size_t)kind >= sizeof answers / sizeof *answers || !answers[kind]) return false;
    answers[kind](link);
    return true;
}

/* If memory runs out, the kernel should take this process, and not the user's or the device's own.
 * On Android the highest scores go early, with apps in the background, and adb's own goes last. */
#ifdef __ANDROID__
#define MEMORY_KILL_SCORE "100"
#else
#define MEMORY_KILL_SCORE "1000"
#endif

void work(void) {
    static struct {
        frame_header header;
        uint8_t payload[FRAME_CAPACITY];
    } frame;
    write_setting("/proc/self/oom_score_adj", MEMORY_KILL_SCORE);
    serve(&(channel){.frame = &frame.header, .capacity = FRAME_CAPACITY});
}
