/* What the MPI peers share: madness::BatchTransport's messages, and its future. */
#pragma once

#include <linux/futex.h>
#include <mpi.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common.h"

#define CHUNK ((size_t)1 << 30)
enum { MAX_CHUNKS = 8 };
enum { TRIGGER_TAG = 1, REPLY_TAG, FIRST_DATA_TAG };

/* The body of a trigger and of its reply. A trigger's size stands for its key: the owner serves
 * that much of one batch. */
struct header {
    uint64_t slot, size;
};

enum direction { SEND, RECEIVE };

/* Posts one message for each chunk of a batch, and returns how many. */
static inline int post_chunks(enum direction direction, void *batch, struct header header, int peer,
                              MPI_Request *requests) {
    REQUIRE(header.size <= MAX_CHUNKS * CHUNK);
    int count = 0, tag = FIRST_DATA_TAG + header.slot;
    for (size_t offset = 0; offset < header.size; offset += CHUNK) {
        char *chunk = (char *)batch + offset;
        int len = header.size - offset < CHUNK ? header.size - offset : CHUNK;
        if (direction == SEND)
            MPI_Isend(chunk, len, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests[count++]);
        else
            MPI_Irecv(chunk, len, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests[count++]);
    }
    return count;
}

static inline void send_header(struct header header, int peer, int tag) {
    MPI_Send(&header, sizeof header, MPI_BYTE, peer, tag, MPI_COMM_WORLD);
}

/* Nonzero until the communication thread resolves it. */
typedef atomic_int future;

static inline void resolve(future *pending) {
    *pending = 0;
    syscall(SYS_futex, pending, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static inline void sleep_on(future *pending) {
    while (*pending)
        syscall(SYS_futex, pending, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
}

/* Asks for thread support only where it is needed, since it slows every call. */
static inline void start_mpi(bool threaded, int *rank, int *ranks) {
    int wanted = threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(NULL, NULL, wanted, &provided);
    REQUIRE(provided >= wanted);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
}
