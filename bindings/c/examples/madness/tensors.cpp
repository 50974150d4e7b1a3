// Each rank owns one batch of tensors, and fetches every other rank's while all of its MADNESS
// threads are busy. Tasks that depend on the fetches then check the tensors' norms.
#include "small_cloud.hpp"

#include <atomic>
#include <cmath>
#include <cstdio>
#include <madness/tensor/tensor.h>
#include <thread>

using Tensors = std::vector<madness::Tensor<double>>;

constexpr long TENSORS = 8, EDGE = 48;
constexpr double PATIENCE = 60; // seconds

static std::atomic<std::size_t> busy_workers{0};
static std::atomic<bool> keep_busy{true};

static double scale(long record, long index) {
    return 100.0 * record + index + 1;
}

// Element k of a tensor is k times its scale, so every rank knows each norm without the tensor.
static Tensors make_batch(long record) {
    Tensors batch;
    for (long index = 0; index < TENSORS; index++)
        batch.push_back(
            madness::Tensor<double>(EDGE, EDGE, EDGE).fillindex().scale(scale(record, index)));
    return batch;
}

static bool has_right_norms(long record, const madness::BatchView &fetched) {
    const Tensors batch = SmallCloud::load<Tensors>(fetched);
    const double n = EDGE * EDGE * EDGE, unscaled = std::sqrt((n - 1) * n * (2 * n - 1) / 6);
    bool right = batch.size() == TENSORS;
    for (long index = 0; right && index < TENSORS; index++)
        right = std::abs(batch[index].normf() / (unscaled * scale(record, index)) - 1) < 1e-9;
    return right;
}

// Stands in for a long kernel: it holds its worker, and calls neither MADNESS nor the transport.
static void kernel() {
    busy_workers++;
    for (volatile double x = 2; keep_busy;)
        x = std::sqrt(x + 1);
}

// Unlike MADNESS's waits, this one runs no tasks.
template <class Condition>
static bool becomes_true(Condition condition) {
    const double start = madness::wall_time();
    while (!condition() && madness::wall_time() - start < PATIENCE)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return condition();
}

static bool exchange(madness::World &world) {
    SmallCloud cloud(world);
    for (ProcessID rank = 0; rank < world.size(); rank++)
        cloud.owners[rank] = rank;
    cloud.store(world.rank(), make_batch(world.rank()));
    world.gop.fence();

    const std::size_t workers = madness::ThreadPool::size();
    for (std::size_t worker = 0; worker < workers; worker++)
        world.taskq.add(kernel);
    madness::ThreadPool::instance()->flush_prebuf();
    bool overlapped = becomes_true([&] { return busy_workers == workers; });

    std::vector<madness::Future<madness::BatchView>> fetches;
    std::vector<madness::Future<bool>> checks;
    for (long record = 0; record < world.size(); record++) {
        fetches.push_back(cloud.batches.request_view(record));
        checks.push_back(world.taskq.add(has_right_norms, record, fetches.back()));
    }

    // Every batch arrives, on every rank, before any worker is free to check one.
    for (auto &fetch : fetches)
        overlapped = overlapped && becomes_true([&] { return fetch.probe(); });
    for (auto &check : checks)
        overlapped = overlapped && !check.probe();
    world.mpi.Barrier();
    keep_busy = false;

    bool right = true;
    for (auto &check : checks)
        right = check.get() && right;
    world.gop.fence();
    const bt_stats stats = madness::BatchTransport::open(world).stats();
    std::printf("rank %d: norms %s, fetched %s %zu workers were busy, %lu bytes over libfabric\n",
                world.rank(), right ? "right" : "WRONG", overlapped ? "while" : "NOT while",
                workers, static_cast<unsigned long>(stats.total.fabric_bytes));
    return right && overlapped;
}

int main(int argc, char **argv) {
    const bool passed = exchange(madness::initialize(argc, argv));
    madness::finalize();
    return passed ? 0 : 1;
}
