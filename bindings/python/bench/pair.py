"""One rank of two: rank 1 times fetches from rank 0, and prints a JSON line for each size.

    pair.py SIZE[,SIZE...] RANK FOLDER    through batch_transport, over libfabric tcp
    mpirun -n 2 pair.py SIZE[,SIZE...]    through mpi4py

The cores, the number of samples, the warm-up and the checks are those of `batch-transport bench`.
"""

import itertools
import json
import os
import random
import sys
from collections.abc import Callable
from time import perf_counter, perf_counter_ns

# The same as in src/bin/batch-transport/bench/.
BYTES_PER_SIZE, MIN_ITERS, MAX_ITERS, WARM_UP_SECONDS = 1 << 30, 3, 5000, 0.15
SLICES, SHIFT = 3, 64


def content(size: int) -> memoryview:
    """Enough for overlapping slices. Samples ask for each in turn, so stale bytes never pass."""
    period = random.Random(0).randbytes(1_000_003)
    return memoryview(period * (size // len(period) + 2))[: size + SLICES * SHIFT]


def measure(size: int, sample: Callable[[int], tuple[int, bool]]) -> None:
    """`sample` fetches a slice, and gives the nanoseconds and whether the bytes were right."""
    iters = min(max(BYTES_PER_SIZE // size, MIN_ITERS), MAX_ITERS)
    warm_at, times = perf_counter() + WARM_UP_SECONDS, []
    for count in itertools.count():
        is_warm = count > iters // 10 and perf_counter() >= warm_at
        time, is_right = sample(count % SLICES)
        if not is_right:
            sys.exit(f"a batch of {size} bytes arrived with wrong bytes")
        if is_warm:
            times.append(time)
        if len(times) == iters:
            break
    print(json.dumps({"size": size, "median_us": sorted(times)[iters // 2] / 1e3}), flush=True)


def through_batch_transport(sizes: list[int], rank: int, folder: str) -> None:
    import batch_transport as bt

    def serve(size: int) -> None:
        draft = transport.allocate(size + SLICES * SHIFT)
        draft.view()[:] = content(size)
        whole = draft.finish()
        for key in range(SLICES):
            transport.publish(key, whole[key * SHIFT :][:size], version=size)
        # After the last size, the shutdown barrier does the waiting.
        if size != sizes[-1]:
            transport.request(1, "measured", version=size).wait()

    def fetch(size: int) -> None:
        def sample(key: int) -> tuple[int, bool]:
            start = perf_counter_ns()
            batch = transport.request(0, key).wait()
            return perf_counter_ns() - start, batch == whole[key * SHIFT :][:size]

        whole = content(size)
        transport.request(0, SLICES - 1, version=size, end=0).wait()
        measure(size, sample)
        transport.publish("measured", b"", version=size)

    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= 2:
        os.sched_setaffinity(0, [cores[rank]])
    bootstrap = bt.Bootstrap.directory(folder, rank, 2)
    with bt.open(bootstrap, provider="tcp", cpus="inherit") as transport:
        for size in sizes:
            (fetch if rank else serve)(size)
        total = transport.stats().total
        assert total.fabric_bytes == total.fetched_bytes


def through_mpi4py(sizes: list[int]) -> None:
    """The least that MPI can do: no pickling, no thread support, one warm buffer, and the bytes
    as the only answer to a trigger."""
    import mpi4py

    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI

    comm, trigger = MPI.COMM_WORLD, bytearray(1)
    send, receive, trigger_message = comm.Send, comm.Recv, (trigger, MPI.BYTE)

    def run(size: int) -> None:
        def sample(key: int) -> tuple[int, bool]:
            trigger[0] = key
            start = perf_counter_ns()
            send(trigger_message, 0)
            receive(message, 0)
            return perf_counter_ns() - start, buffer == slices[key][0]

        whole, buffer = content(size), bytearray(size)
        slices = [(whole[key * SHIFT :][:size], MPI.BYTE) for key in range(SLICES)]
        message = (buffer, MPI.BYTE)
        comm.Barrier()
        if comm.rank:
            measure(size, sample)
            send(bytes([SLICES]), 0)
            return
        while True:
            receive(trigger_message, 1)
            if trigger[0] == SLICES:
                return
            send(slices[trigger[0]], 1)

    for size in sizes:
        run(size)


if __name__ == "__main__":
    sizes = sorted({int(size) for size in sys.argv[1].split(",")})
    if len(sys.argv) > 2:
        through_batch_transport(sizes, int(sys.argv[2]), sys.argv[3])
    else:
        through_mpi4py(sizes)
