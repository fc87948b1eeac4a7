/* The agent's real worker, without its supervisor, for a build with sanitizers.
 *
 * fuzz CAPACITY FILE...: serves the stream in each file, with frames of that capacity, and writes
 * all replies to standard output. Regions come from malloc, at their exact size, so that the
 * sanitizer sees any step outside them.
 */
#include <linux/fcntl.h>

#include "agent/linux/agent.h"

void *__wrap_port_memory(region which, int64_t bytes) {
    static void *blocks[REGION_COUNT];
    free(blocks[which]);
    if (bytes > 1 << 24 || posix_memalign(&blocks[which], 64, bytes ? bytes : 1)) blocks[which] = 0;
    /* A module writes the sizes of its outputs. The one below cannot know how many, so all are 2. */
    for (int64_t at = 0; blocks[which] && at < bytes / 8; ++at) ((int64_t *)blocks[which])[at] = 2;
    return blocks[which];
}

/* A request may rightly ask for a very long measurement, so a stream ends after so many runs. */
static int runs_left;

void __wrap_port_sleep(int64_t nanoseconds) {}

static void do_nothing(const bevel_argument *arguments, int64_t first, int64_t end, void *scratch) {}

static int32_t plan(const int64_t *dimensions, int64_t threads, bevel_needs *needs) {
    needs->arena_bytes = 100;
    needs->scratch_bytes = 64;
    return BEVEL_OK;
}

static int32_t run(bevel_context *context) {
    memset(context->arena, 1, 100);
    context->kernel = 1;
    context->parallel_for(context, &(bevel_launch){do_nothing, 0, 1, 1, 2, 3});
    return --runs_left > 0 ? BEVEL_OK : BEVEL_STOPPED;
}

/* A library is trusted as a program is, so garbage is not handed to the real loader. */
void *__wrap_dlopen(const char *path, int flags) { return &runs_left; }
int __wrap_dlclose(void *library) { return 0; }
void *__wrap_dlsym(void *library, const char *name) { return name[6] == 'p' ? (void *)plan : (void *)run; }

int main(int count, char **arguments) {
    static progress_page page;
    progress = &page;
    to_host = 1;
    store_limit = 1 << 16;
    uint32_t capacity = strtoll(arguments[1], NULL, 10);
    for (int at = 2; at < count; ++at) {
        frame_header *frame = calloc(1, sizeof *frame + capacity);
        from_host = open_file(arguments[at], O_RDONLY);
        runs_left = 50;
        serve(&(channel){.frame = frame, .capacity = capacity});
        close_file(from_host);
        free(frame);
    }
    return 0;
}
