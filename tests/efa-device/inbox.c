/* An inbox and the free list are stacks. Processes map a host at different addresses, so a link is
 * a packet's index plus one, and 0 is the end. Reusing the last packet freed keeps few resident. */
#include "inbox.h"

static struct packet *packet_at(struct shared_host *host, uint32_t link) {
    return link ? &host->packets[link - 1] : NULL;
}

static uint32_t link_to(struct shared_host *host, const struct packet *packet) {
    return packet - host->packets + 1;
}

/* The high half of the free list's head counts its changes. Otherwise a sender that was paused
 * could find the same packet on top, and install a link that is out of date. */
static uint64_t changed_head(uint64_t head, uint32_t link) {
    return ((head >> 32) + 1) << 32 | link;
}

struct packet *packet_allocate(struct shared_host *host) {
    uint64_t head = host->free_packets;
    for (struct packet *top; (top = packet_at(host, head));)
        if (atomic_compare_exchange_weak(&host->free_packets, &head, changed_head(head, top->next)))
            return top;
    for (uint32_t end = host->packets_end; end < MAX_PACKETS;)
        if (atomic_compare_exchange_weak(&host->packets_end, &end, end + 1))
            return &host->packets[end];
    return NULL;
}

void packet_free(struct shared_host *host, struct packet *packet) {
    uint64_t head = host->free_packets;
    do
        packet->next = (uint32_t)head;
    while (!atomic_compare_exchange_weak(&host->free_packets, &head,
                                         changed_head(head, link_to(host, packet))));
}

void inbox_add(struct shared_host *host, struct shared_cq *cq, struct packet *packet) {
    uint32_t head = cq->inbox;
    do
        packet->next = head;
    while (!atomic_compare_exchange_weak(&cq->inbox, &head, link_to(host, packet)));
}

struct packet *inbox_take(struct shared_host *host, struct shared_cq *cq) {
    if (!cq->inbox)
        return NULL;
    uint32_t reversed = 0;
    for (uint32_t link = atomic_exchange(&cq->inbox, 0); link;) {
        uint32_t older = atomic_exchange(&packet_at(host, link)->next, reversed);
        reversed = link;
        link = older;
    }
    return packet_at(host, reversed);
}

struct packet *packet_after(struct shared_host *host, const struct packet *packet) {
    return packet_at(host, packet->next);
}
