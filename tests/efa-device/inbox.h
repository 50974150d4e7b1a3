/* How packets pass from any number of senders to a completion queue. */
#pragma once

#include "host.h"

/* NULL if the host has MAX_PACKETS waiting. */
struct packet *packet_allocate(struct shared_host *host);
void packet_free(struct shared_host *host, struct packet *packet);

void inbox_add(struct shared_host *host, struct shared_cq *cq, struct packet *packet);
/* Empties the inbox, and gives the oldest packet or NULL. packet_after leads to the others. */
struct packet *inbox_take(struct shared_host *host, struct shared_cq *cq);
struct packet *packet_after(struct shared_host *host, const struct packet *packet);
