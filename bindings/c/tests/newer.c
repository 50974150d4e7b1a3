// A program whose header is newer than the library: each struct that may grow ends in `added`.
#include "pair.h"

#define IS_ZERO(added) ((added)[0] == 0 && (added)[1] == 0 && (added)[2] == 0)

static void a_field_that_the_library_lacks_is_refused_if_it_is_set(void) {
    atomic_int released = 0;
    bt_request requests[] = {BIG_REQUEST, BIG_REQUEST};
    bt_future *futures[2];
    bt_batch *batch;
    requests[1].added[2] = 1;
    FAILS(bt_get(reader, &requests[1], &batch), BT_INVALID_INPUT, "sets a field");
    FAILS(bt_fetch_many(reader, requests, 2, futures), BT_INVALID_INPUT, "sets a field");

    bt_publication publication = {.data = "", .release = count, .context = &released, .added = {1}};
    FAILS(bt_publish(owner, &publication), BT_INVALID_INPUT, "sets a field");
    CHECK(released == 1);
    OK(bt_publish(owner, &(bt_publication){.data = "\0\1", .len = 2}));
    CHECK(bt_get(reader, &(bt_request){0}, &batch) == BT_OK && has_pattern(batch, 0, 2));
}

static void a_field_that_the_library_lacks_is_given_as_zero(void) {
    struct {
        bt_info info;
        bt_stats stats;
        bt_counters peer;
    } out;
    bt_batch *batch;
    memset(&out, 0xff, sizeof out);
    OK(bt_get(reader, &BIG_REQUEST, &batch));
    const bt_meta meta = bt_batch_meta(batch);
    CHECK(meta.version == 5 && IS_ZERO(meta.added) && has_pattern(batch, 0, BIG));
    OK(bt_transport_info(reader, &out.info));
    OK(bt_transport_stats(reader, &out.stats));
    OK(bt_peer_stats(reader, 0, &out.peer));
    CHECK(out.info.rank == 1 && IS_ZERO(out.info.added));
    CHECK(out.peer.fabric_bytes == BIG && IS_ZERO(out.peer.added));
    CHECK(out.stats.rail_bytes[0] == BIG && IS_ZERO(out.stats.total.added));
    CHECK(IS_ZERO(out.stats.added));
}

static void a_size_that_no_header_has_is_refused(void) {
    bt_batch *batch;
    bt_stats stats;
    FAILS(bt_get_sized(reader, &BIG_REQUEST, &batch, 8), BT_INVALID_INPUT, "of 8 bytes");
    FAILS(bt_transport_stats_sized(reader, &stats, 8, 16), BT_INVALID_INPUT, "stats_size");
}

int main(void) {
    RUN_PAIR(a_field_that_the_library_lacks_is_refused_if_it_is_set);
    RUN_PAIR(a_field_that_the_library_lacks_is_given_as_zero);
    RUN_PAIR(a_size_that_no_header_has_is_refused);
    return 0;
}
