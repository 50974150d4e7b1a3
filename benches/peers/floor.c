/* The floor: a fetch on raw libfabric, with no store, leases, threads or error handling. It forks
 * an owner and a requester, each spinning on a core of its own, that meet on loopback.
 *
 *   floor sizes=64,4096 [iters=N] [window=N] [read=yes] ...
 *
 *   provider=NAME         tcp, net (native tcp in libfabric 1.17) or shm
 *   inline=BYTES          a batch up to this size rides in the reply
 *   chunk=BYTES depth=N   the length of a read, and the number in flight
 *   buffer=reuse|fresh    one warm buffer, or untouched huge pages for each fetch
 */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

#define CHECK(call) check(call, #call)
/* Retries while the provider is busy. Reading no entries makes progress and consumes nothing. */
#define POST(call)                                                                                 \
    while (check(call, #call) == -FI_EAGAIN)                                                       \
    fi_cq_read(queue, NULL, 0)

enum { TRIGGER_TAG = 1, FIRST_REPLY_TAG = 256, BURST = 16, LIFETIME_SECONDS = 300 };

/* The size stands for a key: the owner serves that much of one batch. Size 0 stops it. */
struct trigger {
    uint64_t slot, size;
};

struct reply {
    uint64_t size, base, key;
    char bytes[];
};

static struct fetch {
    struct reply *reply;
    uint64_t *buffer;
    size_t unposted; /* bytes that no read has asked for yet */
    size_t reads;    /* in flight */
} fetches[MAX_WINDOW];

static struct options options;
static size_t inline_len, chunk, depth;
static bool fresh;

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_cq *queue;
static struct fid_ep *endpoint;
static fi_addr_t peer;
static size_t reads_in_flight, unfinished;

static long check(long status, const char *call) {
    if (status < 0 && status != -FI_EAGAIN)
        fail("%s: %s", call, fi_strerror(-status));
    return status;
}

static void open_endpoint(const char *provider) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_TAGGED | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    const char *node = strcmp(provider, "shm") ? "127.0.0.1" : NULL;
    CHECK(fi_getinfo(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, hints, &info));
    fi_freeinfo(hints);

    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_MSG};
    attr.wait_obj = FI_WAIT_NONE;
    CHECK(fi_cq_open(domain, &attr, &queue, NULL));
    CHECK(fi_endpoint(domain, info, &endpoint, NULL));
    CHECK(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
}

/* Enables the endpoint, and swaps names with the other process. */
static void meet(int socket) {
    struct fid_av *addresses;
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
    CHECK(fi_ep_bind(endpoint, &addresses->fid, 0));
    CHECK(fi_enable(endpoint));
    char name[256] = {0};
    size_t len = sizeof name;
    CHECK(fi_getname(&endpoint->fid, name, &len));
    REQUIRE(write(socket, name, sizeof name) == sizeof name);
    REQUIRE(read(socket, name, sizeof name) == sizeof name);
    REQUIRE(fi_av_insert(addresses, name, 1, &peer, 0, NULL) == 1);
}

static void receive(void *buffer, size_t len, uint64_t tag, void *context) {
    POST(fi_trecv(endpoint, buffer, len, NULL, FI_ADDR_UNSPEC, tag, 0, context));
}

static void serve(int socket) {
    static struct trigger triggers[MAX_WINDOW];
    uint64_t *batch = allocate(options.largest, true);
    fill(batch, options.largest, 0);
    meet(socket);
    struct fid_mr *region;
    CHECK(fi_mr_reg(domain, batch, options.largest, FI_REMOTE_READ, 0, 1, 0, &region, NULL));
    struct reply reply = {
        .base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)batch : 0,
        .key = fi_mr_key(region),
    };
    for (size_t i = 0; i < MAX_WINDOW; i++)
        receive(&triggers[i], sizeof *triggers, TRIGGER_TAG, &triggers[i]);

    for (;;) {
        struct fi_cq_msg_entry entries[BURST];
        long count = CHECK(fi_cq_read(queue, entries, BURST));
        for (long i = 0; i < count; i++) {
            if (!(entries[i].flags & FI_RECV))
                continue;
            struct trigger *trigger = entries[i].op_context;
            if (!trigger->size)
                return;
            /* The size changes only between samples, when no send still uses the reply. */
            reply.size = trigger->size;
            uint64_t tag = FIRST_REPLY_TAG + trigger->slot;
            if (reply.size <= inline_len) {
                struct iovec parts[] = {{&reply, sizeof reply}, {batch, reply.size}};
                POST(fi_tsendv(endpoint, parts, NULL, 2, peer, tag, NULL));
            } else {
                POST(fi_tinject(endpoint, &reply, sizeof reply, peer, tag));
            }
            receive(trigger, sizeof *trigger, TRIGGER_TAG, trigger);
        }
    }
}

static void send_trigger(struct trigger trigger) {
    POST(fi_tinject(endpoint, &trigger, sizeof trigger, peer, TRIGGER_TAG));
}

static void on_reply(struct fetch *fetch) {
    size_t size = fetch->reply->size;
    if (fresh)
        fetch->buffer = allocate(size, true);
    if (size <= inline_len) {
        memcpy(fetch->buffer, fetch->reply->bytes, size);
        unfinished--;
    } else {
        fetch->unposted = size;
    }
}

static void on_read(struct fetch *fetch) {
    reads_in_flight--;
    if (--fetch->reads == 0 && !fetch->unposted)
        unfinished--;
}

static void post_reads(struct fetch *fetch) {
    while (fetch->unposted && reads_in_flight < depth) {
        size_t offset = fetch->reply->size - fetch->unposted;
        size_t len = fetch->unposted < chunk ? fetch->unposted : chunk;
        POST(fi_read(endpoint, (char *)fetch->buffer + offset, len, NULL, peer,
                     fetch->reply->base + offset, fetch->reply->key, fetch));
        fetch->unposted -= len;
        fetch->reads++;
        reads_in_flight++;
    }
}

static void progress(void) {
    for (size_t slot = 0; slot < options.window; slot++)
        post_reads(&fetches[slot]);
    struct fi_cq_msg_entry entries[BURST];
    long count = CHECK(fi_cq_read(queue, entries, BURST));
    for (long i = 0; i < count; i++) {
        if (entries[i].flags & FI_RECV)
            on_reply(entries[i].op_context);
        else
            on_read(entries[i].op_context);
    }
}

static double take_sample(size_t size) {
    double start = now();
    for (size_t slot = 0; slot < options.window; slot++) {
        struct fetch *fetch = &fetches[slot];
        receive(fetch->reply, sizeof *fetch->reply + inline_len, FIRST_REPLY_TAG + slot, fetch);
        send_trigger((struct trigger){slot, size});
    }
    for (unfinished = options.window; unfinished;)
        progress();
    for (size_t slot = 0; options.read && slot < options.window; slot++)
        read_every_byte(fetches[slot].buffer, size);
    double seconds = now() - start;

    for (size_t slot = 0; slot < options.window; slot++) {
        verify(fetches[slot].buffer, size, 0);
        spoil(fetches[slot].buffer, size);
        if (fresh)
            free(fetches[slot].buffer);
    }
    return seconds;
}

static void measure(size_t size) {
    for (size_t slot = 0; !fresh && slot < options.window; slot++)
        fetches[slot].buffer = allocate_zeroed(size, true);
    struct samples samples = plan_samples(&options, size * options.window);
    while (!is_warm(&samples))
        take_sample(size);
    while (samples.count < samples.wanted)
        samples.seconds[samples.count++] = take_sample(size);
    report(&samples, size, "\"window\":%zu,\"provider\":\"%s\",\"libfabric\":\"%d.%d\"",
           options.window, info->fabric_attr->prov_name, FI_MAJOR(fi_version()),
           FI_MINOR(fi_version()));
    for (size_t slot = 0; !fresh && slot < options.window; slot++)
        free(fetches[slot].buffer);
}

static void request(int socket, pid_t owner) {
    meet(socket);
    for (size_t slot = 0; slot < options.window; slot++)
        fetches[slot].reply = allocate(sizeof(struct reply) + inline_len, false);
    for (size_t i = 0; i < options.size_count; i++)
        measure(options.sizes[i]);
    send_trigger((struct trigger){0});
    int status;
    while (!waitpid(owner, &status, WNOHANG))
        fi_cq_read(queue, NULL, 0);
    REQUIRE(status == 0);
}

int main(int argc, char **argv) {
    options = read_options(argc, argv);
    const char *provider = text_option("provider", "tcp");
    inline_len = number_option("inline", strcmp(provider, "shm") ? 64 << 10 : 2 << 10);
    chunk = number_option("chunk", 1 << 20);
    depth = number_option("depth", 2);
    fresh = choice_option("buffer", "reuse", "fresh");
    finish_options();
    REQUIRE(chunk && depth);

    int sockets[2];
    REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t owner = fork();
    REQUIRE(owner >= 0);
    bool is_requester = owner != 0;
    close(sockets[!is_requester]);
    /* Neither side notices the other's death, so neither may spin for ever. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    alarm(LIFETIME_SECONDS);
    bind_to_core(is_requester);
    open_endpoint(provider);
    if (is_requester)
        request(sockets[1], owner);
    else
        serve(sockets[0]);
    return fi_close(&endpoint->fid); /* removes the shm provider's files */
}
