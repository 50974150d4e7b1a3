#include "timing.h"

#include "settings.h"

static nanos later(nanos a, nanos b) {
    return a > b ? a : b;
}

static nanos extend(_Atomic nanos *busy_until, nanos start, nanos duration) {
    nanos old = *busy_until;
    while (!atomic_compare_exchange_weak(busy_until, &old, later(old, start) + duration))
        continue;
    return later(old, start) + duration;
}

/* A device interleaves packets, so a message does not wait for the reads that were posted before
 * it. It waits for other messages, and takes its time from the reads that come after. */
static nanos book(struct shared_link *link, uint64_t rate, nanos start, uint32_t length,
                  bool is_message) {
    if (!rate)
        return start;
    nanos duration = length * MICROSECOND / rate;
    nanos end = extend(&link->all, start, duration);
    return is_message ? extend(&link->messages, start, duration) : end;
}

nanos book_transfer(struct shared_host *source, unsigned source_device, struct shared_host *target,
                    unsigned target_device, uint32_t length, bool is_message) {
    struct shared_link *out = &source->devices[source_device].outgoing;
    struct shared_link *in = &target->devices[target_device].incoming;
    nanos start = now();
    return later(book(out, source->rate, start, length, is_message),
                 book(in, target->rate, start, length, is_message));
}

nanos after_trips(struct device *device, nanos time, unsigned trips) {
    nanos extra = erand48(device->random) * settings()->reordering;
    return time + trips * settings()->delay + extra;
}
