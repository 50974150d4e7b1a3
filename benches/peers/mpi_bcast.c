/* MPI_Bcast from rank 0, timed until the last rank has the batch. The ranks must share a clock.
 *
 *   mpirun -n N mpi_bcast sizes=134217728 [iters=N]
 */
#define _GNU_SOURCE
#include <stdlib.h>

#include "mpi_common.h"

static void measure(const struct options *options, int rank, size_t size) {
    struct samples samples = plan_samples(options, size);
    uint64_t *batch = allocate_zeroed(size, true);
    /* This makes the connections, and opens their windows. */
    MPI_Bcast(batch, size / 16, MPI_BYTE, 0, MPI_COMM_WORLD);
    for (uint64_t seed = 1; samples.count < samples.wanted; seed++) {
        if (rank == 0)
            fill(batch, size, seed);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now();
        MPI_Bcast(batch, size, MPI_BYTE, 0, MPI_COMM_WORLD);
        double mine[] = {rank == 0 ? -start : -1e300, now()}, latest[2];
        MPI_Allreduce(mine, latest, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        verify(batch, size, seed);
        samples.seconds[samples.count++] = latest[1] + latest[0];
    }
    if (rank == 0)
        report(&samples, size, "\"verified\":true");
}

int main(int argc, char **argv) {
    struct options options = read_options(argc, argv);
    finish_options();
    int rank, ranks;
    start_mpi(false, &rank, &ranks);
    for (size_t i = 0; i < options.size_count; i++)
        measure(&options, rank, options.sizes[i]);
    return MPI_Finalize();
}
