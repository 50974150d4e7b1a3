// Each MPI rank stores a vector, and sums the next rank's. Run it with `mpirun -n 2 ./ring`.
#include <batch_transport_mpi.hpp>
#include <cinttypes>
#include <cstdio>
#include <numeric>

static void ring() {
    batch_transport::BatchTransport transport(MPI_COMM_WORLD);
    const auto rank = transport.rank(), ranks = transport.ranks();

    for (std::uint32_t key = 0; key < ranks; key++)
        transport.register_owner(key, key);
    transport.store(rank, std::vector<double>(1000000, rank + 1.0)); // moved, not copied
    MPI_Barrier(MPI_COMM_WORLD);

    batch_transport::Future future = transport.request((rank + 1) % ranks);
    // The bytes move while this thread computes.
    const batch_transport::Batch batch = future.get();

    const auto *values = reinterpret_cast<const double *>(batch.data());
    const double sum = std::accumulate(values, values + batch.size() / sizeof(double), 0.0);
    std::printf("rank %" PRIu32 " got a sum of %.0f, %" PRIu64 " bytes of it over libfabric\n",
                rank, sum, transport.stats().total.fabric_bytes);
} // The destructor serves until every rank is done.

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    try {
        ring();
    } catch (const batch_transport::Error &error) {
        std::fprintf(stderr, "%s\n", error.what());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Finalize();
}
