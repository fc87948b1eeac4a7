/* The timing loop, for benchmarks and profiles. Each sample is sent as soon as it is taken. */
#include "job.h"

#define MOST_KERNELS (1 << 22)
#define MOST_RUNS INT32_MAX
#define LONGEST_TIME (INT64_C(1) << 50)

typedef struct {
    int64_t number, repeat;
    int64_t least_time, cooldown; /* In nanoseconds. */
} schedule;

/* It stands in for the parallel-for, and so sees every launch. */
typedef struct {
    job *work;
    void (*parallel_for)(bevel_context *context, const bevel_launch *launch);
    void *parallel_for_data;
} profiler;

static void launch_unprofiled(profiler *self, bevel_context *context, const bevel_launch *launch) {
    context->parallel_for_data = self->parallel_for_data;
    if (self->parallel_for)
        self->parallel_for(context, launch);
    else
        launch->kernel(launch->arguments, 0, launch->tasks, context->scratch);
    context->parallel_for_data = self;
}

static void launch_profiled(bevel_context *context, const bevel_launch *launch) {
    profiler *self = context->parallel_for_data;
    int64_t before[MOST_COUNTERS], after[MOST_COUNTERS], kernel = context->kernel;
    port_read_counters(before);
    int64_t start = port_nanoseconds();
    launch_unprofiled(self, context, launch);
    int64_t time = port_nanoseconds() - start;
    int counters = port_read_counters(after);
    if (kernel < 0 || kernel >= self->work->tally_count) return;
    int64_t *tally = self->work->tallies + kernel * TALLY_LENGTH;
    tally[TALLY_NANOSECONDS] += time;
    tally[TALLY_OPERATIONS] += launch->operations;
    tally[TALLY_BYTES] += launch->bytes;
    for (int at = 0; at < counters; ++at) tally[TALLY_COUNTERS + at] += after[at] - before[at];
}

/* Returns the nanoseconds, or -1 once it has refused the request. */
static int64_t time_runs(channel *link, job *work, int64_t number) {
    for (int64_t at = 0; at < work->tally_count * TALLY_LENGTH; ++at) work->tallies[at] = 0;
    int64_t start = port_nanoseconds();
    while (number--) {
        if (!run_job(link, work)) return -1;
    }
    return port_nanoseconds() - start;
}

/* It aims a fifth past the mark, so that a slightly faster sample need not be taken again. */
static int64_t raised_number(const schedule *plan, int64_t time) {
    int64_t each = time / plan->number + 1;
    int64_t number = (plan->least_time + plan->least_time / 5) / each + 1;
    return number > MOST_RUNS ? MOST_RUNS : number > plan->number ? number : plan->number + 1;
}

static void send_sample(channel *link, const job *work, int64_t number, int64_t time) {
    int64_t unused[MOST_COUNTERS];
    size_t tally_bytes = (TALLY_COUNTERS + port_read_counters(unused)) * sizeof(int64_t);
    begin_reply(link, REPLY_SAMPLE);
    put_number(link, number);
    put_number(link, time);
    for (int64_t kernel = 0; kernel < work->tally_count; ++kernel)
        put(link, work->tallies + kernel * TALLY_LENGTH, tally_bytes);
    end_reply(link);
}

static bool take_samples(channel *link, job *work, schedule *plan) {
    if (time_runs(link, work, 1) < 0) return false; /* The warm-up. */
    for (int64_t taken = 0; taken < plan->repeat;) {
        if (plan->cooldown) port_sleep(plan->cooldown);
        int64_t time = time_runs(link, work, plan->number);
        if (time < 0) return false;
        if (time < plan->least_time && plan->number < MOST_RUNS) {
            plan->number = raised_number(plan, time);
        } else {
            send_sample(link, work, plan->number, time);
            ++taken;
        }
    }
    return true;
}

void answer_measure(channel *link) {
    job work = {0};
    schedule plan;
    take_number_within(link, &plan.number, 1, MOST_RUNS);
    take_number_within(link, &plan.repeat, 1, MOST_RUNS);
    take_number_within(link, &plan.least_time, 0, LONGEST_TIME);
    take_number_within(link, &plan.cooldown, 0, LONGEST_TIME);
    take_number_within(link, &work.tally_count, 0, MOST_KERNELS);
    if (!take_job(link, &work)) return;
    profiler around = {&work, work.context->parallel_for, work.context->parallel_for_data};
    if (work.tally_count) {
        work.context->parallel_for = launch_profiled;
        work.context->parallel_for_data = &around;
    }
    if (!take_samples(link, &work, &plan)) return;
    port_free_blocks();
    begin_reply(link, REPLY_DONE);
    end_reply(link);
}
