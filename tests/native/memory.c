/* Runs memory.bevel at each pair of sizes, on a system whose /proc and /sys are in this folder. */
#include "bevel.h"
#include "check.h"

enum { TOKENS, ROWS, PAST, PRESENT = 0 };

int __real_open(const char *path, int flags, ...);

int __wrap_open(const char *path, int flags, ...) {
    bool is_of_system = !strncmp(path, "/proc/", 6) || !strncmp(path, "/sys/", 5);
    return __real_open(path + is_of_system, flags);
}

int main(int count, char **arguments) {
    static const float zeros[1024];
    bevel_message error;
    bevel_model *model;
    bevel_session *session;
    HOLDS(!bevel_model_open("memory.bevel", &model, &error));
    HOLDS(!bevel_session_create(model, NULL, &session, &error));
    HOLDS(!bevel_session_bind(session, PRESENT, PAST, &error));
    for (char **sizes = arguments + 1; sizes < arguments + count; sizes += 2) {
        for (int input = TOKENS; input <= ROWS; ++input) {
            const int64_t shape[] = {strtoll(sizes[input], NULL, 10), 1};
            const bevel_tensor tensor = {zeros, *shape * (int64_t)sizeof *zeros, 2, shape, NULL};
            HOLDS(!bevel_session_set_input(session, input, &tensor, &error));
        }
        if (!bevel_session_run(session, &error))
            snprintf(error.text, sizeof error.text, "%d", (int)bevel_session_context_length(session));
        print(OS_STANDARD_OUTPUT, error.text);
        print(OS_STANDARD_OUTPUT, "\n");
    }
    bevel_session_destroy(session);
    bevel_model_close(model);
}
