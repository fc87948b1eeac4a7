/* agent STORE_BYTES: speaks the protocol on standard input and output, with its store in the
 * working folder. The entry point is here too, since no SDK's start-up files are linked in. */
#include <linux/prctl.h>

#include "agent.h"

static int run_agent(int count, char **arguments) {
    /* The host sends a new copy each time, so none is ever stale or left behind. */
    const char sent[] = "./" FILE_PREFIX;
    if (!strncmp(arguments[0], sent, sizeof sent - 1)) remove_file(arguments[0]);
    store_limit = count > 1 ? strtoll(arguments[1], NULL, 10) : 0;
    if (!(progress = allocate_shared_page())) return 1;
    progress->context.kernel = -1;
    take_over_streams();
    syscall(__NR_prctl, PR_SET_NAME, "bevel-agent", 0L, 0L, 0L);
    fork_and_supervise();
    syscall(__NR_prctl, PR_SET_NAME, "bevel-worker", 0L, 0L, 0L);
    work();
    return 0;
}

/* The stack holds the count of arguments, and then the arguments. */
__attribute__((used)) static void start_with(long *stack) {
#ifdef __ANDROID__
    static void *no_constructors[3];
    __libc_init(stack, NULL, run_agent, no_constructors);
#else
    __libc_start_main(run_agent, (int)stack[0], (char **)(stack + 1), NULL, NULL, NULL, stack);
#endif
}

__attribute__((naked)) void _start(void) {
#if defined(__x86_64__)
    __asm__("xor %ebp, %ebp; mov %rsp, %rdi; and $-16, %rsp; call start_with");
#elif defined(__aarch64__)
    __asm__("mov x29, #0\n mov x0, sp\n bl start_with");
#elif defined(__arm__)
    __asm__("mov fp, #0\n mov r0, sp\n bl start_with");
#elif defined(__riscv)
    __asm__("mv a0, sp\n call start_with");
#endif
}
