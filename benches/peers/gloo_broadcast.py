"""gloo's broadcast from rank 0, timed until the last rank has the batch. The ranks share a clock.

python gloo_broadcast.py STORE_FILE RANK RANKS BYTES
"""

import json
import sys
import time

import torch
import torch.distributed as dist


def main(store: str, rank: int, ranks: int, size: int) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    batch = torch.zeros(size, dtype=torch.uint8)
    # This makes the connections, and opens their windows.
    dist.broadcast(batch[: size // 16], 0)
    batch.fill_(7 if rank == 0 else 0)
    dist.barrier()
    start = time.monotonic()
    dist.broadcast(batch, 0)
    times = torch.tensor([-start if rank == 0 else -1e300, time.monotonic()], dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if not batch.eq(7).all():
        sys.exit("wrong bytes")
    print(json.dumps({"size": size, "median_us": float(times.sum()) * 1e6}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
