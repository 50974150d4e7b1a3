// The C++ headers, on two MPI ranks. Each rank fetches from the other.
#include <batch_transport_mpi.hpp>
#include <future>
#include <istream>
#include <ostream>

#include "check.h"

using namespace batch_transport;
using namespace std::chrono_literals;
using Bytes = std::vector<unsigned char>;

static_assert(!std::is_copy_constructible_v<Future> && std::is_move_assignable_v<Future>);
static_assert(std::is_move_constructible_v<Stream> && std::is_move_constructible_v<Writer>);

static std::uint32_t me, other;

template <class Call>
static bool throws(bt_status code, const char *words, Call call) {
    try {
        static_cast<void>(call());
    } catch (const Error &error) {
        return error.code() == code && strstr(error.what(), words);
    }
    return false;
}

static Bytes pattern(std::size_t len) {
    Bytes bytes(len);
    fill_pattern(bytes.data(), len);
    return bytes;
}

static bool has_pattern(const Batch &batch, std::size_t start, std::size_t len) {
    return batch.size() == len && is_pattern(batch.data(), start, len);
}

// The key `rank` belongs to that rank.
struct Job : BatchTransport {
    Job() : BatchTransport(MPI_COMM_WORLD, {provider_setting()}) {
        register_owner(0, 0);
        register_owner(1, 1);
    }
    Request theirs() const { return request_for(other).min_version(0); }
};

static void a_bad_communicator_is_an_error() {
    CHECK(throws(BT_INVALID_INPUT, "MPI_Init", [] { BatchTransport job(MPI_COMM_NULL); }));
}

static void a_stored_vector_is_not_copied_and_is_found_by_its_key() {
    Job job;
    Bytes bytes = pattern(BIG + me);
    const unsigned char *start = bytes.data();
    job.store(me, std::move(bytes));
    CHECK(throws(BT_INVALID_INPUT, "register_owner", [&] { job.store(other, pattern(1)); }));
    CHECK(throws(BT_INVALID_INPUT, "not in a job", [&] { job.register_owner("x", -1); }));
    MPI_Barrier(MPI_COMM_WORLD);

    CHECK(job.request(me).get().data() == start);
    CHECK(has_pattern(job.request(other).get(), 0, BIG + other));
    CHECK(job.stats(other).fabric_bytes == BIG + other && job.stats().batches == 1);
    CHECK(throws(BT_NOT_FOUND, "key \"none\"", [&] { return job.request("none").get(); }));
}

static void ranks_follow_the_communicator() {
    MPI_Comm reversed;
    MPI_Comm_split(MPI_COMM_WORLD, 0, static_cast<int>(other), &reversed);
    BatchTransport job(reversed);
    MPI_Comm_free(&reversed);
    CHECK(job.rank() == other && job.ranks() == 2);
}

static void a_future_waits_and_calls_back() {
    Job job;
    Future waited = job.fetch(job.request_for(other).min_version(2)),
           given = job.fetch(job.theirs());
    std::promise<Result> done, failed;
    auto result = done.get_future(), failure = failed.get_future();
    std::move(given).then([done = std::move(done)](Result it) mutable { done.set_value(it); });
    job.request("none").then([&](Result it) { failed.set_value(it); });
    CHECK(!waited.ready() && !waited.wait_for(10ms) && waited.valid() && !given.valid());
    CHECK(throws(BT_INVALID_INPUT, "future is NULL", [&] { return given.get(); }));
    MPI_Barrier(MPI_COMM_WORLD);

    Buffer buffer = job.allocate(1);
    buffer.resize(BIG);
    fill_pattern(buffer.data(), buffer.size());
    job.store(me, std::move(buffer), 2);
    CHECK(waited.wait_for(60s) && waited.get().meta().version == 2);
    CHECK(has_pattern(waited.get().slice(9, 20), 9, 11) && has_pattern(result.get().get(), 0, BIG));
    CHECK(throws(BT_NOT_FOUND, "key \"none\"", [&] { return failure.get().get(); }));
}

static void containers_are_kept_alive_only_while_they_are_lent() {
    Job job;
    const auto source = std::make_shared<const Bytes>(pattern(4000));
    const auto target = std::make_shared<std::vector<std::uint32_t>>(1000);
    job.store(me, source);
    CHECK(job.fetch_into(job.theirs(), target).get().size() == 4000);
    CHECK(is_pattern(target->data(), 0, 4000) && target.use_count() == 1);
    MPI_Barrier(MPI_COMM_WORLD);

    CHECK(source.use_count() == 2 && job.remove(me) && !job.remove(me));
    EVENTUALLY(source.use_count() == 1);
    CHECK(throws(BT_LIMIT, "255", [&] { job.publish(std::string(256, 'k'), source); }));
    CHECK(source.use_count() == 1);
}

static void iostreams_write_and_read_batches() {
    Job job;
    Writer writer = job.writer();
    std::ostream(&writer) << "step " << 12 << '\n' << "the rest";
    job.store(me, std::move(writer));

    Stream stream = job.stream(job.theirs(), 3);
    std::string word, rest;
    int number = 0;
    std::istream(&stream) >> word >> number;
    while (const auto piece = stream.next())
        rest += piece->view();
    CHECK(word == "step" && number == 12 && rest == "\nthe rest" && stream.meta().size == 16);

    Stream missing = job.stream({other, "none"});
    CHECK((std::istream(&missing) >> word).bad());
    Writer broken = job.writer();
    CHECK(std::ostream(&broken).write("x", -1).bad());
    CHECK(throws(BT_INVALID_INPUT, "length", [&] { job.publish("x", std::move(broken)); }));
}

static void an_istream_seeks_within_one_generation() {
    Job job;
    job.publish_copy(me, "one two three four");
    Stream pieces = job.stream(job.theirs(), 5), whole = job.stream(job.theirs());
    CHECK(pieces.size() == 18 && whole.size() == 18);
    MPI_Barrier(MPI_COMM_WORLD);
    job.clear();
    MPI_Barrier(MPI_COMM_WORLD);

    std::string word;
    while (std::istream(&whole) >> word) {}
    for (Stream *stream : {&pieces, &whole}) {
        std::istream in(stream);
        CHECK(in.seekg(0) >> word && word == "one" && in.tellg() == 3);
        CHECK(in.seekg(-2, std::ios::cur) >> word && word == "ne");
        CHECK(in.seekg(-4, std::ios::end) >> word && word == "four" && in.eof());
        CHECK(in.seekg(8) >> word && word == "three" && in.tellg() == 13);
        CHECK(in.seekg(-14, std::ios::cur).fail() && !in.bad());
        in.clear();
        CHECK(in.tellg() == 13 && in.seekg(16) && stream->next()->view() == "ur");
        CHECK(in.tellg() == 18 && in.seekg(99).get() == EOF);
    }
}

static void options_ranges_and_prefetch_give_their_bytes() {
    Job job;
    job.store(me, pattern(1000));
    const auto get = [&](const Request &request) { return job.fetch(request).get(); };
    CHECK(has_pattern(get(job.theirs().range(10).checksum()), 10, 990));
    CHECK(get(job.theirs().meta_only()).empty());
    CHECK(throws(BT_TOO_LARGE, "", [&] { return get(job.theirs().max_len(999)); }));
    CHECK(throws(BT_TIMEOUT, "", [&] { return get(job.theirs().min_version(1).deadline(5ms)); }));

    const std::vector<Batch> parts = job.get_ranges(job.theirs(), {{500, 600}, {0, 1}});
    CHECK(has_pattern(parts.at(0), 500, 100) && has_pattern(parts.at(1), 0, 1));
    const std::vector<Request> requests{job.theirs().range(1, 3), job.theirs().range(7, 8)};
    CHECK(has_pattern(job.fetch_many(requests).at(1).get(), 7, 1));
    Prefetch prefetch = job.prefetch(requests, 100);
    CHECK(has_pattern(*prefetch.next(), 1, 2) && has_pattern(*prefetch.next(), 7, 1));
    CHECK(!prefetch.next());

    const Batch hold = get(job.theirs().hold());
    MPI_Barrier(MPI_COMM_WORLD);
    job.clear();
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(has_pattern(get(Request(other, other).generation(hold.meta().generation)), 0, 1000));
}

static void the_destructor_serves_until_the_other_rank_is_done() {
    Job job;
    job.store(me, pattern(BIG));
    if (me == 1) {
        // This wait ends when rank 0 has entered its destructor.
        CHECK(throws(BT_CLOSING, "", [&] { return job.fetch(job.theirs().min_version(9)).get(); }));
        CHECK(has_pattern(job.request(0).get(), 0, BIG));
    }
}

static void an_exception_does_not_wait_for_the_other_rank() {
    try {
        Job job;
        if (me == 0)
            throw std::logic_error("unwinding");
        MPI_Barrier(MPI_COMM_WORLD);
    } catch (const std::logic_error &) {
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

static void every_bootstrap_connects_the_ranks() {
    const Settings settings{provider_setting()};
    const auto greet = [](Transport transport) {
        transport.publish_copy("name", std::to_string(me));
        const Batch name = transport.fetch(Request(other, "name").min_version(0)).get();
        CHECK(name.view() == std::to_string(other) && transport.stats().total.fabric_bytes == 1);
        transport.shutdown();
    };
    greet(Transport::open(settings));
    greet(Transport::open_directory("meeting", me, 2, settings));
    greet(Transport::open_directory_from_env("meeting", settings));

    Transport manual = Transport::open_manual(me, 2, settings);
    char address[4096] = {};
    manual.address().copy(address, sizeof address - 1);
    MPI_Sendrecv_replace(address, sizeof address, MPI_CHAR, other, 0, other, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
    manual.connect(other, address);
    greet(std::move(manual));
}

int main(int argc, char **argv) {
    CHECK(throws(BT_INVALID_INPUT, "MPI_Init", [] { BatchTransport job(MPI_COMM_WORLD); }));
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    me = static_cast<std::uint32_t>(rank);
    other = 1 - me;
    RUN(a_bad_communicator_is_an_error);
    RUN(a_stored_vector_is_not_copied_and_is_found_by_its_key);
    RUN(ranks_follow_the_communicator);
    RUN(a_future_waits_and_calls_back);
    RUN(containers_are_kept_alive_only_while_they_are_lent);
    RUN(iostreams_write_and_read_batches);
    RUN(an_istream_seeks_within_one_generation);
    RUN(options_ranges_and_prefetch_give_their_bytes);
    RUN(the_destructor_serves_until_the_other_rank_is_done);
    RUN(an_exception_does_not_wait_for_the_other_rank);
    RUN(every_bootstrap_connects_the_ranks);
    MPI_Finalize();
}
