// Publishing and fetching, through the C interface.
#include <pthread.h>

#include "pair.h"

static const bt_request LATER = {.key = {.number = 2}, .options = BT_MIN_VERSION, .min_version = 3};

static void a_fetch_goes_through_the_provider_and_is_counted(void) {
    bt_batch *batch;
    OK(bt_get(reader, &BIG_REQUEST, &batch));
    CHECK((uintptr_t)bt_batch_data(batch) % 64 == 0);
    CHECK(bt_batch_meta(batch).size == BIG && bt_batch_meta(batch).version == 5);
    CHECK(has_pattern(batch, 0, BIG));

    const bt_stats stats = stats_of(reader);
    CHECK(stats.total.fabric_bytes == BIG && stats.total.fetches == 1 && stats.total.reads > 0);
    CHECK(stats.rails == 1 && stats.rail_bytes[0] == BIG);
    CHECK(stats_of(owner).batches == 1 && stats_of(owner).stored_bytes == BIG);
    bt_counters peer;
    OK(bt_peer_stats(reader, 0, &peer));
    CHECK(peer.fabric_bytes == BIG);
    OK(bt_peer_stats(reader, 9, &peer));
    CHECK(peer.fabric_bytes == 0);

    bt_info info;
    OK(bt_transport_info(reader, &info));
    CHECK(info.rank == 1 && info.ranks == 0 && strcmp(info.backend, "auto") == 0);
    CHECK(*info.provider && strchr(info.libfabric, '.') && *info.devices && *info.reason);
}

static void missing_empty_integer_and_name_all_differ(void) {
    bt_batch *batch;
    bool existed;
    const bt_request name = {.key = bt_key_name("1")}, binary = {.key = {"1\0x", 3, 0}};
    FAILS(bt_get(reader, &name, &batch), BT_NOT_FOUND, "key \"1\" of rank 0");
    CHECK(batch == NULL);
    OK(bt_publish_copy(owner, name.key, 0, NULL, 0));
    OK(bt_get(reader, &name, &batch));
    CHECK(bt_batch_data(batch) != NULL && has_pattern(batch, 0, 0));
    FAILS(bt_get(reader, &binary, &batch), BT_NOT_FOUND, "1\\0x");

    OK(bt_remove(owner, name.key, &existed));
    CHECK(existed);
    OK(bt_remove(owner, name.key, &existed));
    CHECK(!existed);
    OK(bt_clear(owner));
    FAILS(bt_get(reader, &BIG_REQUEST, &batch), BT_NOT_FOUND, "key 1 of rank 0");
    OK(bt_disconnect(reader, 0));
    FAILS(bt_get(reader, &BIG_REQUEST, &batch), BT_UNKNOWN_RANK, "rank 0");
}

static void a_wait_that_runs_out_leaves_the_fetch_going(void) {
    bt_future *future;
    bt_batch *batch, *again;
    bool ready;
    OK(bt_fetch(reader, &LATER, &future));
    OK(bt_publish_copy(owner, LATER.key, 2, "old", 3));
    CHECK(bt_future_wait(future, 0.05, &batch) == BT_PENDING && batch == NULL);
    CHECK(bt_future_wait(future, -1, &batch) == BT_PENDING);
    CHECK(bt_future_test(future, &ready) == BT_OK && !ready);

    OK(bt_publish_copy(owner, LATER.key, 3, "new", 3));
    EVENTUALLY(bt_future_test(future, &ready) == BT_OK && ready);
    OK(bt_future_wait(future, 0, &batch));
    OK(bt_future_wait(future, BT_FOREVER, &again));
    bt_future_free(future);
    CHECK(memcmp(bt_batch_data(batch), "new", 3) == 0);
    CHECK(bt_batch_data(again) == bt_batch_data(batch));
    bt_batch_free(batch);
    bt_batch_free(again);
}

static void freeing_a_future_cancels_it(void) {
    bt_future *future;
    OK(bt_fetch(reader, &LATER, &future));
    CHECK(stats_of(reader).in_flight == 1);
    bt_future_free(future);
    EVENTUALLY(stats_of(reader).in_flight == 0);
}

static void each_option_reaches_the_owner(void) {
    bt_batch *batch, *hold;
    bt_request request = {.key = bt_key_int(1), .options = BT_RANGE | BT_CHECKSUM | BT_DEADLINE};
    request.range = (bt_range){1000, BT_TO_END};
    request.deadline = BT_FOREVER;
    OK(bt_get(reader, &request, &batch));
    CHECK(has_pattern(batch, 1000, BIG - 1000));
    request.range.end = BIG + 1;
    FAILS(bt_get(reader, &request, &batch), BT_OUT_OF_RANGE, "1000..");

    request = (bt_request){.key = bt_key_int(1), .options = BT_MAX_LEN, .max_len = BIG - 1};
    CHECK(bt_get(reader, &request, &batch) == BT_TOO_LARGE);
    request = (bt_request){.options = BT_MIN_VERSION | BT_DEADLINE, .deadline = 0.02};
    CHECK(bt_get(reader, &request, &batch) == BT_TIMEOUT);
    request = (bt_request){.key = bt_key_int(1), .options = BT_META_ONLY};
    OK(bt_get(reader, &request, &batch));
    CHECK(bt_batch_meta(batch).size == BIG && has_pattern(batch, 0, 0));

    request.options = BT_HOLD;
    OK(bt_get(reader, &request, &hold));
    OK(bt_remove(owner, request.key, NULL));
    request.options = BT_GENERATION;
    request.generation = bt_batch_meta(hold).generation;
    OK(bt_get(reader, &request, &batch));
    CHECK(has_pattern(batch, 0, BIG) && has_pattern(hold, 0, 0));
    request.generation++;
    CHECK(bt_get(reader, &request, &batch) == BT_CHANGED);
}

typedef struct {
    atomic_int calls;
    bt_status status;
    bt_batch *batch;
    pthread_t thread;
    bool names_key;
} Outcome;

static void note(void *context, bt_status status, bt_batch *batch) {
    Outcome *outcome = context;
    outcome->status = status;
    outcome->batch = batch;
    outcome->thread = pthread_self();
    outcome->names_key = strstr(bt_last_error(), "key 2 of rank 0");
    outcome->calls++;
}

static void fetch_then(const bt_request *request, bt_done_fn done, Outcome *outcome) {
    bt_future *future;
    OK(bt_fetch(reader, request, &future));
    OK(bt_future_then(future, done, outcome));
}

static void a_callback_runs_once_with_no_one_waiting(void) {
    Outcome later = {0}, ended = {0}, missing = {0};
    bt_future *future;
    bt_batch *batch;
    fetch_then(&(bt_request){.key = bt_key_int(2)}, note, &missing);
    EVENTUALLY(missing.calls);
    CHECK(missing.status == BT_NOT_FOUND && missing.batch == NULL && missing.names_key);

    fetch_then(&LATER, note, &later);
    OK(bt_fetch(reader, &BIG_REQUEST, &future));
    OK(bt_future_wait(future, BT_FOREVER, &batch));
    OK(bt_future_then(future, note, &ended));
    CHECK(ended.calls == 1 && pthread_equal(ended.thread, pthread_self()) && later.calls == 0);

    OK(bt_publish_batch(owner, LATER.key, 3, batch));
    bt_batch_free(batch);
    EVENTUALLY(later.calls);
    OK(bt_shutdown(reader));
    CHECK(later.calls == 1 && later.status == BT_OK && !pthread_equal(later.thread, ended.thread));
    CHECK(has_pattern(later.batch, 0, BIG) && has_pattern(ended.batch, 0, BIG));
}

static void note_slowly(void *context, bt_status status, bt_batch *batch) {
    nanosleep(&(struct timespec){.tv_nsec = 200000000}, NULL);
    note(context, status, batch);
}

static void shutdown_returns_after_the_callbacks(void) {
    Outcome outcome = {0};
    fetch_then(&LATER, note_slowly, &outcome);
    OK(bt_shutdown(reader));
    CHECK(outcome.calls == 1 && outcome.status == BT_CLOSING);
}

static void close_returns_after_the_callbacks_and_leaves_other_handles_valid(void) {
    Outcome outcome = {0};
    bt_future *future;
    bt_batch *batch, *none, *part;
    OK(bt_get(reader, &BIG_REQUEST, &batch));
    OK(bt_fetch(reader, &LATER, &future));
    fetch_then(&LATER, note_slowly, &outcome);
    bt_close(reader);
    reader = NULL;
    CHECK(outcome.calls == 1 && outcome.status == BT_CLOSING);
    CHECK(bt_future_wait(future, BT_FOREVER, &none) == BT_CLOSING);
    bt_future_free(future);
    OK(bt_batch_slice(batch, (bt_range){5, 300}, &part));
    bt_batch_free(batch);
    CHECK(has_pattern(part, 5, 295));
}

static void retry_then_note(void *context, bt_status status, bt_batch *batch) {
    bt_batch *none;
    nanosleep(&(struct timespec){.tv_nsec = 200000000}, NULL);
    CHECK(bt_get(reader, &BIG_REQUEST, &none) == BT_CLOSING);
    note(context, status, batch);
}

static void a_callback_may_use_the_transport_that_is_closing(void) {
    Outcome outcome = {0};
    fetch_then(&LATER, retry_then_note, &outcome);
    bt_close(reader);
    reader = NULL;
    CHECK(outcome.calls == 1 && outcome.status == BT_CLOSING);
}

static void close_then_note(void *context, bt_status status, bt_batch *batch) {
    bt_close(reader);
    reader = NULL;
    note(context, status, batch);
}

static void a_callback_may_close_its_transport(void) {
    Outcome outcome = {0};
    fetch_then(&LATER, close_then_note, &outcome);
    OK(bt_publish_copy(owner, LATER.key, 3, NULL, 0));
    EVENTUALLY(outcome.calls);
    CHECK(outcome.status == BT_OK && has_pattern(outcome.batch, 0, 0));
}

static unsigned char memory[BIG + 1];

static void lent_memory_is_released_once_after_its_last_use(void) {
    static atomic_int removed, replaced, closed;
    const bt_request request = {.key = bt_key_int(7)};
    bt_batch *own, *remote;
    fill_pattern(memory, BIG);
    OK(bt_publish_memory(owner, request.key, 0, memory, BIG, count, &replaced));
    OK(bt_publish_memory(owner, request.key, 0, memory, BIG, count, &removed));
    EVENTUALLY(replaced);
    OK(bt_get(reader, &request, &remote));
    OK(bt_get(owner, &request, &own));
    CHECK(bt_batch_data(own) == memory && has_pattern(remote, 0, BIG));

    OK(bt_remove(owner, request.key, NULL));
    EVENTUALLY(stats_of(owner).total.pins == 0);
    CHECK(removed == 0);
    bt_batch_free(own);
    EVENTUALLY(removed);

    OK(bt_publish_memory(owner, request.key, 0, memory, BIG, count, &closed));
    OK(bt_shutdown(owner));
    EVENTUALLY(closed);
    CHECK(removed == 1 && replaced == 1 && closed == 1);
}

static void lent_memory_is_released_once_by_a_call_that_fails(void) {
    atomic_int calls = 0;
    bt_future *future;
    const bt_key key = bt_key_int(7), long_key = {(const char *)memory, 256, 0};
    CHECK(bt_publish_memory(NULL, key, 0, memory, 1, count, &calls) < 0 && calls == 1);
    CHECK(bt_publish_memory(owner, key, 0, NULL, 1, count, &calls) < 0 && calls == 2);
    CHECK(bt_publish_memory(owner, long_key, 0, memory, 1, count, &calls) < 0 && calls == 3);
    CHECK(bt_fetch_into(reader, NULL, memory, 1, count, &calls, &future) < 0 && calls == 4);
    CHECK(bt_fetch_into(reader, &LATER, memory, 1, count, &calls, NULL) < 0 && calls == 5);
    OK(bt_shutdown(owner));
    CHECK(bt_publish_memory(owner, key, 0, memory, 1, count, &calls) == BT_CLOSING && calls == 6);
}

static void a_fetch_fills_the_start_of_the_callers_memory(void) {
    static atomic_int filled, too_small, cancelled;
    bt_future *future;
    bt_batch *batch;
    memset(memory, 9, sizeof memory);
    OK(bt_fetch_into(reader, &BIG_REQUEST, memory, sizeof memory, count, &filled, &future));
    OK(bt_future_wait(future, BT_FOREVER, &batch));
    bt_future_free(future);
    CHECK(bt_batch_data(batch) == memory && bt_batch_meta(batch).version == 5 && filled == 0);
    CHECK(has_pattern(batch, 0, BIG) && memory[BIG] == 9 && filled == 1);

    OK(bt_fetch_into(reader, &BIG_REQUEST, memory, BIG - 1, count, &too_small, &future));
    CHECK(bt_future_wait(future, BT_FOREVER, &batch) == BT_TOO_LARGE && too_small == 1);
    bt_future_free(future);

    OK(bt_fetch_into(reader, &BIG_REQUEST, memory, BIG, count, &cancelled, &future));
    bt_future_free(future);
    EVENTUALLY(cancelled);
    CHECK(filled == 1 && too_small == 1 && cancelled == 1);
}

static void buffers_and_writers_grow(void) {
    bt_buffer *buffer;
    bt_writer *writer;
    bt_batch *batch;
    OK(bt_buffer_new(owner, 10, &buffer));
    fill_pattern(bt_buffer_data(buffer), 10);
    OK(bt_buffer_resize(buffer, BIG));
    CHECK(bt_buffer_len(buffer) == BIG && is_pattern(bt_buffer_data(buffer), 0, 10));
    bt_buffer_free(buffer);

    fill_pattern(memory, BIG);
    OK(bt_writer_new(owner, &writer));
    OK(bt_writer_write(writer, memory, 100));
    OK(bt_writer_write(writer, memory + 100, BIG - 100));
    OK(bt_publish_writer(owner, LATER.key, 3, writer));
    OK(bt_get(reader, &LATER, &batch));
    CHECK(has_pattern(batch, 0, BIG));
}

static void many_keys_and_ranges_come_in_order(void) {
    const bt_request requests[] = {{.key = bt_key_int(9)}, BIG_REQUEST};
    bt_future *futures[2];
    bt_batch *parts[2];
    OK(bt_fetch_many(reader, requests, 2, futures));
    CHECK(bt_future_wait(futures[0], BT_FOREVER, parts) == BT_NOT_FOUND);
    OK(bt_future_wait(futures[1], BT_FOREVER, parts));
    CHECK(has_pattern(parts[0], 0, BIG));
    bt_future_free(futures[0]);
    bt_future_free(futures[1]);

    bt_range ranges[] = {{BIG - 70000, BT_TO_END}, {3, 10}};
    OK(bt_get_ranges(reader, &BIG_REQUEST, ranges, 2, parts));
    CHECK(has_pattern(parts[0], BIG - 70000, 70000) && has_pattern(parts[1], 3, 7));
    ranges[1].end = BIG + 1;
    CHECK(bt_get_ranges(reader, &BIG_REQUEST, ranges, 2, parts) == BT_OUT_OF_RANGE && !parts[0]);
}

static void a_stream_mixes_pieces_and_reads_and_then_ends(void) {
    enum { PIECE = 1 << 18 };
    bt_stream *stream;
    bt_batch *piece;
    bt_meta meta;
    size_t len;
    OK(bt_stream_new(reader, &BIG_REQUEST, PIECE, &stream));
    CHECK(bt_stream_meta(stream, &meta) == BT_OK && meta.size == BIG);
    OK(bt_stream_read(stream, memory, 10, &len));
    CHECK(len == 10 && is_pattern(memory, 0, 10));
    OK(bt_stream_next(stream, BT_FOREVER, &piece));
    CHECK(has_pattern(piece, 10, PIECE - 10));
    OK(bt_stream_read(stream, memory, BIG, &len));
    CHECK(len == BIG - PIECE && is_pattern(memory, PIECE, len));
    CHECK(bt_stream_read(stream, memory, BIG, &len) == BT_END && len == 0);
    CHECK(bt_stream_next(stream, 0, &piece) == BT_END && piece == NULL);
    bt_stream_free(stream);

    OK(bt_stream_new(reader, &LATER, 0, &stream));
    CHECK(bt_stream_next(stream, 0.01, &piece) == BT_PENDING);
    OK(bt_shutdown(reader));
    FAILS(bt_stream_read(stream, memory, 1, &len), BT_CLOSING, "key 2 of rank 0");
    CHECK(bt_stream_next(stream, BT_FOREVER, &piece) == BT_CLOSING);
    bt_stream_free(stream);
}

static void a_stream_seeks_within_its_generation(void) {
    bt_stream *stream;
    uint64_t total, at;
    size_t len;
    OK(bt_stream_new(reader, &BIG_REQUEST, 100000, &stream));
    CHECK(bt_stream_len(stream, &total) == BT_OK && total == BIG);
    OK(bt_clear(owner));
    CHECK(bt_stream_seek(stream, -10, BT_SEEK_END, &at) == BT_OK && at == BIG - 10);
    CHECK(bt_stream_read(stream, memory, 99, &len) == BT_OK && len == 10);
    CHECK(is_pattern(memory, BIG - 10, 10));
    OK(bt_stream_seek(stream, 7, BT_SEEK_SET, NULL));
    FAILS(bt_stream_seek(stream, -1, BT_SEEK_SET, &at), BT_INVALID_INPUT, "before its start");
    FAILS(bt_stream_seek(stream, -8, BT_SEEK_CUR, &at), BT_INVALID_INPUT, "before its start");
    FAILS(bt_stream_seek(stream, 0, 3, &at), BT_INVALID_INPUT, "whence");
    CHECK(bt_stream_seek(stream, -2, BT_SEEK_CUR, &at) == BT_OK && at == 5);
    CHECK(bt_stream_read(stream, memory, BIG, &len) == BT_OK && len == BIG - 5);
    CHECK(is_pattern(memory, 5, len));
    bt_stream_free(stream);
}

static void a_prefetch_gives_each_result_in_its_place(void) {
    const bt_request requests[] = {BIG_REQUEST, {.key = bt_key_int(9)}, LATER};
    bt_prefetch *prefetch;
    bt_batch *batch;
    OK(bt_prefetch_new(reader, requests, 3, 2 * BIG, &prefetch));
    OK(bt_prefetch_next(prefetch, BT_FOREVER, &batch));
    CHECK(has_pattern(batch, 0, BIG));
    CHECK(bt_prefetch_next(prefetch, BT_FOREVER, &batch) == BT_NOT_FOUND);
    CHECK(bt_prefetch_next(prefetch, 0.01, &batch) == BT_PENDING);
    OK(bt_publish_copy(owner, LATER.key, 3, "\0\1\2", 3));
    OK(bt_prefetch_next(prefetch, BT_FOREVER, &batch));
    CHECK(has_pattern(batch, 0, 3));
    CHECK(bt_prefetch_next(prefetch, 0, &batch) == BT_END);
    bt_prefetch_free(prefetch);
}

int main(void) {
    RUN_PAIR(a_fetch_goes_through_the_provider_and_is_counted);
    RUN_PAIR(missing_empty_integer_and_name_all_differ);
    RUN_PAIR(a_wait_that_runs_out_leaves_the_fetch_going);
    RUN_PAIR(freeing_a_future_cancels_it);
    RUN_PAIR(each_option_reaches_the_owner);
    RUN_PAIR(a_callback_runs_once_with_no_one_waiting);
    RUN_PAIR(shutdown_returns_after_the_callbacks);
    RUN_PAIR(close_returns_after_the_callbacks_and_leaves_other_handles_valid);
    RUN_PAIR(a_callback_may_use_the_transport_that_is_closing);
    RUN_PAIR(a_callback_may_close_its_transport);
    RUN_PAIR(lent_memory_is_released_once_after_its_last_use);
    RUN_PAIR(lent_memory_is_released_once_by_a_call_that_fails);
    RUN_PAIR(a_fetch_fills_the_start_of_the_callers_memory);
    RUN_PAIR(buffers_and_writers_grow);
    RUN_PAIR(many_keys_and_ranges_come_in_order);
    RUN_PAIR(a_stream_mixes_pieces_and_reads_and_then_ends);
    RUN_PAIR(a_stream_seeks_within_its_generation);
    RUN_PAIR(a_prefetch_gives_each_result_in_its_place);
    return 0;
}
