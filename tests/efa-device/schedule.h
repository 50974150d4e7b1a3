/* What a completion queue will report, in order of time.
 *
 * The stand-in has no thread. Whatever takes time waits here, and a poll carries it out once it is
 * due. */
#pragma once

#include "host.h"

/* A send, a read or a write. */
struct work {
    uint64_t id;
    enum ibv_wr_opcode opcode;
    struct host *peer;
    uint32_t peer_device, peer_qp, peer_qkey;
    uint32_t remote_key, immediate, length;
    uint64_t remote_address;
    struct ibv_sge buffers[MAX_SEND_BUFFERS];
    unsigned buffer_count, retries;
    bool is_inline;
    char inline_bytes[MAX_INLINE];
};

struct event {
    enum {
        /* `packet` reaches a receive. */
        EVENT_ARRIVAL,
        /* `work` is to be tried. */
        EVENT_ATTEMPT,
        /* `work` has ended with `status`. */
        EVENT_COMPLETION,
    } kind;
    nanos due;
    /* The queue pair, which may be gone by then. */
    uint32_t qp, generation;
    struct packet *packet;
    struct work work;
    enum status status;
    /* Keeps events with one time in the order of their adding. */
    uint64_t serial;
};

/* A binary heap. */
struct schedule {
    struct event *events;
    size_t length, capacity;
    uint64_t added;
};

void schedule_add(struct schedule *schedule, struct event event);
/* Removes the first event, if it is due by `time`. */
bool schedule_take(struct schedule *schedule, nanos time, struct event *event);
/* The time of the first event after `time`, or 0. */
nanos schedule_first_after(const struct schedule *schedule, nanos time);
size_t schedule_count_due(const struct schedule *schedule, nanos time);
