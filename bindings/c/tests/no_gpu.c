// The calls for GPU memory, on a host that has no driver or no GPU.
#include "pair.h"

static void gpu_memory_is_unavailable_and_the_transport_goes_on(void) {
    const bt_segment segment = {(void *)4096, BIG};
    const bt_device_memory memory = bt_cuda_memory(&segment, 1, NULL);
    atomic_int released = 0;
    bt_buffer *buffer;
    bt_future *future;
    bt_batch *batch;
    FAILS(bt_buffer_snapshot(owner, &memory, &buffer), BT_UNAVAILABLE, "CUDA is unavailable: ");
    FAILS(bt_fetch_into_device(reader, &BIG_REQUEST, &memory, count, &released, &future),
          BT_UNAVAILABLE, "CUDA is unavailable: ");
    OK(bt_get(reader, &BIG_REQUEST, &batch));
    CHECK(released == 1 && has_pattern(batch, 0, BIG));
}

int main(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    RUN_PAIR(gpu_memory_is_unavailable_and_the_transport_goes_on);
}
