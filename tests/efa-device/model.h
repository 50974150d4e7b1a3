/* The limits and the error codes of an EFA device. */
#pragma once

enum {
    MAX_DEVICES = 32,
    MAX_QUEUE_PAIRS = 256,
    MAX_COMPLETION_QUEUES = 512,
    MAX_COMPLETIONS = 32768,
    MAX_DOMAINS = 256,
    MAX_ADDRESS_HANDLES = 4096,
    MAX_REGIONS = 1 << 18,
    MAX_REGION_GIB = 96,
    MAX_SENDS = 4096,
    /* Each buffer of a receive takes one descriptor. */
    MAX_RECEIVE_DESCRIPTORS = 32768,
    MAX_SEND_BUFFERS = 2,
    MAX_RECEIVE_BUFFERS = 3,
    MAX_RDMA_BUFFERS = 1,
    MAX_INLINE = 32,
    MAX_MESSAGE = 8928,
    MAX_RDMA = 1 << 30,

    VENDOR_ID = 0x1d0f,
    /* A bit of efadv_device_attr.device_caps that Debian 12's header lacks. */
    CAPABILITY_RDMA_WRITE = 1 << 3,
    /* The source of a message from a sender for whom the receiver has no address handle. */
    UNKNOWN_SENDER = 0xffff,
    /* The value of rnr_retry that sets no limit. */
    RETRY_FOR_EVER = 7,
};

/* A completion's vendor error, from which libfabric derives its own. */
enum status {
    STATUS_OK = 0,
    STATUS_BAD_LOCAL_KEY = 5,
    STATUS_BAD_LOCAL_LENGTH = 6,
    STATUS_BAD_REMOTE_KEY = 7,
    STATUS_NO_QUEUE_PAIR = 9,
    STATUS_NO_RECEIVE = 10,
    STATUS_RECEIVE_TOO_SHORT = 11,
    STATUS_STOPPED_ANSWERING = 13,
    STATUS_UNKNOWN_TO_PEER = 14,
    STATUS_NEVER_ANSWERED = 15,
};
