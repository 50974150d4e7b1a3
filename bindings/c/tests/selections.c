// Lists of ranges, strides, and fetches into many buffers.
#include "pair.h"

enum { UNTOUCHED = 0xa5 };
static unsigned char memory[BIG + 1];

static const bt_range RANGES[] = {{BIG - 700000, BIG}, {9, 9}, {3, 10}, {5, 6}};
static const bt_request LISTED = {
    .key = {.number = 1}, .options = BT_RANGES, .ranges = RANGES, .range_count = 4};
static const bt_request STRIDED = {
    .key = {.number = 1}, .options = BT_STRIDED, .strided = {7, 100, 300, 10000}};

static bool is_selection(const bt_request *request, const void *data, size_t len) {
    const bt_stride it = request->strided;
    size_t at = 0;
    for (size_t index = 0; index < request->range_count + it.count; index++) {
        const uint64_t start = it.start + index * it.stride;
        const bt_range piece =
            it.count ? (bt_range){start, start + it.length} : request->ranges[index];
        if (!is_pattern((const char *)data + at, piece.start, piece.end - piece.start))
            return false;
        at += piece.end - piece.start;
    }
    return at == len;
}

static bool has_selection(const bt_request *request, bt_batch *batch) {
    const bool has = is_selection(request, bt_batch_data(batch), bt_batch_len(batch));
    bt_batch_free(batch);
    return has;
}

static bt_batch *result_of(bt_future *future) {
    bt_batch *batch;
    OK(bt_future_wait(future, BT_FOREVER, &batch));
    bt_future_free(future);
    return batch;
}

static void every_call_that_takes_a_request_takes_a_selection(void) {
    static atomic_int released;
    const bt_request both[] = {LISTED, STRIDED};
    bt_future *futures[2], *future;
    bt_prefetch *prefetch;
    OK(bt_fetch_many(reader, both, 2, futures));
    OK(bt_prefetch_new(reader, both, 2, BIG, &prefetch));
    for (int index = 0; index < 2; index++) {
        const bt_request *request = &both[index];
        bt_batch *batch;
        bt_stream *stream;
        size_t len;
        CHECK(has_selection(request, result_of(futures[index])));
        CHECK(bt_prefetch_next(prefetch, BT_FOREVER, &batch) == 0 && has_selection(request, batch));
        CHECK(bt_get(reader, request, &batch) == BT_OK && has_selection(request, batch));
        OK(bt_fetch_into(reader, request, memory, BIG, count, &released, &future));
        CHECK(has_selection(request, result_of(future)));
        memset(memory, UNTOUCHED, sizeof memory);
        OK(bt_stream_new(reader, request, 65537, &stream));
        OK(bt_stream_read(stream, memory, BIG, &len));
        CHECK(is_selection(request, memory, len));
        bt_stream_free(stream);
    }
    bt_prefetch_free(prefetch);
}

static void a_million_ranges_are_one_fetch_and_are_copied_by_the_call(void) {
    enum { COUNT = 1000000 };
    const bt_request same = {.strided = {1, 2, 3, COUNT}};
    bt_range *ranges = malloc(COUNT * sizeof *ranges);
    bt_request request = LISTED;
    bt_future *future;
    for (uint64_t index = 0; index < COUNT; index++)
        ranges[index] = (bt_range){3 * index + 1, 3 * index + 3};
    request.ranges = ranges, request.range_count = COUNT;
    OK(bt_fetch(reader, &request, &future));
    free(ranges);
    CHECK(has_selection(&same, result_of(future)) && stats_of(reader).total.fetches == 1);
}

static void segments_are_filled_in_order_and_released_once(void) {
    atomic_int released = 0;
    bt_future *future;
    const bt_segment segments[] = {{memory + 11, BIG - 10}, {NULL, 0}, {memory, 10}};
    memset(memory, UNTOUCHED, sizeof memory);
    OK(bt_fetch_into_many(reader, &BIG_REQUEST, segments, 3, count, &released, &future));
    bt_batch *batch = result_of(future);
    CHECK(released == 1 && bt_batch_meta(batch).version == 5 && has_pattern(batch, 0, 0));
    CHECK(is_pattern(memory + 11, 0, BIG - 10) && is_pattern(memory, BIG - 10, 10));
    CHECK(memory[10] == UNTOUCHED);

    const bt_request nothing = {.key = BIG_REQUEST.key, .options = BT_RANGES};
    OK(bt_fetch_into_many(reader, &nothing, NULL, 0, count, &released, &future));
    CHECK(has_pattern(result_of(future), 0, 0) && released == 2);
}

static bool is_untouched(void) {
    return memory[0] == UNTOUCHED && memcmp(memory, memory + 1, BIG) == 0;
}

// The error of a fetch that must write nothing, whether the call or its future gives it.
static bt_status refusal(bt_request request, const bt_segment *segments, size_t len) {
    atomic_int released = 0;
    bt_future *future;
    request.key = BIG_REQUEST.key;
    memset(memory, UNTOUCHED, sizeof memory);
    bt_status status =
        bt_fetch_into_many(reader, &request, segments, len, count, &released, &future);
    if (status == BT_OK)
        status = bt_future_wait(future, BT_FOREVER, NULL);
    CHECK(released == 1 && is_untouched());
    bt_future_free(future);
    return status;
}

static bt_request listed(const bt_range *ranges, size_t len) {
    return (bt_request){.options = BT_RANGES, .ranges = ranges, .range_count = len};
}

static bt_request strided(bt_stride stride) {
    return (bt_request){.options = BT_STRIDED, .strided = stride};
}

static void a_bad_selection_writes_nothing(void) {
    const bt_segment room = {memory, 20};
    const bt_range past[] = {{0, 10}, {BIG - 9, BIG + 1}}, backwards[] = {{0, 30}, {20, 10}};
    const uint64_t most = UINT64_MAX;
    FAILS(refusal(listed(past, 2), &room, 1), BT_OUT_OF_RANGE, "past the batch");
    FAILS(refusal(listed(backwards, 2), &room, 1), BT_OUT_OF_RANGE, "range 1");
    FAILS(refusal(listed(&(bt_range){0, BT_TO_END}, 1), &room, 1), BT_INVALID_INPUT, "BT_TO_END");
    FAILS(refusal(listed(NULL, 1), &room, 1), BT_INVALID_INPUT, "ranges is NULL");
    FAILS(refusal(listed(past, BT_MAX_PIECES + 1), &room, 1), BT_LIMIT, "16777216");
    FAILS(refusal(listed(past, SIZE_MAX), &room, 1), BT_LIMIT, "ranges");
    FAILS(refusal(strided((bt_stride){0, 10, BIG, 2}), &room, 1), BT_OUT_OF_RANGE, "past the");
    FAILS(refusal(strided((bt_stride){most, 2, most, most}), &room, 1), BT_OUT_OF_RANGE, "4 TiB");
    FAILS(refusal(strided((bt_stride){0, 2, 0, most}), &room, 1), BT_LIMIT, "4 TiB");
    FAILS(refusal((bt_request){.options = BT_RANGE | BT_STRIDED}, &room, 1), BT_INVALID_INPUT,
          "more than one");
    FAILS(refusal((bt_request){.ranges = past}, &room, 1), BT_INVALID_INPUT, "lack BT_RANGES");
    FAILS(refusal((bt_request){.strided.count = 1}, &room, 1), BT_INVALID_INPUT, "lack BT_STRIDED");
}

static void bad_segments_are_not_written(void) {
    const bt_request twenty = strided((bt_stride){0, 10, 50, 2});
    const size_t half = SIZE_MAX / 2;
    const bt_segment overlapping[] = {{memory + 9, 10}, {memory, 10}};
    const bt_segment null[] = {{memory, 10}, {NULL, 10}};
    const bt_segment overflowing[] = {{memory, half}, {memory, half}, {memory, 22}};
    const bt_segment wrapping = {(void *)(UINTPTR_MAX - 9), 20};
    FAILS(refusal(twenty, overlapping, 2), BT_INVALID_INPUT, "overlap");
    FAILS(refusal(twenty, &(bt_segment){memory, 19}, 1), BT_TOO_LARGE, "20 bytes");
    FAILS(refusal(twenty, &(bt_segment){memory, 21}, 1), BT_INVALID_INPUT, "do not fill");
    FAILS(refusal(twenty, null, 2), BT_INVALID_INPUT, "segment 1, data is NULL");
    FAILS(refusal(twenty, NULL, 1), BT_INVALID_INPUT, "segments is NULL");
    FAILS(refusal(twenty, null, BT_MAX_PIECES + 1), BT_LIMIT, "segments");
    FAILS(refusal(twenty, overflowing, 3), BT_LIMIT, "4 TiB");
    FAILS(refusal(twenty, &wrapping, 1), BT_INVALID_INPUT, "more than memory can hold");

    bt_buffer *buffer;
    FAILS(bt_buffer_concat(owner, null, 2, &buffer), BT_INVALID_INPUT, "segment 1");
    FAILS(bt_buffer_concat(owner, overflowing, 3, &buffer), BT_LIMIT, "4 TiB");
}

static void nothing_lands_after_the_release_of_a_cancelled_fetch(void) {
    static atomic_int released;
    const bt_segment segments[] = {{memory, BIG / 2}, {memory + BIG / 2, BIG - BIG / 2}};
    for (int round = 1; round <= 20; round++) {
        bt_future *future;
        bt_batch *batch;
        OK(bt_fetch_into_many(reader, &BIG_REQUEST, segments, 2, count, &released, &future));
        bt_future_wait(future, round * 30e-6, NULL);
        bt_future_free(future);
        EVENTUALLY(released == round);
        memset(memory, UNTOUCHED, sizeof memory);
        // It queues behind any read that is left.
        OK(bt_get(reader, &BIG_REQUEST, &batch));
        CHECK(has_pattern(batch, 0, BIG) && is_untouched());
    }
}

int main(void) {
    RUN_PAIR(every_call_that_takes_a_request_takes_a_selection);
    RUN_PAIR(a_million_ranges_are_one_fetch_and_are_copied_by_the_call);
    RUN_PAIR(segments_are_filled_in_order_and_released_once);
    RUN_PAIR(a_bad_selection_writes_nothing);
    RUN_PAIR(bad_segments_are_not_written);
    RUN_PAIR(nothing_lands_after_the_release_of_a_cancelled_fetch);
    return 0;
}
