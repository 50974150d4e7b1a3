// Callbacks at the end of a transport, and forks while other threads are in the library.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

static const bt_request NEVER = {.key = {.number = 2}, .options = BT_MIN_VERSION};

static void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
}

static bt_transport *closing;

static void use_transport_then_count(void *calls, bt_status status, bt_batch *batch) {
    bt_stream *stream;
    pause_briefly();
    CHECK(status == BT_CLOSING && !batch);
    OK(bt_stream_new(closing, &BIG_REQUEST, 0, &stream));
    CHECK(bt_stream_next(stream, BT_FOREVER, &batch) == BT_CLOSING);
    bt_stream_free(stream);
    count(calls);
}

static void whichever_handle_goes_last_waits_for_the_callbacks(void) {
    for (int last = 0; last < 3; last++) {
        atomic_int calls = 0;
        bt_stream *stream;
        bt_prefetch *prefetch;
        bt_future *future;
        bt_batch *batch;
        open_pair();
        closing = reader;
        OK(bt_stream_new(reader, &BIG_REQUEST, 0, &stream));
        OK(bt_prefetch_new(reader, &BIG_REQUEST, 1, 1, &prefetch));
        OK(bt_fetch(reader, &NEVER, &future));
        OK(bt_future_then(future, use_transport_then_count, &calls));
        for (int step = 1; step <= 3; step++) {
            CHECK(calls == 0);
            switch ((last + step) % 3) {
            case 0:
                bt_close(reader);
                break;
            case 1:
                OK(bt_stream_next(stream, BT_FOREVER, &batch));
                CHECK(has_pattern(batch, 0, BIG));
                bt_stream_free(stream);
                break;
            default:
                bt_prefetch_free(prefetch);
            }
        }
        CHECK(calls == 1);
        bt_close(owner);
    }
}

static atomic_int has_closed;

static void close_or_free_stream(void *stream, bt_status status, bt_batch *batch) {
    CHECK(status == BT_OK && has_pattern(batch, 0, 0));
    if (stream)
        bt_stream_free(stream);
    else
        bt_close(closing);
    has_closed = 1;
}

static void use_transport_after_another_callback_closes(void *address, bt_status status,
                                                        bt_batch *batch) {
    CHECK(status == BT_OK && has_pattern(batch, 0, BIG));
    OK(bt_publish_copy(owner, NEVER.key, 0, "", 0));
    EVENTUALLY(has_closed);
    // The address is part of the handle, and the sanitizer sees this read of it.
    CHECK(strlen(address) > 0);
    CHECK(bt_get(closing, &BIG_REQUEST, &batch) == BT_CLOSING);
}

static void a_callback_that_closes_leaves_the_handle_to_the_other_callbacks(void) {
    for (int by_stream = 0; by_stream < 2; by_stream++) {
        bt_stream *stream = NULL;
        bt_future *ended, *later;
        const char *address;
        open_pair();
        closing = reader, has_closed = 0;
        OK(bt_address(reader, &address));
        OK(bt_fetch(reader, &BIG_REQUEST, &ended));
        OK(bt_future_wait(ended, BT_FOREVER, NULL));
        OK(bt_fetch(reader, &NEVER, &later));
        if (by_stream) {
            OK(bt_stream_new(reader, &BIG_REQUEST, 0, &stream));
            bt_close(reader);
        }
        OK(bt_future_then(later, close_or_free_stream, stream));
        // This one runs on this thread, and the other on a helper.
        OK(bt_future_then(ended, use_transport_after_another_callback_closes, (void *)address));
        bt_close(owner);
    }
    // The leak checker must not find the handle through these.
    closing = reader = NULL;
}

static atomic_int has_begun;

static void pause_then_count(void *calls) {
    has_begun = 1;
    pause_briefly();
    count(calls);
}

static void closing_waits_for_a_release_on_a_helper_thread(void) {
    static char bytes[BIG];
    atomic_int calls = 0;
    bt_stream *stream;
    uint64_t len;
    open_pair();
    OK(bt_publish_memory(owner, BIG_REQUEST.key, 6, bytes, BIG, pause_then_count, &calls));
    OK(bt_stream_new(reader, &BIG_REQUEST, 0, &stream));
    OK(bt_stream_len(stream, &len));
    OK(bt_remove(owner, BIG_REQUEST.key, NULL));
    bt_stream_free(stream);
    EVENTUALLY(has_begun);
    bt_close(owner);
    CHECK(calls == 1);
    bt_close(reader);
}

// Runs `check` in a child, which a deadlock would keep until the alarm.
static void in_a_child(void (*check)(void)) {
    int status = -1;
    const pid_t child = fork();
    if (child == 0) {
        alarm(30);
        check();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static bt_future *inherited_future;
static bt_stream *inherited_stream;
static bt_prefetch *inherited_prefetch;

static void note_status(void *noted, bt_status status, bt_batch *batch) {
    *(bt_status *)noted = status;
    bt_batch_free(batch);
}

static void use_inherited_handles(void) {
    bt_status noted = BT_OK;
    bt_batch *batch;
    OK(bt_future_wait_any(&inherited_future, 1, BT_FOREVER, &(size_t){0}));
    OK(bt_future_then(inherited_future, note_status, &noted));
    CHECK(noted == BT_INVALID_INPUT);
    FAILS(bt_stream_next(inherited_stream, BT_FOREVER, &batch), BT_INVALID_INPUT, "parent");
    FAILS(bt_prefetch_next(inherited_prefetch, BT_FOREVER, &batch), BT_INVALID_INPUT, "parent");
    bt_close(reader);
    bt_stream_free(inherited_stream);
    bt_prefetch_free(inherited_prefetch);
}

static void a_child_gets_errors_from_inherited_handles_and_can_free_them(void) {
    bt_status noted = BT_OK;
    OK(bt_fetch(reader, &NEVER, &inherited_future));
    OK(bt_future_then(inherited_future, note_status, &noted));
    OK(bt_fetch(reader, &NEVER, &inherited_future));
    OK(bt_stream_new(reader, &NEVER, 0, &inherited_stream));
    OK(bt_prefetch_new(reader, &NEVER, 1, 1, &inherited_prefetch));
    in_a_child(use_inherited_handles);
    bt_future_free(inherited_future);
    bt_stream_free(inherited_stream);
    bt_prefetch_free(inherited_prefetch);
    OK(bt_shutdown(reader));
    CHECK(noted == BT_CLOSING);
}

static atomic_int is_busy, may_finish;
static bt_placement *placement;

static void *assign_until_told(void *unused) {
    for (; !may_finish; is_busy = 1)
        OK(bt_placement_assign(placement, bt_key_int(1), 3));
    return unused;
}

static void use_placement(void) {
    uint32_t rank;
    CHECK(bt_placement_owner(placement, bt_key_int(1), &rank) == BT_OK && rank == 3);
    OK(bt_placement_clear(placement));
}

static void a_child_can_use_a_placement_that_another_thread_was_changing(void) {
    pthread_t thread;
    is_busy = may_finish = 0;
    OK(bt_placement_new(4, &placement));
    CHECK(pthread_create(&thread, NULL, assign_until_told, NULL) == 0);
    EVENTUALLY(is_busy);
    for (int round = 0; round < 50; round++)
        in_a_child(use_placement);
    may_finish = 1;
    pthread_join(thread, NULL);
    bt_placement_free(placement);
}

static void log_until_told(void *context, int level, const char *message) {
    (void)context, (void)level, (void)message;
    is_busy = 1;
    EVENTUALLY(may_finish);
}

static void count_line(void *lines, int level, const char *message) {
    (void)level, (void)message;
    count(lines);
}

// Opening logs what it has chosen.
static void *open_and_close(void *unused) {
    bt_transport *transport;
    OK(bt_open_manual((const char *[]){"backend=local", NULL}, 0, 0, &transport));
    bt_close(transport);
    return unused;
}

static void use_log(void) {
    static atomic_int lines;
    OK(bt_set_log(BT_LOG_INFO, count_line, &lines));
    open_and_close(NULL);
    CHECK(lines > 0);
}

static void a_child_can_log_though_another_thread_was_logging(void) {
    pthread_t thread;
    is_busy = may_finish = 0;
    OK(bt_set_log(BT_LOG_INFO, log_until_told, NULL));
    CHECK(pthread_create(&thread, NULL, open_and_close, NULL) == 0);
    EVENTUALLY(is_busy);
    in_a_child(use_log);
    may_finish = 1;
    pthread_join(thread, NULL);
    OK(bt_set_log(BT_LOG_OFF, NULL, NULL));
}

int main(void) {
    RUN(a_child_can_log_though_another_thread_was_logging);
    RUN(a_child_can_use_a_placement_that_another_thread_was_changing);
    RUN_PAIR(a_child_gets_errors_from_inherited_handles_and_can_free_them);
    RUN(whichever_handle_goes_last_waits_for_the_callbacks);
    RUN(a_callback_that_closes_leaves_the_handle_to_the_other_callbacks);
    RUN(closing_waits_for_a_release_on_a_helper_thread);
    return 0;
}
