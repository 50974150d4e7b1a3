#include "host.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/uio.h>

#include "settings.h"

#define MEMORY_NAME "efa-device-%08x"
enum { ADDRESS_PREFIX = 0xfd };

static struct host self;

static struct shared_host *map(int file) {
    void *shared = mmap(NULL, sizeof(struct shared_host), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_NORESERVE, file, 0);
    if (shared == MAP_FAILED)
        die("cannot map a host's memory: %m");
    madvise(shared, sizeof(struct shared_host), MADV_DONTDUMP);
    return shared;
}

static void create_this_host(void) {
    uint32_t token;
    if (getrandom(&token, sizeof token, 0) != sizeof token)
        die("getrandom: %m");
    char name[PATH_MAX];
    format_path(name, MEMORY_NAME, token);
    int file = memfd_create(name, MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof(struct shared_host)))
        die("cannot create shared memory: %m");
    self.address = (struct address){.prefix = ADDRESS_PREFIX,
                                    .run = htobe16(settings()->launcher % 0x8000 | 0x8000),
                                    .token = token,
                                    .pid = getpid(),
                                    .descriptor = file};
    self.counters = counters_create();
    self.shared = map(file);
    self.shared->rate = settings()->rate;
    self.shared->token_location = &self.address.token;
    /* Under Yama, this lets the other processes of the run reach our memory. */
    prctl(PR_SET_PTRACER, (unsigned long)settings()->launcher);
}

struct host *this_host(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_this_host);
    return &self;
}

static struct shared_host *map_peer(struct address address) {
    char path[PATH_MAX], expected[PATH_MAX], found[PATH_MAX] = "";
    format_path(path, "/proc/%d/fd/%d", address.pid, address.descriptor);
    format_path(expected, "/memfd:" MEMORY_NAME " (deleted)", address.token);
    if (readlink(path, found, sizeof found - 1) < 0 || strcmp(found, expected))
        return NULL;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0 && (errno == EMFILE || errno == ENFILE))
        die("cannot open %s: %m", path);
    if (file < 0)
        return NULL;
    struct shared_host *shared = map(file);
    close(file);
    return shared;
}

struct host *host_at(struct address address) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (address.prefix != ADDRESS_PREFIX || address.device >= MAX_DEVICES)
        return NULL;
    address.device = 0;
    pthread_mutex_lock(&lock);
    struct host *host = this_host();
    while (host && memcmp(&host->address, &address, sizeof address))
        host = host->next;
    if (!host) {
        host = allocate_zeroed(sizeof *host);
        host->address = address;
        host->shared = map_peer(address);
        host->counters = host->shared ? counters_open(address.pid) : NULL;
        host->next = self.next;
        self.next = host;
    }
    pthread_mutex_unlock(&lock);
    return host;
}

struct address address_of(const struct host *host, unsigned device) {
    struct address address = host->address;
    address.device = device;
    return address;
}

bool host_is_alive(const struct host *host) {
    if (host == &self)
        return true;
    if (!host->shared)
        return false;
    uint32_t token;
    struct iovec ours = {&token, sizeof token};
    struct iovec theirs = {(void *)host->shared->token_location, sizeof token};
    if (process_vm_readv(host->address.pid, &ours, 1, &theirs, 1, 0) == sizeof token)
        return token == host->address.token;
    if (errno != ESRCH && errno != EFAULT)
        die("cannot read the memory of process %d: %m", host->address.pid);
    return false;
}

bool in_forked_child(void) {
    return getpid() != this_host()->address.pid;
}
