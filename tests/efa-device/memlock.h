/* The limit on locked memory. */
#pragma once

#include "common.h"

/* Charges the pages of a registration, unless that would pass the limit. */
bool memlock_charge(uint64_t bytes);
void memlock_refund(uint64_t bytes);
