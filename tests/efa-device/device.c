/* Listing, opening and describing devices. */
#include "device.h"

#include <stdio.h>

#include "channel.h"
#include "qp.h"
#include "settings.h"
#include "topology.h"

#undef ibv_get_device_list
#undef ibv_query_port

static struct device devices[MAX_DEVICES];

static void create_devices(void) {
    struct host *host = this_host();
    for (unsigned i = 0; i < settings()->devices; i++) {
        struct device *device = &devices[i];
        struct place place = place_of(i);
        *device = (struct device){
            .verbs = {.node_type = IBV_NODE_UNSPECIFIED,
                      .transport_type = IBV_TRANSPORT_UNSPECIFIED},
            .index = i,
            .shared = &host->shared->devices[i],
            .queues_lock = PTHREAD_MUTEX_INITIALIZER,
            .tables_lock = PTHREAD_MUTEX_INITIALIZER,
            .random = {i, host->address.token, host->address.token >> 16},
        };
        strcpy(device->verbs.name, place.name);
        sprintf(device->verbs.ibdev_path, "/sys/class/infiniband/%s", place.name);
    }
}

EXPORT struct ibv_device **ibv_get_device_list(int *length) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_devices);
    struct ibv_device **list = allocate_zeroed((MAX_DEVICES + 1) * sizeof *list);
    for (unsigned i = 0; i < settings()->devices; i++)
        list[i] = &devices[i].verbs;
    if (length)
        *length = settings()->devices;
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list) {
    free(list);
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct verbs_context *extended = allocate_zeroed(sizeof *extended);
    extended->sz = sizeof *extended;
    extended->context = (struct ibv_context){
        .device = device,
        .ops = {.post_send = qp_post_send,
                .post_recv = qp_post_receive,
                .req_notify_cq = channel_arm},
        .cmd_fd = -1,
        .async_fd = -1,
        /* libfabric takes a single vector to mean that completions raise no interrupts. */
        .num_comp_vectors = 2,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    return &extended->context;
}

EXPORT int ibv_close_device(struct ibv_context *context) {
    free(CONTAINER(context, struct verbs_context, context));
    return 0;
}

EXPORT int ibv_query_device(UNUSED struct ibv_context *context, struct ibv_device_attr *out) {
    *out = (struct ibv_device_attr){
        .fw_ver = "0.0.0.0",
        .vendor_id = VENDOR_ID,
        .vendor_part_id = pci_device_id(),
        .max_qp = MAX_QUEUE_PAIRS,
        .max_qp_wr = MAX_SENDS,
        .max_sge = MAX_SEND_BUFFERS,
        .max_sge_rd = settings()->reads ? MAX_RDMA_BUFFERS : 0,
        .max_cq = MAX_COMPLETION_QUEUES,
        .max_cqe = MAX_COMPLETIONS,
        .max_mr = MAX_REGIONS,
        .max_mr_size = (uint64_t)MAX_REGION_GIB << 30,
        .max_pd = MAX_DOMAINS,
        .max_ah = MAX_ADDRESS_HANDLES,
        .max_pkeys = 1,
        .phys_port_cnt = 1,
    };
    return 0;
}

EXPORT int efadv_query_device(UNUSED struct ibv_context *context, struct efadv_device_attr *out,
                              uint32_t size) {
    struct efadv_device_attr attributes = {
        .max_sq_wr = MAX_SENDS,
        .max_rq_wr = MAX_RECEIVE_DESCRIPTORS,
        .max_sq_sge = MAX_SEND_BUFFERS,
        .max_rq_sge = MAX_RECEIVE_BUFFERS,
        .inline_buf_size = MAX_INLINE,
        .device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID |
                       (settings()->reads ? EFADV_DEVICE_ATTR_CAPS_RDMA_READ : 0) |
                       (settings()->writes ? CAPABILITY_RDMA_WRITE : 0),
        .max_rdma_size = settings()->reads ? MAX_RDMA : 0,
    };
    /* The caller's header may be older or newer than ours. */
    memset(out, 0, size);
    memcpy(out, &attributes, size < sizeof attributes ? size : sizeof attributes);
    return 0;
}

EXPORT int ibv_query_port(UNUSED struct ibv_context *context, uint8_t port,
                          struct _compat_ibv_port_attr *compatible) {
    enum { LINK_UP = 5, FOUR_LANES = 2, LANE_OF_25_GBIT = 32 };
    if (port != 1)
        return EINVAL;
    struct ibv_port_attr *out = (struct ibv_port_attr *)compatible;
    out->state = IBV_PORT_ACTIVE;
    out->phys_state = LINK_UP;
    out->max_mtu = out->active_mtu = IBV_MTU_4096;
    out->max_msg_sz = MAX_MESSAGE;
    out->gid_tbl_len = out->pkey_tbl_len = 1;
    out->active_width = FOUR_LANES;
    out->active_speed = LANE_OF_25_GBIT;
    return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, UNUSED uint8_t port, UNUSED int index,
                         union ibv_gid *gid) {
    struct address address = address_of(this_host(), device_of(context)->index);
    memcpy(gid, &address, sizeof address);
    return 0;
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    static _Atomic uint32_t domains;
    struct ibv_pd *domain = allocate_zeroed(sizeof *domain);
    *domain = (struct ibv_pd){.context = context, .handle = ++domains};
    return domain;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *domain) {
    free(domain);
    return 0;
}

/* As on Linux 5.13 and later. */
EXPORT enum ibv_fork_status ibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}

EXPORT int ibv_fork_init(void) {
    return 0;
}

EXPORT int ibv_query_qp_data_in_order(UNUSED struct ibv_qp *qp, UNUSED enum ibv_wr_opcode opcode,
                                      UNUSED uint32_t flags) {
    return 0;
}

/* These two would give libfabric the device's own rings. Refused, it goes through the verbs. */
EXPORT int efadv_query_cq(void) {
    return EOPNOTSUPP;
}

EXPORT int efadv_query_qp_wqs(void) {
    return EOPNOTSUPP;
}
