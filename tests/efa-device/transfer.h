/* Checks work as a device does, and moves its bytes. The functions need the device's queues_lock.
 */
#pragma once

#include "qp.h"

static inline bool is_send(const struct work *work) {
    return work->opcode == IBV_WR_SEND || work->opcode == IBV_WR_SEND_WITH_IMM;
}

static inline bool is_write(const struct work *work) {
    return work->opcode == IBV_WR_RDMA_WRITE || work->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Each gives the work's next event: its completion, or a later attempt. */
struct event transfer_start(struct qp *qp, const struct work *work);
struct event transfer_attempt(struct qp *qp, const struct event *attempt);

/* Lands a packet in the oldest receive. */
struct completion transfer_receive(struct qp *qp, const struct packet *packet);
