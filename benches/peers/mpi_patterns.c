/* The incast, all-to-all and exchange patterns of `batch-transport bench`, with
 * madness::BatchTransport's protocol on plain MPI. All ranks must be on one host.
 *
 *   mpirun -n N mpi_patterns sizes=16777216 pattern=incast|all-to-all|exchange [iters=N] ...
 *
 *   buffer=reuse|fresh    warm buffers, or a new zeroed one for each fetch
 *   drive=inline|thread   the caller drives MPI, or sleeps while a communication thread does
 *   nap=MICROSECONDS      how long that thread sleeps after a poll that finished nothing
 *   work=N                exchange's computation per step, as `bench` reports it
 */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "mpi_common.h"

enum { MAX_RANKS = 64 };
enum pattern { INCAST, ALL_TO_ALL, EXCHANGE };

static struct options options;
static enum pattern pattern;
static bool fresh, threaded;
static size_t nap_us, work;
static int rank, ranks;

static uint64_t *own_batch;
static uint64_t generation;
static atomic_bool stopping;

/* A rank has at most one fetch in flight from each owner, so the owner's rank is its slot. */
static struct fetch {
    future pending;
    uint64_t *buffer;
    int chunks_left;
} fetches[MAX_RANKS];

/* Everything that `progress` waits for, in one array for MPI_Testsome. */
enum { TRIGGER, REPLY, FIRST_CHUNK };
static MPI_Request requests[FIRST_CHUNK + MAX_RANKS * MAX_CHUNKS];
static struct header headers[FIRST_CHUNK];

static void listen_for(int kind) {
    MPI_Irecv(&headers[kind], sizeof *headers, MPI_BYTE, MPI_ANY_SOURCE,
              kind == TRIGGER ? TRIGGER_TAG : REPLY_TAG, MPI_COMM_WORLD, &requests[kind]);
}

static void on_trigger(int requester) {
    MPI_Request sends[MAX_CHUNKS];
    int count = post_chunks(SEND, own_batch, headers[TRIGGER], requester, sends);
    /* The batch changes only after a barrier that follows every fetch of it. */
    for (int i = 0; i < count; i++)
        MPI_Request_free(&sends[i]);
    send_header(headers[TRIGGER], requester, REPLY_TAG);
    listen_for(TRIGGER);
}

static void on_reply(int owner) {
    struct fetch *fetch = &fetches[owner];
    if (!fetch->buffer)
        fetch->buffer = allocate_zeroed(headers[REPLY].size, false);
    fetch->chunks_left = post_chunks(RECEIVE, fetch->buffer, headers[REPLY], owner,
                                     &requests[FIRST_CHUNK + owner * MAX_CHUNKS]);
    listen_for(REPLY);
}

/* Handles what has finished, and says whether anything had. */
static bool progress(void) {
    static int finished[FIRST_CHUNK + MAX_RANKS * MAX_CHUNKS];
    static MPI_Status statuses[FIRST_CHUNK + MAX_RANKS * MAX_CHUNKS];
    int count;
    MPI_Testsome(FIRST_CHUNK + ranks * MAX_CHUNKS, requests, &count, finished, statuses);
    for (int i = 0; i < count; i++) {
        int peer = statuses[i].MPI_SOURCE;
        if (finished[i] == TRIGGER)
            on_trigger(peer);
        else if (finished[i] == REPLY)
            on_reply(peer);
        else if (--fetches[peer].chunks_left == 0)
            resolve(&fetches[peer].pending);
    }
    return count > 0;
}

static void *communicate(void *unused) {
    while (!stopping)
        if (!progress() && nap_us)
            usleep(nap_us);
    return unused;
}

static void request(int owner, size_t size) {
    fetches[owner].pending = 1;
    send_header((struct header){owner, size}, owner, TRIGGER_TAG);
}

static void wait_for(int owner) {
    while (!threaded && fetches[owner].pending)
        progress();
    sleep_on(&fetches[owner].pending);
}

/* Every generation of every rank has contents of its own, which spoils the last one's buffers. */
static uint64_t seed_of(int owner) {
    return generation * ranks + owner;
}

static void release(int owner) {
    free(fetches[owner].buffer);
    fetches[owner].buffer = NULL;
}

static void consume(int owner, size_t size) {
    verify(fetches[owner].buffer, size, seed_of(owner));
    if (fresh)
        release(owner);
}

/* Goes on serving while it waits. */
static void barrier(void) {
    MPI_Request arrival;
    MPI_Ibarrier(MPI_COMM_WORLD, &arrival);
    for (int done = 0; !done; MPI_Test(&arrival, &done, MPI_STATUS_IGNORE)) {
        if (threaded)
            usleep(100);
        else
            progress();
    }
}

static int owner_count(void) {
    return pattern == INCAST ? rank != 0 : ranks - 1;
}

static int nth_owner(int n) {
    return pattern == INCAST ? 0 : (rank + 1 + n) % ranks;
}

static void fetch_all(size_t size) {
    for (int n = 0; n < owner_count(); n++)
        request(nth_owner(n), size);
    for (int n = 0; n < owner_count(); n++) {
        wait_for(nth_owner(n));
        if (options.read)
            read_every_byte(fetches[nth_owner(n)].buffer, size);
    }
}

/* The same dependent chain as in `bench`. */
static void compute(void) {
    uint64_t state = 1;
    for (size_t i = 0; i < work; i++) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
    }
    __asm__ volatile("" : : "r"(state));
}

/* Returns the share of the time after the first batch that was spent blocked. */
static double exchange(size_t size) {
    request(nth_owner(0), size);
    wait_for(nth_owner(0));
    double first = now(), blocked = 0;
    for (int n = 0; n < owner_count(); n++) {
        double asked = now();
        wait_for(nth_owner(n));
        blocked += now() - asked;
        if (n + 1 < owner_count())
            request(nth_owner(n + 1), size);
        compute();
        consume(nth_owner(n), size);
    }
    return blocked / (now() - first);
}

static double over_ranks(double mine, MPI_Op operation) {
    MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, operation, MPI_COMM_WORLD);
    return mine;
}

/* Seconds run from the first request of any rank. */
struct sample {
    double slowest, fastest, blocked_share;
};

static struct sample take_sample(size_t size) {
    generation++;
    if (own_batch)
        fill(own_batch, size, seed_of(rank));
    barrier();

    double start = now(), blocked_share = 0;
    if (pattern == EXCHANGE)
        blocked_share = exchange(size);
    else
        fetch_all(size);
    double end = now();
    barrier();

    for (int n = 0; pattern != EXCHANGE && n < owner_count(); n++)
        consume(nth_owner(n), size);
    bool reader = owner_count() > 0;
    double first = over_ranks(reader ? start : INFINITY, MPI_MIN);
    double slowest = over_ranks(reader ? end : -INFINITY, MPI_MAX) - first;
    double fastest = over_ranks(reader ? end : INFINITY, MPI_MIN) - first;
    return (struct sample){slowest, fastest, over_ranks(blocked_share, MPI_MAX)};
}

static void measure(size_t size) {
    size_t fetch_count = (ranks - 1) * (pattern == INCAST ? 1 : ranks);
    struct samples samples = plan_samples(&options, size * fetch_count);
    double *fastest = allocate(samples.wanted * sizeof *fastest, false);
    double *blocked = allocate(samples.wanted * sizeof *blocked, false);
    own_batch = pattern != INCAST || rank == 0 ? allocate(size, false) : NULL;

    while (samples.count < samples.wanted) {
        bool warm = over_ranks(is_warm(&samples), MPI_MIN);
        struct sample sample = take_sample(size);
        if (warm) {
            fastest[samples.count] = sample.fastest;
            blocked[samples.count] = sample.blocked_share;
            samples.seconds[samples.count++] = sample.slowest;
        }
    }

    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    double peak = over_ranks(usage.ru_maxrss * 1024.0, MPI_MAX);
    if (rank == 0)
        report(&samples, size,
               "\"ranks\":%d,\"fastest_us\":%.3f,\"blocked_share\":%.5f,\"peak_rss_bytes\":%.0f",
               ranks, percentile(fastest, samples.count, 50) * 1e6,
               percentile(blocked, samples.count, 50), peak);
    for (int owner = 0; owner < ranks; owner++)
        release(owner);
    free(own_batch);
    free(blocked);
    free(fastest);
}

static enum pattern pattern_option(void) {
    const char *names[] = {
        [INCAST] = "incast", [ALL_TO_ALL] = "all-to-all", [EXCHANGE] = "exchange"};
    const char *name = text_option("pattern", "");
    for (enum pattern known = INCAST; known <= EXCHANGE; known++)
        if (!strcmp(name, names[known]))
            return known;
    fail("pattern must be incast, all-to-all or exchange");
}

int main(int argc, char **argv) {
    options = read_options(argc, argv);
    pattern = pattern_option();
    fresh = choice_option("buffer", "reuse", "fresh");
    threaded = choice_option("drive", "inline", "thread");
    nap_us = number_option("nap", 0);
    work = number_option("work", 0);
    finish_options();

    start_mpi(threaded, &rank, &ranks);
    REQUIRE(ranks >= 2 && ranks <= MAX_RANKS && options.window == 1);
    for (size_t i = 0; i < sizeof requests / sizeof *requests; i++)
        requests[i] = MPI_REQUEST_NULL;
    listen_for(TRIGGER);
    listen_for(REPLY);
    pthread_t thread;
    if (threaded)
        REQUIRE(!pthread_create(&thread, NULL, communicate, NULL));

    for (size_t i = 0; i < options.size_count; i++)
        measure(options.sizes[i]);

    stopping = true;
    if (threaded)
        pthread_join(thread, NULL);
    for (int kind = TRIGGER; kind <= REPLY; kind++) {
        MPI_Cancel(&requests[kind]);
        MPI_Wait(&requests[kind], MPI_STATUS_IGNORE);
    }
    return MPI_Finalize();
}
