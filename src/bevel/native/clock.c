#include "libc.h"
#include "runtime.h"

int64_t bevel_nanoseconds(void) {
    libc_time time;
    clock_gettime(LIBC_CLOCK_MONOTONIC, &time);
    return time.seconds * SECOND + time.nanoseconds;
}
