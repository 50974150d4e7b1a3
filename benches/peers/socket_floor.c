/* The floor for the socket backend: a trigger and the bare bytes on one TCP connection, between two
 * spinning processes with a core each. It has no keys, framing, leases or error handling.
 *
 * send=pages sends a memfd's huge pages with sendfile, and send=copy (the default) copies them. */
#define _GNU_SOURCE
#include "common.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, COLLAPSE = 25 /* MADV_COLLAPSE, which older headers lack */ };

static struct options options;

/* Says whether the stream went on to the end. */
static bool receive(int connection, void *to, size_t len) {
    for (size_t at = 0; at < len;) {
        ssize_t count = recv(connection, (char *)to + at, len - at, MSG_DONTWAIT);
        if (!count)
            return false;
        REQUIRE(count > 0 || errno == EAGAIN);
        at += count > 0 ? count : 0;
    }
    return true;
}

static char *map_huge_pages(int file, size_t len) {
    len = (len / HUGE_PAGE + 1) * HUGE_PAGE;
    char *room = mmap(NULL, len + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(room != MAP_FAILED && !ftruncate(file, len));
    char *start = room + -(size_t)room % HUGE_PAGE;
    REQUIRE(mmap(start, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == start);
    for (size_t at = 0; at < len; at += HUGE_PAGE)
        start[at] = 0;
    madvise(start, len, COLLAPSE);
    return start;
}

static void serve(int connection, bool by_pages) {
    int file = memfd_create("batch", 0);
    char *batch = map_huge_pages(file, options.largest);
    fill((uint64_t *)batch, options.largest, 0);
    for (size_t size; receive(connection, &size, sizeof size);)
        for (size_t at = 0; at < size;) {
            ssize_t count = by_pages ? sendfile(connection, file, &(off_t){at}, size - at)
                                     : send(connection, batch + at, size - at, 0);
            REQUIRE(count > 0);
            at += count;
        }
}

static double take_sample(int connection, uint64_t *buffer, size_t size) {
    double start = now();
    REQUIRE(send(connection, &size, sizeof size, 0) == sizeof size);
    REQUIRE(receive(connection, buffer, size));
    double seconds = now() - start;
    verify(buffer, size, 0);
    spoil(buffer, size);
    return seconds;
}

static void measure(int connection, size_t size) {
    uint64_t *buffer = allocate_zeroed(size, true);
    /* The owner may still be filling its batch. */
    take_sample(connection, buffer, size);
    struct samples samples = plan_samples(&options, size);
    while (!is_warm(&samples))
        take_sample(connection, buffer, size);
    while (samples.count < samples.wanted)
        samples.seconds[samples.count++] = take_sample(connection, buffer, size);
    report(&samples, size, "\"window\":1");
    free(buffer);
}

int main(int argc, char **argv) {
    options = read_options(argc, argv);
    bool by_pages = choice_option("send", "copy", "pages");
    finish_options();

    int listener = socket(AF_INET, SOCK_STREAM, 0), near = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof address;
    REQUIRE(!bind(listener, (void *)&address, len) && !listen(listener, 1));
    REQUIRE(!getsockname(listener, (void *)&address, &len) && !connect(near, (void *)&address, len));
    int far = accept(listener, NULL, NULL);
    pid_t owner = fork();
    REQUIRE(far >= 0 && owner >= 0);

    int connection = owner ? near : far;
    close(owner ? far : near);
    REQUIRE(!setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    bind_to_core(owner != 0);
    if (!owner) {
        serve(connection, by_pages);
        return 0;
    }
    for (size_t i = 0; i < options.size_count; i++)
        measure(connection, options.sizes[i]);
    close(connection);
    int status;
    REQUIRE(wait(&status) == owner && status == 0);
    return 0;
}
