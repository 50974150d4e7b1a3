#include "qp.h"

#include "settings.h"

static int check_attributes(const struct ibv_qp_init_attr_ex *attributes) {
    uint64_t supported = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    if (settings()->reads)
        supported |= IBV_QP_EX_WITH_RDMA_READ;
    if (settings()->writes)
        supported |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    if (attributes->send_ops_flags & ~supported || in_forked_child())
        return EOPNOTSUPP;
    const struct ibv_qp_cap *sizes = &attributes->cap;
    bool fits = sizes->max_send_wr <= MAX_SENDS && sizes->max_send_sge <= MAX_SEND_BUFFERS &&
                sizes->max_recv_sge >= 1 && sizes->max_recv_sge <= MAX_RECEIVE_BUFFERS &&
                sizes->max_recv_wr <= MAX_RECEIVE_DESCRIPTORS / sizes->max_recv_sge &&
                sizes->max_inline_data <= MAX_INLINE;
    return fits ? 0 : EINVAL;
}

static struct qp *create(struct device *device, uint32_t number,
                         const struct ibv_qp_init_attr_ex *attributes) {
    const struct ibv_qp_cap *sizes = &attributes->cap;
    struct shared_qp *shared = &device->shared->qps[number];
    struct qp *qp = allocate_zeroed(sizeof *qp);
    *qp = (struct qp){
        .verbs.qp_base = {.context = attributes->pd->context,
                          .qp_context = attributes->qp_context,
                          .pd = attributes->pd,
                          .send_cq = attributes->send_cq,
                          .recv_cq = attributes->recv_cq,
                          .qp_num = number,
                          .state = IBV_QPS_RESET,
                          .qp_type = attributes->qp_type},
        .device = device,
        .shared = shared,
        .generation = (shared->state >> 32) + 1,
        .send_cq = cq_of(attributes->send_cq),
        .receive_cq = cq_of(attributes->recv_cq),
        .retry_limit = RETRY_FOR_EVER,
        .send_capacity = power_of_two_from(sizes->max_send_wr),
        .receive_capacity =
            power_of_two_from(sizes->max_recv_wr * sizes->max_recv_sge) / sizes->max_recv_sge,
    };
    qp_set_posting_functions(&qp->verbs);
    qp->batch = allocate_zeroed(qp->send_capacity * sizeof *qp->batch);
    qp->receives = allocate_zeroed(qp->receive_capacity * sizeof *qp->receives);
    shared->qkey = shared->longest_receive = 0;
    shared->domain = attributes->pd->handle;
    shared->receive_cq = qp->receive_cq->index;
    shared->state = (uint64_t)qp->generation << 32;
    count_here(device, ENDPOINTS, 1);
    return qp;
}

/* The lowest free number is used, so a new queue pair often has that of an old one. */
EXPORT struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context,
                                         struct ibv_qp_init_attr_ex *attributes,
                                         UNUSED struct efadv_qp_init_attr *efa_attributes,
                                         UNUSED uint32_t size) {
    int error = check_attributes(attributes);
    if (error)
        return fail_with(error);
    struct device *device = device_of(context);
    pthread_mutex_lock(&device->queues_lock);
    uint32_t number = 0;
    while (number < MAX_QUEUE_PAIRS && device->qps[number])
        number++;
    struct qp *qp = NULL;
    if (number < MAX_QUEUE_PAIRS)
        qp = device->qps[number] = create(device, number, attributes);
    pthread_mutex_unlock(&device->queues_lock);
    return qp ? &qp->verbs.qp_base : fail_with(ENOMEM);
}

EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *verbs) {
    return &qp_of(verbs)->verbs;
}

EXPORT int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attributes, int mask) {
    struct qp *qp = qp_of(verbs);
    if (mask & IBV_QP_QKEY)
        qp->shared->qkey = attributes->qkey;
    if (mask & IBV_QP_RNR_RETRY)
        qp->retry_limit = attributes->rnr_retry;
    if (mask & IBV_QP_STATE)
        verbs->state = attributes->qp_state;
    return 0;
}

/* What is in flight gives no completion. */
EXPORT int ibv_destroy_qp(struct ibv_qp *verbs) {
    if (in_forked_child())
        return 0;
    struct qp *qp = qp_of(verbs);
    pthread_mutex_lock(&qp->device->queues_lock);
    qp->shared->state = (uint64_t)(qp->generation + 1) << 32;
    qp->device->qps[verbs->qp_num] = NULL;
    pthread_mutex_unlock(&qp->device->queues_lock);
    free(qp->batch);
    free(qp->receives);
    free(qp);
    return 0;
}

static int post_receive(struct qp *qp, const struct ibv_recv_wr *request) {
    if (qp->verbs.qp_base.state == IBV_QPS_RESET || request->num_sge > MAX_RECEIVE_BUFFERS)
        return EINVAL;
    if (qp->receive_count == qp->receive_capacity)
        return ENOMEM;
    struct receive *receive =
        &qp->receives[(qp->first_receive + qp->receive_count++) % qp->receive_capacity];
    *receive = (struct receive){.id = request->wr_id, .buffer_count = request->num_sge};
    uint32_t length = 0;
    for (int i = 0; i < request->num_sge; i++) {
        receive->buffers[i] = request->sg_list[i];
        length += request->sg_list[i].length;
    }
    if (length > qp->shared->longest_receive)
        qp->shared->longest_receive = length;
    qp->shared->state++;
    return 0;
}

int qp_post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *list, struct ibv_recv_wr **refused) {
    struct qp *qp = qp_of(verbs);
    int error = 0;
    pthread_mutex_lock(&qp->device->queues_lock);
    while (list && !(error = post_receive(qp, list)))
        list = list->next;
    pthread_mutex_unlock(&qp->device->queues_lock);
    if (error)
        *refused = list;
    return error;
}
