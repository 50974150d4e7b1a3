/* madness::BatchTransport's protocol on plain MPI: rank 0 owns a batch, and rank 1 fetches it.
 *
 *   mpirun -n 2 mpi_pair sizes=64,4096 [iters=N] [window=N] [read=yes] ...
 *
 *   buffer=reuse|fresh    one warm buffer, or a new zeroed one for each fetch
 *   drive=inline|thread   the caller drives MPI, or sleeps while a communication thread does
 *   pages=small|huge      the pages of the batch and the buffers
 *
 * "Best MPI" is the defaults, and "MADNESS-style MPI" is buffer=fresh drive=thread. That is kinder
 * than MADNESS itself, which also serializes each message and finishes a fetch in a task.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "mpi_common.h"

enum { OWNER, REQUESTER };

static struct options options;
static bool fresh, threaded, huge_pages;
static uint64_t *buffers[MAX_WINDOW];
static future pending;
static atomic_bool stopping;

static struct header receive_header(int peer, int tag) {
    struct header header;
    MPI_Recv(&header, sizeof header, MPI_BYTE, peer, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return header;
}

/* Answers triggers until an empty one. The blocking receive moves the earlier sends along. */
static void serve(void) {
    static MPI_Request sends[MAX_WINDOW][MAX_CHUNKS];
    static int send_counts[MAX_WINDOW];
    uint64_t *batch = allocate(options.largest, huge_pages);
    fill(batch, options.largest, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    for (struct header trigger; (trigger = receive_header(REQUESTER, TRIGGER_TAG)).size;) {
        size_t slot = trigger.slot;
        MPI_Waitall(send_counts[slot], sends[slot], MPI_STATUSES_IGNORE);
        send_counts[slot] = post_chunks(SEND, batch, trigger, REQUESTER, sends[slot]);
        send_header(trigger, REQUESTER, REPLY_TAG);
    }
    for (size_t slot = 0; slot < options.window; slot++)
        MPI_Waitall(send_counts[slot], sends[slot], MPI_STATUSES_IGNORE);
    free(batch);
}

static void receive_window(void) {
    MPI_Request receives[MAX_WINDOW * MAX_CHUNKS];
    int count = 0;
    for (size_t i = 0; i < options.window; i++) {
        struct header reply = receive_header(OWNER, REPLY_TAG);
        if (fresh)
            buffers[reply.slot] = allocate_zeroed(reply.size, huge_pages);
        count += post_chunks(RECEIVE, buffers[reply.slot], reply, OWNER, receives + count);
    }
    MPI_Waitall(count, receives, MPI_STATUSES_IGNORE);
}

static void *communicate(void *unused) {
    while (!stopping) {
        if (pending) {
            receive_window();
            resolve(&pending);
        } else {
            sched_yield(); /* the caller shares this core */
        }
    }
    return unused;
}

static double take_sample(size_t size) {
    double start = now();
    for (size_t slot = 0; slot < options.window; slot++)
        send_header((struct header){slot, size}, OWNER, TRIGGER_TAG);
    if (threaded) {
        pending = 1;
        sleep_on(&pending);
    } else {
        receive_window();
    }
    for (size_t slot = 0; options.read && slot < options.window; slot++)
        read_every_byte(buffers[slot], size);
    double seconds = now() - start;

    for (size_t slot = 0; slot < options.window; slot++) {
        verify(buffers[slot], size, 0);
        spoil(buffers[slot], size);
        if (fresh)
            free(buffers[slot]);
    }
    return seconds;
}

static void measure(size_t size) {
    for (size_t slot = 0; !fresh && slot < options.window; slot++)
        buffers[slot] = allocate_zeroed(size, huge_pages);
    struct samples samples = plan_samples(&options, size * options.window);
    while (!is_warm(&samples))
        take_sample(size);
    while (samples.count < samples.wanted)
        samples.seconds[samples.count++] = take_sample(size);
    report(&samples, size, "\"window\":%zu", options.window);
    for (size_t slot = 0; !fresh && slot < options.window; slot++)
        free(buffers[slot]);
}

static void request(void) {
    pthread_t thread;
    MPI_Barrier(MPI_COMM_WORLD);
    if (threaded)
        REQUIRE(!pthread_create(&thread, NULL, communicate, NULL));
    for (size_t i = 0; i < options.size_count; i++)
        measure(options.sizes[i]);
    stopping = true;
    if (threaded)
        pthread_join(thread, NULL);
    send_header((struct header){0}, OWNER, TRIGGER_TAG);
}

int main(int argc, char **argv) {
    options = read_options(argc, argv);
    fresh = choice_option("buffer", "reuse", "fresh");
    threaded = choice_option("drive", "inline", "thread");
    huge_pages = choice_option("pages", "small", "huge");
    finish_options();

    int rank, ranks;
    start_mpi(threaded, &rank, &ranks);
    REQUIRE(ranks == 2);
    if (rank == OWNER)
        serve();
    else
        request();
    return MPI_Finalize();
}
