/* The agent on Linux and Android.
 *
 * A process that is killed cannot say why, so there are two. The worker speaks with the host and
 * runs modules. Its parent, the supervisor, watches it through a shared page, and speaks only to say
 * that the worker is busy or dead.
 */
#ifndef BEVEL_AGENT_H
#define BEVEL_AGENT_H

#include <stdatomic.h>

#include "../port.h"
#include "libc.h"
#include "runtime.h"

#define FILE_PREFIX "bevel-" /* Of every file that the agent may remove from its folder. */
#define NAME_BYTES 64
#define CORE_MASK_BYTES 128

typedef struct {
    bevel_context context;
    _Atomic bool is_writing;      /* A lock, so that frames stay whole. */
    _Atomic bool is_waiting;      /* The worker, for the host. */
    _Atomic uint32_t reads_done;
} progress_page;

/* stream.c: the byte stream to the host. */
extern progress_page *progress;
extern int from_host, to_host;
void take_over_streams(void);

/* supervisor.c: returns only in the worker. */
void fork_and_supervise(void);

/* worker.c */
void work(void);
void restart_threads(void);

/* modules.c */
typedef struct module {
    port_module port;
    struct module *next;
    int64_t handle, weights_bytes;
    uint8_t cores[CORE_MASK_BYTES];
    kept_output *kept;
    int64_t kept_count;
    void *library;
    int code_file; /* Kept open, since the loader knows a library by its path. */
} module;

void answer_load(channel *link);
void answer_unload(channel *link);

/* store.c: code and weights by their hashes, in the working folder. */
typedef struct {
    uint8_t hash[16];
    int64_t bytes, checksum;
} blob_key;

extern int64_t store_limit;
bool store_has(const blob_key *key);
bool store_read(const blob_key *key, void *destination);
void store_write(const blob_key *key, const void *source);
void answer_clear_store(channel *link);

/* describe.c and counters.c */
void answer_describe(channel *link);
void answer_read(channel *link);
void answer_open_counters(channel *link);
void answer_close_counters(channel *link);

/* system.c */
int open_file(const char *path, int flags);
void close_file(int file);
void remove_file(const char *path);
/* Each returns how many bytes it moved: fewer than `count` at the end, or after an error. */
size_t read_fully(int file, void *bytes, size_t count);
size_t write_fully(int file, const void *bytes, size_t count);
void write_setting(const char *path, const char *text);
/* Zeroed memory, or null. Large blocks get huge pages, as they do in the Python runtime. */
void *allocate_pages(int64_t bytes);
void free_pages(void *block, int64_t bytes);
void *allocate_shared_page(void);
/* Returns those of `events`, and of the errors, that the file has within the time. */
int wait_for(int file, int events, int64_t nanoseconds);

#endif
