/* System calls, without the differences between architectures. */
#include <linux/fcntl.h>
#include <linux/mman.h>
#include <linux/poll.h>

#include "agent.h"

#ifdef __NR_mmap2
#define MAP_CALL __NR_mmap2
#else
#define MAP_CALL __NR_mmap
#endif

#define LARGEST_PAGE 65536
#define HUGE_PAGE (2 << 20)

int open_file(const char *path, int flags) {
    return syscall(__NR_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_LARGEFILE, 0700);
}

void close_file(int file) {
    if (file >= 0) syscall(__NR_close, file);
}

void remove_file(const char *path) { syscall(__NR_unlinkat, AT_FDCWD, path, 0); }

static size_t move_fully(long call, int readiness, int file, uintptr_t start, size_t count) {
    size_t done = 0;
    while (done < count) {
        long moved = syscall(call, file, start + done, count - done);
        if (moved > 0)
            done += moved;
        else if (moved < 0 && errno == EAGAIN)
            wait_for(file, readiness, SECOND);
        else if (moved == 0 || errno != EINTR)
            break;
    }
    return done;
}

size_t read_fully(int file, void *bytes, size_t count) {
    return move_fully(__NR_read, POLLIN, file, (uintptr_t)bytes, count);
}

size_t write_fully(int file, const void *bytes, size_t count) {
    return move_fully(__NR_write, POLLOUT, file, (uintptr_t)bytes, count);
}

void write_setting(const char *path, const char *text) {
    int file = open_file(path, O_WRONLY);
    write_fully(file, text, strlen(text));
    close_file(file);
}

static char *map(size_t bytes, int sharing) {
    long start = syscall(MAP_CALL, 0L, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1L, 0L);
    return start == -1 ? NULL : (char *)start;
}

static size_t mapped_size(int64_t bytes) { return (bytes / LARGEST_PAGE + 1) * LARGEST_PAGE; }

void *allocate_pages(int64_t bytes) {
    if (bytes > INTPTR_MAX - 2 * HUGE_PAGE) return NULL;
    size_t size = mapped_size(bytes), slack = size < HUGE_PAGE ? 0 : HUGE_PAGE;
    char *start = map(size + slack, MAP_PRIVATE);
    if (!start || !slack) return start;
    size_t before = -(uintptr_t)start % HUGE_PAGE;
    if (before) syscall(__NR_munmap, start, before);
    syscall(__NR_munmap, start + before + size, slack - before);
    syscall(__NR_madvise, start + before, size, MADV_HUGEPAGE);
    return start + before;
}

void free_pages(void *block, int64_t bytes) {
    if (block) syscall(__NR_munmap, block, mapped_size(bytes));
}

void *allocate_shared_page(void) { return map(sizeof(progress_page), MAP_SHARED); }

int wait_for(int file, int events, int64_t nanoseconds) {
    struct pollfd watched = {file, events, 0};
    libc_time time = {nanoseconds / SECOND, nanoseconds % SECOND};
    return syscall(__NR_ppoll, &watched, 1L, &time, NULL, 0L) > 0 ? watched.revents : 0;
}

int64_t port_nanoseconds(void) { return bevel_nanoseconds(); }

void port_sleep(int64_t nanoseconds) {
    for (int64_t end = bevel_nanoseconds() + nanoseconds; nanoseconds > 0;) {
        wait_for(-1, 0, nanoseconds);
        nanoseconds = end - bevel_nanoseconds();
    }
}
