/* Bound caches, which grow in place. The module says how they lie; see bevel_growth. */
#include "runtime.h"

/* Each row takes a page even if it is nearly empty, so smaller steps would waste too much. */
#define LEAST_SPARSE_STEP 32
#define MOST_SPARSE_BYTES (1 << 30) /* Of one cache: some systems have only 2**38 addresses. */
#define LIKELY_CONTEXT 8192         /* For a model that implies no limit. */
/* For what is touched before the system is asked again, for the rest of a run, and for the program. */
#define LEAST_FREE_BYTES (24 << 20)

static int64_t least_of(int64_t one, int64_t other) { return one < other ? one : other; }
static int64_t most_of(int64_t one, int64_t other) { return one > other ? one : other; }

static int64_t bytes_for(const cache_layout *layout, int64_t positions) {
    const bevel_tensor_info bytes = {.element_bytes = layout->step_bytes, .rank = 2};
    return tensor_bytes(&bytes, (const int64_t[]){layout->rows, positions});
}

static int64_t length_of(const session_output *output) {
    const cache_layout *layout = &output->last_layout;
    return layout->axis < 0 ? layout->pitch : output->value.shape[layout->axis];
}

/* Of the output's value, to rows that are `pitch` positions apart. */
static void copy_rows(char *target, int64_t pitch, const session_output *output) {
    const cache_layout *from = &output->last_layout;
    const int64_t step = from->step_bytes, bytes = length_of(output) * step;
    for (int64_t row = 0; bytes && row < from->rows; ++row)
        memcpy(target + row * pitch * step, CONTENTS(output->last) + row * from->pitch * step,
               (size_t)bytes);
}

/* Where untouched pages are free, it has room for the longest context, and so never moves. */
static block *sparse_cache(const bevel_session *session, cache_layout *layout, int64_t length) {
    int64_t limit = session->model->context_limit;
    int64_t longest = limit >= length ? limit : most_of(8 * length, LIKELY_CONTEXT);
    int64_t affordable = MOST_SPARSE_BYTES / most_of(bytes_for(layout, 1), 1);
    if (session->reserved_context < length)
        layout->pitch = most_of(layout->pitch, least_of(longest, affordable));
    return sparse_block(session, bytes_for(layout, layout->pitch));
}

static block *growing_cache(bevel_session *session, cache_layout *layout, int64_t length) {
    int64_t pitch = length + length / 4 + 16, limit = session->model->context_limit;
    if (limit >= length) pitch = least_of(pitch, limit);
    if (session->reserved_context >= length) pitch = most_of(session->reserved_context, 1);
    layout->pitch = pitch;
    block *made =
        layout->step_bytes >= LEAST_SPARSE_STEP ? sparse_cache(session, layout, length) : NULL;
    if (made) return made;
    layout->pitch = pitch;
    return cache_block(session, bytes_for(layout, pitch));
}

static block *new_cache(bevel_session *session, cache_layout *layout, const bevel_growth *growth) {
    int64_t pitch = most_of(growth->length, 1);
    *layout = (cache_layout){growth->input, growth->axis, growth->rows, growth->step_bytes, pitch, 0};
    if (growth->axis >= 0) return growing_cache(session, layout, growth->length);
    return cache_block(session, bytes_for(layout, pitch));
}

static bool has_room(const bevel_session *session, const cache_layout *layout,
                     const bevel_growth *growth) {
    if (!layout->pitch || layout->rows != growth->rows || layout->step_bytes != growth->step_bytes)
        return false;
    if (growth->axis < 0) return layout->pitch == growth->length;
    return layout->pitch >= most_of(growth->length, session->reserved_context);
}

static bool refuse_growth(bevel_session *session, const bevel_growth *growth, int64_t bytes,
                          int64_t length) {
    session->context->error = (bevel_error){0, {bytes, growth->axis < 0 ? 0 : length}};
    return false;
}

/* Counts the positions that this run is the first to use against the free memory. */
static bool touch(bevel_session *session, cache_layout *layout, const bevel_growth *growth) {
    if (growth->length <= layout->touched) return true;
    int64_t bytes = bytes_for(layout, growth->length - layout->touched);
    if (!can_touch(session, bytes, LEAST_FREE_BYTES))
        return refuse_growth(session, growth, bytes, growth->length);
    layout->touched = growth->length;
    return true;
}

/* Gives `place` a new block. The output's value moves there if it is `carried`. */
static bool move(bevel_session *session, block **place, cache_layout *layout,
                 const bevel_growth *growth, session_output *carried) {
    cache_layout wanted;
    block *made = new_cache(session, &wanted, growth);
    if (!made)
        return refuse_growth(session, growth, bytes_for(&wanted, wanted.pitch),
                             most_of(growth->length, session->reserved_context));
    if (!touch(session, &wanted, growth)) {
        release_block(session, &made);
        return false;
    }
    if (carried) {
        copy_rows(CONTENTS(made), wanted.pitch, carried);
        carried->value.data = CONTENTS(made);
        release_block(session, place);
    }
    release_after_run(session, place);
    *place = made, *layout = wanted;
    return true;
}

/* Of the output's value, where the run will write position number `at`; or -1 if beyond it. */
static int64_t offset_of(const session_output *output, const bevel_growth *growth, int64_t at) {
    int64_t row = at / growth->position_count, position = growth->positions[at];
    if (position < 0 || position >= length_of(output)) return -1;
    return (row * output->last_layout.pitch + position) * growth->step_bytes;
}

static bool save_overwritten(bevel_session *session, session_output *output,
                             const bevel_growth *growth) {
    const int64_t all = growth->rows * growth->position_count, step = growth->step_bytes;
    int64_t count = 0, offset;
    for (int64_t at = 0; at < all; ++at) count += offset_of(output, growth, at) >= 0;
    if (!count) return true;
    int64_t bytes = count * (step + (int64_t)sizeof offset);
    char *next = output->saved = resize_block(session->context, NULL, bytes);
    if (!next) return refuse_growth(session, growth, bytes, growth->length);
    for (int64_t at = 0; at < all; ++at) {
        if ((offset = offset_of(output, growth, at)) < 0) continue;
        memcpy(next, &offset, sizeof offset);
        memcpy(next + sizeof offset, CONTENTS(output->last) + offset, (size_t)step);
        next += step + (int64_t)sizeof offset;
    }
    output->saved_count = count;
    return true;
}

void undo_overwrites(session_output *output) {
    const size_t step = (size_t)output->last_layout.step_bytes;
    for (const char *next = output->saved; output->saved_count; --output->saved_count) {
        int64_t offset;
        memcpy(&offset, next, sizeof offset);
        memcpy(CONTENTS(output->last) + offset, next + sizeof offset, step);
        next += step + sizeof offset;
    }
}

int64_t extend_cache(bevel_context *context, const bevel_growth *growth) {
    bevel_session *session = context->extend_data;
    session_output *output = &session->outputs[growth->output];
    if (!output->is_bound) return 0;
    session->starts_anew |= !growth->keeps_past;
    const void **past = &session->input_addresses[growth->input];
    bool is_in_place = growth->keeps_past && output->has_value && output->last_layout.pitch &&
                       *past == output->value.data && !session->inputs[growth->input].is_set;
    /* A value that this run replaces has to outlast it, in case it fails. */
    bool is_replaced = output->has_value && !is_in_place;
    block **place = is_replaced ? &output->next : &output->last;
    cache_layout *layout = is_replaced ? &output->next_layout : &output->last_layout;
    release_after_run(session, &output->next); /* A dense copy, which may be an input. */
    bool is_placed = *place && has_room(session, layout, growth)
                         ? touch(session, layout, growth)
                         : move(session, place, layout, growth, is_in_place ? output : NULL);
    if (!is_placed || (is_in_place && !save_overwritten(session, output, growth))) return -1;
    session->output_addresses[growth->output] = CONTENTS(*place);
    if (is_in_place) *past = CONTENTS(*place);
    return layout->pitch;
}

const bevel_tensor *dense_copy(bevel_session *session, session_output *output) {
    if (output->dense.data) return &output->dense;
    int64_t bytes = output->value.bytes;
    if (!can_touch(session, bytes, 0) || !reserve_block(session, &output->next, bytes)) return NULL;
    copy_rows(CONTENTS(output->next), length_of(output), output);
    output->dense = output->value;
    output->dense.data = CONTENTS(output->next);
    return &output->dense;
}

bool is_dense(const session_output *output) {
    const cache_layout *layout = &output->last_layout;
    return !layout->pitch || layout->rows == 1 || layout->pitch == length_of(output);
}

static bool grows(const session_output *output) {
    return output->has_value && output->last_layout.pitch && output->last_layout.axis >= 0;
}

int64_t bevel_session_context_length(const bevel_session *session) {
    int64_t length = 0;
    for (int64_t at = 0; at < session->model->output_count; ++at)
        if (grows(&session->outputs[at])) length = most_of(length, length_of(&session->outputs[at]));
    return length;
}

void bevel_session_reserve(bevel_session *session, int64_t length) {
    session->reserved_context = least_of(length, LARGEST_DIMENSION);
}

static bevel_status check_cut(const bevel_session *session, int64_t length, bevel_message *error) {
    int64_t shortest = bevel_session_context_length(session);
    for (int64_t at = 0; at < session->model->output_count; ++at) {
        const session_output *output = &session->outputs[at];
        if (output->has_value && output->is_recurrent)
            return fail_with(BEVEL_BAD_ARGUMENT, error,
                             "the bound output '%s' cannot be cut back, since it does not just grow. "
                             "Reset the model, and give it the tokens again.",
                             session->model->outputs[at].name);
        if (grows(output)) shortest = least_of(shortest, length_of(output));
    }
    if (length >= 0 && length <= shortest) return BEVEL_OK;
    return fail_with(BEVEL_BAD_ARGUMENT, error,
                     "the KV cache holds %lld tokens, so it cannot be cut back to %lld.",
                     (long long)shortest, (long long)length);
}

bevel_status bevel_session_truncate(bevel_session *session, int64_t length, bevel_message *error) {
    bevel_status status = check_cut(session, length, error);
    for (int64_t at = 0; at < session->model->output_count && !status; ++at) {
        session_output *output = &session->outputs[at];
        if (!grows(output)) continue;
        ((int64_t *)output->value.shape)[output->last_layout.axis] = length;
        output->value.bytes = bytes_for(&output->last_layout, length);
        output->dense.data = NULL;
    }
    return status;
}
