/* Counters from perf_event, summed over the worker and the threads that it starts afterwards. */
#include <linux/perf_event.h>

#include "agent.h"

typedef struct {
    int64_t value, time_enabled, time_running;
} reading;

static int files[MOST_COUNTERS], count;

static int open_counter(int64_t type, int64_t event) {
    struct perf_event_attr attributes = {
        .type = type,
        .size = PERF_ATTR_SIZE_VER0,
        .config = event,
        .read_format = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING,
        .inherit = 1,
        .exclude_kernel = 1, /* Most systems allow no more to an ordinary user. */
        .exclude_hv = 1,
    };
    return syscall(__NR_perf_event_open, &attributes, 0L, -1L, -1L, 0L);
}

static reading read_counter(int file) {
    reading now = {0};
    if (file >= 0) read_fully(file, &now, sizeof now);
    return now;
}

int port_read_counters(int64_t values[MOST_COUNTERS]) {
    for (int at = 0; at < count; ++at) values[at] = read_counter(files[at]).value;
    return count;
}

void answer_open_counters(channel *link) {
    int64_t wanted, events[MOST_COUNTERS][2];
    take_number_within(link, &wanted, 0, MOST_COUNTERS);
    take(link, events, wanted * sizeof *events);
    if (!take_end(link) || count) return refuse(link, FAILURE_BAD_REQUEST, NULL, NULL);
    restart_threads();
    begin_reply(link, REPLY_DONE);
    for (; count < wanted; ++count) {
        files[count] = open_counter(events[count][0], events[count][1]);
        put_number(link, files[count] < 0 ? errno : 0);
    }
    end_reply(link);
}

void answer_close_counters(channel *link) {
    if (!take_end(link)) return refuse(link, FAILURE_BAD_REQUEST, NULL, NULL);
    begin_reply(link, REPLY_DONE);
    for (int at = 0; at < count; ++at) {
        reading last = read_counter(files[at]);
        put_number(link, last.time_enabled);
        put_number(link, last.time_running);
        close_file(files[at]);
    }
    count = 0;
    end_reply(link);
}
