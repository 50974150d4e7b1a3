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

static Result result_by_callback(Future future) {
    std::promise<Result> done;
    auto result = done.get_future();
    std::move(future).then([done = std::move(done)](Result it) mutable { done.set_value(it); });
    return result.get();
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
    Writer writer = job.writer(1000);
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
    MPI_Barrier(MPI_COMM_WORLD);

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

static void each_round_gets_its_own_version_when_two_are_kept() {
    Job job;
    for (std::uint64_t round = 1; round <= 200; round++) {
        const std::string number = std::to_string(round);
        job.store(me, job.concat({"round ", {}, number}), round, 2);
        CHECK(job.fetch(job.theirs().version(round)).get().view() == "round " + number);
    }
    CHECK(job.barrier().get().empty());
    CHECK(job.fetch(job.theirs().version(199)).get().view() == "round 199");
    CHECK(job.fetch(job.theirs().version(1).min_version(1)).get().view() == "round 200");
    CHECK(throws(BT_CHANGED, "", [&] { return job.fetch(job.theirs().version(198)).get(); }));
    CHECK(throws(BT_INVALID_INPUT, "keep", [&] { job.store(me, pattern(1), 1, 0); }));
}

static void every_kind_of_publish_keeps_versions_and_is_listed() {
    Job job;
    job.publish_copy("k", {}, 1, 9);
    job.publish("k", pattern(2), 2, 9);
    job.publish("k", job.request(me, "k").get(), 3, 9);
    job.publish("k", job.writer(), 4, 9);
    job.publish("k", job.allocate(5), 5, 9);
    CHECK(job.fetch(Request(me, "k").version(1)).get().empty());
    CHECK(has_pattern(job.fetch(Request(me, "k").version(3)).get(), 0, 2));
    job.publish(7, Bytes());
    job.publish_copy("", "");
    CHECK((job.keys() == std::vector<Key>{7, "", "k"}) && job.keys()[0] != "7");
}

static void a_barrier_names_the_rank_that_has_left() {
    Job job;
    if (me == 1) {
        CHECK(result_by_callback(job.barrier()).error()->peer() == 0u);
        try {
            job.barrier().get();
            CHECK(false);
        } catch (const Error &error) {
            CHECK(error.peer() == 0u);
        }
    }
}

static void selections_fill_many_buffers() {
    Job job;
    job.store(me, pattern(1000));
    const auto first = std::make_shared<Bytes>(10), second = std::make_shared<Bytes>(20);
    const Request listed = job.theirs().strided(1, 1, 1, 1).ranges({{900, 910}, {5, 25}});
    CHECK(job.fetch_into_many(listed, std::vector{first, second}).get().meta().size == 1000);
    CHECK(is_pattern(first->data(), 900, 10) && is_pattern(second->data(), 5, 20));
    CHECK(first.use_count() == 1);

    const Request rows = Request(listed).strided(3, 10, 100, 2);
    job.fetch_into_many(rows, {{second->data() + 10, 10}, {second->data(), 10}}, second).get();
    CHECK(is_pattern(second->data(), 103, 10) && is_pattern(second->data() + 10, 3, 10));
    CHECK(has_pattern(job.fetch(Request(rows).range(4, 6).exact_len(2)).get(), 4, 2));
    CHECK(throws(BT_INVALID_INPUT, "overlap", [&] {
        return job.fetch_into_many(rows, std::vector{first, first}).get();
    }));
    CHECK(throws(BT_INVALID_INPUT, "null", [&] {
        return job.fetch_into_many(rows, std::vector{first, {}});
    }));
}

static void a_loan_tells_when_nothing_more_lands() {
    Job job;
    job.store(me, pattern(8 * BIG));
    const auto target = std::make_shared<Bytes>(8 * BIG);
    for (int round = 0; round < 10; round++) {
        Future future = round % 2 ? job.fetch_into(job.theirs(), target)
                                  : job.fetch_into_many(job.theirs(), std::vector{target});
        future.wait_for(round * 300us);
        const Loan loan = std::move(future).cancel();
        CHECK(!future.valid() && loan.wait_for(Seconds(BT_FOREVER)) && loan.ready());
        CHECK(target.use_count() == 1);
        std::fill(target->begin(), target->end(), 0);
        job.fetch(job.theirs().range(0, BIG)).get();
        CHECK(*target == Bytes(8 * BIG));
    }

    const Result late =
        result_by_callback(job.fetch_into(job.theirs().deadline(1ms).version(9), target));
    CHECK(late.error()->code() == BT_TIMEOUT && late.loan().wait_for(60s));
    // A peer that went on to shut down would refuse that wait before its deadline.
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(target.use_count() == 1);

    Future filled = job.fetch_into(job.theirs(), target);
    const Batch batch = filled.get();
    CHECK(std::move(filled).cancel().ready() && has_pattern(batch, 0, 8 * BIG));
}

static void wait_any_gives_each_future_once() {
    Job job;
    const auto target = std::make_shared<Bytes>(100);
    std::vector<Future> futures(1);
    futures.push_back(job.fetch(job.theirs()));
    futures.push_back(job.fetch_into(job.theirs(), target));
    CHECK(!wait_any(futures, 5ms));
    MPI_Barrier(MPI_COMM_WORLD);

    job.store(me, pattern(100));
    futures.push_back(job.barrier());
    int ended = 0;
    for (; const auto index = wait_any(futures); ended++)
        CHECK(has_pattern(std::exchange(futures[*index], {}).get(), 0, *index == 3 ? 0 : 100));
    CHECK(ended == 3);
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

static void pending_lists_a_wait_at_both_ends() {
    Job job;
    const Future waiting = job.fetch(Request(other, "w").version(7));
    EVENTUALLY(job.pending().size() == 2);
    const std::vector<Pending> all = job.pending();
    CHECK(all[0].kind == BT_PENDING_FETCH && all[1].kind == BT_PENDING_REQUEST);
    for (const Pending &it : all)
        CHECK(it.peer == other && it.key == "w" && it.version == 7u && it.age.count() > 0);
    MPI_Barrier(MPI_COMM_WORLD);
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
    RUN(each_round_gets_its_own_version_when_two_are_kept);
    RUN(every_kind_of_publish_keeps_versions_and_is_listed);
    RUN(a_barrier_names_the_rank_that_has_left);
    RUN(selections_fill_many_buffers);
    RUN(a_loan_tells_when_nothing_more_lands);
    RUN(pending_lists_a_wait_at_both_ends);
    RUN(wait_any_gives_each_future_once);
    RUN(the_destructor_serves_until_the_other_rank_is_done);
    RUN(an_exception_does_not_wait_for_the_other_rank);
    RUN(every_bootstrap_connects_the_ranks);
    MPI_Finalize();
}
