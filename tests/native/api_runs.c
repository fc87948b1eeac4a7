/* Runs: sizes, buffers, outputs that go back in, and kernels' times. */
#include "api.h"

/* In these, x and past are the y and the picked of the case before. */
static const char *const chain[] = {"chain0", "chain1", "chain2", "chain3"};
/* In these, past is the present of the case before, and at first is empty. */
static const char *const steps[] = {"step0", "step1", "step2", "step3", "step4", "step5"};

static void check_sizes(bevel_session *session) {
    const char *names[] = {"one", "large", "empty", "few", "unpicked", "large", "few", "few"};
    HOLDS(!bevel_session_output(session, Y) && !bevel_session_planned_output(session, Y));
    for (int at = 0; at < COUNT(names); ++at) HOLDS(runs_case(session, names[at]));
    HOLDS(!bevel_session_output(session, OUTPUTS) && !bevel_session_planned_output(session, -1));
    bevel_session_trim(session);
    HOLDS(!bevel_session_output(session, Y));
    SUCCEEDS(run(session));
    HOLDS(has_outputs(session, "few"));
}

static void check_plan(bevel_session *session) {
    int64_t shape[] = {7, WIDTH};
    set(session, X, &(bevel_tensor){NULL, 0, 2, shape, NULL});
    set(session, IDS, &(bevel_tensor){NULL, 0, 1, shape, NULL});
    shape[0] = 2; /* The session has its own copies. */
    set(session, PAST, &(bevel_tensor){NULL, 0, 2, shape, NULL});
    SUCCEEDS(bevel_session_plan(session, &error));
    const bevel_tensor *present = bevel_session_planned_output(session, PRESENT);
    HOLDS(!present->data && present->bytes == 9 * ROW_BYTES && present->shape[0] == 9);
    const bevel_tensor *picked = bevel_session_planned_output(session, PICKED);
    HOLDS(picked->bytes == -1 && picked->shape[0] == -1 && picked->shape[1] == WIDTH);
}

static void check_buffers(bevel_session *session) {
    const bevel_tensor *x = tensor_of("few", "x");
    float *room = calloc(1, (size_t)x->bytes + 8), *y = room + 1; /* Aligned only to its element. */
    SUCCEEDS(bevel_session_set_output(session, Y, y, x->bytes, &error));
    HOLDS(runs_case(session, "few") && bevel_session_output(session, Y)->data == y);
    HOLDS(runs_case(session, "one") && !room[0] && !y[x->bytes / 4]);
    SUCCEEDS(bevel_session_set_output(session, Y, NULL, 0, &error));
    HOLDS(runs_case(session, "large") && bevel_session_output(session, Y)->data != y);
    free(room);
}

static void check_an_input_under_an_output(bevel_session *session) {
    static float room[8 * WIDTH];
    bevel_tensor past = *tensor_of("few", "past");
    past.data = memcpy(room, past.data, (size_t)past.bytes);
    set_case(session, "few");
    set(session, PAST, &past);
    SUCCEEDS(bevel_session_set_output(session, PRESENT, room + WIDTH, 7 * ROW_BYTES, &error));
    SUCCEEDS(run(session));
    HOLDS(has_outputs(session, "few"));
}

/* It leaves the right ids set. */
static void fail_a_run(bevel_session *session, const char *name) {
    bevel_tensor ids = *tensor_of(name, "ids");
    ids.data = (const int64_t[8]){0, 1 << 20};
    set(session, IDS, &ids);
    FAILS(run(session), CHECK_FAILED, "the Gather node 'look' cannot take these inputs: *");
    set(session, IDS, tensor_of(name, "ids"));
}

static void check_outputs_as_inputs(bevel_session *session) {
    HOLDS(runs_case(session, chain[0]));
    for (int at = 1; at < COUNT(chain); ++at) {
        const void *fed = bevel_session_output(session, Y)->data;
        set(session, X, bevel_session_output(session, Y));
        set(session, PAST, bevel_session_output(session, PICKED));
        set(session, IDS, tensor_of(chain[at], "ids"));
        if (at == 2) fail_a_run(session, chain[at]);
        HOLDS(!bevel_session_output(session, Y) == (at == 2));
        SUCCEEDS(run(session));
        HOLDS(has_outputs(session, chain[at]) && bevel_session_output(session, Y)->data != fed);
    }
}

static bool takes_step(bevel_session *session, int step) {
    set(session, X, tensor_of(steps[step], "x"));
    set(session, IDS, tensor_of(steps[step], "ids"));
    return !run(session) && has_outputs(session, steps[step]);
}

static void check_a_growing_cache(bevel_session *session) {
    SUCCEEDS(bevel_session_bind(session, PRESENT, PAST, &error));
    HOLDS(takes_step(session, 0) && takes_step(session, 1));
    fail_a_run(session, steps[2]);
    HOLDS(has_output(session, steps[1], PRESENT) && takes_step(session, 2));
    bevel_session_stop(session);
    HOLDS(!takes_step(session, 3) && takes_step(session, 3));
    bevel_session_trim(session);
    HOLDS(takes_step(session, 4) && takes_step(session, 5));

    set(session, PAST, tensor_of(steps[2], "past"));
    fail_a_run(session, steps[2]);
    HOLDS(takes_step(session, 2) && takes_step(session, 3));

    bevel_session_reset(session);
    HOLDS(!bevel_session_output(session, PRESENT));
    HOLDS(takes_step(session, 0) && takes_step(session, 1));
    SUCCEEDS(bevel_session_bind(session, PRESENT, -1, &error));
    FAILS(run(session), BAD_ARGUMENT, "the input 'past' is not set. *");
}

static void check_cutting_back(bevel_session *session) {
    SUCCEEDS(bevel_session_bind(session, PRESENT, PAST, &error));
    bevel_session_reserve(session, 12);
    HOLDS(!bevel_session_context_length(session) && takes_step(session, 0));
    const void *place = bevel_session_output(session, PRESENT)->data;
    HOLDS(takes_step(session, 1) && takes_step(session, 2));
    FAILS(bevel_session_truncate(session, 7, &error), BAD_ARGUMENT, "the KV cache holds 6 tokens*");
    FAILS(bevel_session_truncate(session, -1, &error), BAD_ARGUMENT, "*cut back to -1.");
    SUCCEEDS(bevel_session_truncate(session, 2, &error));
    HOLDS(bevel_session_context_length(session) == 2 && has_output(session, steps[0], PRESENT));
    for (int step = 1; step < COUNT(steps); ++step) HOLDS(takes_step(session, step));
    HOLDS(bevel_session_output(session, PRESENT)->data == place);

    /* Its own first rows, given by hand, are not written over by a run that fails. */
    bevel_tensor start = *tensor_of(steps[1], "past");
    start.data = place;
    set(session, PAST, &start);
    fail_a_run(session, steps[3]);
    HOLDS(has_output(session, steps[5], PRESENT) && takes_step(session, 1));

    SUCCEEDS(bevel_session_bind(session, Y, X, &error));
    SUCCEEDS(run(session));
    FAILS(bevel_session_truncate(session, 0, &error), BAD_ARGUMENT, "the bound output 'y' cannot*");
}

static void check_other_bindings(bevel_session *session) {
    SUCCEEDS(bevel_session_bind(session, Y, X, &error));
    SUCCEEDS(bevel_session_bind(session, PICKED, PAST, &error));
    for (int at = 0; at < COUNT(chain);
         ++at) { /* The first x is zeros, with as many rows as ids. */
        set(session, IDS, tensor_of(chain[at], "ids"));
        if (at == 2) fail_a_run(session, chain[at]);
        SUCCEEDS(run(session));
        HOLDS(has_outputs(session, chain[at]));
    }
}

static bevel_kernel_time total_time(const bevel_session *session) {
    bevel_kernel_time total = {0};
    for (int64_t at = 0; at < bevel_model_kernel_count(net); ++at) {
        const bevel_kernel_time *one = bevel_session_kernel_time(session, at);
        HOLDS(!one->operations || strstr(bevel_model_kernel_name(net, at), "MatMul 'mix'"));
        total.nanoseconds += one->nanoseconds;
        total.operations += one->operations;
        total.bytes += one->bytes;
    }
    return total;
}

static void check_times(bevel_session *session) {
    HOLDS(runs_case(session, "few") && !total_time(session).bytes);
    bevel_session_time_kernels(session, 1);
    int64_t start = os_nanoseconds();
    HOLDS(runs_case(session, "many") && runs_case(session, "many"));
    bevel_kernel_time total = total_time(session);
    HOLDS(total.nanoseconds > 0 && total.nanoseconds <= os_nanoseconds() - start);
    int64_t rows = 2 * tensor_of("many", "x")->shape[0];
    HOLDS(total.operations == 2 * rows * 2 * WIDTH * WIDTH && total.bytes > 2 * rows * ROW_BYTES);
    bevel_session_time_kernels(session, 0);
    HOLDS(runs_case(session, "few") && !total_time(session).nanoseconds);
    HOLDS(!bevel_session_kernel_time(session, bevel_model_kernel_count(net)));
}

void check_runs(void) {
    void (*const checks[])(bevel_session *) = {
        check_sizes, check_plan, check_buffers, check_an_input_under_an_output,
        check_outputs_as_inputs, check_a_growing_cache, check_cutting_back, check_other_bindings,
        check_times};
    for (int at = 0; at < COUNT(checks); ++at) {
        bevel_session *session = new_session((bevel_options){.threads = 2});
        checks[at](session);
        bevel_session_destroy(session);
    }
}
