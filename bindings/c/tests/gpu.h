// The program's side of CUDA, declared here so that the tests need no toolkit.
#ifndef GPU_H
#define GPU_H

#include "check.h"

#ifdef __cplusplus
extern "C" {
#endif
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuMemAlloc_v2(void **address, size_t len);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t len, void *stream);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t len, void *stream);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument);
#ifdef __cplusplus
}
#endif

// Several pieces.
enum { HUGE_LEN = (33 << 20) + 5 };

// Makes the first GPU current, and gives a new stream.
static inline void *start_gpu(void) {
    void *context, *stream;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
    CHECK(!cuStreamCreate(&stream, 1));
    return stream;
}

static inline char *gpu_allocate(size_t len) {
    void *address;
    CHECK(!cuMemAlloc_v2(&address, len));
    return (char *)address;
}

// Queues a write of the pattern, and does not wait for it.
static inline void gpu_fill(void *address, size_t len, void *stream) {
    void *bytes = malloc(len);
    fill_pattern(bytes, len);
    CHECK(!cuMemcpyHtoDAsync_v2(address, bytes, len, stream));
    free(bytes);
}

static inline bool gpu_has_pattern(const void *address, size_t start, size_t len) {
    void *bytes = malloc(len);
    CHECK(!cuMemcpyDtoHAsync_v2(bytes, address, len, NULL) && !cuStreamSynchronize(NULL));
    const bool has = is_pattern(bytes, start, len);
    free(bytes);
    return has;
}

#endif
