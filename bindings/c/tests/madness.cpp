// madness::BatchTransport on three ranks. With the argument "stopped-owner", it must end with an error.
#include "../examples/madness/small_cloud.hpp"

#include <csignal>
#include <fstream>
#include <unistd.h>

using madness::batch_bytesT;
using madness::BatchTransport;
using madness::BatchView;
using madness::World;

#define EXPECT(holds) ((holds) ? void() : madness::error("failed: " #holds " at line", __LINE__))

static_assert(BatchTransport::BATCH_TAG_BASE == 8192 && BatchTransport::BATCH_TAG_CAP == 32767 &&
              BatchTransport::BATCH_NOT_FOUND == SIZE_MAX);

static batch_bytesT pattern(std::size_t len, long seed) {
    batch_bytesT bytes(len);
    for (std::size_t at = 0; at < len; at++)
        bytes[at] = static_cast<unsigned char>(at * 7 + at / 251 + std::size_t(seed));
    return bytes;
}

template <class Failure, class Work>
static bool throws(Work work) {
    try {
        work();
    } catch (const Failure &) {
        return true;
    }
    return false;
}

static bt_stats stats(World &world) {
    return BatchTransport::open(world).stats();
}

// Record -r - 1 is rank r's.
static void spread(World &world, SmallCloud &cloud) {
    for (ProcessID rank = 0; rank < world.size(); rank++)
        cloud.owners[-rank - 1] = rank;
}

static void one_rank_stores_for_all_in_each_iteration(World &world) {
    SmallCloud cloud(world);
    spread(world, cloud);
    const std::uint64_t before = stats(world).total.fabric_bytes;
    for (long iteration = 0; iteration < 3; iteration++) {
        for (const auto &[record, owner] : cloud.owners)
            if (world.rank() == 0)
                cloud.batches.store(record, pattern(3'000'000, iteration + owner));
        world.gop.fence();
        const auto stored = cloud.batches.stored();
        EXPECT(stored.size() == 1 && stored.at(-world.rank() - 1).size() == 3'000'000);
        for (const auto &[record, owner] : cloud.owners) {
            const batch_bytesT expected = pattern(3'000'000, iteration + owner);
            EXPECT(cloud.batches.request(record).get() == expected);
            const BatchView view = cloud.batches.request_view(record).get();
            EXPECT(batch_bytesT(view.data(), view.data() + view.size()) == expected);
        }
        world.gop.fence();
    }
    EXPECT(stats(world).total.fabric_bytes - before == 3 * 2 * 3'000'000 * std::size_t(world.size() - 1));
    const auto own = [&] { return cloud.batches.request_view(-world.rank() - 1).get(); };
    EXPECT(own().data() == own().data());
}

static void a_rank_fetches_what_it_has_just_stored_for_another(World &world) {
    SmallCloud cloud(world);
    const long record = world.rank();
    cloud.owners[record] = (world.rank() + 1) % world.size();
    for (long iteration = 0; iteration < 20; iteration++) {
        cloud.batches.store(record, pattern(500'000, iteration));
        EXPECT(cloud.batches.request(record).get() == pattern(500'000, iteration));
    }
}

static void missing_and_empty_records_differ_and_clouds_keep_apart(World &world) {
    SmallCloud first(world), second(world);
    first.owners = second.owners = {{1, 1}, {2, 1}, {3, world.size()}};
    if (world.rank() == 1) {
        first.batches.store(1, {});
        first.batches.store(2, {1});
        second.batches.store(2, {2});
    }
    world.gop.fence();
    const BatchView empty = first.batches.request_view(1).get();
    EXPECT(empty.found() && empty.empty() && !second.batches.request_view(1).get().found());
    EXPECT(second.batches.request(1).get().empty());
    EXPECT(throws<madness::MadnessException>([&] { SmallCloud::load<long>(empty); }));
    EXPECT(throws<madness::MadnessException>([&] { first.batches.request(3); }));
    EXPECT(first.batches.request(2).get() == batch_bytesT{1});
    world.gop.fence();
    first.batches.clear();
    world.gop.fence();
    EXPECT(first.batches.stored().empty() && first.batches.request(2).get().empty());
    EXPECT(second.batches.request(2).get() == batch_bytesT{2});
}

static void a_cloud_waits_for_nobody_and_its_batches_last_until_a_fence(World &world) {
    auto cloud = std::make_unique<SmallCloud>(world);
    cloud->owners[1] = 0;
    const auto make_many = [&] {
        for (int count = 0; count < 100; count++)
            SmallCloud passing(world);
    };
    if (world.rank() == 0) {
        cloud->batches.store(1, pattern(30'000'000, 1));
        cloud.reset();
        make_many();
    }
    // This is no fence. Rank 0 has done all that before the others begin.
    world.mpi.Barrier();
    if (world.rank() != 0) {
        make_many();
        auto late = cloud->batches.request(1);
        world.gop.fence();
        EXPECT(late.probe() && late.get() == pattern(30'000'000, 1));
    } else {
        world.gop.fence();
    }
    EXPECT(stats(world).batches == 0);
}

static void a_subworld_shares_the_transport_under_its_own_ranks(World &world) {
    // Ranks 2 and 0, in that order, and rank 1 alone.
    World part(world.mpi.comm().Split(world.rank() % 2, -world.rank()));
    EXPECT(&BatchTransport::open(part) == &BatchTransport::open(world));
    {
        SmallCloud cloud(part);
        cloud.owners[5] = 0;
        if (part.rank() == 0)
            cloud.store(5, long(world.rank()));
        part.gop.fence();
        EXPECT(SmallCloud::load<long>(cloud.batches.request_view(5).get()) == 2 - world.rank() % 2);
    }
    part.gop.fence();
}

static void a_short_chunk_makes_many_reads(World &world) {
    const std::size_t usual = BatchTransport::batch_chunk_bytes();
    for (const std::size_t bad : {std::size_t(0), std::size_t(1) << 31})
        EXPECT(throws<madness::MadnessException>([&] { BatchTransport::set_batch_chunk_bytes(bad); }));
    BatchTransport::set_batch_chunk_bytes(1000);
    SmallCloud cloud(world);
    cloud.owners[1] = 0;
    if (world.rank() == 0)
        cloud.batches.store(1, pattern(300'000, 1));
    world.gop.fence();
    EXPECT(cloud.batches.request(1).get() == pattern(300'000, 1));
    EXPECT(BatchTransport::open(world).info().backend == std::string("fabric"));
    EXPECT(stats(world).total.reads == (world.rank() == 0 ? 0 : 300));
    BatchTransport::set_batch_chunk_bytes(usual);
}

static void fetch_from_a_stopped_owner(World &world) {
    BatchTransport::open(world, {"timeout=1"});
    SmallCloud cloud(world);
    cloud.owners[-5] = 0;
    long owner = getpid();
    world.gop.broadcast(owner, 0);
    world.gop.fence();
    if (world.rank() != 1)
        for (;;)
            pause();
    kill(pid_t(owner), SIGSTOP);
    for (std::string line; line.find(") T ") == std::string::npos;)
        std::getline(std::ifstream("/proc/" + std::to_string(owner) + "/stat"), line);
    const BatchView view = cloud.batches.request_view(-5).get();
    EXPECT(throws<batch_transport::Error>([&] { view.found(); }));
    EXPECT(throws<batch_transport::Error>([&] { view.empty(); }));
    std::fputs("the view throws\n", stderr);
    cloud.batches.request(-5).get();
    madness::error("a failed fetch gave a vector");
}

int main(int argc, char **argv) {
    World &world = madness::initialize(argc, argv);
    if (argc > 1)
        fetch_from_a_stopped_owner(world);
    BatchTransport::open(world, {"backend=fabric"});
    EXPECT(throws<madness::MadnessException>([&] { BatchTransport::open(world, {"lease=1"}); }));
    for (const auto test : {one_rank_stores_for_all_in_each_iteration,
                            a_rank_fetches_what_it_has_just_stored_for_another,
                            missing_and_empty_records_differ_and_clouds_keep_apart,
                            a_cloud_waits_for_nobody_and_its_batches_last_until_a_fence,
                            a_subworld_shares_the_transport_under_its_own_ranks,
                            a_short_chunk_makes_many_reads}) {
        test(world);
        world.gop.fence();
    }
    std::printf("rank %d passed\n", world.rank());
    madness::finalize();
}
