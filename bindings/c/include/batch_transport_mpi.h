// Opens a transport over an MPI communicator. This is compiled with the program's own MPI: the
// library itself links none.
#ifndef BATCH_TRANSPORT_MPI_H
#define BATCH_TRANSPORT_MPI_H

#include <mpi.h>

#include "batch_transport.h"

// A bt_all_gather_fn whose context points to an MPI_Comm.
static inline int bt_mpi_all_gather(void *comm, const void *mine, void *all, size_t len) {
    return MPI_Allgather(mine, (int)len, MPI_BYTE, all, (int)len, MPI_BYTE, *(MPI_Comm *)comm);
}

// Like bt_open, collectively over the intracommunicator `comm`, whose ranks become the
// transport's. MPI is used only during this call and on this thread, so any thread level will do.
static inline bt_status bt_open_mpi(const char *const *settings, MPI_Comm comm,
                                    bt_transport **out) {
    int started = 0, finished = 0, is_inter = 0, rank = 0, ranks = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&finished);
    if (!started || finished || comm == MPI_COMM_NULL ||
        MPI_Comm_test_inter(comm, &is_inter) != MPI_SUCCESS || is_inter) {
        if (out)
            *out = NULL;
        return bt_refuse("opening needs an intracommunicator, between MPI_Init and MPI_Finalize");
    }
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    return bt_open_all_gather(settings, (uint32_t)rank, (uint32_t)ranks, bt_mpi_all_gather, &comm,
                              out);
}

#endif
