/* The store: one file for each piece of code or set of weights, named by its hash.
 *
 * It needs no lock, since a file appears by a rename and is checked whenever it is read. A store
 * that cannot be written only makes the next load slower.
 */
#include <asm/stat.h>
#include <asm/statfs.h>
#include <linux/errno.h>
#include <linux/fcntl.h>

#include "agent.h"

#ifdef __NR_fstatat64
#define STATUS_CALL __NR_fstatat64
typedef struct stat64 file_status;
#else
#define STATUS_CALL __NR_newfstatat
typedef struct stat file_status;
#endif

#ifdef __NR_renameat
#define RENAME_CALL __NR_renameat
#else
#define RENAME_CALL __NR_renameat2
#endif

#define BLOCK_BYTES 4096 /* What even a tiny file takes. */

typedef struct {
    uint64_t inode, offset;
    uint16_t length;
    uint8_t type;
    char name[];
} folder_record;

typedef struct {
    char name[NAME_BYTES];
    int64_t bytes, last_use;
} entry;

typedef struct {
    entry *entries;
    size_t count, capacity;
    int64_t bytes;
    int error; /* Of what kept it from being whole. */
} listing;

int64_t store_limit;

static void name_of(const blob_key *key, char name[NAME_BYTES]) {
    int length = snprintf(name, NAME_BYTES, FILE_PREFIX);
    for (size_t at = 0; at < sizeof key->hash; ++at)
        length += snprintf(name + length, NAME_BYTES - length, "%02x", key->hash[at]);
}

bool store_has(const blob_key *key) {
    char name[NAME_BYTES];
    name_of(key, name);
    /* Entries leave in order of their last use. */
    return store_limit && !syscall(__NR_utimensat, AT_FDCWD, name, NULL, 0);
}

bool store_read(const blob_key *key, void *destination) {
    char name[NAME_BYTES];
    name_of(key, name);
    int file = open_file(name, O_RDONLY);
    size_t bytes = key->bytes;
    bool is_whole = read_fully(file, destination, bytes) == bytes &&
                    checksum(destination, bytes) == key->checksum;
    close_file(file);
    if (!is_whole) remove_file(name);
    return is_whole;
}

static int64_t on_disk(int64_t bytes) { return bytes < BLOCK_BYTES ? BLOCK_BYTES : bytes; }

static void add_if_ours(listing *found, const char *name) {
    file_status status;
    if (strncmp(name, FILE_PREFIX, sizeof FILE_PREFIX - 1) || strlen(name) >= NAME_BYTES ||
        syscall(STATUS_CALL, AT_FDCWD, name, &status, AT_SYMLINK_NOFOLLOW))
        return;
    if (found->count == found->capacity) {
        entry *more = realloc(found->entries, (2 * found->count + 16) * sizeof *more);
        if (!more) {
            found->error = ENOMEM;
            return;
        }
        found->entries = more, found->capacity = 2 * found->count + 16;
    }
    entry *added = &found->entries[found->count++];
    memcpy(added->name, name, strlen(name) + 1);
    added->last_use = status.st_mtime * SECOND + status.st_mtime_nsec;
    found->bytes += added->bytes = on_disk(status.st_size);
}

static listing list_entries(void) {
    _Alignas(folder_record) char records[4096];
    listing found = {0};
    int folder = open_file(".", O_RDONLY);
    long size = -1;
    while (folder >= 0 && (size = syscall(__NR_getdents64, folder, records, sizeof records)) > 0) {
        for (char *next = records; next < records + size; next += ((folder_record *)next)->length)
            add_if_ours(&found, ((folder_record *)next)->name);
    }
    if (size < 0) found.error = errno;
    close_file(folder);
    return found;
}

static int by_last_use(const void *one, const void *other) {
    int64_t gap = ((const entry *)one)->last_use - ((const entry *)other)->last_use;
    return (gap > 0) - (gap < 0);
}

/* A board's disk may be small, so the store also keeps to half of the room that it could have. */
static int64_t current_limit(int64_t held) {
    struct statfs disk;
    if (syscall(__NR_statfs, ".", &disk)) return store_limit;
    int64_t half = ((int64_t)disk.f_bavail * (int64_t)disk.f_bsize + held) / 2;
    return half < store_limit ? half : store_limit;
}

static bool make_room(int64_t bytes) {
    listing found = list_entries();
    int64_t allowed = current_limit(found.bytes) - on_disk(bytes);
    if (found.count) qsort(found.entries, found.count, sizeof(entry), by_last_use);
    for (size_t at = 0; at < found.count && allowed >= 0 && found.bytes > allowed; ++at) {
        remove_file(found.entries[at].name);
        found.bytes -= found.entries[at].bytes;
    }
    free(found.entries);
    return allowed >= 0;
}

void store_write(const blob_key *key, const void *source) {
    if (!store_limit || !make_room(key->bytes)) return;
    char name[NAME_BYTES], partial[NAME_BYTES];
    name_of(key, name);
    snprintf(partial, NAME_BYTES, FILE_PREFIX "partial-%d", getpid());
    int file = open_file(partial, O_WRONLY | O_CREAT | O_TRUNC);
    bool is_whole = file >= 0 && write_fully(file, source, key->bytes) == (size_t)key->bytes;
    close_file(file);
    if (!is_whole || syscall(RENAME_CALL, AT_FDCWD, partial, AT_FDCWD, name, 0)) remove_file(partial);
}

static bool has_prefix(const char *name, const char *prefix) {
    return !strncmp(name, prefix, strlen(prefix));
}

/* An entry, or what a killed agent has left of one. An agent that is on its way here is neither. */
static bool holds_a_model(const char *name) {
    const char *rest = name + sizeof FILE_PREFIX - 1, *end = rest;
    while ((*end >= '0' && *end <= '9') || (*end >= 'a' && *end <= 'f')) ++end;
    bool is_hash = !*end && (size_t)(end - rest) == 2 * sizeof(blob_key){0}.hash;
    return is_hash || has_prefix(rest, "partial-") || has_prefix(rest, "code-");
}

void answer_clear_store(channel *link) {
    if (!take_end(link)) return refuse(link, FAILURE_BAD_REQUEST, NULL, NULL);
    listing found = list_entries();
    int error = found.error;
    for (size_t at = 0; at < found.count; ++at) {
        const char *name = found.entries[at].name;
        if (holds_a_model(name) && syscall(__NR_unlinkat, AT_FDCWD, name, 0) && errno != ENOENT)
            error = errno;
    }
    free(found.entries);
    if (error) return refuse(link, FAILURE_SYSTEM, NULL, strerror(error));
    begin_reply(link, REPLY_DONE);
    end_reply(link);
}
