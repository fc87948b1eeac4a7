/* One run of one subgraph, on the host's own tensors. Several threads may be in it at once. */
#include "offload.h"
/* It needs the module's interface first. */
#include "heap.h"

#define LARGEST_DIMENSION INT32_MAX

/* What one run at a time needs. It is kept for the next, with its plan. */
struct workspace {
    bevel_context context;
    workspace *next;
    owned *memory;
    heap_block heap;
    call *from;
    bevel_pool *lent; /* It has no threads, and only divides a launch among the host's. */
    int64_t threads, capacity;
    bool is_planned;
    int64_t *dimensions, *wanted, *planned_sizes, *kernel_nanoseconds;
    tensor *inputs, *outputs;
    const void **input_addresses;
};

static void free_workspace(workspace *space) {
    if (space->lent) bevel_pool_destroy(space->lent);
    free(space->context.arena);
    free_owned(&space->memory);
    free(space);
}

void free_workspaces(subgraph *part) {
    pthread_mutex_lock(&part->lock);
    for (workspace *space; (space = part->idle); free_workspace(space)) part->idle = space->next;
    pthread_mutex_unlock(&part->lock);
}

static void parallel_for(bevel_context *context, const bevel_launch *launch) {
    workspace *space = (workspace *)context;
    call *from = space->from;
    if (!from->lend)
        bevel_pool_parallel_for(context, launch);
    else if (bevel_pool_post(space->lent, context, launch))
        from->lend(from, bevel_pool_work, space->lent, space->threads);
    else
        launch->kernel(launch->arguments, 0, launch->tasks, context->scratch);
}

static void timed_parallel_for(bevel_context *context, const bevel_launch *launch) {
    int64_t start = bevel_nanoseconds();
    parallel_for(context, launch);
    ((workspace *)context)->kernel_nanoseconds[context->kernel] += bevel_nanoseconds() - start;
}

static workspace *new_workspace(const subgraph *part, int64_t threads) {
    workspace *space = calloc(1, sizeof *space);
    if (!space) return NULL;
    owned **memory = &space->memory;
    int64_t sizes = MOST_AXES * part->output_count, word = sizeof(int64_t);
    bevel_context *context = &space->context;
    *context = (bevel_context){.size = sizeof *context, .weights = part->weights, .kernel = -1};
    context->resize = resize_block;
    context->resize_data = &space->heap;
    space->heap = (heap_block){&space->heap, &space->heap};
    space->threads = threads;
    if ((space->lent = bevel_pool_create(threads)) &&
        (context->dimensions = space->dimensions = own(memory, part->dimensions.count, word)) &&
        (space->wanted = own(memory, part->dimensions.count, word)) &&
        (space->planned_sizes = own(memory, sizes, word)) &&
        (context->output_dimensions = own(memory, sizes, word)) &&
        (space->kernel_nanoseconds = own(memory, part->kernels.count, word)) &&
        (space->inputs = own(memory, part->input_count, sizeof(tensor))) &&
        (space->outputs = own(memory, part->output_count, sizeof(tensor))) &&
        (context->inputs = space->input_addresses = own(memory, part->input_count, sizeof(void *))) &&
        (context->outputs = own(memory, part->output_count, sizeof(void *))))
        return space;
    free_workspace(space);
    return NULL;
}

static workspace *take_workspace(subgraph *part, int64_t threads) {
    pthread_mutex_lock(&part->lock);
    workspace *space = part->idle;
    if (space) part->idle = space->next;
    pthread_mutex_unlock(&part->lock);
    if (space && space->threads == threads) return space;
    if (space) free_workspace(space);
    return new_workspace(part, threads);
}

static void give_back(subgraph *part, workspace *space) {
    free_blocks(&space->context);
    pthread_mutex_lock(&part->lock);
    space->next = part->idle;
    part->idle = space;
    pthread_mutex_unlock(&part->lock);
}

static bool explain(const subgraph *part, int32_t status, const bevel_error *record, message *error) {
    if (status == BEVEL_OUT_OF_MEMORY)
        return fail(error, "a run could not get %ld bytes. Use smaller inputs, or free some memory.",
                    record->values[0]);
    if (status != BEVEL_CHECK_FAILED || (uint64_t)record->failure >= (uint64_t)part->failures.count)
        return fail(error, "the folder needs a newer library. Use the one that came with it.");
    const char *rest = part->failures.values[record->failure], *gap;
    *error->text = 0;
    /* Each value takes the place of a byte of 1, which no name has. */
    for (int at = 0; at < COUNT(record->values) && (gap = strstr(rest, "\1")); ++at, rest = gap + 1)
        append(error, "%.*s%ld", (int)(gap - rest), rest, record->values[at]);
    append(error, "%s", rest);
    return false;
}

static bool takes_shape(const port *input, const tensor *given, int64_t *dimensions) {
    if (given->rank != input->shape.count) return false;
    for (int64_t axis = 0; axis < given->rank; ++axis) {
        int64_t declared = input->shape.values[axis], size = given->shape[axis];
        if (declared < 0 && dimensions[-1 - declared] < 0) dimensions[-1 - declared] = size;
        if (size != (declared < 0 ? dimensions[-1 - declared] : declared)) return false;
        if (size < 0 || (declared < 0 && size > LARGEST_DIMENSION)) return false;
    }
    return true;
}

static bool bind_inputs(const subgraph *part, workspace *space, message *error) {
    for (int64_t at = 0; at < part->dimensions.count; ++at) space->wanted[at] = -1;
    for (int64_t at = 0; at < part->input_count; ++at) {
        const port *input = &part->inputs[at];
        tensor *given = &space->inputs[at];
        if (!space->from->input(space->from, at, input, given, error)) return false;
        space->input_addresses[at] = given->data;
        if (takes_shape(input, given, space->wanted)) continue;
        fail(error, "the tensor '%s' is ", input->name);
        describe_shape(error, given->shape, given->rank, NULL);
        append(error, ", and was compiled as ");
        describe_shape(error, input->shape.values, input->shape.count, &part->dimensions);
        append(error, ". Either its nodes need it to match another tensor, or the model or the "
                      "option shapes fixes a dimension that should be open.");
        return false;
    }
    return true;
}

static bool plan(const subgraph *part, workspace *space, message *error) {
    for (int64_t at = 0; at < part->dimensions.count; ++at) {
        space->is_planned &= space->dimensions[at] == space->wanted[at];
        space->dimensions[at] = space->wanted[at];
    }
    if (space->is_planned) return true;
    bevel_context *context = &space->context;
    bevel_needs needs = {.size = sizeof needs, .output_dimensions = space->planned_sizes};
    int32_t status = part->plan(space->dimensions, space->threads, &needs);
    if (status) return explain(part, status, &needs.error, error);
    int64_t bytes = needs.arena_bytes + needs.scratch_bytes;
    if (!context->arena || bytes > space->capacity) {
        free(context->arena);
        if (!(context->arena = allocate_large(space->capacity = bytes)))
            return explain(part, BEVEL_OUT_OF_MEMORY, &(bevel_error){0, {bytes}}, error);
    }
    context->scratch = (char *)context->arena + needs.arena_bytes;
    context->scratch_bytes = needs.scratch_bytes;
    return space->is_planned = true;
}

/* Returns whether all of its sizes are known. */
static bool take_sizes(tensor *output, const port *kind, const int64_t **sizes) {
    bool is_known = true;
    output->rank = kind->shape.count;
    for (int64_t axis = 0; axis < output->rank; ++axis) is_known &= (output->shape[axis] = *(*sizes)++) >= 0;
    return is_known;
}

static bool place_outputs(const subgraph *part, workspace *space, message *error) {
    const int64_t *sizes = space->planned_sizes;
    for (int64_t at = 0; at < part->output_count; ++at) {
        const port *kind = &part->outputs[at];
        tensor *output = &space->outputs[at];
        output->data = NULL;
        if (!take_sizes(output, kind, &sizes)) {
            output->rank = -1; /* The module finds its memory, and it is copied afterwards. */
        } else if (kind->number < 0) {
            int64_t bytes = bytes_in(kind, output) + 1;
            if (!(output->data = resize_block(&space->context, NULL, bytes)))
                return explain(part, BEVEL_OUT_OF_MEMORY, &(bevel_error){0, {bytes}}, error);
        } else if (!space->from->output(space->from, at, kind, output, error)) {
            return false;
        }
        space->context.outputs[at] = (void *)output->data;
    }
    return true;
}

static bool lies_under_an_output(const subgraph *part, const workspace *space, uintptr_t start,
                                 int64_t bytes) {
    for (int64_t at = 0; at < part->output_count; ++at) {
        const tensor *output = &space->outputs[at];
        uintptr_t other = (uintptr_t)output->data;
        if (other && other < start + bytes && start < other + bytes_in(&part->outputs[at], output))
            return true;
    }
    return false;
}

/* A program may bind one buffer as both, as for a KV cache. Kernels take them to be apart. */
static bool copy_overwritten_inputs(const subgraph *part, workspace *space, message *error) {
    for (int64_t at = 0; at < part->input_count; ++at) {
        tensor *input = &space->inputs[at];
        int64_t bytes = bytes_in(&part->inputs[at], input);
        if (!bytes || !lies_under_an_output(part, space, (uintptr_t)input->data, bytes)) continue;
        void *copy = resize_block(&space->context, NULL, bytes);
        if (!copy) return explain(part, BEVEL_OUT_OF_MEMORY, &(bevel_error){0, {bytes}}, error);
        space->input_addresses[at] = input->data = memcpy(copy, input->data, bytes);
    }
    return true;
}

static bool copy_late_outputs(const subgraph *part, workspace *space, message *error) {
    const int64_t *sizes = space->context.output_dimensions;
    for (int64_t at = 0; at < part->output_count; ++at) {
        const port *kind = &part->outputs[at];
        tensor *output = &space->outputs[at];
        bool is_late = output->rank < 0;
        take_sizes(output, kind, &sizes);
        output->data = space->context.outputs[at];
        if (!is_late || kind->number < 0) continue;
        if (!space->from->output(space->from, at, kind, output, error)) return false;
        if (bytes_in(kind, output))
            memcpy((void *)output->data, space->context.outputs[at], bytes_in(kind, output));
    }
    return true;
}

static bool compute(plugin *owner, int64_t number, workspace *space, int64_t began, message *error) {
    subgraph *part = &owner->contents->subgraphs[number];
    bevel_context *context = &space->context;
    bool is_debugged = owner->chosen.debug_level >= DEBUG_TIMES;
    if (is_debugged) memset(space->kernel_nanoseconds, 0, part->kernels.count * sizeof(int64_t));
    context->parallel_for = is_debugged ? timed_parallel_for : parallel_for;
    context->parallel_for_data = space->from->pool;
    if (!copy_overwritten_inputs(part, space, error)) return false;
    int64_t start = bevel_nanoseconds();
    int32_t status = part->run(context);
    int64_t inner = bevel_nanoseconds() - start;
    if (status) return explain(part, status, &context->error, error);
    if (!copy_late_outputs(part, space, error)) return false;
    part->runs += 1;
    part->inner_nanoseconds += inner;
    part->outer_nanoseconds += bevel_nanoseconds() - began - inner;
    if (owner->is_calibrating && !keep_frame(owner, number, space->inputs, error)) return false;
    return !is_debugged ||
           trace_run(owner, number, space->inputs, space->outputs, space->kernel_nanoseconds, error);
}

bool run_subgraph(plugin *owner, int64_t number, call *from, message *error) {
    int64_t began = bevel_nanoseconds();
    subgraph *part = &owner->contents->subgraphs[number];
    workspace *space = take_workspace(part, from->threads);
    if (!space) return fail(error, "there is no memory for a run.");
    space->from = from;
    bool is_done = bind_inputs(part, space, error) && plan(part, space, error) &&
                   place_outputs(part, space, error) &&
                   (from->only_plans || compute(owner, number, space, began, error));
    give_back(part, space);
    return is_done;
}
