
// The calls that pass a struct which may grow. Each is described above, at its name with _sized.
#ifndef BATCH_TRANSPORT_SIZED_H
#define BATCH_TRANSPORT_SIZED_H

static inline bt_status bt_publish(const bt_transport *transport,
                                   const bt_publication *publication) {
    return bt_publish_sized(transport, publication, sizeof *publication);
}

// Zeros for NULL.
static inline bt_meta bt_batch_meta(const bt_batch *batch) {
    bt_meta meta;
    bt_batch_meta_sized(batch, &meta, sizeof meta);
    return meta;
}

static inline bt_status bt_get(const bt_transport *transport, const bt_request *request,
                               bt_batch **out) {
    return bt_get_sized(transport, request, out, sizeof *request);
}

static inline bt_status bt_fetch(const bt_transport *transport, const bt_request *request,
                                 bt_future **out) {
    return bt_fetch_sized(transport, request, out, sizeof *request);
}

static inline bt_status bt_fetch_many(const bt_transport *transport, const bt_request *requests,
                                      size_t count, bt_future **out) {
    return bt_fetch_many_sized(transport, requests, count, out, sizeof *requests);
}

static inline bt_status bt_fetch_into(const bt_transport *transport, const bt_request *request,
                                      void *data, size_t capacity, bt_release_fn release,
                                      void *context, bt_future **out) {
    return bt_fetch_into_sized(transport, request, data, capacity, release, context, out,
                               sizeof *request);
}

static inline bt_status bt_fetch_into_many(const bt_transport *transport, const bt_request *request,
                                           const bt_segment *segments, size_t count,
                                           bt_release_fn release, void *context, bt_future **out) {
    return bt_fetch_into_many_sized(transport, request, segments, count, release, context, out,
                                    sizeof *request);
}

static inline bt_status bt_fetch_into_device(const bt_transport *transport,
                                             const bt_request *request,
                                             const bt_device_memory *memory, bt_release_fn release,
                                             void *context, bt_future **out) {
    return bt_fetch_into_device_sized(transport, request, memory, release, context, out,
                                      sizeof *request);
}

static inline bt_status bt_get_ranges(const bt_transport *transport, const bt_request *request,
                                      const bt_range *ranges, size_t count, bt_batch **out) {
    return bt_get_ranges_sized(transport, request, ranges, count, out, sizeof *request);
}

static inline bt_status bt_stream_new(const bt_transport *transport, const bt_request *request,
                                      size_t piece_len, bt_stream **out) {
    return bt_stream_new_sized(transport, request, piece_len, out, sizeof *request);
}

static inline bt_status bt_stream_meta(bt_stream *stream, bt_meta *out) {
    return bt_stream_meta_sized(stream, out, sizeof *out);
}

static inline bt_status bt_prefetch_new(const bt_transport *transport, const bt_request *requests,
                                        size_t count, uint64_t budget, bt_prefetch **out) {
    return bt_prefetch_new_sized(transport, requests, count, budget, out, sizeof *requests);
}

static inline bt_status bt_transport_info(const bt_transport *transport, bt_info *out) {
    return bt_transport_info_sized(transport, out, sizeof *out);
}

static inline bt_status bt_transport_stats(const bt_transport *transport, bt_stats *out) {
    return bt_transport_stats_sized(transport, out, sizeof *out, sizeof out->total);
}

static inline bt_status bt_peer_stats(const bt_transport *transport, uint32_t rank,
                                      bt_counters *out) {
    return bt_peer_stats_sized(transport, rank, out, sizeof *out);
}

#endif
