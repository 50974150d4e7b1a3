// Joins batch-transport to MADNESS's archives and futures.
#ifndef BATCH_STORE_HPP
#define BATCH_STORE_HPP

#include <batch_transport_mpi.hpp>
#include <madness/world/MADworld.h>
#include <madness/world/buffer_archive.h>

// A fetch's result, as the value of a madness::Future. Copies share the bytes.
struct Fetched {
    batch_transport::Result result{batch_transport::Batch()};

    // A Future's value must have this, although only one that is set by another rank calls it.
    template <class Archive>
    void serialize(Archive &) {
        MADNESS_EXCEPTION("a fetched batch stays on its rank", 0);
    }
};

// Serializes `value` straight into the transport's memory, after one pass that only counts. The
// previous iteration's value stays too, for a rank that is one iteration behind.
template <class Value>
void store_value(batch_transport::BatchTransport &transport, long record, const Value &value,
                 std::uint64_t iteration = 0) {
    madness::archive::BufferOutputArchive counter;
    counter &value;
    batch_transport::Buffer buffer = transport.allocate(counter.size());
    madness::archive::BufferOutputArchive archive(buffer.data(), buffer.size());
    archive &value;
    transport.store(record, std::move(buffer), iteration, /* keep */ 2);
}

// MADNESS keeps a thread's new tasks to itself until that thread waits in the runtime.
inline void hand_tasks_to_workers() {
#ifdef MADNESS_DQ_USE_PREBUF
    madness::ThreadPool::instance()->flush_prebuf();
#endif
}

// The future is set by a thread of the transport, so it needs no free worker. The request waits
// for the owner's store of exactly this iteration, so it needs no fence. Leave the iteration out
// only for a record whose value never changes.
inline madness::Future<Fetched> request_value(const batch_transport::BatchTransport &transport,
                                              long record,
                                              std::optional<std::uint64_t> iteration = {}) {
    madness::Future<Fetched> future;
    batch_transport::Request request = transport.request_for(record);
    transport.fetch(iteration ? request.version(*iteration) : request.min_version(0))
        .then([future](batch_transport::Result result) mutable {
            future.set(Fetched{std::move(result)});
            hand_tasks_to_workers(); // or the tasks that depend on the future never run
        });
    return future;
}

// Deserializes from the fetched bytes in place. A failed fetch throws here, in the caller's task.
template <class Value>
Value load_value(const Fetched &fetched) {
    const batch_transport::Batch bytes = fetched.result.get();
    madness::archive::BufferInputArchive archive(bytes.data(), bytes.size());
    Value value;
    archive &value;
    return value;
}

#endif
