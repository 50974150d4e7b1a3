/* Queue pairs. */
#pragma once

#include "cq.h"

struct receive {
    uint64_t id;
    unsigned buffer_count;
    struct ibv_sge buffers[MAX_RECEIVE_BUFFERS];
};

struct qp {
    struct ibv_qp_ex verbs;
    struct device *device;
    struct shared_qp *shared;
    uint32_t generation;
    struct cq *send_cq, *receive_cq;
    /* How often a send is tried again when the peer has posted no receive. */
    unsigned retry_limit;

    /* An operation keeps its place in the send queue until its completion is polled. */
    uint32_t send_capacity, sends_in_flight;
    /* The work since ibv_wr_start, and the first error in it. */
    struct work *batch;
    uint32_t batch_length;
    int batch_error;

    /* A ring. */
    struct receive *receives;
    uint32_t receive_capacity, first_receive, receive_count;
};

static inline struct qp *qp_of(void *verbs) {
    return verbs;
}

int qp_post_receive(struct ibv_qp *qp, struct ibv_recv_wr *list, struct ibv_recv_wr **refused);

/* In post.c. */
int qp_post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **refused);
void qp_set_posting_functions(struct ibv_qp_ex *qp);
