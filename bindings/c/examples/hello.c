// Each rank publishes a greeting, and fetches the next rank's. Run it with `mpirun -n 2 ./hello`.
#include <batch_transport.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(bt_status status) {
    if (status != BT_OK) {
        fprintf(stderr, "%s\n", bt_last_error());
        exit(1);
    }
}

int main(void) {
    bt_transport *transport;
    bt_info info;
    check(bt_open(NULL, &transport));
    check(bt_transport_info(transport, &info));

    char text[64];
    int len = snprintf(text, sizeof text, "hello from rank %" PRIu32, info.rank);
    check(bt_publish_copy(transport, bt_key_name("greeting"), 0, text, (size_t)len));

    // BT_MIN_VERSION waits until the owner has published, so no barrier is needed.
    bt_request request = {.owner = (info.rank + 1) % info.ranks,
                          .key = bt_key_name("greeting"),
                          .options = BT_MIN_VERSION};
    bt_future *future;
    check(bt_fetch(transport, &request, &future));
    // The bytes move while this thread computes.
    bt_batch *batch;
    check(bt_future_wait(future, BT_FOREVER, &batch));
    bt_future_free(future);

    bt_stats stats;
    check(bt_transport_stats(transport, &stats));
    printf("rank %" PRIu32 " got \"%.*s\", %" PRIu64 " bytes of it over libfabric\n", info.rank,
           (int)bt_batch_len(batch), (const char *)bt_batch_data(batch), stats.total.fabric_bytes);
    bt_batch_free(batch);

    check(bt_shutdown(transport)); // serves until every rank is done
    bt_close(transport);
    return 0;
}
