// batch-transport for C++17: RAII types over batch_transport.h, which has the details of each call.
// Errors are thrown as batch_transport::Error. batch_transport_mpi.hpp opens from an MPI_Comm.
#ifndef BATCH_TRANSPORT_HPP
#define BATCH_TRANSPORT_HPP

#include <iterator>
#include <vector>

#include "batch_transport/handles.hpp"

namespace batch_transport {

// Strings such as "provider=tcp", which apply on top of the BATCH_TRANSPORT_* variables.
using Settings = std::vector<std::string>;

namespace detail {

inline std::vector<const char *> c_settings(const Settings &settings) {
    std::vector<const char *> strings;
    for (const std::string &setting : settings)
        strings.push_back(setting.c_str());
    strings.push_back(nullptr);
    return strings;
}

inline std::vector<bt_request> c_requests(const std::vector<Request> &requests) {
    std::vector<bt_request> converted;
    for (const Request &request : requests)
        converted.push_back(request.c_request());
    return converted;
}

// The arguments that lend a container's memory to the library, and keep the container alive.
template <class Container>
struct Loan {
    using Item = std::remove_pointer_t<decltype(std::data(std::declval<Container &>()))>;
    static_assert(std::is_trivially_copyable_v<Item>, "only plain data can be sent as bytes");

    explicit Loan(std::shared_ptr<Container> container)
        : data(container ? std::data(*container)
                         : throw Error(BT_INVALID_INPUT, "the container is null")),
          len(std::size(*container) * sizeof(Item)),
          context(new std::shared_ptr<Container>(std::move(container))) {}

    static void release(void *owner) noexcept {
        delete static_cast<std::shared_ptr<Container> *>(owner);
    }

    Item *data;
    std::size_t len;
    void *context;
};

} // namespace detail

// One rank's end of a job. Threads may share it. Destroying it without shutdown() stops the rank
// at once, and fails the fetches of ranks that still read from it.
class Transport {
public:
    // Takes the handle, such as one from bt_open_all_gather.
    explicit Transport(bt_transport *handle) : handle_(handle) {}

    // Joins the job of mpirun or srun through PMIx, or else is a job of one.
    static Transport open(const Settings &settings = {}) { return opened(bt_open, settings); }
    static Transport open_directory(const std::string &path, std::uint32_t rank,
                                    std::uint32_t ranks, const Settings &settings = {}) {
        return opened(bt_open_directory, settings, path.c_str(), rank, ranks);
    }
    static Transport open_directory_from_env(const std::string &path,
                                             const Settings &settings = {}) {
        return opened(bt_open_directory_from_env, settings, path.c_str());
    }
    // `ranks` is 0 for a rank in no job.
    static Transport open_manual(std::uint32_t rank, std::uint32_t ranks,
                                 const Settings &settings = {}) {
        return opened(bt_open_manual, settings, rank, ranks);
    }

    std::uint32_t rank() const { return info().rank; }
    std::uint32_t ranks() const { return info().ranks; }
    bt_info info() const { return detail::call<bt_info>(bt_transport_info, c_handle()); }
    bt_stats stats() const { return detail::call<bt_stats>(bt_transport_stats, c_handle()); }
    bt_counters stats(std::uint32_t peer) const {
        return detail::call<bt_counters>(bt_peer_stats, c_handle(), peer);
    }

    std::string address() const { return detail::call<const char *>(bt_address, c_handle()); }
    void connect(std::uint32_t peer, const std::string &peer_address) {
        detail::check(bt_connect(c_handle(), peer, peer_address.c_str()));
    }
    void disconnect(std::uint32_t peer) { detail::check(bt_disconnect(c_handle(), peer)); }

    Buffer allocate(std::size_t len) const {
        return Buffer(detail::call<bt_buffer *>(bt_buffer_new, c_handle(), len));
    }
    Writer writer() const { return Writer(detail::call<bt_writer *>(bt_writer_new, c_handle())); }

    // No `publish` copies the bytes.
    void publish(const Key &key, Buffer &&buffer, std::uint64_t version = 0) {
        bt_buffer *taken = buffer.handle_.release();
        detail::check(bt_publish_buffer(c_handle(), key.c_key(), version, taken));
    }
    void publish(const Key &key, Writer &&written, std::uint64_t version = 0) {
        if (written.failure_)
            throw *written.failure_;
        bt_writer *taken = written.handle_.release();
        detail::check(bt_publish_writer(c_handle(), key.c_key(), version, taken));
    }
    void publish(const Key &key, const Batch &batch, std::uint64_t version = 0) {
        detail::check(bt_publish_batch(c_handle(), key.c_key(), version, batch.c_handle()));
    }
    template <class Item, class Allocator>
    void publish(const Key &key, std::vector<Item, Allocator> &&items, std::uint64_t version = 0) {
        publish(key, std::make_shared<std::vector<Item, Allocator>>(std::move(items)), version);
    }
    // Anything with data() and size(), which must not change while the library holds the pointer.
    // It lets go as bt_release_fn describes.
    template <class Container>
    void publish(const Key &key, std::shared_ptr<Container> items, std::uint64_t version = 0) {
        const detail::Loan<Container> loan(std::move(items));
        detail::check(bt_publish_memory(c_handle(), key.c_key(), version, loan.data, loan.len,
                                        loan.release, loan.context));
    }
    void publish_copy(const Key &key, std::string_view bytes, std::uint64_t version = 0) {
        detail::check(
            bt_publish_copy(c_handle(), key.c_key(), version, bytes.data(), bytes.size()));
    }

    // Says whether the key was there. Its readers finish.
    bool remove(const Key &key) { return detail::call<bool>(bt_remove, c_handle(), key.c_key()); }
    void clear() { detail::check(bt_clear(c_handle())); }

    Future request(std::uint32_t owner, Key key) const { return fetch({owner, std::move(key)}); }
    Future fetch(const Request &what) const {
        const bt_request raw = what.c_request();
        return Future(detail::call<bt_future *>(bt_fetch, c_handle(), &raw));
    }
    std::vector<Future> fetch_many(const std::vector<Request> &requests) const {
        return several<Future, bt_future>(bt_fetch_many, detail::c_requests(requests));
    }
    // Fills the start of `items`, which must be left alone until the future and its batches are
    // gone. After a failure or a cancellation, a read may write to it while the library holds it.
    template <class Container>
    Future fetch_into(const Request &what, std::shared_ptr<Container> items) const {
        const bt_request raw = what.c_request();
        const detail::Loan<Container> loan(std::move(items));
        return Future(detail::call<bt_future *>(bt_fetch_into, c_handle(), &raw, loan.data,
                                                loan.len, loan.release, loan.context));
    }
    // Blocks. All the ranges come from one generation.
    std::vector<Batch> get_ranges(const Request &what, const std::vector<bt_range> &ranges) const {
        const bt_request raw = what.c_request();
        return several<Batch, bt_batch>(bt_get_ranges, ranges, &raw);
    }
    Stream stream(const Request &what, std::size_t piece_len = 0) const {
        const bt_request raw = what.c_request();
        return Stream(detail::call<bt_stream *>(bt_stream_new, c_handle(), &raw, piece_len));
    }
    Prefetch prefetch(const std::vector<Request> &requests, std::uint64_t budget) const {
        const std::vector<bt_request> raw = detail::c_requests(requests);
        return Prefetch(detail::call<bt_prefetch *>(bt_prefetch_new, c_handle(), raw.data(),
                                                    raw.size(), budget));
    }

    // Fails this rank's unfinished fetches, and serves until every rank has called it or is lost.
    void shutdown() { detail::check(bt_shutdown(c_handle())); }

    const bt_transport *c_handle() const noexcept { return handle_.get(); }

protected:
    template <class Open, class... Args>
    static Transport opened(Open function, const Settings &settings, Args... args) {
        return Transport(
            detail::call<bt_transport *>(function, detail::c_settings(settings).data(), args...));
    }

private:
    // Calls a C function that gives one handle for each of `inputs`.
    template <class Wrapper, class Raw, class Function, class Input, class... Args>
    std::vector<Wrapper> several(Function function, const std::vector<Input> &inputs,
                                 Args... args) const {
        std::vector<Raw *> handles(inputs.size());
        std::vector<Wrapper> wrapped;
        wrapped.reserve(inputs.size());
        detail::check(function(c_handle(), args..., inputs.data(), inputs.size(), handles.data()));
        for (Raw *handle : handles)
            wrapped.push_back(Wrapper(handle));
        return wrapped;
    }

    detail::Handle<bt_transport, bt_close> handle_;
};

} // namespace batch_transport

#endif
