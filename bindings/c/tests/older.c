// A program whose header is older than the library. It has its own copy of the first header's
// declarations, which must never change.
#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { const char *name; size_t name_len; uint64_t number; } Key;
typedef struct { uint64_t start, end; } Range;
typedef struct {
    uint32_t owner;
    Key key;
    uint32_t options;
    Range range;
    uint64_t min_version, generation, max_len;
    double deadline;
} Request;
typedef struct { uint64_t size, version, generation; } Meta;
typedef struct { uint32_t rank, ranks; const char *backend, *others[3], *reason; } Info;
typedef struct { uint64_t fetches, others[3], fabric_bytes, more[7]; } Counters;
typedef struct { Counters total; uint64_t others[4], rails, rail_bytes[32]; } Stats;

int bt_open_manual(const char *const *, uint32_t, uint32_t, void **);
int bt_address(void *, const char **);
int bt_connect(void *, uint32_t, const char *);
int bt_publish_copy(void *, Key, uint64_t, const void *, size_t);
int bt_get(void *, const Request *, void **);
int bt_get_ranges(void *, const Request *, const Range *, size_t, void **);
int bt_fetch(void *, const Request *, void **);
int bt_fetch_many(void *, const Request *, size_t, void **);
int bt_fetch_into(void *, const Request *, void *, size_t, void (*)(void *), void *, void **);
int bt_future_wait(void *, double, void **);
int bt_stream_new(void *, const Request *, size_t, void **);
int bt_stream_meta(void *, Meta *);
int bt_prefetch_new(void *, const Request *, size_t, uint64_t, void **);
int bt_prefetch_next(void *, double, void **);
int bt_transport_info(void *, Info *);
int bt_transport_stats(void *, Stats *);
int bt_peer_stats(void *, uint32_t, Counters *);
Meta bt_batch_meta(void *);
const char *bt_batch_data(void *);
void bt_batch_free(void *), bt_future_free(void *), bt_stream_free(void *);
void bt_prefetch_free(void *), bt_close(void *);
int bt_transport_stats_sized(void *, void *, size_t, size_t);

static void expect(void *batch, const char *text) {
    assert(memcmp(bt_batch_data(batch), text, strlen(text)) == 0);
    assert(bt_batch_meta(batch).size == 6 && bt_batch_meta(batch).version == 7);
    bt_batch_free(batch);
}

static void expect_from(void *future, const char *text) {
    void *batch;
    assert(bt_future_wait(future, 60, &batch) == 0);
    bt_future_free(future);
    expect(batch, text);
}

int main(void) {
    char provider[64] = "provider=";
    strncat(provider, getenv("BT_TEST_PROVIDER") ? getenv("BT_TEST_PROVIDER") : "tcp", 50);
    const char *settings[] = {provider, NULL}, *address;
    void *owner, *reader, *out[2], *handle, *memory = malloc(3);
    assert(!bt_open_manual(settings, 0, 0, &owner) && !bt_open_manual(settings, 1, 0, &reader));
    assert(!bt_address(owner, &address) && !bt_connect(reader, 0, address));
    assert(!bt_publish_copy(owner, (Key){"k", 1, 0}, 7, "abcdef", 6));

    // The sanitizer catches a copy past the end of any of these.
    const Request two[] = {{.key = {"k", 1, 0}, .options = 1, .range = {0, 2}},
                           {.key = {"k", 1, 0}, .options = 1, .range = {3, 6}}};
    Meta meta;
    Info info;
    Stats stats;
    Counters peer;

    assert(!bt_get(reader, &two[1], out));
    expect(out[0], "def");
    assert(!bt_transport_info(reader, &info) && info.rank == 1 && *info.reason);
    assert(!bt_transport_stats(reader, &stats) && stats.rails == 1 && stats.rail_bytes[31] == 0);
    assert(!bt_peer_stats(reader, 0, &peer) && peer.fabric_bytes == 3);
    // Stats and counters that are both shorter than the library's.
    struct { uint64_t fetches, others[4], rails; } few;
    assert(!bt_transport_stats_sized(reader, &few, sizeof few, sizeof few.fetches));
    assert(few.fetches == 1 && few.rails == 1);

    assert(!bt_get_ranges(reader, &two[0], &(Range){1, 3}, 1, out));
    expect(out[0], "bc");
    assert(!bt_fetch(reader, &two[0], out));
    expect_from(out[0], "ab");
    assert(!bt_fetch_into(reader, &two[1], memory, 3, free, memory, out));
    expect_from(out[0], "def");
    assert(!bt_fetch_many(reader, two, 2, out));
    expect_from(out[0], "ab"), expect_from(out[1], "def");
    assert(!bt_prefetch_new(reader, two, 2, 100, &handle));
    assert(!bt_prefetch_next(handle, 60, &out[0]) && !bt_prefetch_next(handle, 60, &out[1]));
    expect(out[0], "ab"), expect(out[1], "def");
    bt_prefetch_free(handle);
    assert(!bt_stream_new(reader, &two[1], 0, &handle));
    assert(!bt_stream_meta(handle, &meta) && meta.version == 7);
    bt_stream_free(handle);
    bt_close(reader), bt_close(owner);
    return 0;
}
