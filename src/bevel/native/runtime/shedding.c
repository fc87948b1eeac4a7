/* Memory that a large run needed, as a long prompt does, goes back once runs need far less. */
#include "runtime.h"

#define LEAST_WASTE (8 << 20) /* Less than this in all is not worth fresh pages later. */
#define MOST_PATIENCE 31

/* The bytes that a run which needs `bytes` of the block leaves unused, if they are most of it. */
static int64_t waste_in(bevel_session *session, block **place, int64_t bytes, bool releases) {
    if (!*place || bytes < 0 || (*place)->capacity / 2 <= bytes) return 0;
    int64_t waste = (*place)->capacity - bytes;
    if (releases && !holds_an_input(session, *place)) release_block(session, place);
    return waste;
}

static int64_t all_waste(bevel_session *session, int64_t working_bytes, bool releases) {
    int64_t waste = waste_in(session, &session->working, working_bytes, releases);
    for (int64_t at = 0; at < session->model->output_count; ++at) {
        session_output *output = &session->outputs[at];
        if (output->last_layout.pitch) continue;
        int64_t bytes = output->buffer ? 0 : output->planned.bytes;
        waste += waste_in(session, &output->next, bytes, releases);
        if (!output->is_bound) waste += waste_in(session, &output->last, bytes, releases);
    }
    for (block *one = session->spares.next, *next; one != &session->spares; one = next) {
        next = one->next;
        if (one->is_idle) waste += waste_in(session, &one, 0, releases);
    }
    return waste;
}

/* Each time, it waits for twice as many such runs in a row. So sizes that alternate keep it. */
void shed_memory(bevel_session *session, int64_t working_bytes) {
    if (all_waste(session, working_bytes, false) < LEAST_WASTE) {
        session->wasteful_runs = 0;
    } else if (++session->wasteful_runs > session->patience) {
        all_waste(session, working_bytes, true);
        session->wasteful_runs = 0;
        if (session->patience < MOST_PATIENCE) session->patience = 2 * session->patience + 1;
    }
    for (block *one = session->spares.next; one != &session->spares; one = one->next)
        one->is_idle = true;
}
