/* What the device is. The agent gives raw facts, and the host gives them names. */
#include <linux/auxvec.h>
#include <linux/fcntl.h>
#include <linux/utsname.h>

#include "agent.h"
#include "cpu_features.h"

#define PATH_BYTES 4096
#define PROPERTY_BYTES 92

#ifdef __riscv
#include <asm/signal.h>

#define VECTOR_BIT (1 << ('v' - 'a'))

static void exit_quietly(int number) { syscall(__NR_exit_group, number); }

/* Some systems hide their vectors, and some claim them for a draft. A child can risk trying one. */
static bool has_vectors(void) {
    int child = fork(), status = -1;
    if (child == 0) {
        signal(SIGILL, exit_quietly);
        __asm__ volatile(".option push\n .option arch, +v\n vsetivli zero, 4, e32, m1, ta, ma\n"
                         "vmv1r.v v0, v1\n .option pop");
        exit_quietly(0);
    }
    if (child > 0) syscall(__NR_wait4, child, &status, 0, NULL);
    return status == 0;
}
#endif

static void put_features(channel *link) {
    uint32_t words[FEATURE_WORDS] = {0};
    read_features(words);
#ifdef __riscv
    words[0] = has_vectors() ? VECTOR_BIT : 0;
#endif
    for (int at = 0; at < FEATURE_WORDS; ++at) put_number(link, words[at]);
}

static int64_t android_api_level(void) {
    char value[PROPERTY_BYTES] = "";
#ifdef __ANDROID__
    __system_property_get("ro.build.version.sdk", value);
#endif
    return strtoll(value, NULL, 10);
}

void answer_describe(channel *link) {
    if (!take_end(link)) return refuse(link, FAILURE_BAD_REQUEST, NULL, NULL);
    uint8_t cores[CORE_MASK_BYTES] = {0};
    struct new_utsname kernel = {0};
    /* The supervisor's, since the worker narrows its own. */
    syscall(__NR_sched_getaffinity, syscall(__NR_getppid), sizeof cores, cores);
    syscall(__NR_uname, &kernel);
    begin_reply(link, REPLY_DONE);
    put_features(link);
    put_number(link, getauxval(AT_PAGESZ));
    put_number(link, android_api_level());
    put(link, cores, sizeof cores);
    put_text(link, kernel.release);
    end_reply(link);
}

/* Caches, the speeds of cores and the limits on memory are all in files. */
void answer_read(channel *link) {
    char path[PATH_BYTES] = "", text[4096];
    int64_t length;
    take_number_within(link, &length, 0, PATH_BYTES - 1);
    take(link, path, length);
    bool is_about_system = !strncmp(path, "/proc/", 6) || !strncmp(path, "/sys/", 5);
    if (!take_end(link) || !is_about_system) return refuse(link, FAILURE_BAD_REQUEST, NULL, NULL);
    int file = open_file(path, O_RDONLY);
    begin_reply(link, REPLY_DONE);
    for (size_t count; (count = read_fully(file, text, sizeof text));) put(link, text, count);
    end_reply(link);
    close_file(file);
}
