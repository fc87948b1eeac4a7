/* The byte stream to the host: standard input and output, which may be a terminal. */
#include <asm/ioctls.h>
#include <asm/termbits.h>
#include <linux/fcntl.h>
#include <linux/poll.h>

#include "agent.h"

/* In a loop of short runs the next request comes within this time, and waking takes longer. */
#define SPIN_TIME (200 * MICROSECOND)

enum { INPUT, OUTPUT, ERRORS };

progress_page *progress;
int from_host, to_host;
static bool should_spin;

/* Before Android 7, adb gives each command a terminal, which would edit the bytes. */
static bool make_raw(int file) {
    struct termios mode;
    if (syscall(__NR_ioctl, file, TCGETS, &mode)) return false;
    mode.c_iflag = mode.c_oflag = mode.c_lflag = 0;
    mode.c_cflag = (mode.c_cflag & ~(CSIZE | PARENB)) | CS8;
    mode.c_cc[VMIN] = 1;
    mode.c_cc[VTIME] = 0;
    syscall(__NR_ioctl, file, TCSETS, &mode);
    return true;
}

static bool has_several_cores(void) {
    uint8_t mask[CORE_MASK_BYTES] = {0};
    int cores = 0;
    syscall(__NR_sched_getaffinity, 0, sizeof mask, mask);
    for (size_t bit = 0; bit < 8 * sizeof mask; ++bit) cores += mask[bit / 8] >> bit % 8 & 1;
    return cores > 1;
}

/* Whatever else prints, as a loader does with its warnings, must stay out of the frames. */
void take_over_streams(void) {
    should_spin = has_several_cores();
    from_host = INPUT;
    to_host = syscall(__NR_dup, OUTPUT);
    if (make_raw(from_host)) syscall(__NR_dup3, open_file("/dev/null", O_WRONLY), ERRORS, 0);
    syscall(__NR_dup3, ERRORS, OUTPUT, 0);
}

static int64_t last_write;

bool port_read(void *bytes, size_t count) {
    progress->is_waiting = true;
    while (last_write && !wait_for(from_host, POLLIN, 0) &&
           bevel_nanoseconds() < last_write + SPIN_TIME)
        sched_yield();
    last_write = 0;
    bool is_whole = read_fully(from_host, bytes, count) == count;
    progress->is_waiting = false;
    ++progress->reads_done;
    return is_whole;
}

void port_write(const void *bytes, size_t count) {
    while (atomic_exchange(&progress->is_writing, true)) sched_yield();
    size_t written = write_fully(to_host, bytes, count);
    progress->is_writing = false;
    if (written < count) syscall(__NR_exit_group, 0); /* The host is gone. */
    last_write = should_spin ? bevel_nanoseconds() : 0;
}
