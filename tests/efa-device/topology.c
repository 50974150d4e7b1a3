#include "topology.h"

#include <stdio.h>

#include "settings.h"

enum { DEVICES_PER_SWITCH = 4, FIRST_BUS = 79, BUSES_PER_SWITCH = 17 };

struct place place_of(unsigned device) {
    unsigned slot = device * MAX_DEVICES / settings()->devices;
    unsigned first_bus = FIRST_BUS + slot / DEVICES_PER_SWITCH * BUSES_PER_SWITCH;
    struct place place = {
        .node = slot * NUMA_NODES / MAX_DEVICES,
        .root_bus = first_bus - 3,
        .upstream_bus = first_bus - 2,
        .downstream_bus = first_bus - 1,
        .bus = first_bus + slot % DEVICES_PER_SWITCH,
        .port = slot % DEVICES_PER_SWITCH,
    };
    snprintf(place.name, sizeof place.name, "rdmap%us0", (uint8_t)place.bus);
    return place;
}

unsigned pci_device_id(void) {
    return settings()->writes ? 0xefa1 : 0xefa0;
}
