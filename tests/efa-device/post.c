/* Turns the two posting interfaces of the verbs into `struct work`. libfabric 1.17 sends with
 * ibv_post_send. Everything else is built by the ibv_wr_* calls, and starts at ibv_wr_complete. */
#include "handles.h"
#include "qp.h"
#include "transfer.h"

static void start(struct ibv_qp_ex *verbs) {
    struct qp *qp = qp_of(verbs);
    qp->batch_length = 0;
    qp->batch_error = verbs->qp_base.state == IBV_QPS_RTS ? 0 : EINVAL;
}

/* After an error, the rest of a batch is ignored and none of it is posted. */
static void add(struct ibv_qp_ex *verbs, struct work work) {
    struct qp *qp = qp_of(verbs);
    if (!qp->batch_error && qp->batch_length == qp->send_capacity)
        qp->batch_error = ENOMEM;
    work.id = verbs->wr_id;
    if (!qp->batch_error)
        qp->batch[qp->batch_length++] = work;
}

static struct work *last_work(struct ibv_qp_ex *verbs) {
    struct qp *qp = qp_of(verbs);
    return qp->batch_error ? NULL : &qp->batch[qp->batch_length - 1];
}

static int complete(struct ibv_qp_ex *verbs) {
    struct qp *qp = qp_of(verbs);
    int error = qp->batch_error;
    pthread_mutex_lock(&qp->device->queues_lock);
    if (!error && qp->sends_in_flight + qp->batch_length > qp->send_capacity)
        error = ENOMEM;
    for (uint32_t i = 0; !error && i < qp->batch_length; i++) {
        qp->sends_in_flight++;
        cq_add(qp->send_cq, transfer_start(qp, &qp->batch[i]));
    }
    pthread_mutex_unlock(&qp->device->queues_lock);
    qp->batch_length = 0;
    return error;
}

static void add_send(struct ibv_qp_ex *verbs) {
    add(verbs, (struct work){.opcode = IBV_WR_SEND});
}

static void add_send_with_immediate(struct ibv_qp_ex *verbs, __be32 immediate) {
    add(verbs, (struct work){.opcode = IBV_WR_SEND_WITH_IMM, .immediate = immediate});
}

static void add_read(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address) {
    add(verbs,
        (struct work){.opcode = IBV_WR_RDMA_READ, .remote_key = key, .remote_address = address});
}

static void add_write(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address) {
    add(verbs,
        (struct work){.opcode = IBV_WR_RDMA_WRITE, .remote_key = key, .remote_address = address});
}

static void add_write_with_immediate(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address,
                                     __be32 immediate) {
    add(verbs, (struct work){.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                             .remote_key = key,
                             .remote_address = address,
                             .immediate = immediate});
}

static void set_peer(struct ibv_qp_ex *verbs, struct ibv_ah *ah, uint32_t qp, uint32_t qkey) {
    struct work *work = last_work(verbs);
    if (!work)
        return;
    const struct handle *handle = CONTAINER(ah, struct handle, verbs);
    work->peer = handle->host;
    work->peer_device = handle->device;
    work->peer_qp = qp;
    work->peer_qkey = qkey;
}

static void set_buffers(struct ibv_qp_ex *verbs, size_t count, const struct ibv_sge *buffers) {
    struct work *work = last_work(verbs);
    if (!work)
        return;
    if (count > (is_send(work) ? MAX_SEND_BUFFERS : MAX_RDMA_BUFFERS)) {
        qp_of(verbs)->batch_error = EINVAL;
        return;
    }
    work->buffer_count = count;
    for (size_t i = 0; i < count; i++) {
        work->buffers[i] = buffers[i];
        work->length += buffers[i].length;
    }
}

static void set_buffer(struct ibv_qp_ex *verbs, uint32_t key, uint64_t address, uint32_t length) {
    set_buffers(verbs, 1, &(struct ibv_sge){.addr = address, .length = length, .lkey = key});
}

static void append_inline(struct ibv_qp_ex *verbs, void *bytes, size_t length) {
    struct work *work = last_work(verbs);
    if (!work)
        return;
    if (!is_send(work) || length > MAX_INLINE - work->length) {
        qp_of(verbs)->batch_error = EINVAL;
        return;
    }
    work->is_inline = true;
    if (length)
        memcpy(work->inline_bytes + work->length, bytes, length);
    work->length += length;
}

static void set_inline(struct ibv_qp_ex *verbs, size_t count, const struct ibv_data_buf *buffers) {
    for (size_t i = 0; i < count; i++)
        append_inline(verbs, buffers[i].addr, buffers[i].length);
}

void qp_set_posting_functions(struct ibv_qp_ex *verbs) {
    verbs->wr_start = start;
    verbs->wr_abort = start;
    verbs->wr_complete = complete;
    verbs->wr_send = add_send;
    verbs->wr_send_imm = add_send_with_immediate;
    verbs->wr_rdma_read = add_read;
    verbs->wr_rdma_write = add_write;
    verbs->wr_rdma_write_imm = add_write_with_immediate;
    verbs->wr_set_ud_addr = set_peer;
    verbs->wr_set_sge = set_buffer;
    verbs->wr_set_sge_list = set_buffers;
    verbs->wr_set_inline_data = append_inline;
    verbs->wr_set_inline_data_list = set_inline;
}

static int post_send(struct ibv_qp_ex *verbs, const struct ibv_send_wr *request) {
    struct work work = {.opcode = request->opcode, .immediate = request->imm_data};
    if (!is_send(&work))
        return EINVAL;
    start(verbs);
    verbs->wr_id = request->wr_id;
    add(verbs, work);
    if (request->send_flags & IBV_SEND_INLINE) {
        for (int i = 0; i < request->num_sge; i++)
            append_inline(verbs, (void *)request->sg_list[i].addr, request->sg_list[i].length);
    } else {
        set_buffers(verbs, request->num_sge, request->sg_list);
    }
    set_peer(verbs, request->wr.ud.ah, request->wr.ud.remote_qpn, request->wr.ud.remote_qkey);
    return complete(verbs);
}

int qp_post_send(struct ibv_qp *verbs, struct ibv_send_wr *list, struct ibv_send_wr **refused) {
    int error = 0;
    while (list && !(error = post_send(&qp_of(verbs)->verbs, list)))
        list = list->next;
    if (error)
        *refused = list;
    return error;
}
