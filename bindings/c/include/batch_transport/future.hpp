// Futures and their results. Include batch_transport.hpp instead of this.
#ifndef BATCH_TRANSPORT_FUTURE_HPP
#define BATCH_TRANSPORT_FUTURE_HPP

#include <variant>

#include "loan.hpp"

namespace batch_transport {

class Transport;

// How a fetch ended.
class Result {
public:
    Result(Batch batch) : value_(std::move(batch)) {}
    Result(Error error, Loan lent = {}) : value_(std::move(error)), loan_(std::move(lent)) {}

    // Null if the fetch succeeded.
    const Error *error() const noexcept { return std::get_if<Error>(&value_); }
    // The batch, or else throws the error.
    Batch get() const { return error() ? throw *error() : std::get<Batch>(value_); }
    // After an error, it tells when nothing more lands in the memory that the fetch was given.
    const Loan &loan() const noexcept { return loan_; }

private:
    std::variant<Batch, Error> value_;
    Loan loan_;
};

// A fetch or a barrier in flight. Destroying it cancels a fetch, and does not block.
class [[nodiscard]] Future {
public:
    Future() = default;

    // False for an empty future: default-constructed, moved from, cancelled or given to `then`.
    bool valid() const noexcept { return handle_ != nullptr; }
    bool ready() const { return detail::call<bool>(bt_future_test, handle_.get()); }

    // Says whether the fetch has ended. If not, it goes on.
    bool wait_for(Seconds timeout) {
        bt_future_wait(handle_.get(), timeout.count(), nullptr);
        return ready();
    }

    // Blocks for the batch, or throws the fetch's error. It may be called again.
    Batch get() {
        return Batch(detail::call<bt_batch *>(bt_future_wait, handle_.get(), BT_FOREVER));
    }

    // Calls `done(Result)` once, under the rules of bt_done_fn. If that throws, the program ends.
    template <class Done>
    void then(Done done) && {
        using Waiting = std::pair<Done, Loan>;
        auto owned = std::make_unique<Waiting>(std::move(done), std::move(loan_));
        const auto run = [](void *context, bt_status status, bt_batch *batch) noexcept {
            const std::unique_ptr<Waiting> waiting(static_cast<Waiting *>(context));
            waiting->first(batch ? Result(Batch(batch))
                                 : Result(detail::last_error(status), waiting->second));
        };
        detail::check(bt_future_then(handle_.release(), run, owned.get()));
        static_cast<void>(owned.release());
    }

    // Cancels the fetch if it has not ended, and does not block. The loan tells when nothing more
    // lands in the memory that the fetch was given, so call this after an error too.
    [[nodiscard]] Loan cancel() && {
        const Future taken = std::move(*this);
        // The batch of a fetch that succeeded keeps the memory lent, but nothing writes to it.
        const bool has_succeeded =
            taken.valid() && bt_future_wait(taken.c_handle(), 0, nullptr) == BT_OK;
        return has_succeeded ? Loan() : taken.loan_;
    }

    bt_future *c_handle() const noexcept { return handle_.get(); }

private:
    friend Transport;
    explicit Future(bt_future *handle, Loan lent = {}) : handle_(handle), loan_(std::move(lent)) {}

    detail::Handle<bt_future, bt_future_free> handle_;
    Loan loan_;
};

// Blocks for at most `timeout`, and gives the index of the first of `futures` that has ended, well
// or not. Empty futures are skipped, so take one out with std::exchange(futures[index], {}). It
// gives nothing if the time ran out, or at once if all are empty.
inline std::optional<std::size_t> wait_any(const std::vector<Future> &futures,
                                           Seconds timeout = Seconds(BT_FOREVER)) {
    std::vector<bt_future *> handles;
    handles.reserve(futures.size());
    for (const Future &future : futures)
        handles.push_back(future.c_handle());
    const auto index = detail::call<std::size_t>(bt_future_wait_any, handles.data(), handles.size(),
                                                 timeout.count());
    return index < futures.size() ? std::optional(index) : std::nullopt;
}

} // namespace batch_transport

#endif
