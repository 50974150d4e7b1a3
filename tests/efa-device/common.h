/* What every file of the stand-in uses. docs/testing.md describes the stand-in as a whole. */
#pragma once

#include <errno.h>
#include <infiniband/efadv.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

/* Marks a function that takes the place of one in libibverbs, libefa or the C library. */
#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* Nanoseconds, or a time on CLOCK_MONOTONIC. */
typedef uint64_t nanos;
#define MICROSECOND ((nanos)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

nanos now(void);
struct timespec to_timespec(nanos time);

/* For a fault of the stand-in or of its set-up, which must not pass for one of a device. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate_zeroed(size_t size);
void format_path(char path[PATH_MAX], const char *format, ...)
    __attribute__((format(printf, 2, 3)));

static inline void *fail_with(int error) {
    errno = error;
    return NULL;
}

/* The smallest power of two that is at least `number`. Queues have such sizes. */
static inline uint32_t power_of_two_from(uint32_t number) {
    uint32_t power = 1;
    while (power < number)
        power *= 2;
    return power;
}
