/* Completion channels, which wake a process that sleeps. */
#pragma once

#include "host.h"

/* ibv_req_notify_cq. */
int channel_arm(struct ibv_cq *cq, int solicited_only);
/* If the host has armed that queue, makes its channel readable by `due`. */
void channel_wake(const struct host *host, struct shared_cq *cq, nanos due);
void channel_attach(struct ibv_comp_channel *channel, struct ibv_cq *cq);
