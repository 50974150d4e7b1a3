/* Address handles. A device needs one to send to a peer, and to let that peer read or write. */
#pragma once

#include "host.h"

struct handle {
    struct ibv_ah verbs;
    struct host *host;
    unsigned device;
};

/* The number of the domain's handle for that address, or UNKNOWN_SENDER. */
uint16_t handle_number(const struct shared_device *device, uint32_t domain, struct address address);
