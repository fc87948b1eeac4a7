/* The agent's protocol, version 1. docs/protocol.md describes each message.
 *
 * The files in this folder are its core. They need no heap and no C library, and reach the machine
 * only through port.h.
 */
#ifndef BEVEL_PROTOCOL_H
#define BEVEL_PROTOCOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are sent as they are stored");

#define PROTOCOL_VERSION 1
#define PROTOCOL_MARKER "\n<bevel-agent>\n"

typedef enum {
    /* From the host. */
    REQUEST_DESCRIBE = 1,
    REQUEST_READ = 2,
    REQUEST_LOAD = 3,
    REQUEST_UNLOAD = 4,
    REQUEST_PLAN = 5,
    REQUEST_RUN = 6,
    REQUEST_MEASURE = 7,
    REQUEST_OPEN_COUNTERS = 8,
    REQUEST_CLOSE_COUNTERS = 9,
    REQUEST_RUN_BOUND = 10,
    REQUEST_CLEAR_STORE = 11,
    /* From the host to a microcontroller: see ../firmware/agent.c. */
    REQUEST_OPEN = 32,
    REQUEST_PUT = 33,
    REQUEST_GET = 34,
    REQUEST_COPY = 35,
    REQUEST_START = 36,
    /* From the agent. */
    REPLY_HELLO = 64,
    REPLY_DONE = 65,
    REPLY_FAILED = 66,
    REPLY_SAMPLE = 67,
    REPLY_ALIVE = 68,
    REPLY_DIED = 69,
} message_kind;

/* Those below 16 are a module's own, of bevel_status. */
typedef enum {
    FAILURE_DAMAGED_FRAME = 16,
    FAILURE_BAD_REQUEST = 17,
    FAILURE_LOADER = 18,
    FAILURE_SYSTEM = 19,
} failure_code;

enum { FRAME_FIRST = 1, FRAME_LAST = 2 };

typedef struct {
    uint8_t sync[2];
    uint8_t kind;
    uint8_t flags;
    uint32_t length;
    uint32_t payload_checksum;
    uint32_t header_checksum; /* Of the fields above, so that a length is trusted only if whole. */
} frame_header;

/* Requests and replies of any length pass through one frame's room, so a request is read to its end
 * before its reply begins. The port sets the first two fields and zeroes the rest. */
typedef struct {
    frame_header *frame; /* With room for `capacity` bytes after it. */
    uint32_t capacity;
    uint32_t position;
    uint8_t failure; /* Why the request cannot be read, or 0. */
    bool has_ended;  /* The stream. */
    bool is_lost;    /* Frames are passed over until one begins a request. */
} channel;

uint32_t checksum(const void *bytes, size_t count);

bool is_header(const frame_header *frame);

/* Completes a header, for the payload that follows it in memory. */
void seal_frame(frame_header *frame, message_kind kind, int flags, uint32_t length);

/* Waits for a request, and returns its kind. If the channel has failed or ended, that is 0. */
int receive_request(channel *link);

/* Once one of these fails, all do, until the next request. So it is enough to check the last. */
bool take(channel *link, void *destination, size_t count);
bool take_number_within(channel *link, int64_t *number, int64_t least, int64_t most);
bool take_end(channel *link);

void begin_reply(channel *link, message_kind kind);
void put(channel *link, const void *source, size_t count);
void put_number(channel *link, int64_t number);
void put_text(channel *link, const char *text);
void end_reply(channel *link);

/* Reads what is left of the request, and replies with a failure: the channel's own if it has one.
 * `values` are five, or null. */
void refuse(channel *link, int code, const int64_t *values, const char *text);
void refuse_memory(channel *link, int64_t bytes);

/* The requests that every port shares. */
void answer_plan(channel *link);
void answer_run(channel *link, bool is_bound);
void answer_measure(channel *link);

/* Greets the host, and answers it until the stream ends. */
void serve(channel *link);

#endif
