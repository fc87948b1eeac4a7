/* A session's memory for tensors, from the caller's allocator or else from the system. */
#include "runtime.h"

_Static_assert(sizeof(block) <= ALIGNMENT, "a block's header fits before its contents");

/* From here, a block that lasts has pages of its own, which may be huge ones. Those of a single run
 * never do, since malloc can reuse memory where the system would clear it again. */
#define LEAST_PAGED_BYTES (1 << 18)
/* malloc soon returns blocks this large to the system, so a session keeps them as spares. */
#define LEAST_SPARE_BYTES (1 << 18)
/* How many times larger than its tensor a spare may be. */
#define LOOSEST_FIT 4
/* Asking for the free memory reads several files, so a session asks once for each so many bytes. */
#define MOST_UNASKED_BYTES (8 << 20)

static bool is_addressable(int64_t capacity) {
    return capacity >= 0 && capacity <= LARGEST_BYTES && ALLOCATION_BYTES(capacity) <= PTRDIFF_MAX;
}

static block *block_at(char *start, int64_t capacity, bool is_paged) {
    if (!start) return NULL;
    block *made = (block *)(start + -(uintptr_t)start % ALIGNMENT);
    *made = (block){made, made, capacity, start, is_paged, false};
    return made;
}

static block *new_block(bevel_session *session, int64_t capacity, bool is_lasting) {
    const bevel_options *options = &session->options;
    if (!is_addressable(capacity)) return NULL;
    size_t bytes = (size_t)ALLOCATION_BYTES(capacity);
    bool is_paged = !options->allocate && is_lasting && capacity >= LEAST_PAGED_BYTES;
    char *start = options->allocate ? options->allocate(options->data, bytes)
                  : is_paged        ? os_allocate_pages((int64_t)bytes)
                                    : malloc(bytes);
    if (!start && has_spares(session)) {
        release_spares(session);
        return new_block(session, capacity, is_lasting);
    }
    return block_at(start, capacity, is_paged);
}

block *sparse_block(const bevel_session *session, int64_t bytes) {
    if (!session->keeps_spares || !is_addressable(bytes)) return NULL;
    return block_at(os_reserve_pages(ALLOCATION_BYTES(bytes)), bytes, true);
}

block *cache_block(bevel_session *session, int64_t bytes) {
    bool is_own = session->keeps_spares && bytes >= LEAST_PAGED_BYTES && is_addressable(bytes);
    if (!is_own) return new_block(session, bytes, true);
    return block_at(os_allocate_pages(ALLOCATION_BYTES(bytes)), bytes, true);
}

bool can_touch(bevel_session *session, int64_t bytes, int64_t margin) {
    if (!session->keeps_spares) return true;
    bool asks = session->unasked_bytes + bytes > MOST_UNASKED_BYTES;
    if (asks && bytes > os_free_memory() - margin) return false;
    session->unasked_bytes = asks ? 0 : session->unasked_bytes + bytes;
    return true;
}

block *detach_block(void *contents) {
    block *old = HEADER(contents);
    old->previous->next = old->next;
    old->next->previous = old->previous;
    return old->previous = old->next = old;
}

void release_block(bevel_session *session, block **place) {
    if (!*place) return;
    block *old = detach_block(CONTENTS(*place));
    *place = NULL;
    int64_t bytes = ALLOCATION_BYTES(old->capacity);
    if (old->is_paged)
        os_free_pages(old->allocation, bytes);
    else if (session->options.allocate)
        session->options.release(session->options.data, old->allocation, (size_t)bytes);
    else
        free(old->allocation);
}

bool reserve_block(bevel_session *session, block **place, int64_t bytes) {
    if (*place && (*place)->capacity >= bytes) return true;
    release_block(session, place);
    return (*place = new_block(session, bytes, true));
}

bool grow_block(bevel_session *session, block **place, int64_t bytes) {
    int64_t held = *place ? (*place)->capacity : 0, roomy = held + held / 4;
    if (*place && held >= bytes) return true;
    release_block(session, place);
    if (!session->options.allocate && !can_touch(session, bytes, 0)) return false;
    return reserve_block(session, place, bytes > roomy ? bytes : roomy);
}

static void attach_block(block *ring, block *added) {
    added->is_idle = false;
    added->previous = ring, added->next = ring->next;
    ring->next = added->next->previous = added;
}

void release_after_run(bevel_session *session, block **place) {
    if (*place) attach_block(&session->ring, *place);
    *place = NULL;
}

/* The smallest that fits. If there is none, the smaller ones make way for a new block. */
static block *take_spare(bevel_session *session, int64_t bytes) {
    block *spares = &session->spares, *best = NULL;
    if (bytes < LEAST_SPARE_BYTES) return NULL;
    for (block *one = spares->next; one != spares; one = one->next) {
        bool fits = one->capacity >= bytes && one->capacity / LOOSEST_FIT <= bytes;
        if (fits && (!best || one->capacity < best->capacity)) best = one;
    }
    if (best) return detach_block(CONTENTS(best));
    for (block *one = spares->next, *next; one != spares; one = next) {
        next = one->next;
        if (one->capacity < bytes) release_block(session, &one);
    }
    return NULL;
}

static void give_back(bevel_session *session, block *old) {
    if (old && old->capacity >= LEAST_SPARE_BYTES && session->keeps_spares)
        attach_block(&session->spares, detach_block(CONTENTS(old)));
    else
        release_block(session, &old);
}

void *resize_block(bevel_context *context, void *contents, int64_t bytes) {
    bevel_session *session = context->resize_data;
    block *old = contents ? HEADER(contents) : NULL;
    int64_t held = old ? old->capacity : 0;
    if (!bytes) give_back(session, old);
    if (bytes <= held) return bytes > 0 ? contents : NULL;
    /* With room to spare, so that a growing stack is seldom copied. */
    int64_t capacity = bytes < held + held / 2 ? held + held / 2 : bytes;
    block *made = take_spare(session, capacity);
    if (!made && !(made = new_block(session, capacity, false))) return NULL;
    if (old) memcpy(CONTENTS(made), contents, (size_t)held);
    release_block(session, &old);
    attach_block(&session->ring, made);
    return CONTENTS(made);
}

static void release_all(bevel_session *session, block *ring) {
    for (block *first; (first = ring->next) != ring;) release_block(session, &first);
}

void release_ring(bevel_session *session) { release_all(session, &session->ring); }

bool has_spares(const bevel_session *session) { return session->spares.next != &session->spares; }

void release_spares(bevel_session *session) { release_all(session, &session->spares); }
