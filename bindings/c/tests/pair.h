// Two ranks in one process, connected through the provider under test.
#ifndef PAIR_H
#define PAIR_H

#include <stdatomic.h>

#include "check.h"

// `owner` is rank 0, and has BIG bytes of the pattern under the integer 1 at version 5.
static bt_transport *owner, *reader;
static const bt_request BIG_REQUEST = {.owner = 0, .key = {.number = 1}};

static inline void open_pair(void) {
    const char *settings[] = {provider_setting(), NULL}, *address;
    OK(bt_open_manual(settings, 0, 0, &owner));
    OK(bt_open_manual(settings, 1, 0, &reader));
    OK(bt_address(owner, &address));
    OK(bt_connect(reader, 0, address));

    bt_buffer *buffer;
    OK(bt_buffer_new(owner, BIG, &buffer));
    fill_pattern(bt_buffer_data(buffer), bt_buffer_len(buffer));
    OK(bt_publish_buffer(owner, BIG_REQUEST.key, 5, buffer));
}

static inline bt_stats stats_of(const bt_transport *transport) {
    bt_stats stats;
    OK(bt_transport_stats(transport, &stats));
    return stats;
}

// Whatever a test fetched came through the provider.
static inline void close_pair(void) {
    if (reader) {
        const bt_counters total = stats_of(reader).total;
        CHECK(total.shared_bytes == 0 && total.copied_bytes == 0);
    }
    bt_close(reader);
    bt_close(owner);
}

#define RUN_PAIR(test) (open_pair(), RUN(test), close_pair())

// Checks and frees a batch.
static inline bool has_pattern(bt_batch *batch, size_t start, size_t len) {
    const bool has = bt_batch_len(batch) == len && is_pattern(bt_batch_data(batch), start, len);
    bt_batch_free(batch);
    return has;
}

// A bt_release_fn that counts its calls in an atomic_int.
static inline void count(void *calls) {
    ++*(atomic_int *)calls;
}

#endif
