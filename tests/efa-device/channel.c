/* A channel's descriptor is a timerfd. Whoever adds a completion to an armed queue sets that timer
 * for when the completion is due, and borrows the descriptor if it is another process's.
 *
 * shared_cq.wake_at is DISARMED, ARMED, or the time that the timer is to be set for. */
#include "channel.h"

#include <sys/syscall.h>
#include <sys/timerfd.h>

#include "cq.h"

#define DISARMED ((nanos)0)
#define ARMED UINT64_MAX

struct channel {
    struct ibv_comp_channel verbs;
    struct ibv_cq *cq;
};

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (timer < 0)
        return NULL;
    struct channel *channel = allocate_zeroed(sizeof *channel);
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = timer};
    return &channel->verbs;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    if (channel->refcnt)
        return EBUSY;
    close(channel->fd);
    free(channel);
    return 0;
}

void channel_attach(struct ibv_comp_channel *channel, struct ibv_cq *cq) {
    if (channel->refcnt++)
        die("a completion channel can serve only one queue");
    CONTAINER(channel, struct channel, verbs)->cq = cq;
}

/* Gives -1 if the process or the descriptor has gone. */
static int borrow_descriptor(pid_t pid, int descriptor) {
    int process = syscall(SYS_pidfd_open, pid, 0);
    int copy = process < 0 ? -1 : syscall(SYS_pidfd_getfd, process, descriptor, 0);
    if (copy < 0 && errno != ESRCH && errno != EBADF)
        die("cannot wake process %d through pidfd_getfd: %m", pid);
    if (process >= 0)
        close(process);
    return copy;
}

static void set_timer(int timer, struct shared_cq *cq) {
    /* Two processes can set it in either order, so each goes on until it has set the latest. */
    nanos set = DISARMED;
    for (nanos wanted; (wanted = cq->wake_at) != set && wanted != DISARMED && wanted != ARMED;) {
        struct itimerspec expiry = {.it_value = to_timespec(set = wanted)};
        timerfd_settime(timer, TFD_TIMER_ABSTIME, &expiry, NULL);
    }
    if (set != DISARMED && set <= now())
        atomic_compare_exchange_strong(&cq->wake_at, &set, DISARMED);
}

void channel_wake(const struct host *host, struct shared_cq *cq, nanos due) {
    nanos wake_at = cq->wake_at;
    while (due < wake_at && !atomic_compare_exchange_weak(&cq->wake_at, &wake_at, due))
        continue;
    if (wake_at == DISARMED)
        return;
    /* Even if an earlier time is there, whoever put it may be stopped before it sets the timer. */
    if (host == this_host()) {
        set_timer(cq->timer, cq);
        return;
    }
    int timer = borrow_descriptor(host->address.pid, cq->timer);
    if (timer >= 0) {
        set_timer(timer, cq);
        close(timer);
    }
}

/* Completions that are in the queue already give no event, so a caller must poll after arming. */
int channel_arm(struct ibv_cq *verbs, int solicited_only) {
    if (solicited_only)
        return EOPNOTSUPP;
    if (!verbs->channel)
        return 0;
    struct cq *cq = cq_of(verbs);
    pthread_mutex_lock(&cq->device->queues_lock);
    cq->shared->wake_at = ARMED;
    nanos armed = now();
    cq_collect_packets(cq);
    nanos due = schedule_first_after(&cq->schedule, armed);
    if (due)
        channel_wake(this_host(), cq->shared, due);
    pthread_mutex_unlock(&cq->device->queues_lock);
    return 0;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    uint64_t expiries;
    if (read(channel->fd, &expiries, sizeof expiries) < 0)
        return -1;
    *cq = CONTAINER(channel, struct channel, verbs)->cq;
    *context = (*cq)->cq_context;
    struct shared_cq *shared = cq_of(*cq)->shared;
    nanos wake_at = shared->wake_at;
    if (wake_at <= now())
        atomic_compare_exchange_strong(&shared->wake_at, &wake_at, DISARMED);
    return 0;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned events) {
    cq->comp_events_completed += events;
}
