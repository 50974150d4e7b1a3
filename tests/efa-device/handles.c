#include "handles.h"

#include "device.h"

uint16_t handle_number(const struct shared_device *device, uint32_t domain,
                       struct address address) {
    for (uint32_t i = 0; i < device->handles_end; i++) {
        const struct shared_handle *entry = &device->handles[i];
        if (entry->users && entry->domain == domain &&
            !memcmp(&entry->address, &address, sizeof address))
            return i;
    }
    return UNKNOWN_SENDER;
}

/* Handles for one address share a number. */
static uint16_t take_number(struct shared_device *device, uint32_t domain, struct address address) {
    uint32_t number = handle_number(device, domain, address);
    if (number == UNKNOWN_SENDER) {
        for (number = 0; device->handles[number].users;)
            if (++number == MAX_ADDRESS_HANDLES)
                return UNKNOWN_SENDER;
        device->handles[number].domain = domain;
        device->handles[number].address = address;
        if (number == device->handles_end)
            device->handles_end++;
    }
    device->handles[number].users++;
    return number;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *attributes) {
    struct address address;
    memcpy(&address, &attributes->grh.dgid, sizeof address);
    struct host *host = host_at(address);
    if (!host)
        return fail_with(EINVAL);
    struct device *device = device_of(domain->context);
    pthread_mutex_lock(&device->tables_lock);
    uint16_t number = take_number(device->shared, domain->handle, address);
    pthread_mutex_unlock(&device->tables_lock);
    if (number == UNKNOWN_SENDER)
        return fail_with(ENOMEM);
    struct handle *handle = allocate_zeroed(sizeof *handle);
    *handle = (struct handle){
        .verbs = {.context = domain->context, .pd = domain, .handle = number},
        .host = host,
        .device = address.device,
    };
    return &handle->verbs;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *handle) {
    if (in_forked_child())
        return 0;
    struct device *device = device_of(handle->context);
    pthread_mutex_lock(&device->tables_lock);
    device->shared->handles[handle->handle].users--;
    pthread_mutex_unlock(&device->tables_lock);
    free(handle);
    return 0;
}

EXPORT int efadv_query_ah(struct ibv_ah *handle, struct efadv_ah_attr *out, uint32_t size) {
    memset(out, 0, size);
    out->ahn = handle->handle;
    return 0;
}
