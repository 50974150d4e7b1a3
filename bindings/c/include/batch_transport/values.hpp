// Errors, keys, requests and batches. Include batch_transport.hpp instead of this.
#ifndef BATCH_TRANSPORT_VALUES_HPP
#define BATCH_TRANSPORT_VALUES_HPP

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "../batch_transport.h"

namespace batch_transport {

// Any std::chrono duration converts to this.
using Seconds = std::chrono::duration<double>;

// What every function here throws when the library reports an error.
class Error : public std::runtime_error {
public:
    Error(bt_status code, const char *message, std::optional<std::uint32_t> peer = std::nullopt)
        : std::runtime_error(message), code_(code), peer_(peer) {}
    bt_status code() const noexcept { return code_; }
    // The rank that it is about: the owner of a fetch, or the rank that a barrier has lost.
    std::optional<std::uint32_t> peer() const noexcept { return peer_; }

private:
    bt_status code_;
    std::optional<std::uint32_t> peer_;
};

namespace detail {

inline Error last_error(bt_status status) {
    const std::int64_t peer = bt_last_error_peer();
    return peer < 0 ? Error(status, bt_last_error())
                    : Error(status, bt_last_error(), static_cast<std::uint32_t>(peer));
}

inline bt_status check(bt_status status) {
    if (status < BT_OK)
        throw last_error(status);
    return status;
}

// Calls a C function whose last argument is its result.
template <class Result, class Function, class... Args>
Result call(Function function, Args... args) {
    Result result{};
    check(function(args..., &result));
    return result;
}

template <auto Free>
struct Deleter {
    template <class T>
    void operator()(T *handle) const noexcept {
        Free(handle);
    }
};

template <class T, auto Free>
using Handle = std::unique_ptr<T, Deleter<Free>>;

} // namespace detail

// An integer of any type, or a name of up to 255 bytes. 7 and "7" are different keys.
class Key {
public:
    template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
    Key(Integer number) : number_(static_cast<std::uint64_t>(number)) {}
    Key(std::string name) : name_(std::move(name)), is_name_(true) {}
    Key(std::string_view name) : Key(std::string(name)) {}
    Key(const char *name)
        : Key(std::string(name ? name : throw Error(BT_INVALID_INPUT, "the key's name is NULL"))) {}

    explicit Key(const bt_key &key)
        : Key(key.name ? Key(std::string(key.name, key.name_len)) : Key(key.number)) {}

    bool is_name() const noexcept { return is_name_; }
    // Empty for an integer.
    const std::string &name() const noexcept { return name_; }
    // 0 for a name.
    std::uint64_t number() const noexcept { return number_; }

    friend bool operator==(const Key &a, const Key &b) noexcept {
        return a.is_name_ == b.is_name_ && a.number_ == b.number_ && a.name_ == b.name_;
    }
    friend bool operator!=(const Key &a, const Key &b) noexcept { return !(a == b); }

    // Valid as long as this key is.
    bt_key c_key() const noexcept {
        return is_name_ ? bt_key{name_.data(), name_.size(), 0} : bt_key_int(number_);
    }

private:
    std::string name_;
    std::uint64_t number_ = 0;
    bool is_name_ = false;
};

// One unfinished piece of work, as bt_pending describes it.
struct Pending {
    int kind;
    std::uint32_t peer;
    Key key;
    std::optional<std::uint64_t> version;
    std::string state;
    Seconds age;
    std::uint64_t bytes, len;
    std::string text;
};

// An owner, a key and options. batch_transport.h describes each option, as BT_RANGE and so on.
class Request {
public:
    Request(std::uint32_t owner, Key key) : key_(std::move(key)) { fields_.owner = owner; }

    // Each of these three takes the place of the others.
    Request &range(std::uint64_t start, std::uint64_t end = BT_TO_END) {
        select(BT_RANGE).range = {start, end};
        return *this;
    }
    Request &ranges(std::vector<bt_range> list) {
        auto shared = std::make_shared<const std::vector<bt_range>>(std::move(list));
        select(BT_RANGES);
        ranges_ = std::move(shared);
        return *this;
    }
    Request &strided(std::uint64_t start, std::uint64_t length, std::uint64_t stride,
                     std::uint64_t count) {
        select(BT_STRIDED).strided = {start, length, stride, count};
        return *this;
    }

    // Exactly this version, as for one iteration. It takes the place of min_version.
    Request &version(std::uint64_t number) {
        fields_.version = number;
        fields_.min_version = 0;
        return with(BT_VERSION, BT_MIN_VERSION);
    }
    // The newest version, once that is this one or later. It takes the place of version.
    Request &min_version(std::uint64_t number) {
        fields_.version = 0;
        fields_.min_version = number;
        return with(BT_MIN_VERSION, BT_VERSION);
    }

    Request &generation(std::uint64_t number) {
        fields_.generation = number;
        return with(BT_GENERATION);
    }
    Request &max_len(std::uint64_t len) {
        fields_.max_len = len;
        return with(BT_MAX_LEN);
    }
    Request &exact_len(std::uint64_t len) {
        fields_.exact_len = len;
        return with(BT_EXACT_LEN);
    }
    Request &deadline(Seconds total) {
        fields_.deadline = total.count();
        return with(BT_DEADLINE);
    }
    Request &checksum() { return with(BT_CHECKSUM); }
    Request &meta_only() { return with(BT_META_ONLY); }
    Request &hold() { return with(BT_HOLD); }

    // Valid as long as this request is.
    bt_request c_request() const noexcept {
        bt_request request = fields_;
        request.key = key_.c_key();
        if (ranges_) {
            request.ranges = ranges_->data();
            request.range_count = ranges_->size();
        }
        return request;
    }

private:
    Request &with(std::uint32_t option, std::uint32_t replaced = 0) {
        fields_.options = (fields_.options & ~replaced) | option;
        return *this;
    }
    bt_request &select(std::uint32_t option) {
        fields_.range = {};
        fields_.strided = {};
        ranges_.reset();
        return with(option, BT_RANGE | BT_RANGES | BT_STRIDED).fields_;
    }

    Key key_;
    // Copies of a request share a long list.
    std::shared_ptr<const std::vector<bt_range>> ranges_;
    bt_request fields_{};
};

// Immutable bytes. Copies and slices share them, and may outlive the transport.
class Batch {
public:
    Batch() = default;
    // Takes the handle.
    explicit Batch(bt_batch *handle) : handle_(handle, bt_batch_free) {}

    const unsigned char *data() const noexcept {
        return handle_ ? static_cast<const unsigned char *>(bt_batch_data(c_handle())) : nullptr;
    }
    std::size_t size() const noexcept { return handle_ ? bt_batch_len(c_handle()) : 0; }
    bool empty() const noexcept { return size() == 0; }
    const unsigned char *begin() const noexcept { return data(); }
    const unsigned char *end() const noexcept { return data() + size(); }
    std::string_view view() const noexcept {
        return {reinterpret_cast<const char *>(data()), size()};
    }
    bt_meta meta() const noexcept { return handle_ ? bt_batch_meta(c_handle()) : bt_meta{}; }

    Batch slice(std::uint64_t from, std::uint64_t to = BT_TO_END) const {
        return Batch(detail::call<bt_batch *>(bt_batch_slice, c_handle(), bt_range{from, to}));
    }

    const bt_batch *c_handle() const noexcept { return handle_.get(); }

private:
    std::shared_ptr<bt_batch> handle_;
};

} // namespace batch_transport

#endif
