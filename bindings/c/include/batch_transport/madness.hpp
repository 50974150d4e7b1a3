// madness::BatchTransport, for cloud.h to include in place of its own. docs/madness.md has the edits.
#ifndef BATCH_TRANSPORT_MADNESS_HPP
#define BATCH_TRANSPORT_MADNESS_HPP

#include <functional>
#include <map>

#include "madness_process.hpp"
#include "madness_view.hpp"

namespace madness {

using batch_keyT = long;
using batch_bytesT = std::vector<unsigned char>;

// One Cloud's batches, in a transport that the whole process shares. Threads may share it.
class BatchTransport {
public:
    // Nothing here uses these three: it needs no MPI tag, and BatchView::found tells of a miss.
    static constexpr int BATCH_TAG_BASE = 8192;
    static constexpr int BATCH_TAG_CAP = 32767;
    static constexpr std::size_t BATCH_NOT_FOUND = ~std::size_t(0);

    // The longest that one read may be. The transport's own are at most a MiB, unless it is set
    // otherwise.
    static std::size_t batch_chunk_bytes() { return chunk_bytes_; }

    // Collective, and for the Clouds that are made afterwards. A value below a MiB gives those a
    // transport of their own.
    static void set_batch_chunk_bytes(std::size_t bytes) {
        if (bytes == 0 || bytes > std::size_t(std::numeric_limits<int>::max()))
            MADNESS_EXCEPTION("the chunk of a batch must have from 1 to INT_MAX bytes", 0);
        chunk_bytes_ = bytes;
    }

    // Collective. Opens the process's transport, which otherwise the first Cloud does. Once it is
    // open, `settings` must be empty. The transport lasts until MPI is finalized.
    static batch_transport::Transport &open(World &universe,
                                            const batch_transport::Settings &settings = {}) {
        return *batch_transport::detail::reach(universe, chunk_bytes_, settings)->transport;
    }

    // All ranks make their Clouds in one order, as with any WorldObject. `cloud->batch_owner(record)`
    // gives a rank of `universe`.
    template <class Cloud>
    BatchTransport(World &universe, Cloud *cloud)
        : world_(universe), owner_of_([cloud](batch_keyT key) { return cloud->batch_owner(key); }),
          shelf_(std::make_shared<Shelf>(
              universe, batch_transport::detail::reach(universe, chunk_bytes_, {}))) {}

    BatchTransport(const BatchTransport &) = delete;
    BatchTransport &operator=(const BatchTransport &) = delete;

    // Waits for nobody. The other ranks can fetch its batches until the next fence.
    ~BatchTransport() {
        if (initialized())
            detail::deferred_cleanup(world_, shelf_);
    }

    World &get_world() const { return world_; }

    // Gives a copy of `bytes` to the record's owner, in place of any earlier batch. One rank calls
    // it. It returns when the owner has the batch, since a fetch could overtake MADNESS's message.
    void store(batch_keyT record, const batch_bytesT &bytes) {
        const ProcessID owner = checked_owner(record);
        if (owner == world_.rank())
            shelf_->put(record, bytes);
        else
            shelf_->send(owner, &Shelf::put, record, bytes).get();
    }

    class Stored {
    public:
        explicit Stored(std::size_t bytes = 0) : size_(bytes) {}
        std::size_t size() const { return size_; }

    private:
        std::size_t size_;
    };

    // The records that this rank has.
    std::map<batch_keyT, Stored> stored() const {
        const std::lock_guard lock(shelf_->mutex);
        return shelf_->records;
    }

    // Removes them. Fetches that have begun to read one finish.
    void clear() { shelf_->clear(); }

    // Starts fetching a copy of a record. It is empty if the owner has no such record. A vector
    // cannot carry an error, so any other failure ends the job with a message, as one of MPI's does.
    Future<batch_bytesT> request(batch_keyT record) {
        return fetch<batch_bytesT>(record, [](const BatchView &view) {
            try {
                return batch_bytesT(view.data(), view.data() + view.size());
            } catch (const std::exception &failure) {
                error((std::string("cannot fetch a batch: ") + failure.what()).c_str());
                std::abort();
            }
        });
    }

    // The same with no copy, and a failure is thrown where the bytes are used.
    Future<BatchView> request_view(batch_keyT record) {
        return fetch<BatchView>(record, [](BatchView view) { return view; });
    }

private:
    // This rank's part of one Cloud's key space.
    struct Shelf : WorldObject<Shelf> {
        Shelf(World &universe, std::shared_ptr<const batch_transport::detail::Reach> of_universe)
            : WorldObject<Shelf>(universe), reach(std::move(of_universe)),
              suffix(" of cloud " + std::to_string(universe.id()) + "." +
                     std::to_string(id().get_obj_id())) {
            process_pending();
        }
        ~Shelf() { clear(); }

        std::string key(batch_keyT record) const {
            return "record " + std::to_string(record) + suffix;
        }

        // Memory from the transport is what ranks on one host can map, and sockets send in place.
        // The result is only to wait for.
        bool put(batch_keyT record, const batch_bytesT &bytes) {
            batch_transport::Buffer buffer = reach->transport->concat(
                {{reinterpret_cast<const char *>(bytes.data()), bytes.size()}});
            const std::lock_guard lock(mutex);
            reach->transport->publish(key(record), std::move(buffer));
            records[record] = Stored(bytes.size());
            return true;
        }

        void clear() {
            const std::lock_guard lock(mutex);
            for (const auto &record : records)
                reach->transport->remove(key(record.first));
            records.clear();
        }

        const std::shared_ptr<const batch_transport::detail::Reach> reach;
        const std::string suffix;
        std::mutex mutex;
        std::map<batch_keyT, Stored> records;
    };

    ProcessID checked_owner(batch_keyT record) const {
        const ProcessID owner = owner_of_(record);
        if (owner < 0 || owner >= world_.size())
            MADNESS_EXCEPTION("the owner of a batch is not a rank of the Cloud's world", owner);
        return owner;
    }

    // The task that makes a fence wait for a fetch. It ends only when the transport's thread has
    // left MADNESS, which may be finalized next.
    static void hold_fence(bool, const std::shared_ptr<std::mutex> &delivering) {
        const std::lock_guard lock(*delivering);
    }

    // A thread of the transport sets the future, so it needs no free worker.
    template <class Value, class Convert>
    Future<Value> fetch(batch_keyT record, Convert convert) {
        const auto &reach = *shelf_->reach;
        batch_transport::Future fetching = reach.transport->request(
            reach.ranks[std::size_t(checked_owner(record))], shelf_->key(record));
        Future<Value> value;
        Future<bool> has_ended;
        const auto delivering = std::make_shared<std::mutex>();
        world_.taskq.add(hold_fence, has_ended, delivering);
        std::move(fetching).then([=](batch_transport::Result result) mutable {
            value.set(convert(BatchView(std::move(result))));
            const std::lock_guard lock(*delivering);
            has_ended.set(true);
#ifdef MADNESS_DQ_USE_PREBUF
            // MADNESS keeps a thread's new tasks to itself until that thread waits in the runtime.
            ThreadPool::instance()->flush_prebuf();
#endif
        });
        return value;
    }

    static inline std::size_t chunk_bytes_ = std::size_t(1) << 30;

    World &world_;
    std::function<ProcessID(batch_keyT)> owner_of_;
    std::shared_ptr<Shelf> shelf_;
};

} // namespace madness

#endif
