/* Shows that each feature of the stand-in works. Run it with ci/efa-run.
 *
 * Times are checked from below where possible, since a busy machine can only add to them. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

/* Two endpoints that know each other, on devices 0 and 1 of this process. */
static struct endpoint a, b;
static struct peer to_a, to_b;

static void open_pair(void) {
    a = open_endpoint(0);
    b = open_endpoint(1);
    to_b = add_peer(&a, b.contact);
    to_a = add_peer(&b, a.contact);
}

/* Opens `a` here, and `b` in a child that runs `script` and then waits to be killed. */
static pid_t open_pair_of_processes(void (*script)(void)) {
    int up[2], down[2];
    struct contact contact;
    CHECK(pipe(up) == 0 && pipe(down) == 0);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        b = open_endpoint(1);
        memset(b.buffer, 'b', BUFFER_SIZE);
        CHECK(read(down[0], &contact, sizeof contact) == sizeof contact);
        to_a = add_peer(&b, contact);
        CHECK(write(up[1], &b.contact, sizeof contact) == sizeof contact);
        if (script)
            script();
        for (;;)
            pause();
    }
    a = open_endpoint(0);
    CHECK(write(down[1], &a.contact, sizeof contact) == sizeof contact);
    CHECK(read(up[0], &contact, sizeof contact) == sizeof contact);
    to_b = add_peer(&a, contact);
    return child;
}

static void signal_and_wait(pid_t child, int signal) {
    CHECK(kill(child, signal) == 0 && waitpid(child, NULL, WUNTRACED) == child);
}

static bool failed_with(struct result result, enum ibv_wc_status status, uint32_t vendor_error) {
    return result.status == status && result.vendor_error == vendor_error;
}

static void a_message_takes_one_delay_and_a_read_two(void) {
    open_pair();
    post_receive(&b, 0);
    double began = milliseconds();
    post(&a, IBV_WR_SEND, to_b, 0);
    CHECK(wait_for(&b).opcode == IBV_WC_RECV && milliseconds() - began >= 50);
    CHECK(wait_for(&a).status == IBV_WC_SUCCESS && milliseconds() - began >= 100);

    began = milliseconds();
    post(&a, IBV_WR_RDMA_READ, to_b, 0);
    b.buffer[0] = 'x';
    CHECK(wait_for(&a).status == IBV_WC_SUCCESS && milliseconds() - began >= 100);
    CHECK(a.buffer[0] == 'x');
}

/* Sends a queue's worth of numbered messages, and counts the places where order is broken. */
static void count_disorder(int *in_deliveries, int *in_completions) {
    open_pair();
    for (int i = 0; i < QUEUE_SIZE; i++) {
        post_receive(&b, i);
        a.buffer[i * MESSAGE_SIZE] = i;
        CHECK(post(&a, IBV_WR_SEND, to_b, i) == 0);
    }
    bool seen[QUEUE_SIZE] = {0};
    *in_deliveries = *in_completions = 0;
    for (int i = 0; i < QUEUE_SIZE; i++) {
        int number = b.buffer[wait_for(&b).id * MESSAGE_SIZE];
        CHECK(!seen[number]);
        seen[number] = true;
        *in_deliveries += number != i;
        *in_completions += wait_for(&a).id != (uint64_t)i;
    }
}

static void a_delay_alone_keeps_the_order(void) {
    int in_deliveries, in_completions;
    count_disorder(&in_deliveries, &in_completions);
    CHECK(in_deliveries == 0 && in_completions == 0);
}

static void reordering_shuffles_deliveries_and_completions(void) {
    int in_deliveries, in_completions;
    count_disorder(&in_deliveries, &in_completions);
    CHECK(in_deliveries > QUEUE_SIZE / 2 && in_completions > QUEUE_SIZE / 2);
}

/* How long two reads of 1 MiB take together, each between the given devices. */
static double time_two_reads(const int readers[2], const int sources[2]) {
    struct endpoint reader[2];
    struct peer source[2];
    for (int i = 0; i < 2; i++) {
        reader[i] = open_endpoint(readers[i]);
        struct endpoint owner = open_endpoint(sources[i]);
        add_peer(&owner, reader[i].contact);
        source[i] = add_peer(&reader[i], owner.contact);
    }
    double began = milliseconds();
    for (int i = 0; i < 2; i++)
        post(&reader[i], IBV_WR_RDMA_READ, source[i], 0);
    for (int i = 0; i < 2; i++)
        CHECK(wait_for(&reader[i]).status == IBV_WC_SUCCESS);
    return milliseconds() - began;
}

static void a_rate_binds_the_reader_and_the_source(void) {
    const double one_read = MIB / 2e3;
    CHECK(time_two_reads((int[]){0, 0}, (int[]){2, 3}) >= 2 * one_read);
    CHECK(time_two_reads((int[]){0, 1}, (int[]){2, 2}) >= 2 * one_read);
    double apart = time_two_reads((int[]){0, 1}, (int[]){2, 3});
    CHECK(apart >= one_read && apart < 2 * one_read);
}

static void a_rate_binds_messages(void) {
    open_pair();
    double began = milliseconds();
    for (int i = 0; i < 100 * QUEUE_SIZE; i++) {
        if (i >= QUEUE_SIZE)
            CHECK(wait_for(&a).status == IBV_WC_SUCCESS && wait_for(&b).opcode == IBV_WC_RECV);
        post_receive(&b, 0);
        CHECK(post(&a, IBV_WR_SEND, to_b, 0) == 0);
    }
    CHECK(milliseconds() - began >= 99 * QUEUE_SIZE * MESSAGE_SIZE / 2e3);
}

static void a_stopped_peer_is_read_and_a_killed_one_refuses(void) {
    pid_t child = open_pair_of_processes(NULL);
    signal_and_wait(child, SIGSTOP);
    CHECK(perform(&a, IBV_WR_RDMA_READ, to_b).status == IBV_WC_SUCCESS);
    CHECK(a.buffer[0] == 'b' && a.buffer[BUFFER_SIZE - 1] == 'b');
    signal_and_wait(child, SIGKILL);
    CHECK(failed_with(perform(&a, IBV_WR_RDMA_READ, to_b), IBV_WC_REM_INV_RD_REQ_ERR, 9));
    CHECK(failed_with(perform(&a, IBV_WR_SEND, to_b), IBV_WC_REM_INV_RD_REQ_ERR, 9));
}

static void a_vanished_peer_times_out(void) {
    pid_t child = open_pair_of_processes(NULL);
    CHECK(perform(&a, IBV_WR_RDMA_READ, to_b).status == IBV_WC_SUCCESS);
    signal_and_wait(child, SIGKILL);
    double began = milliseconds();
    CHECK(failed_with(perform(&a, IBV_WR_RDMA_READ, to_b), IBV_WC_RESP_TIMEOUT_ERR, 13));
    CHECK(failed_with(perform(&a, IBV_WR_SEND, to_b), IBV_WC_RESP_TIMEOUT_ERR, 13));
    CHECK(milliseconds() - began >= 200);

    struct endpoint stranger = open_endpoint(2);
    struct peer gone = add_peer(&stranger, to_b.contact);
    CHECK(failed_with(perform(&stranger, IBV_WR_SEND, gone), IBV_WC_RESP_TIMEOUT_ERR, 15));
}

static void send_after_a_pause(void) {
    usleep(100000);
    post(&b, IBV_WR_SEND, to_a, 0);
    wait_for(&b);
    post(&b, IBV_WR_SEND, to_a, 0);
    wait_for(&b);
}

static void another_process_wakes_a_sleeper_once_per_arming(void) {
    open_pair_of_processes(send_after_a_pause);
    CHECK(ibv_req_notify_cq(ibv_cq_ex_to_cq(a.cq), 0) == 0);
    post_receive(&a, 0);
    struct result result;
    CHECK(channel_wakes(&a, 10000) && try_poll(&a, &result) && a.buffer[0] == 'b');

    post_receive(&a, 1);
    CHECK(!channel_wakes(&a, 200));
    CHECK(wait_for(&a).id == 1);
    CHECK(ibv_req_notify_cq(ibv_cq_ex_to_cq(a.cq), 0) == 0);
    CHECK(!channel_wakes(&a, 50));
}

static void echo(void) {
    for (post_receive(&b, 0);;) {
        if (wait_for(&b).opcode == IBV_WC_RECV) {
            post_receive(&b, 0);
            post(&b, IBV_WR_SEND, to_a, 0);
        }
    }
}

static void no_wake_up_is_lost(void) {
    open_pair_of_processes(echo);
    for (int round = 0; round < 5000; round++) {
        post_receive(&a, 0);
        post(&a, IBV_WR_SEND, to_b, 0);
        CHECK(wait_for(&a).status == IBV_WC_SUCCESS && wait_for(&a).status == IBV_WC_SUCCESS);
    }
}

static void the_limit_counts_whole_pages_on_every_device(void) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur == 64 * MIB);
    char *pages = mmap(NULL, 32 * MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *first = ibv_reg_mr(open_domain(0), pages, 32 * MIB, 0);
    CHECK(first && ibv_reg_mr(open_domain(1), pages + 1, 32 * MIB - 2, 0));
    CHECK(!ibv_reg_mr(open_domain(2), pages, 1, 0) && errno == ENOMEM);
    CHECK(ibv_dereg_mr(first) == 0 && ibv_reg_mr(open_domain(2), pages, 1, 0));
    CHECK(!ibv_reg_mr(open_domain(2), pages, 1, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
}

static void *register_two_mib(void *domain) {
    static char memory[2 * MIB];
    CHECK(ibv_reg_mr(domain, memory, sizeof memory, 0));
    return NULL;
}

static void registrations_take_time_and_overlap(void) {
    double began = milliseconds();
    register_two_mib(open_domain(0));
    CHECK(milliseconds() - began >= 200);
    pthread_t threads[4];
    began = milliseconds();
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, register_two_mib, open_domain(i));
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    CHECK(milliseconds() - began < 4 * 200);
}

static void a_write_lands_and_its_immediate_takes_a_receive(void) {
    open_pair();
    a.buffer[BUFFER_SIZE - 1] = 'a';
    struct result result = perform(&a, IBV_WR_RDMA_WRITE, to_b);
    CHECK(result.status == IBV_WC_SUCCESS && result.opcode == IBV_WC_RDMA_WRITE);
    CHECK(b.buffer[BUFFER_SIZE - 1] == 'a' && !try_poll(&b, &result));
    post_receive(&b, 3);
    post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, to_b, 42);
    result = wait_for(&b);
    CHECK(result.id == 3 && result.opcode == IBV_WC_RECV_RDMA_WITH_IMM && result.immediate == 42);
}

static void a_device_without_rdma_grants_none(void) {
    struct ibv_pd *domain = open_domain(0);
    struct efadv_device_attr device;
    CHECK(efadv_query_device(domain->context, &device, sizeof device) == 0);
    CHECK(!(device.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ) && !device.max_rdma_size);
    CHECK(!ibv_reg_mr(domain, &device, 1, IBV_ACCESS_REMOTE_READ) && errno == EOPNOTSUPP);
}

static void keys_handles_and_queue_sizes_are_enforced(void) {
    open_pair();
    struct peer wrong = to_b;
    wrong.contact.buffer++;
    CHECK(failed_with(perform(&a, IBV_WR_RDMA_READ, wrong), IBV_WC_REM_ACCESS_ERR, 7));
    wrong.contact.qkey++;
    CHECK(failed_with(perform(&a, IBV_WR_SEND, wrong), IBV_WC_REM_INV_RD_REQ_ERR, 9));
    CHECK(ibv_dereg_mr(b.region) == 0);
    CHECK(ibv_reg_mr(b.domain, b.buffer, BUFFER_SIZE, IBV_ACCESS_REMOTE_READ));
    CHECK(failed_with(perform(&a, IBV_WR_RDMA_READ, to_b), IBV_WC_REM_ACCESS_ERR, 7));
    CHECK(ibv_destroy_ah(to_a.handle) == 0);
    CHECK(failed_with(perform(&a, IBV_WR_RDMA_READ, to_b), IBV_WC_REM_OP_ERR, 14));

    CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.rnr_retry = 3}, IBV_QP_RNR_RETRY) == 0);
    CHECK(failed_with(perform(&a, IBV_WR_SEND, to_b), IBV_WC_RNR_RETRY_EXC_ERR, 10));
    a.region->lkey++;
    CHECK(failed_with(perform(&a, IBV_WR_SEND, to_b), IBV_WC_LOC_PROT_ERR, 5));
    for (int i = 0; i < QUEUE_SIZE; i++)
        CHECK(post(&a, IBV_WR_SEND, to_b, 0) == 0);
    CHECK(post(&a, IBV_WR_SEND, to_b, 0) == ENOMEM);
}

/* clang-format off */
#define CASE(function, ...) {#function, function, {__VA_ARGS__}}
/* clang-format on */
static const struct {
    const char *name;
    void (*run)(void);
    char *variables[2];
} CASES[] = {
    CASE(a_message_takes_one_delay_and_a_read_two, "BT_TEST_EFA_DELAY_US=50000"),
    CASE(a_delay_alone_keeps_the_order, "BT_TEST_EFA_DELAY_US=1000"),
    CASE(reordering_shuffles_deliveries_and_completions, "BT_TEST_EFA_REORDER_US=100000"),
    CASE(a_rate_binds_the_reader_and_the_source, "BT_TEST_EFA_RATE_MBS=2"),
    CASE(a_rate_binds_messages, "BT_TEST_EFA_RATE_MBS=2"),
    CASE(a_stopped_peer_is_read_and_a_killed_one_refuses, NULL),
    CASE(a_vanished_peer_times_out, "BT_TEST_EFA_VANISH_MS=100"),
    CASE(another_process_wakes_a_sleeper_once_per_arming, NULL),
    CASE(another_process_wakes_a_sleeper_once_per_arming, "BT_TEST_EFA_DELAY_US=20000"),
    CASE(no_wake_up_is_lost, NULL),
    CASE(no_wake_up_is_lost, "BT_TEST_EFA_REORDER_US=20"),
    CASE(the_limit_counts_whole_pages_on_every_device, "BT_TEST_EFA_MEMLOCK_KIB=65536"),
    CASE(registrations_take_time_and_overlap, "BT_TEST_EFA_REGISTER_US=100000",
         "BT_TEST_EFA_REGISTER_US_PER_MIB=50000"),
    CASE(a_write_lands_and_its_immediate_takes_a_receive, NULL),
    CASE(a_device_without_rdma_grants_none, "BT_TEST_EFA_READ=0"),
    CASE(keys_handles_and_queue_sizes_are_enforced, NULL),
};

/* The stand-in reads its variables as a program starts, so each case starts this one again. */
static bool passes(char *program, size_t index) {
    pid_t child = fork();
    if (child == 0) {
        putenv("BT_TEST_EFA_DEVICES=4");
        for (int i = 0; i < 2 && CASES[index].variables[i]; i++)
            putenv(CASES[index].variables[i]);
        execl(program, program, CASES[index].name, NULL);
        _exit(1);
    }
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

/* Whether the kernel has the calls that the stand-in needs, and no filter refuses them. */
static bool is_permitted(void) {
    char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct iovec byte = {page, 1};
    int process = syscall(SYS_pidfd_open, getpid(), 0);
    return madvise(page, 1, MADV_POPULATE_WRITE) == 0 &&
           process_vm_readv(getpid(), &byte, 1, &byte, 1, 0) == 1 &&
           syscall(SYS_pidfd_getfd, process, process, 0) >= 0;
}

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "--is-permitted") == 0)
        return !is_permitted();
    size_t cases = sizeof CASES / sizeof *CASES, failed = 0;
    for (size_t i = 0; i < cases; i++) {
        if (count > 1 && strcmp(arguments[1], CASES[i].name) == 0) {
            alarm(60);
            CASES[i].run();
            return 0;
        }
        if (count == 1 && !passes(arguments[0], i)) {
            printf("FAILED %s\n", CASES[i].name);
            failed++;
        }
    }
    CHECK(count == 1);
    printf("the stand-in's self-test: %zu passed, %zu failed\n", cases - failed, failed);
    return failed != 0;
}
