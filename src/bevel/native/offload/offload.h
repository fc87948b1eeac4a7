/* Runs parts of a model for another runtime, from a folder that Bevel has compiled.
 *
 * provider.c and delegate.c speak to the two runtimes, and all that they share is declared here.
 * A function that can fail returns false or null, having put the cause into its `message`.
 * docs/offload.md describes the folder. It is for 64-bit systems only.
 */
#ifndef BEVEL_OFFLOAD_H
#define BEVEL_OFFLOAD_H

#include <stdatomic.h>
#include <stdbool.h>

#include "libc.h"
#include "runtime.h"

#define EXPORTED __attribute__((visibility("default")))
#define PRINTS(format_at) __attribute__((format(printf, format_at, format_at + 1)))
#define COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))
#define TEXT_BYTES 4096
#define MOST_AXES 16
#define MOST_THREADS 1024

/* support.c */

typedef struct {
    char text[TEXT_BYTES];
} message;

typedef struct owned owned; /* A list of blocks that are freed together. */

PRINTS(2) bool fail(message *error, const char *format, ...);
PRINTS(2) void append(message *text, const char *format, ...);
void *own(owned **list, int64_t count, size_t bytes); /* Zeros. */
void free_owned(owned **list);
void *allocate_large(int64_t bytes); /* On a cache line, or on a huge page. Give it to `free`. */
uint64_t hash_of(const void *start, size_t bytes, uint64_t seed);
void *read_file(const char *folder, const char *name, int64_t *bytes, message *error);
int create_file(const char *folder, const char *name, bool appends, message *error);
bool write_all(int file, const void *start, size_t bytes);
void close_file(int file);

/* records.c: streams of 64-bit numbers, and of blobs that are a length, the bytes, and 1 to 8 zeros. */

typedef struct {
    int file; /* Or -1, for the hash alone. */
    uint64_t hash;
    int error; /* The first errno. */
} writer;

typedef struct {
    const char *next, *end;
    bool has_failed; /* From then on, it gives zeros and empty blobs. */
} reader;

typedef struct {
    int64_t count;
    const int64_t *values;
} numbers;

void put_number(writer *stream, int64_t value);
void put_blob(writer *stream, const void *start, size_t bytes);
void put_text(writer *stream, const char *text);
bool finish_writing(writer *stream, const char *folder, message *error);
int64_t take_number(reader *stream);
const char *take_text(reader *stream);
numbers take_numbers(reader *stream);

/* options.c */

typedef struct {
    const char *folder; /* Or empty. */
    const char *model;  /* Bevel's Python side may give the delegate its file. */
    const char *recipe; /* The options that shape a folder and are not the default, a line each. */
    bool has_recipe;    /* Whether any of that kind was given. If not, the folder's hold. */
    bool remakes;       /* Even if the folder is right. */
    int64_t debug_level;
} options;

enum { DEBUG_TIMES = 1, DEBUG_SHAPES, DEBUG_TENSORS };

/* Keys without the prefix are passed over. */
bool read_options(options *chosen, owned **memory, const char *prefix, const char *const *keys,
                  const char *const *values, int64_t count, message *error);

/* folder.c */

typedef struct {
    const char *name;
    int64_t number; /* The host's, or -1 for a layer that only a trace wants. */
    const char *type; /* As in a .npy file. */
    int64_t element_bytes;
    numbers shape; /* Of an input, -1 - N is the dynamic dimension N. */
} port;

typedef struct {
    int64_t count;
    const char **values;
} texts;

typedef struct workspace workspace;

typedef struct {
    numbers nodes; /* Positions in the host's graph. */
    const char *code_name, *weights_name;
    uint64_t code_hash, weights_hash;
    texts dimensions, failures, kernels;
    int64_t input_count, output_count;
    port *inputs, *outputs;

    void *library, *weights;
    int32_t (*plan)(const int64_t *dimensions, int64_t threads, bevel_needs *needs);
    int32_t (*run)(bevel_context *context);
    libc_opaque lock;
    workspace *idle;
    int64_t frames; /* That have been kept for calibration. */
    _Atomic int64_t runs, inner_nanoseconds, outer_nanoseconds;
} subgraph;

typedef struct {
    owned *memory;
    void *index;
    const char *host, *host_version, *recipe, *target;
    uint64_t graph_hash, file_hash; /* Either may be 0, for none. */
    numbers details;                /* For the host's own side. */
    int64_t frames_wanted;          /* Unless 0, it is the float model, to calibrate with. */
    bool is_traced;
    int64_t subgraph_count;
    subgraph *subgraphs; /* Those of the first target that suits this CPU, or null. */
    const char *first_target;
} folder;

folder *read_folder(const char *path, bool wants_trace, message *error);
bool load_folder(folder *contents, const char *path, message *error);
void retire_folder(folder *contents); /* Frees what only a run needs. */
void free_folder(folder *contents);

/* run.c */

typedef struct {
    const void *data;
    int64_t rank, shape[MOST_AXES];
} tensor;

/* One call from the host, which puts this at the start of a structure of its own. */
typedef struct call call;
struct call {
    bool (*input)(call *self, int64_t position, const port *wanted, tensor *found, message *error);
    /* `found` has its shape, and gets its memory. */
    bool (*output)(call *self, int64_t position, const port *wanted, tensor *found, message *error);
    /* Calls job(data, 0) to job(data, count - 1) on the host's threads. If null, `pool` is used. */
    void (*lend)(call *self, void (*job)(void *, size_t), void *data, size_t count);
    bevel_pool *pool;
    int64_t threads;
    bool only_plans;
};

typedef struct plugin plugin;

bool run_subgraph(plugin *owner, int64_t number, call *from, message *error);
void free_workspaces(subgraph *part);
bool bevel_pool_post(bevel_pool *pool, const bevel_context *context, const bevel_launch *launch);
void bevel_pool_work(void *pool, size_t member);

/* traces.c */

int64_t bytes_in(const port *kind, const tensor *value);
void describe_shape(message *text, const int64_t *shape, int64_t rank, const texts *dimensions);
bool keep_frame(plugin *owner, int64_t number, const tensor *inputs, message *error);
bool trace_run(plugin *owner, int64_t number, const tensor *inputs, const tensor *outputs,
               const int64_t *kernel_nanoseconds, message *error);

/* plugin.c: one session or delegate. */

struct plugin {
    owned *memory;
    options chosen;
    const char *host, *host_version;
    folder *_Atomic contents;
    folder *retired; /* The float one, after calibration. Another thread may still plan with it. */
    message staging; /* The path of what has been compiled and is not in the folder yet. */
    message news;    /* Why it was compiled again. */
    libc_opaque calibration;
    _Atomic bool is_calibrating;
    int process; /* That calibrates. */
    _Atomic int64_t runs, nanoseconds; /* Of the whole model, if the host tells. */
    plugin *next;
};

/* The model that the host has now. */
typedef struct identity identity;
struct identity {
    bool (*matches)(identity *self, folder *contents, message *difference);
    bool (*describe)(identity *self, const char *staging, message *error); /* For the compiler. */
};

void say(const char *text);
bool can_compile(void);
bool open_plugin(plugin *self, identity *model, message *error);
bool commit_plugin(plugin *self, message *error);
bool run_plugin(plugin *self, int64_t number, call *from, message *error);
void close_plugin(plugin *self);

#endif
