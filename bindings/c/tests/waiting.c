// Barriers, and waiting for any of several futures.
#include <pthread.h>

#include "pair.h"

// AddressSanitizer's, which counts the library's allocations too.
size_t __sanitizer_get_current_allocated_bytes(void);

enum { RANKS = 3 };
static bt_transport *job[RANKS];

static void open_job(void) {
    const char *settings[] = {provider_setting(), "timeout=2s", NULL}, *address;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        OK(bt_open_manual(settings, rank, RANKS, &job[rank]));
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        OK(bt_address(job[rank], &address));
        for (uint32_t other = 0; other < RANKS; other++)
            if (other != rank)
                OK(bt_connect(job[other], rank, address));
    }
}

static void close_job(void) {
    for (int rank = 0; rank < RANKS; rank++)
        bt_close(job[rank]);
}

typedef struct {
    atomic_int calls;
    bt_status status;
    int64_t peer;
} Outcome;

static void note(void *context, bt_status status, bt_batch *batch) {
    Outcome *outcome = context;
    outcome->status = status, outcome->peer = bt_last_error_peer();
    bt_batch_free(batch);
    outcome->calls++;
}

static void a_barrier_ends_when_the_last_rank_enters_and_then_names_a_lost_one(void) {
    Outcome met = {0}, failed = {0};
    bt_future *waited, *given, *freed;
    bool ready;
    open_job();
    OK(bt_barrier(job[0], &waited));
    OK(bt_barrier(job[1], &given));
    OK(bt_future_then(given, note, &met));
    CHECK(bt_future_wait(waited, 0.05, NULL) == BT_PENDING && met.calls == 0);
    CHECK(bt_future_test(waited, &ready) == BT_OK && !ready);
    OK(bt_barrier(job[2], &freed));
    bt_future_free(freed);
    OK(bt_future_wait(waited, BT_FOREVER, NULL));
    bt_future_free(waited);
    EVENTUALLY(met.calls);
    CHECK(met.status == BT_OK);

    OK(bt_barrier(job[0], &waited));
    OK(bt_barrier(job[1], &given));
    OK(bt_future_then(given, note, &failed));
    bt_close(job[2]);
    job[2] = NULL;
    CHECK(bt_future_wait(waited, BT_FOREVER, NULL) < 0 && bt_last_error_peer() == 2);
    CHECK(strstr(bt_last_error(), "rank 2"));
    bt_future_free(waited);
    EVENTUALLY(failed.calls);
    CHECK(failed.status < 0 && failed.peer == 2);
    close_job();
}

static bt_request once_published(uint64_t key) {
    return (bt_request){.key = bt_key_int(key), .options = BT_MIN_VERSION};
}

// Ends the future with this index, once the main thread has had time to fall asleep.
static void *end_later(void *index) {
    nanosleep(&(struct timespec){.tv_nsec = 30000000}, NULL);
    if (*(size_t *)index < 3)
        OK(bt_publish_copy(job[0], bt_key_int(*(size_t *)index), 0, "\0\1\2\3", 4));
    else
        for (int rank = 0; rank < RANKS; rank += 2) {
            bt_future *entered;
            OK(bt_barrier(job[rank], &entered));
            bt_future_free(entered);
        }
    return NULL;
}

static void wait_any_wakes_for_each_kind_of_future(void) {
    static atomic_int released;
    static char one[4], many[4];
    const bt_request requests[] = {once_published(0), once_published(1), once_published(2)};
    const bt_segment halves[] = {{many, 2}, {many + 2, 2}};
    bt_future *futures[4];
    size_t order[] = {2, 3, 0, 1}, index;
    open_job();
    OK(bt_fetch(job[2], &requests[0], &futures[0]));
    OK(bt_fetch_into(job[1], &requests[1], one, 4, count, &released, &futures[1]));
    OK(bt_fetch_into_many(job[1], &requests[2], halves, 2, count, &released, &futures[2]));
    OK(bt_barrier(job[1], &futures[3]));
    for (int step = 0; step < 4; step++) {
        pthread_t thread;
        CHECK(bt_future_wait_any(futures, 4, 0, &index) == BT_PENDING && index == 4);
        CHECK(bt_future_wait_any(futures, 4, 0.001, &index) == BT_PENDING);
        CHECK(pthread_create(&thread, NULL, end_later, &order[step]) == 0);
        CHECK(bt_future_wait_any(futures, 4, BT_FOREVER, &index) == BT_OK && index == order[step]);
        OK(bt_future_wait(futures[index], 0, NULL));
        bt_future_free(futures[index]);
        futures[index] = NULL;
        pthread_join(thread, NULL);
    }
    CHECK(is_pattern(one, 0, 4) && is_pattern(many, 0, 4) && released == 2);
    CHECK(bt_future_wait_any(futures, 4, BT_FOREVER, &index) == BT_END && index == 4);
    CHECK(bt_future_wait_any(NULL, 0, BT_FOREVER, &index) == BT_END);

    OK(bt_fetch(job[1], &(bt_request){.key = bt_key_int(9)}, &futures[1]));
    futures[2] = futures[1];
    CHECK(bt_future_wait_any(futures, 4, BT_FOREVER, &index) == BT_OK && index == 1);
    CHECK(bt_future_wait(futures[1], 0, NULL) == BT_NOT_FOUND);
    bt_future_free(futures[1]);
    close_job();
}

static double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void wait_any_sleeps_and_does_not_grow(void) {
    enum { COUNT = 1000 };
    static bt_future *futures[COUNT];
    const bt_request never = once_published(9);
    size_t index;
    for (int at = 0; at < COUNT; at++)
        OK(bt_fetch(reader, &never, &futures[at]));
    const double began = seconds_on(CLOCK_MONOTONIC), used = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    CHECK(bt_future_wait_any(futures, COUNT, 0.5, &index) == BT_PENDING);
    CHECK(seconds_on(CLOCK_MONOTONIC) - began >= 0.5);
    CHECK(seconds_on(CLOCK_THREAD_CPUTIME_ID) - used < 0.05);

    // A waker for each call would take more than 16 MB.
    const size_t before = __sanitizer_get_current_allocated_bytes();
    for (int call = 0; call < 1000; call++)
        CHECK(bt_future_wait_any(futures, COUNT, 1e-6, &index) == BT_PENDING);
    CHECK(__sanitizer_get_current_allocated_bytes() < before + (4 << 20));

    Outcome outcome = {0};
    OK(bt_future_then(futures[0], note, &outcome));
    futures[0] = NULL;
    OK(bt_shutdown(reader));
    CHECK(outcome.calls == 1 && outcome.status == BT_CLOSING);
    CHECK(bt_future_wait_any(futures, COUNT, BT_FOREVER, &index) == BT_OK && index == 1);
    for (int at = 0; at < COUNT; at++)
        bt_future_free(futures[at]);
}

int main(void) {
    RUN(a_barrier_ends_when_the_last_rank_enters_and_then_names_a_lost_one);
    RUN(wait_any_wakes_for_each_kind_of_future);
    RUN_PAIR(wait_any_sleeps_and_does_not_grow);
    return 0;
}
