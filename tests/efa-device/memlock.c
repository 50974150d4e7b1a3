/* The kernel charges each registration to the process in full, even for pages that another has
 * locked already, and compares the sum with RLIMIT_MEMLOCK.
 *
 * Raising the kernel's limit takes a privilege. So the stand-in keeps its own, and shows that one
 * through the C library. */
#include "memlock.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "settings.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
static uint64_t charged;

/* A process with CAP_IPC_LOCK is exempt, and a program may check for that. */
static void drop_exemption(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    if (syscall(SYS_capget, &header, sets))
        die("capget: %m");
    sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    if (syscall(SYS_capset, &header, sets))
        die("capset: %m");
}

__attribute__((constructor)) static void set_first_limit(void) {
    if (settings()->memlock_kib == NO_LIMIT)
        return;
    limit.rlim_cur = limit.rlim_max = settings()->memlock_kib << 10;
    /* For programs that make the system call themselves. It fails above the kernel's hard limit. */
    syscall(SYS_prlimit64, 0, RLIMIT_MEMLOCK, &limit, NULL);
    drop_exemption();
}

bool memlock_charge(uint64_t bytes) {
    pthread_mutex_lock(&lock);
    bool fits = charged + bytes <= limit.rlim_cur;
    if (fits)
        charged += bytes;
    pthread_mutex_unlock(&lock);
    return fits;
}

void memlock_refund(uint64_t bytes) {
    pthread_mutex_lock(&lock);
    charged -= bytes;
    pthread_mutex_unlock(&lock);
}

static int exchange_limit(int resource, const struct rlimit *new, struct rlimit *old) {
    if (resource != RLIMIT_MEMLOCK)
        return syscall(SYS_prlimit64, 0, resource, new, old);
    int error = 0;
    pthread_mutex_lock(&lock);
    if (old)
        *old = limit;
    else if (new->rlim_cur > new->rlim_max)
        error = EINVAL;
    else if (new->rlim_max > limit.rlim_max)
        error = EPERM;
    else
        limit = *new;
    pthread_mutex_unlock(&lock);
    if (error)
        errno = error;
    return error ? -1 : 0;
}

_Static_assert(sizeof(struct rlimit) == sizeof(struct rlimit64), "the stand-in needs 64 bits");

EXPORT int getrlimit(__rlimit_resource_t resource, struct rlimit *old) {
    return exchange_limit(resource, NULL, old);
}

EXPORT int getrlimit64(__rlimit_resource_t resource, struct rlimit64 *old) {
    return exchange_limit(resource, NULL, (struct rlimit *)old);
}

EXPORT int setrlimit(__rlimit_resource_t resource, const struct rlimit *new) {
    return exchange_limit(resource, new, NULL);
}

EXPORT int setrlimit64(__rlimit_resource_t resource, const struct rlimit64 *new) {
    return exchange_limit(resource, (const struct rlimit *)new, NULL);
}
