/* Tells the host that the worker is busy, or how it died, and ends it when the host goes. */
#include <asm/signal.h>
#include <linux/fcntl.h>
#include <linux/poll.h>
#include <linux/prctl.h>
#include <linux/wait.h>

#include "agent.h"

#define TICK (100 * MILLISECOND)
#define MOST_NUMBERS 6

/* struct rusage, whose header clashes with those above. */
typedef struct {
    long times[4], peak_kilobytes, rest[13];
} usage;

static volatile int told_to_end; /* By this signal. */

static void note_signal(int number) {
    if (number != SIGCHLD) told_to_end = number;
}

static void send_numbers(message_kind kind, const int64_t *numbers, size_t bytes) {
    struct {
        frame_header header;
        int64_t numbers[MOST_NUMBERS];
    } frame;
    memcpy(frame.numbers, numbers, bytes);
    seal_frame(&frame.header, kind, FRAME_FIRST | FRAME_LAST, bytes);
    write_fully(to_host, &frame, sizeof frame.header + bytes);
}

/* Silence from a worker that waits for bytes is right: the link has lost them. */
static void say_alive(void) {
    static uint32_t reads_seen;
    bool is_stalled = progress->is_waiting && progress->reads_done == reads_seen;
    reads_seen = progress->reads_done;
    if (is_stalled || atomic_exchange(&progress->is_writing, true)) return;
    int64_t kernel = progress->context.kernel;
    if (wait_for(to_host, POLLOUT, 0) == POLLOUT) send_numbers(REPLY_ALIVE, &kernel, sizeof kernel);
    progress->is_writing = false;
}

/* How many processes the kernel has killed for memory. Linux counts them from 4.13 on. */
static int64_t memory_kills(void) {
    static char text[16384];
    const char label[] = "\noom_kill ";
    int file = open_file("/proc/vmstat", O_RDONLY);
    text[read_fully(file, text, sizeof text - 1)] = 0;
    close_file(file);
    const char *line = strstr(text, label);
    return line ? strtoll(line + sizeof label - 1, NULL, 10) : 0;
}

static bool has_host_gone(void) {
    return wait_for(from_host, POLLRDHUP, TICK) || wait_for(to_host, 0, 0);
}

static void supervise(int worker) {
    /* A victim takes a while to die, so the count to compare with is a second or two old. */
    int64_t kills_before = memory_kills(), kills_lately = kills_before;
    int64_t next_second = bevel_nanoseconds() + SECOND;
    int status = 0;
    usage used = {0};
    bool is_ending = false;
    while (syscall(__NR_wait4, worker, &status, is_ending ? 0 : WNOHANG, &used) != worker) {
        is_ending = told_to_end || has_host_gone();
        if (is_ending) syscall(__NR_kill, worker, SIGKILL);
        if (bevel_nanoseconds() < next_second) continue;
        next_second = bevel_nanoseconds() + SECOND;
        kills_before = kills_lately, kills_lately = memory_kills();
        say_alive();
    }
    /* A worker that finds the stream at its end exits by itself. */
    bool is_dismissed = !told_to_end && (status == 0 || (is_ending && status == SIGKILL));
    int64_t report[MOST_NUMBERS] = {
        told_to_end ? told_to_end : status & 0x7F, status >> 8 & 0xFF, progress->context.kernel,
        used.peak_kilobytes * INT64_C(1024), memory_kills() - kills_before, is_dismissed};
    /* Whether or not the lock is held. The host looks for this frame within a broken one too. */
    send_numbers(REPLY_DIED, report, sizeof report);
}

static void handle_signals(void (*handler)(int)) {
    const int numbers[] = {SIGHUP, SIGINT, SIGTERM, SIGCHLD};
    for (size_t at = 0; at < sizeof numbers / sizeof *numbers; ++at) signal(numbers[at], handler);
}

/* Android catches these to call its debugger, and may then end the process in some other way. */
static void let_faults_kill(void) {
    const int numbers[] = {SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS};
    for (size_t at = 0; at < sizeof numbers / sizeof *numbers; ++at) signal(numbers[at], SIG_DFL);
}

void fork_and_supervise(void) {
    int supervisor = getpid();
    signal(SIGPIPE, SIG_IGN);
    handle_signals(note_signal);
    int worker = fork();
    if (worker == 0) {
        handle_signals(SIG_DFL);
        let_faults_kill();
        syscall(__NR_prctl, PR_SET_PDEATHSIG, (long)SIGKILL, 0L, 0L, 0L);
        if (syscall(__NR_getppid) == supervisor) return;
    } else if (worker > 0) {
        supervise(worker);
    } else {
        const char text[] = "the agent cannot start its worker: too many processes, or no memory\n";
        write_fully(2, text, sizeof text - 1);
    }
    syscall(__NR_exit_group, worker < 0);
}
