/* Registered memory. */
#pragma once

#include "host.h"

/* Whether the buffer's key names a region of that domain which covers it and grants `access`. */
bool region_allows(const struct shared_device *device, uint32_t domain, struct ibv_sge buffer,
                   unsigned access);
