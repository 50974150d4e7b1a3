/* When things happen: rates, delay and reordering. */
#pragma once

#include "device.h"

/* Books bytes on the source's device and on the target's, and gives the time when both are done. */
nanos book_transfer(struct shared_host *source, unsigned source_device, struct shared_host *target,
                    unsigned target_device, uint32_t length, bool is_message);

/* `time`, after `trips` one-way delays and a random share of the reordering. */
nanos after_trips(struct device *device, nanos time, unsigned trips);
