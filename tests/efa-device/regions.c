#include "regions.h"

#include <sys/mman.h>
#include <time.h>

#include "device.h"
#include "memlock.h"
#include "settings.h"

#undef ibv_reg_mr

bool region_allows(const struct shared_device *device, uint32_t domain, struct ibv_sge buffer,
                   unsigned access) {
    const struct shared_region *region = &device->regions[buffer.lkey % MAX_REGIONS];
    return buffer.lkey && region->key == buffer.lkey && region->domain == domain &&
           (region->access & access) == access && buffer.addr >= region->start &&
           buffer.length <= region->length &&
           buffer.addr - region->start <= region->length - buffer.length;
}

/* The length of the whole pages that hold these bytes. */
static size_t page_span(const void *start, size_t length) {
    size_t page = getpagesize();
    return ((uintptr_t)start % page + length + page - 1) / page * page;
}

/* Faults the pages in, as pinning does, and fails on the same mappings. */
static bool populate(void *start, size_t length, unsigned access) {
    char *first_page = (char *)start - (uintptr_t)start % getpagesize();
    int advice = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return madvise(first_page, page_span(start, length), advice) == 0;
}

static void sleep_for_cost(size_t length) {
    nanos cost = settings()->registration_cost +
                 (settings()->registration_cost_per_mib * (length >> 10) >> 10);
    struct timespec left = to_timespec(cost);
    while (cost && nanosleep(&left, &left))
        continue;
}

/* Gives the key, or 0 if the table is full. A key is the index of its entry under a serial number,
 * so a stale key does not open the entry's next region. */
static uint32_t insert(struct ibv_pd *domain, void *start, size_t length, unsigned access) {
    struct device *device = device_of(domain->context);
    struct shared_region *regions = device->shared->regions;
    uint32_t key = 0;
    pthread_mutex_lock(&device->tables_lock);
    uint32_t index = device->first_free_region;
    while (index < MAX_REGIONS && regions[index].key)
        index++;
    device->first_free_region = index;
    if (index < MAX_REGIONS) {
        uint32_t serial = 1 + device->registrations++ % (UINT32_MAX / MAX_REGIONS);
        key = serial * MAX_REGIONS + index;
        regions[index].domain = domain->handle;
        regions[index].access = access;
        regions[index].start = (uintptr_t)start;
        regions[index].length = length;
        regions[index].key = key;
    }
    pthread_mutex_unlock(&device->tables_lock);
    return key;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t length,
                                       uint64_t iova, unsigned access) {
    unsigned supported = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_OPTIONAL_RANGE |
                         (settings()->reads ? IBV_ACCESS_REMOTE_READ : 0) |
                         (settings()->writes ? IBV_ACCESS_REMOTE_WRITE : 0);
    if (access & ~supported || iova != (uintptr_t)start || in_forked_child())
        return fail_with(EOPNOTSUPP);
    if (!length || length > (uint64_t)MAX_REGION_GIB << 30 ||
        (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return fail_with(EINVAL);
    size_t locked = page_span(start, length);
    if (!memlock_charge(locked))
        return fail_with(ENOMEM);
    if (!populate(start, length, access)) {
        memlock_refund(locked);
        return fail_with(EFAULT);
    }
    sleep_for_cost(length);
    uint32_t key = insert(domain, start, length, access);
    if (!key) {
        memlock_refund(locked);
        return fail_with(ENOMEM);
    }
    count_here(device_of(domain->context), REGISTRATIONS, 1);
    count_here(device_of(domain->context), REGISTERED_BYTES, locked);
    struct ibv_mr *region = allocate_zeroed(sizeof *region);
    *region = (struct ibv_mr){.context = domain->context,
                              .pd = domain,
                              .addr = start,
                              .length = length,
                              .lkey = key,
                              .rkey = key};
    return region;
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(domain, start, length, (uintptr_t)start, access);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *region) {
    if (in_forked_child())
        return 0;
    struct device *device = device_of(region->context);
    uint32_t index = region->lkey % MAX_REGIONS;
    pthread_mutex_lock(&device->tables_lock);
    device->shared->regions[index].key = 0;
    if (index < device->first_free_region)
        device->first_free_region = index;
    pthread_mutex_unlock(&device->tables_lock);
    size_t locked = page_span(region->addr, region->length);
    count_here(device, REGISTERED_BYTES, -(int64_t)locked);
    memlock_refund(locked);
    free(region);
    return 0;
}
