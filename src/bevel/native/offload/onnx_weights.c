/* Finds the weights that the program has replaced with AddInitializer.
 *
 * The graph that a provider sees still has the file's values for those, and the program may change
 * its own at any time. No function lists them, but session options refuse a name that they have.
 */
#include "onnxruntime.h"

bool open_replacements(walk *state, replacements *self, ort_settings settings) {
    static float element;
    ort_memory memory = NULL;
    *self = (replacements){0};
    if (checked(state, ort.clone_settings(settings, &self->settings)) &&
        checked(state, ort.cpu_memory(0, 0, &memory)))
        checked(state, ort.wrap_tensor(memory, &element, sizeof element, &(int64_t){1}, 1,
                                       ORT_FLOAT_ELEMENTS, &self->stand_in));
    ort.release_memory(memory);
    return !state->has_failed;
}

void close_replacements(replacements *self) {
    ort.release_settings(self->settings);
    ort.release_value(self->stand_in);
}

/* Each name is asked about only once, since asking adds it. */
bool is_replaced(walk *state, replacements *self, const char *name) {
    const void *key = (const void *)(hash_of(name, strlen(name), 0) | 1);
    if (add_new(state, &self->asked, key) &&
        !succeeded(ort.add_initializer(self->settings, name, self->stand_in), &(message){""}))
        add_new(state, &self->names, key);
    return contains(&self->names, key);
}
