// What a transport hands out. Include batch_transport.hpp instead of this.
#ifndef BATCH_TRANSPORT_HANDLES_HPP
#define BATCH_TRANSPORT_HANDLES_HPP

#include <ios>
#include <limits>
#include <optional>
#include <streambuf>

#include "values.hpp"

namespace batch_transport {

class Transport;

// Zeroed, 64-byte aligned memory to fill in place and then publish.
class Buffer {
public:
    unsigned char *data() noexcept {
        return static_cast<unsigned char *>(bt_buffer_data(handle_.get()));
    }
    std::size_t size() const noexcept { return bt_buffer_len(handle_.get()); }
    unsigned char *begin() noexcept { return data(); }
    unsigned char *end() noexcept { return data() + size(); }
    // The memory may move.
    void resize(std::size_t len) { detail::check(bt_buffer_resize(handle_.get(), len)); }

private:
    friend Transport;
    explicit Buffer(bt_buffer *handle) : handle_(handle) {}

    detail::Handle<bt_buffer, bt_buffer_free> handle_;
};

// A batch that grows as it is written, directly or through std::ostream(&writer).
class Writer : public std::streambuf {
public:
    void write(const void *data, std::size_t len) {
        if (const bt_status status = bt_writer_write(handle_.get(), data, len); status != BT_OK)
            throw failure_.emplace(status, bt_last_error());
    }

protected:
    std::streamsize xsputn(const char *data, std::streamsize len) override {
        write(data, static_cast<std::size_t>(len));
        return len;
    }
    int_type overflow(int_type next) override {
        if (const char byte = traits_type::to_char_type(next); next != traits_type::eof())
            write(&byte, 1);
        return traits_type::not_eof(next);
    }

private:
    friend Transport;
    explicit Writer(bt_writer *handle) : handle_(handle) {}

    detail::Handle<bt_writer, bt_writer_free> handle_;
    // An ostream swallows exceptions, and a batch with bytes missing must not be published.
    std::optional<Error> failure_;
};

// One generation of a batch in fixed memory, as pieces or through std::istream(&stream). An
// istream shows a failed fetch as badbit, or rethrows the Error if its exceptions() has badbit.
// It seeks as bt_stream_seek does.
class [[nodiscard]] Stream : public std::streambuf {
public:
    // Both block until the first piece has arrived.
    bt_meta meta() { return detail::call<bt_meta>(bt_stream_meta, handle_.get()); }
    std::uint64_t size() { return detail::call<std::uint64_t>(bt_stream_len, handle_.get()); }

    // Blocks for the bytes that follow those already read, with no copy. Nothing at the end.
    std::optional<Batch> next() {
        if (underflow() == traits_type::eof())
            return std::nullopt;
        Batch rest = piece_.slice(static_cast<std::uint64_t>(gptr() - eback()));
        show(Batch());
        return rest;
    }

protected:
    int_type underflow() override {
        if (gptr() == egptr()) {
            // The last piece stays at the end, so that a short batch can seek with no fetch.
            bt_batch *piece = detail::call<bt_batch *>(bt_stream_next, handle_.get(), BT_FOREVER);
            if (!piece)
                return traits_type::eof();
            show(Batch(piece));
        }
        return traits_type::to_int_type(*gptr());
    }

    pos_type seekoff(off_type offset, std::ios_base::seekdir from,
                     std::ios_base::openmode which) override {
        const pos_type refused(off_type(-1));
        if (!(which & std::ios_base::in))
            return refused;
        // The C stream is always at the end of the piece that is shown.
        const off_type piece_end = seek(0, BT_SEEK_CUR), here = piece_end - (egptr() - gptr());
        if (from == std::ios_base::cur && offset == 0)
            return here;
        off_type origin = from == std::ios_base::cur ? here : 0;
        if (from == std::ios_base::end)
            origin = static_cast<off_type>(size());
        if (offset < -origin || offset > std::numeric_limits<off_type>::max() - origin)
            return refused;
        const off_type target = origin + offset, behind = piece_end - target;
        if (behind >= 0 && behind <= egptr() - eback()) {
            // It moves nothing, but has the owner keep the generation.
            seek(piece_end, BT_SEEK_SET);
            setg(eback(), egptr() - behind, egptr());
        } else {
            seek(target, BT_SEEK_SET);
            show(Batch());
        }
        return target;
    }
    pos_type seekpos(pos_type position, std::ios_base::openmode which) override {
        return seekoff(off_type(position), std::ios_base::beg, which);
    }

private:
    friend Transport;
    explicit Stream(bt_stream *handle) : handle_(handle) {}

    off_type seek(off_type offset, int whence) {
        return static_cast<off_type>(
            detail::call<std::uint64_t>(bt_stream_seek, handle_.get(), offset, whence));
    }

    void show(Batch piece) {
        piece_ = std::move(piece);
        // A streambuf writes to its get area only in pbackfail, which this one lacks.
        char *start = const_cast<char *>(piece_.view().data());
        setg(start, start, start + piece_.size());
    }

    detail::Handle<bt_stream, bt_stream_free> handle_;
    Batch piece_;
};

// Many batches in order. The budget counts a batch until its last copy is destroyed.
class [[nodiscard]] Prefetch {
public:
    // Blocks for the next batch. Nothing at the end. A failed request throws, and the rest go on.
    std::optional<Batch> next() {
        bt_batch *batch = detail::call<bt_batch *>(bt_prefetch_next, handle_.get(), BT_FOREVER);
        return batch ? std::optional(Batch(batch)) : std::nullopt;
    }

private:
    friend Transport;
    explicit Prefetch(bt_prefetch *handle) : handle_(handle) {}

    detail::Handle<bt_prefetch, bt_prefetch_free> handle_;
};

// Finds a key's owner: from a table, else from a stable hash. Threads may share one.
class Placement {
public:
    explicit Placement(std::uint32_t ranks)
        : handle_(detail::call<bt_placement *>(bt_placement_new, ranks)) {}

    void assign(const Key &key, std::uint32_t rank) {
        detail::check(bt_placement_assign(handle_.get(), key.c_key(), rank));
    }
    void clear() { detail::check(bt_placement_clear(handle_.get())); }
    std::uint32_t owner(const Key &key) const {
        return detail::call<std::uint32_t>(bt_placement_owner, handle_.get(), key.c_key());
    }
    Request request(const Key &key) const { return {owner(key), key}; }

private:
    detail::Handle<bt_placement, bt_placement_free> handle_;
};

} // namespace batch_transport

#endif
