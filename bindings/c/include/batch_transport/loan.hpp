// The program's memory, while the library has it. Include batch_transport.hpp instead of this.
#ifndef BATCH_TRANSPORT_LOAN_HPP
#define BATCH_TRANSPORT_LOAN_HPP

#include <algorithm>
#include <condition_variable>
#include <iterator>
#include <mutex>

#include "values.hpp"

namespace batch_transport {

namespace detail {
class Lender;
}

// Memory that a failed or cancelled fetch may still write to. It comes back when the last read has
// ended. From an owner that is stopped or cut off, that can take as long as the connection lasts,
// or never happen. Threads may share a loan, and it may outlive the transport.
class Loan {
public:
    // Of no memory, so it is ready.
    Loan() = default;

    // Whether nothing more will be written.
    bool ready() const { return wait_for(Seconds(0)); }

    // Blocks for at most `timeout`, and says whether nothing more will be written.
    [[nodiscard]] bool wait_for(Seconds timeout) const {
        if (!state_)
            return true;
        // A longer time, such as BT_FOREVER, would overflow the clock.
        const Seconds century(3e9), left = std::min(std::max(Seconds(0), timeout), century);
        std::unique_lock<std::mutex> lock(state_->mutex);
        return state_->returned.wait_for(lock, left, [&] { return state_->is_back; });
    }

private:
    friend detail::Lender;

    struct State {
        std::mutex mutex;
        std::condition_variable returned;
        bool is_back = false;
    };

    std::shared_ptr<State> state_;
};

namespace detail {

// The context of a bt_release_fn. It keeps the memory's owner alive, and then ends the loan.
class Lender {
public:
    explicit Lender(std::shared_ptr<const void> owner) : owner_(std::move(owner)) {}

    Loan loan() {
        if (!loan_.state_)
            loan_.state_ = std::make_shared<Loan::State>();
        return loan_;
    }

    static void release(void *context) noexcept {
        const std::unique_ptr<Lender> lender(static_cast<Lender *>(context));
        lender->owner_.reset();
        if (Loan::State *state = lender->loan_.state_.get()) {
            const std::lock_guard<std::mutex> lock(state->mutex);
            state->is_back = true;
            state->returned.notify_all();
        }
    }

private:
    std::shared_ptr<const void> owner_;
    Loan loan_;
};

// The address and the length in bytes of anything with data() and size().
template <class Container>
auto memory_of(const std::shared_ptr<Container> &items) {
    using Item = std::remove_pointer_t<decltype(std::data(*items))>;
    static_assert(std::is_trivially_copyable_v<Item>, "only plain data can be sent as bytes");
    if (!items)
        throw Error(BT_INVALID_INPUT, "the container is null");
    return std::pair(std::data(*items), std::size(*items) * sizeof(Item));
}

template <class Container>
bt_segment writable_segment(const std::shared_ptr<Container> &items) {
    const auto [data, len] = memory_of(items);
    static_assert(!std::is_const_v<std::remove_pointer_t<decltype(data)>>,
                  "a fetch cannot fill a read-only container");
    return {data, len};
}

} // namespace detail
} // namespace batch_transport

#endif
