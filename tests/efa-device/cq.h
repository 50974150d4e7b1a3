/* Completion queues. The functions here need the device's queues_lock. */
#pragma once

#include "device.h"
#include "schedule.h"

struct completion {
    uint64_t id;
    enum ibv_wc_opcode opcode;
    enum status status;
    uint32_t qp;
    /* The rest is for receives only. */
    uint32_t length, flags, immediate, sender_qp;
    uint16_t sender_handle;
    struct address sender;
};

struct cq {
    struct ibv_cq_ex verbs;
    struct efadv_cq efa;
    struct device *device;
    unsigned index;
    struct shared_cq *shared;
    struct schedule schedule;
    /* The one that the last poll found. */
    struct completion current;
    bool has_overrun;
};

static inline struct cq *cq_of(void *verbs) {
    return verbs;
}

void cq_add(struct cq *cq, struct event event);
/* Moves packets from the inbox to the schedule. */
void cq_collect_packets(struct cq *cq);
