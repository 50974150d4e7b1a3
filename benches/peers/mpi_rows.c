/* Rows of a matrix by one MPI_Get with a vector type: rank 1 takes the first `size` bytes of each
 * of rank 0's rows, which are four times as long.
 *
 *   mpirun -n 2 mpi_rows sizes=64,512 [rows=4096] [iters=N]
 *
 * The window, its lock, the type and the buffer are all made before the timing, and the owner spins.
 */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "mpi_common.h"

enum { OWNER, READER };
enum { SPREAD = 4 };

static void read_rows(const struct options *options, MPI_Win window, const char *matrix,
                      size_t rows, size_t size) {
    MPI_Datatype type;
    MPI_Type_vector(rows, size, SPREAD * size, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    char *buffer = allocate_zeroed(rows * size, true);
    struct samples samples = plan_samples(options, rows * size);
    MPI_Win_lock(MPI_LOCK_SHARED, OWNER, MPI_MODE_NOCHECK, window);
    while (samples.count < samples.wanted) {
        bool warm = is_warm(&samples);
        spoil((uint64_t *)buffer, rows * size);
        double start = now();
        MPI_Get(buffer, rows * size, MPI_BYTE, OWNER, 0, 1, type, window);
        MPI_Win_flush_local(OWNER, window);
        double seconds = now() - start;
        for (size_t row = 0; row < rows; row++)
            REQUIRE(memcmp(buffer + row * size, matrix + row * size * SPREAD, size) == 0);
        if (warm)
            samples.seconds[samples.count++] = seconds;
    }
    MPI_Win_unlock(OWNER, window);
    report(&samples, size, "\"rows\":%zu", rows);
    MPI_Type_free(&type);
    free(buffer);
}

int main(int argc, char **argv) {
    struct options options = read_options(argc, argv);
    size_t rows = number_option("rows", 4096);
    finish_options();
    int rank, ranks;
    start_mpi(false, &rank, &ranks);
    REQUIRE(ranks == 2 && options.window == 1);
    for (size_t i = 0; i < options.size_count; i++) {
        /* The reader has the same bytes, to check against. */
        size_t len = rows * options.sizes[i] * SPREAD;
        char *matrix = allocate(len, true);
        fill((uint64_t *)matrix, len, 1);
        MPI_Win window;
        MPI_Win_create(matrix, rank == OWNER ? len : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
        if (rank == READER)
            read_rows(&options, window, matrix, rows, options.sizes[i]);
        MPI_Win_free(&window);
        free(matrix);
    }
    return MPI_Finalize();
}
