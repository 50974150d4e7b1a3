// GPU memory. Include batch_transport.hpp instead of this.
#ifndef BATCH_TRANSPORT_DEVICE_HPP
#define BATCH_TRANSPORT_DEVICE_HPP

#include <vector>

#include "values.hpp"

namespace batch_transport {

// Segments of one GPU's memory and their stream, as in bt_device_memory. It owns neither.
class DeviceMemory {
public:
    // `stream` is a cudaStream_t or a CUstream.
    static DeviceMemory cuda(std::vector<bt_segment> segments, void *stream = nullptr) {
        return DeviceMemory(BT_DEVICE_CUDA, std::move(segments), stream);
    }
    static DeviceMemory cuda(void *data, std::size_t len, void *stream = nullptr) {
        return DeviceMemory(BT_DEVICE_CUDA, {{data, len}}, stream);
    }

    // Blocks for the work that is on the stream, and then for the copy. `len` must be the same.
    void copy_to(void *data, std::size_t len) const {
        const bt_device_memory raw = c_memory();
        detail::check(bt_device_copy(&raw, data, len));
    }

    // Valid as long as this is.
    bt_device_memory c_memory() const noexcept {
        return {kind_, segments_.data(), segments_.size(), stream_};
    }

private:
    DeviceMemory(std::uint32_t kind, std::vector<bt_segment> segments, void *stream)
        : kind_(kind), segments_(std::move(segments)), stream_(stream) {}

    std::uint32_t kind_;
    std::vector<bt_segment> segments_;
    void *stream_;
};

} // namespace batch_transport

#endif
