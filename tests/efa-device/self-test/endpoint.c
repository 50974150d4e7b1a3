#include "endpoint.h"

#include <poll.h>
#include <time.h>

double milliseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

struct ibv_pd *open_domain(int device) {
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && device < count);
    return ibv_alloc_pd(ibv_open_device(devices[device]));
}

struct endpoint open_endpoint(int device) {
    struct endpoint it = {.domain = open_domain(device), .buffer = calloc(1, BUFFER_SIZE)};
    struct ibv_context *context = it.domain->context;
    it.channel = ibv_create_comp_channel(context);
    struct ibv_cq_init_attr_ex cq = {.cqe = 2 * QUEUE_SIZE, .channel = it.channel};
    struct efadv_cq_init_attr efa_cq = {0};
    CHECK(it.cq = efadv_create_cq(context, &cq, &efa_cq, sizeof efa_cq));
    struct ibv_qp_init_attr_ex qp = {
        .pd = it.domain,
        .send_cq = ibv_cq_ex_to_cq(it.cq),
        .recv_cq = ibv_cq_ex_to_cq(it.cq),
        .qp_type = IBV_QPT_DRIVER,
        .cap = {QUEUE_SIZE, QUEUE_SIZE, .max_send_sge = 1, .max_recv_sge = 1},
    };
    struct efadv_qp_init_attr efa_qp = {0};
    CHECK(it.qp = efadv_create_qp_ex(context, &qp, &efa_qp, sizeof efa_qp));
    struct ibv_qp_attr ready = {.qp_state = IBV_QPS_RTS, .qkey = 77};
    CHECK(ibv_modify_qp(it.qp, &ready, IBV_QP_STATE | IBV_QP_QKEY) == 0);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    CHECK(it.region = ibv_reg_mr(it.domain, it.buffer, BUFFER_SIZE, access));
    it.contact = (struct contact){.qp = it.qp->qp_num,
                                  .qkey = ready.qkey,
                                  .key = it.region->rkey,
                                  .buffer = (uintptr_t)it.buffer};
    CHECK(ibv_query_gid(context, 1, 0, &it.contact.gid) == 0);
    return it;
}

struct peer add_peer(struct endpoint *endpoint, struct contact contact) {
    struct ibv_ah_attr address = {.grh.dgid = contact.gid, .is_global = 1, .port_num = 1};
    struct peer peer = {contact, ibv_create_ah(endpoint->domain, &address)};
    CHECK(peer.handle);
    return peer;
}

void post_receive(struct endpoint *endpoint, uint64_t id) {
    struct ibv_sge buffer = {(uintptr_t)endpoint->buffer + id * MESSAGE_SIZE, MESSAGE_SIZE,
                             endpoint->region->lkey};
    struct ibv_recv_wr request = {.wr_id = id, .sg_list = &buffer, .num_sge = 1}, *refused;
    CHECK(ibv_post_recv(endpoint->qp, &request, &refused) == 0);
}

int post(struct endpoint *endpoint, enum ibv_wr_opcode opcode, struct peer peer, uint64_t id) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(endpoint->qp);
    uint64_t start = (uintptr_t)endpoint->buffer;
    ibv_wr_start(qp);
    qp->wr_id = id;
    if (opcode == IBV_WR_SEND) {
        ibv_wr_send(qp);
        ibv_wr_set_sge(qp, endpoint->region->lkey, start + id * MESSAGE_SIZE, MESSAGE_SIZE);
    } else {
        if (opcode == IBV_WR_RDMA_READ)
            ibv_wr_rdma_read(qp, peer.contact.key, peer.contact.buffer);
        else if (opcode == IBV_WR_RDMA_WRITE)
            ibv_wr_rdma_write(qp, peer.contact.key, peer.contact.buffer);
        else
            ibv_wr_rdma_write_imm(qp, peer.contact.key, peer.contact.buffer, id);
        ibv_wr_set_sge(qp, endpoint->region->lkey, start, BUFFER_SIZE);
    }
    ibv_wr_set_ud_addr(qp, peer.handle, peer.contact.qp, peer.contact.qkey);
    return ibv_wr_complete(qp);
}

bool try_poll(struct endpoint *endpoint, struct result *result) {
    struct ibv_cq_ex *cq = endpoint->cq;
    if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
        return false;
    *result = (struct result){cq->wr_id, cq->status, ibv_wc_read_opcode(cq),
                              ibv_wc_read_vendor_err(cq), ibv_wc_read_imm_data(cq)};
    ibv_end_poll(cq);
    return true;
}

bool channel_wakes(struct endpoint *endpoint, int timeout_ms) {
    struct pollfd channel = {.fd = endpoint->channel->fd, .events = POLLIN};
    if (poll(&channel, 1, timeout_ms) != 1)
        return false;
    struct ibv_cq *cq;
    void *context;
    CHECK(ibv_get_cq_event(endpoint->channel, &cq, &context) == 0);
    CHECK(cq == ibv_cq_ex_to_cq(endpoint->cq));
    ibv_ack_cq_events(cq, 1);
    return true;
}

struct result wait_for(struct endpoint *endpoint) {
    struct result result;
    while (!try_poll(endpoint, &result)) {
        CHECK(ibv_req_notify_cq(ibv_cq_ex_to_cq(endpoint->cq), 0) == 0);
        if (try_poll(endpoint, &result))
            break;
        CHECK(channel_wakes(endpoint, 10000));
    }
    return result;
}

struct result perform(struct endpoint *endpoint, enum ibv_wr_opcode opcode, struct peer peer) {
    CHECK(post(endpoint, opcode, peer, 0) == 0);
    return wait_for(endpoint);
}
