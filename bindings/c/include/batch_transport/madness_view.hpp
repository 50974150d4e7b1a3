// Fetched bytes that were not copied, and an archive over them. Include madness.hpp instead of this.
#ifndef BATCH_TRANSPORT_MADNESS_VIEW_HPP
#define BATCH_TRANSPORT_MADNESS_VIEW_HPP

#include <cstring>
#include <madness/world/MADworld.h>
#include <madness/world/vector_archive.h>

#include "../batch_transport.hpp"

namespace madness {

// How a fetch ended. Copies share the bytes, which outlive the record and its Cloud. If the fetch
// failed, every member throws its batch_transport::Error.
class BatchView {
public:
    BatchView() = default;
    explicit BatchView(batch_transport::Result result) : result_(std::move(result)) {}

    // False if the owner had no such record. The view is then empty.
    bool found() const {
        const batch_transport::Error *failure = result_.error();
        return failure && failure->code() != BT_NOT_FOUND ? throw *failure : !failure;
    }
    const unsigned char *data() const { return found() ? result_.get().data() : nullptr; }
    std::size_t size() const { return found() ? result_.get().size() : 0; }
    bool empty() const { return size() == 0; }

    // A Future's value must have this, although only one that another rank sets calls it.
    template <class Archive>
    void serialize(Archive &) {
        MADNESS_EXCEPTION("a BatchView stays on its rank", 0);
    }

private:
    batch_transport::Result result_{batch_transport::Batch()};
};

namespace archive {

// Reads in place what a VectorOutputArchive wrote. A BufferInputArchive cannot, since it takes a
// WorldContainer, and so a Function, to be only an id.
class BatchInputArchive : public BaseInputArchive {
public:
    explicit BatchInputArchive(BatchView view)
        : view_(std::move(view)), next_(view_.data()), left_(view_.size()) {}

    template <class T>
    std::enable_if_t<is_trivially_serializable<T>::value> load(T *items, long count) const {
        if (std::size_t(count) > left_ / sizeof(T))
            MADNESS_EXCEPTION("BatchInputArchive: the batch ends too soon", 0);
        const std::size_t len = std::size_t(count) * sizeof(T);
        if (len > 0)
            std::memcpy(static_cast<void *>(items), next_, len);
        next_ += len;
        left_ -= len;
    }

    std::size_t nbyte_avail() const { return left_; }
    void open() {}
    void close() {}

private:
    BatchView view_;
    mutable const unsigned char *next_;
    mutable std::size_t left_;
};

} // namespace archive

// MADNESS lists its archives in traits, which changed before it got a Cloud. Its vector archives
// have written no type cookies since.
#if __has_include(<madness/world/cloud.h>)
template <>
struct is_archive<archive::BatchInputArchive> : std::true_type {};
template <>
struct is_input_archive<archive::BatchInputArchive> : std::true_type {};
template <class T>
struct is_default_serializable_helper<archive::BatchInputArchive, T,
                                      std::enable_if_t<is_trivially_serializable<T>::value>>
    : std::true_type {};
template <class T>
struct archive::ArchivePrePostImpl<archive::BatchInputArchive, T> {
    static void preamble_load(const BatchInputArchive &) {}
    static void postamble_load(const BatchInputArchive &) {}
};
#else
template <class T>
struct is_serializable<archive::BatchInputArchive, T,
                       std::enable_if_t<is_trivially_serializable<T>::value>> : std::true_type {};
#endif

} // namespace madness

#endif
