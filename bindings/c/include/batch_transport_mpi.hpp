// A transport over an MPI communicator that knows each key's owner, in the shape of MADNESS's
// BatchTransport. This is compiled with the program's own MPI: the library itself links none.
#ifndef BATCH_TRANSPORT_MPI_HPP
#define BATCH_TRANSPORT_MPI_HPP

#include <exception>
#include <optional>

#include "batch_transport.hpp"
#include "batch_transport_mpi.h"

namespace batch_transport {

namespace detail {

// A base class, so that the placement outlives the transport and the callbacks that its end runs.
struct Placed {
    std::optional<Placement> placement_;
};

} // namespace detail

class BatchTransport : private detail::Placed, public Transport {
public:
    // Collective over `comm`, which is not used afterwards.
    explicit BatchTransport(MPI_Comm comm, const Settings &settings = {})
        : Transport(opened(bt_open_mpi, settings, comm)) {
        placement_.emplace(ranks());
    }

    BatchTransport(const BatchTransport &) = delete;
    BatchTransport &operator=(const BatchTransport &) = delete;

    // Collective too: it serves until every rank has got here. A rank that an exception is
    // unwinding stops at once instead, since the others may be waiting for it in MPI.
    ~BatchTransport() {
        if (std::uncaught_exceptions() <= exceptions_)
            bt_shutdown(c_handle());
    }

    // Every rank registers the same pairs; nothing is sent. Other keys are placed by a hash.
    void register_owner(const Key &key, std::uint32_t rank) { placement_->assign(key, rank); }
    std::uint32_t owner(const Key &key) const { return placement_->owner(key); }
    Placement &placement() noexcept { return *placement_; }

    // Publishes what `publish` takes. It refuses a key of another rank, where nobody would look.
    template <class Bytes>
    void store(const Key &key, Bytes &&bytes, std::uint64_t version = 0, std::uint32_t keep = 1) {
        if (const std::uint32_t home = owner(key); home != rank()) {
            const std::string message = "rank " + std::to_string(rank()) +
                                        " cannot store a key whose owner is rank " +
                                        std::to_string(home) + "; call register_owner first";
            throw Error(BT_INVALID_INPUT, message.c_str());
        }
        publish(key, std::forward<Bytes>(bytes), version, keep);
    }

    // Starts fetching `key` from its owner. If that has not stored it, the error is BT_NOT_FOUND.
    Future request(const Key &key) const { return fetch(request_for(key)); }
    using Transport::request;

    // To add options: fetch(request_for(key).version(7)) waits for the owner to store version 7.
    Request request_for(const Key &key) const { return placement_->request(key); }

private:
    int exceptions_ = std::uncaught_exceptions();
};

} // namespace batch_transport

#endif
