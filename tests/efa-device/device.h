/* The devices of this process. */
#pragma once

#include "host.h"

struct device {
    struct ibv_device verbs;
    unsigned index;
    struct shared_device *shared;

    /* Guards the queue pairs and the completion queues, with all that is in them. */
    pthread_mutex_t queues_lock;
    struct qp *qps[MAX_QUEUE_PAIRS];
    struct cq *cqs[MAX_COMPLETION_QUEUES];
    /* The state of the generator that reorders completions. */
    unsigned short random[3];

    /* Guards changes to the tables of regions and address handles. */
    pthread_mutex_t tables_lock;
    /* No region below this index is free. */
    uint32_t first_free_region;
    uint32_t registrations;
};

static inline struct device *device_of(struct ibv_context *context) {
    return CONTAINER(context->device, struct device, verbs);
}

static inline void count_here(const struct device *device, enum counter counter, int64_t change) {
    count(this_host()->counters, device->index, counter, change);
}
