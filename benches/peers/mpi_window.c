/* MPI's own way to share pages on one host: rank 0 fills a new MPI_Win_allocate_shared window for
 * each sample, and rank 1 reads every byte of it.
 *
 *   mpirun -n 2 mpi_window sizes=1073741824 [iters=N]
 *
 * A window is made collectively and stays writable, so it is not a fetch by key. It shows what
 * shared pages can give.
 */
#define _GNU_SOURCE
#include <stdlib.h>

#include "mpi_common.h"

enum { OWNER, READER };

/* As the reader sees it. */
struct sample {
    double read, publish_and_read;
};

static struct sample take_sample(int rank, size_t size) {
    static uint64_t generation;
    uint64_t *batch;
    MPI_Win window;
    generation++;

    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    MPI_Win_allocate_shared(rank == OWNER ? size : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &batch,
                            &window);
    if (rank == OWNER)
        fill(batch, size, generation);
    MPI_Win_fence(0, window);

    double published = now();
    struct sample sample = {0};
    if (rank == READER) {
        MPI_Aint len;
        int unit;
        MPI_Win_shared_query(window, OWNER, &len, &unit, &batch);
        read_every_byte(batch, size);
        double end = now();
        sample = (struct sample){end - published, end - start};
        verify(batch, size, generation);
    }
    MPI_Win_free(&window);
    return sample;
}

static void measure(const struct options *options, int rank, size_t size) {
    struct samples samples = plan_samples(options, size);
    double *totals = allocate(samples.wanted * sizeof *totals, false);
    while (samples.count < samples.wanted) {
        bool warm = is_warm(&samples);
        MPI_Bcast(&warm, 1, MPI_C_BOOL, READER, MPI_COMM_WORLD);
        struct sample sample = take_sample(rank, size);
        if (warm) {
            totals[samples.count] = sample.publish_and_read;
            samples.seconds[samples.count++] = sample.read;
        }
    }
    if (rank == READER)
        report(&samples, size, "\"publish_and_fetch_us\":%.3f",
               percentile(totals, samples.count, 50) * 1e6);
    free(totals);
}

int main(int argc, char **argv) {
    struct options options = read_options(argc, argv);
    finish_options();
    int rank, ranks;
    start_mpi(false, &rank, &ranks);
    REQUIRE(ranks == 2 && options.window == 1);
    for (size_t i = 0; i < options.size_count; i++)
        measure(&options, rank, options.sizes[i]);
    return MPI_Finalize();
}
