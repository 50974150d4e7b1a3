// Settings, bootstraps, the log and bad arguments, through the C interface.
#include <math.h>
#include <pthread.h>
#include <unistd.h>

#include "pair.h"

#define REFUSED(call, words) FAILS(call, BT_INVALID_INPUT, words)

static void null_is_an_error_everywhere(void) {
    const bt_key key = bt_key_int(1);
    const bt_request *request = &BIG_REQUEST;
    const bt_range range = {0, 1};
    bt_transport *transport = owner;
    bt_batch *batch;
    bt_buffer *buffer;
    bt_writer *writer;
    bt_future *future;
    bt_stream *stream;
    bt_prefetch *prefetch;
    const char *text;
    char byte;
    bool flag;
    size_t len;

    REFUSED(bt_open(NULL, NULL), "out is NULL");
    REFUSED(bt_open_all_gather(NULL, 0, 1, NULL, NULL, &transport), "all_gather is NULL");
    CHECK(transport == NULL);
    REFUSED(bt_open_directory(NULL, NULL, 0, 1, &transport), "path is NULL");
    REFUSED(bt_open_directory_from_env(NULL, NULL, &transport), "path is NULL");
    REFUSED(bt_open_manual(NULL, 0, 0, NULL), "out is NULL");
    REFUSED(bt_address(NULL, &text), "transport is NULL");
    REFUSED(bt_connect(reader, 0, NULL), "address is NULL");
    REFUSED(bt_disconnect(NULL, 0), "transport is NULL");
    REFUSED(bt_shutdown(NULL), "transport is NULL");
    REFUSED(bt_publish_copy(owner, key, 0, NULL, 1), "data is NULL");
    REFUSED(bt_publish_copy(owner, bt_key_name(NULL), 0, "", 0), "name is NULL");
    REFUSED(bt_publish_memory(owner, key, 0, "x", 1, NULL, NULL), "release is NULL");
    REFUSED(bt_publish_buffer(owner, key, 0, NULL), "buffer is NULL");
    REFUSED(bt_publish_writer(owner, key, 0, NULL), "writer is NULL");
    REFUSED(bt_publish_batch(owner, key, 0, NULL), "batch is NULL");
    REFUSED(bt_remove(NULL, key, NULL), "transport is NULL");
    REFUSED(bt_clear(NULL), "transport is NULL");
    REFUSED(bt_buffer_new(NULL, 1, &buffer), "transport is NULL");
    REFUSED(bt_buffer_resize(NULL, 1), "buffer is NULL");
    REFUSED(bt_writer_new(NULL, &writer), "transport is NULL");
    REFUSED(bt_writer_write(NULL, "x", 1), "writer is NULL");
    REFUSED(bt_batch_slice(NULL, range, &batch), "batch is NULL");
    REFUSED(bt_get(reader, NULL, &batch), "request is NULL");
    REFUSED(bt_get_ranges(reader, request, NULL, 1, &batch), "ranges is NULL");
    REFUSED(bt_fetch(NULL, request, &future), "transport is NULL");
    REFUSED(bt_fetch_many(reader, NULL, 1, &future), "requests is NULL");
    REFUSED(bt_fetch_many(reader, request, 1, NULL), "out is NULL");
    REFUSED(bt_fetch_into(reader, request, &byte, 1, NULL, NULL, &future), "release is NULL");
    REFUSED(bt_future_test(NULL, &flag), "future is NULL");
    REFUSED(bt_future_wait(NULL, 0, &batch), "future is NULL");
    REFUSED(bt_future_then(NULL, NULL, NULL), "future is NULL");
    REFUSED(bt_stream_new(reader, NULL, 0, &stream), "request is NULL");
    REFUSED(bt_stream_meta(NULL, &(bt_meta){0}), "stream is NULL");
    REFUSED(bt_stream_next(NULL, 0, &batch), "stream is NULL");
    REFUSED(bt_stream_read(NULL, &byte, 1, &len), "stream is NULL");
    REFUSED(bt_prefetch_new(reader, NULL, 1, 0, &prefetch), "requests is NULL");
    REFUSED(bt_prefetch_next(NULL, 0, &batch), "prefetch is NULL");
    REFUSED(bt_placement_new(1, NULL), "out is NULL");
    REFUSED(bt_placement_assign(NULL, key, 0), "placement is NULL");
    REFUSED(bt_placement_owner(NULL, key, &(uint32_t){0}), "placement is NULL");
    REFUSED(bt_placement_clear(NULL), "placement is NULL");
    REFUSED(bt_transport_info(reader, NULL), "out is NULL");
    REFUSED(bt_transport_stats(NULL, &(bt_stats){0}), "transport is NULL");
    REFUSED(bt_peer_stats(reader, 0, NULL), "out is NULL");
    REFUSED(bt_publish(owner, NULL), "publication is NULL");
    REFUSED(bt_buffer_concat(owner, NULL, 1, &buffer), "segments is NULL");
    REFUSED(bt_keys(NULL, &(bt_key_list *){0}), "transport is NULL");
    REFUSED(bt_barrier(NULL, &future), "transport is NULL");
    REFUSED(bt_fetch_into_many(reader, request, NULL, 0, NULL, NULL, &future), "release is NULL");
    REFUSED(bt_future_wait_any(NULL, 1, 0, &len), "futures is NULL");
    REFUSED(bt_future_wait_any(NULL, 0, 0, NULL), "index is NULL");
    REFUSED(bt_refuse(NULL), "message is NULL");
    CHECK(!bt_batch_data(NULL) && !bt_batch_len(NULL) && !bt_batch_meta(NULL).size);
    CHECK(!bt_buffer_data(NULL) && !bt_buffer_len(NULL));
    CHECK(!bt_key_list_data(NULL) && !bt_key_list_len(NULL));

    // These take the handle even though they fail, which the leak checker confirms.
    OK(bt_buffer_new(owner, 1, &buffer));
    REFUSED(bt_publish_buffer(NULL, key, 0, buffer), "transport is NULL");
    OK(bt_fetch(reader, request, &future));
    REFUSED(bt_future_then(future, NULL, NULL), "done is NULL");

    bt_batch_free(NULL), bt_buffer_free(NULL), bt_writer_free(NULL), bt_future_free(NULL);
    bt_stream_free(NULL), bt_prefetch_free(NULL), bt_placement_free(NULL), bt_close(NULL);
}

static void invalid_arguments_are_named(void) {
    static const char name[256];
    bt_batch *batch, *part;
    bt_buffer *buffer;
    bt_future *future;
    REFUSED(bt_get(reader, &(bt_request){.options = 1 << 20}, &batch), "unknown options");
    REFUSED(bt_get(reader, &(bt_request){.min_version = 1}, &batch), "lack BT_MIN_VERSION");
    REFUSED(bt_get(reader, &(bt_request){.range = {0, 1}}, &batch), "lack BT_RANGE");
    const bt_request no_deadline = {.options = BT_DEADLINE, .deadline = NAN};
    REFUSED(bt_get(reader, &no_deadline, &batch), "deadline is not a number");
    REFUSED(bt_publish_copy(owner, bt_key_int(1), 0, name, SIZE_MAX), "length of data");
    REFUSED(bt_connect(reader, 2, "\xff nonsense"), "not an address");
    REFUSED(bt_set_log(6, NULL, NULL), "not a log level");
    FAILS(bt_publish_copy(owner, (bt_key){name, 256, 0}, 0, "", 0), BT_LIMIT, "255");
    CHECK(bt_buffer_new(owner, SIZE_MAX, &buffer) == BT_LIMIT);

    OK(bt_fetch(reader, &BIG_REQUEST, &future));
    REFUSED(bt_future_wait(future, NAN, &batch), "timeout is not a number");
    OK(bt_future_wait(future, INFINITY, &batch));
    CHECK(bt_batch_slice(batch, (bt_range){2, 1}, &part) == BT_OUT_OF_RANGE);
    bt_batch_free(batch);
    bt_future_free(future);
}

static void settings_apply_on_top_of_the_environment(void) {
    bt_transport *transport;
    bt_info info;
    setenv("BATCH_TRANSPORT_BACKEND", "host", 1);
    OK(bt_open(NULL, &transport));
    OK(bt_transport_info(transport, &info));
    CHECK(info.rank == 0 && info.ranks == 1 && !strcmp(info.backend, "host") && !*info.provider);
    bt_close(transport);
    OK(bt_open((const char *[]){"timeout=5s", "backend=local", NULL}, &transport));
    OK(bt_transport_info(transport, &info));
    CHECK(!strcmp(info.backend, "local"));
    bt_close(transport);

    REFUSED(bt_open((const char *[]){"chnk=1", NULL}, &transport), "unknown setting \"chnk\"");
    REFUSED(bt_open((const char *[]){"timeout=soon", NULL}, &transport), "timeout must be");
    REFUSED(bt_open((const char *[]){"tcp", NULL}, &transport), "name=value");
    REFUSED(bt_open_manual(NULL, 2, 2, &transport), "rank 2 is not in a job of 2");
    unsetenv("BATCH_TRANSPORT_BACKEND");
}

static void the_table_comes_before_the_hash(void) {
    bt_placement *placement;
    uint32_t rank;
    const uint32_t hashed = 0x06cc94573ff53c71 % 1000; // XXH3-64 of "weights"
    REFUSED(bt_placement_new(0, &placement), "at least one rank");
    OK(bt_placement_new(1000, &placement));
    REFUSED(bt_placement_assign(placement, bt_key_name("weights"), 1000), "not in a job");
    OK(bt_placement_assign(placement, bt_key_name("weights"), 2));
    CHECK(bt_placement_owner(placement, bt_key_name("weights"), &rank) == BT_OK && rank == 2);
    OK(bt_placement_clear(placement));
    CHECK(bt_placement_owner(placement, bt_key_name("weights"), &rank) == BT_OK && rank == hashed);
    bt_placement_free(placement);
}

static void count_openings(void *calls, int level, const char *message) {
    if (level == BT_LOG_INFO && strstr(message, "is open"))
        count(calls);
}

static void the_log_reaches_the_hook_up_to_its_level(void) {
    atomic_int openings = 0;
    for (int level = BT_LOG_INFO; level >= BT_LOG_WARN; level--) {
        bt_transport *transport;
        OK(bt_set_log(level, count_openings, &openings));
        OK(bt_open(NULL, &transport));
        bt_close(transport);
        CHECK(openings == 1);
    }
    OK(bt_set_log(BT_LOG_OFF, NULL, NULL));
}

// Two ranks that are threads.
typedef struct {
    uint32_t rank;
    const char *setting, *directory;
    bt_status expected;
} Member;

static pthread_barrier_t barrier;
static const void *offered[2];

static int all_gather(void *member, const void *mine, void *all, size_t len) {
    offered[((Member *)member)->rank] = mine;
    pthread_barrier_wait(&barrier);
    memcpy(all, offered[0], len);
    memcpy((char *)all + len, offered[1], len);
    pthread_barrier_wait(&barrier);
    return 0;
}

static void *take_part(void *context) {
    Member *me = context;
    const char *settings[] = {me->setting, NULL};
    bt_transport *transport;
    const bt_status status =
        me->directory ? bt_open_directory(settings, me->directory, me->rank, 2, &transport)
                      : bt_open_all_gather(settings, me->rank, 2, all_gather, me, &transport);
    CHECK(status == me->expected);
    if (status != BT_OK) {
        CHECK(strstr(bt_last_error(), "chnk"));
        return NULL;
    }
    const bt_request request = {.owner = 1 - me->rank, .options = BT_MIN_VERSION};
    bt_batch *batch;
    OK(bt_publish_copy(transport, request.key, 0, "\0\1\2", 2 + me->rank));
    OK(bt_get(transport, &request, &batch));
    CHECK(has_pattern(batch, 0, 2 + request.owner));
    CHECK(stats_of(transport).total.fabric_bytes == 2 + request.owner);
    OK(bt_shutdown(transport));
    bt_close(transport);
    return NULL;
}

static void run_job(Member first, Member second) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, take_part, &second) == 0);
    take_part(&first);
    CHECK(pthread_join(thread, NULL) == 0);
}

static void ranks_meet_by_all_gather_and_by_directory(void) {
    const char *setting = provider_setting();
    char directory[] = "meeting-XXXXXX";
    run_job((Member){0, setting, NULL, BT_OK}, (Member){1, setting, NULL, BT_OK});
    CHECK(mkdtemp(directory));
    run_job((Member){0, setting, directory, BT_OK}, (Member){1, setting, directory, BT_OK});
    CHECK(rmdir(directory) == 0);
}

static void one_ranks_bad_setting_fails_every_rank(void) {
    run_job((Member){0, NULL, NULL, BT_BOOTSTRAP}, (Member){1, "chnk=1", NULL, BT_INVALID_INPUT});
}

static void *open_as_rank_0_of_two(void *directory) {
    const char *settings[] = {"job=mine", "bootstrap_timeout=60", NULL};
    bt_transport *transport;
    FAILS(bt_open_directory(settings, directory, 0, 2, &transport), BT_BOOTSTRAP, "chnk");
    return NULL;
}

static void a_name_in_the_settings_chooses_the_job(void) {
    char directory[] = "meeting-XXXXXX";
    const char *stranger[] = {"job=other", "bootstrap_timeout=0.3", NULL};
    const char *member[] = {"chnk=1", "job=mine", NULL}, *unnamed[] = {"job=", NULL};
    bt_transport *transport;
    pthread_t thread;
    CHECK(mkdtemp(directory));
    CHECK(pthread_create(&thread, NULL, open_as_rank_0_of_two, directory) == 0);
    FAILS(bt_open_directory(stranger, directory, 1, 2, &transport), BT_BOOTSTRAP, "did not join");
    REFUSED(bt_open_directory(unnamed, directory, 1, 2, &transport), "name is empty");
    REFUSED(bt_open_directory(member, directory, 1, 2, &transport), "chnk");
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(rmdir(directory) == 0);
}

static int only_return(void *code, const void *mine, void *all, size_t len) {
    (void)mine, (void)all, (void)len;
    return *(int *)code;
}

static void a_broken_all_gather_is_an_error(void) {
    bt_transport *transport;
    FAILS(bt_open_all_gather(NULL, 0, 2, only_return, &(int){7}, &transport), BT_BOOTSTRAP,
          "returned 7");
    FAILS(bt_open_all_gather(NULL, 0, 2, only_return, &(int){0}, &transport), BT_BOOTSTRAP,
          "did not put");
}

int main(void) {
    CHECK(pthread_barrier_init(&barrier, NULL, 2) == 0);
    RUN_PAIR(null_is_an_error_everywhere);
    RUN_PAIR(invalid_arguments_are_named);
    RUN(settings_apply_on_top_of_the_environment);
    RUN(the_table_comes_before_the_hash);
    RUN(the_log_reaches_the_hook_up_to_its_level);
    RUN(ranks_meet_by_all_gather_and_by_directory);
    RUN(one_ranks_bad_setting_fails_every_rank);
    RUN(a_name_in_the_settings_chooses_the_job);
    RUN(a_broken_all_gather_is_an_error);
    return 0;
}
