#include "cq.h"

#include "channel.h"
#include "inbox.h"
#include "qp.h"
#include "transfer.h"

void cq_add(struct cq *cq, struct event event) {
    schedule_add(&cq->schedule, event);
    channel_wake(this_host(), cq->shared, event.due);
}

void cq_collect_packets(struct cq *cq) {
    struct shared_host *host = this_host()->shared;
    for (struct packet *it = inbox_take(host, cq->shared); it; it = packet_after(host, it))
        schedule_add(&cq->schedule, (struct event){.kind = EVENT_ARRIVAL,
                                                   .due = it->due,
                                                   .qp = it->qp,
                                                   .generation = it->generation,
                                                   .packet = it});
}

static enum ibv_wc_status verbs_status(enum status status) {
    switch (status) {
    case STATUS_OK:
        return IBV_WC_SUCCESS;
    case STATUS_BAD_LOCAL_KEY:
        return IBV_WC_LOC_PROT_ERR;
    case STATUS_BAD_LOCAL_LENGTH:
        return IBV_WC_LOC_LEN_ERR;
    case STATUS_BAD_REMOTE_KEY:
        return IBV_WC_REM_ACCESS_ERR;
    case STATUS_NO_QUEUE_PAIR:
        return IBV_WC_REM_INV_RD_REQ_ERR;
    case STATUS_NO_RECEIVE:
        return IBV_WC_RNR_RETRY_EXC_ERR;
    case STATUS_RECEIVE_TOO_SHORT:
        return IBV_WC_REM_INV_REQ_ERR;
    case STATUS_UNKNOWN_TO_PEER:
        return IBV_WC_REM_OP_ERR;
    case STATUS_STOPPED_ANSWERING:
    case STATUS_NEVER_ANSWERED:
        return IBV_WC_RESP_TIMEOUT_ERR;
    }
    return IBV_WC_GENERAL_ERR;
}

/* Carries out an event, and says whether it left a completion in cq->current. */
static bool handle(struct cq *cq, struct event *event) {
    struct qp *qp = cq->device->qps[event->qp];
    bool is_live = qp && qp->generation == event->generation;
    if (event->kind == EVENT_ARRIVAL) {
        if (is_live)
            cq->current = transfer_receive(qp, event->packet);
        packet_free(this_host()->shared, event->packet);
        return is_live;
    }
    if (!is_live)
        return false;
    if (event->kind == EVENT_ATTEMPT) {
        *event = transfer_attempt(qp, event);
        if (event->kind == EVENT_ATTEMPT || event->due > now()) {
            cq_add(cq, *event);
            return false;
        }
    }
    qp->sends_in_flight--;
    /* rdma-core reports a finished read as a send, and no length for either. */
    cq->current = (struct completion){
        .id = event->work.id,
        .opcode = is_write(&event->work) ? IBV_WC_RDMA_WRITE : IBV_WC_SEND,
        .status = event->status,
        .qp = event->qp,
    };
    return true;
}

/* A real device would lose completions here. This one keeps them, and counts the queue. */
static void check_overrun(struct cq *cq, nanos time) {
    size_t size = cq->verbs.cqe;
    if (!cq->has_overrun && cq->schedule.length > size &&
        schedule_count_due(&cq->schedule, time) > size) {
        cq->has_overrun = true;
        count_here(cq->device, OVERRUNS, 1);
    }
}

static int next_poll(struct ibv_cq_ex *verbs) {
    struct cq *cq = cq_of(verbs);
    bool found = false;
    pthread_mutex_lock(&cq->device->queues_lock);
    cq_collect_packets(cq);
    if (cq->schedule.length) {
        nanos time = now();
        check_overrun(cq, time);
        for (struct event event; !found && schedule_take(&cq->schedule, time, &event);)
            found = handle(cq, &event);
    }
    pthread_mutex_unlock(&cq->device->queues_lock);
    if (!found)
        return ENOENT;
    verbs->wr_id = cq->current.id;
    verbs->status = verbs_status(cq->current.status);
    if (cq->current.status != STATUS_OK)
        count_here(cq->device, ERRORS, 1);
    return 0;
}

static int start_poll(struct ibv_cq_ex *verbs, UNUSED struct ibv_poll_cq_attr *attributes) {
    return next_poll(verbs);
}

static void end_poll(UNUSED struct ibv_cq_ex *verbs) {}

#define READER(type, field)                                                                        \
    static type read_##field(struct ibv_cq_ex *verbs) {                                            \
        return cq_of(verbs)->current.field;                                                        \
    }
READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, status)
READER(uint32_t, qp)
READER(uint32_t, length)
READER(uint32_t, flags)
READER(uint32_t, immediate)
READER(uint32_t, sender_qp)
READER(uint32_t, sender_handle)

/* The device gives the address only of a sender that has no handle. */
static int read_sender(struct efadv_cq *efa, union ibv_gid *gid) {
    const struct completion *current = &CONTAINER(efa, struct cq, efa)->current;
    if (current->sender_handle != UNKNOWN_SENDER)
        return -ENOENT;
    memcpy(gid, &current->sender, sizeof *gid);
    return 0;
}

EXPORT struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context,
                                         struct ibv_cq_init_attr_ex *attributes,
                                         UNUSED struct efadv_cq_init_attr *efa_attributes,
                                         UNUSED uint32_t size) {
    if (!attributes->cqe || attributes->cqe > MAX_COMPLETIONS)
        return fail_with(EINVAL);
    if (in_forked_child())
        return fail_with(EOPNOTSUPP);
    struct device *device = device_of(context);
    pthread_mutex_lock(&device->queues_lock);
    unsigned index = 0;
    while (index < MAX_COMPLETION_QUEUES && device->cqs[index])
        index++;
    struct cq *cq = NULL;
    if (index < MAX_COMPLETION_QUEUES)
        cq = device->cqs[index] = allocate_zeroed(sizeof *cq);
    pthread_mutex_unlock(&device->queues_lock);
    if (!cq)
        return fail_with(ENOMEM);

    *cq = (struct cq){
        .verbs = {.context = context,
                  .channel = attributes->channel,
                  .cq_context = attributes->cq_context,
                  .cqe = power_of_two_from(attributes->cqe),
                  .start_poll = start_poll,
                  .next_poll = next_poll,
                  .end_poll = end_poll,
                  .read_opcode = read_opcode,
                  .read_vendor_err = read_status,
                  .read_qp_num = read_qp,
                  .read_byte_len = read_length,
                  .read_wc_flags = read_flags,
                  .read_imm_data = read_immediate,
                  .read_src_qp = read_sender_qp,
                  .read_slid = read_sender_handle},
        .efa = {.wc_read_sgid = read_sender},
        .device = device,
        .index = index,
        .shared = &device->shared->cqs[index],
    };
    if (attributes->channel) {
        channel_attach(attributes->channel, ibv_cq_ex_to_cq(&cq->verbs));
        cq->shared->timer = attributes->channel->fd;
    }
    return &cq->verbs;
}

EXPORT struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *verbs) {
    return &cq_of(verbs)->efa;
}

static bool has_queue_pair(struct cq *cq) {
    for (unsigned i = 0; i < MAX_QUEUE_PAIRS; i++) {
        struct qp *qp = cq->device->qps[i];
        if (qp && (qp->send_cq == cq || qp->receive_cq == cq))
            return true;
    }
    return false;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *verbs) {
    if (in_forked_child())
        return 0;
    struct cq *cq = cq_of(verbs);
    struct device *device = cq->device;
    pthread_mutex_lock(&device->queues_lock);
    if (has_queue_pair(cq)) {
        pthread_mutex_unlock(&device->queues_lock);
        return EBUSY;
    }
    cq->shared->wake_at = 0;
    cq_collect_packets(cq);
    for (struct event event; schedule_take(&cq->schedule, UINT64_MAX, &event);)
        if (event.kind == EVENT_ARRIVAL)
            packet_free(this_host()->shared, event.packet);
    device->cqs[cq->index] = NULL;
    pthread_mutex_unlock(&device->queues_lock);
    if (verbs->channel)
        verbs->channel->refcnt--;
    free(cq->schedule.events);
    free(cq);
    return 0;
}
