"""One rank of two: rank 1 fetches a quarter of a bf16 matrix's columns, in two ways.

    columns.py tcp|host ROUNDS RANK FOLDER

It prints a JSON line for each round, with the median seconds of each way.
"""

import json
import sys
from statistics import median
from time import perf_counter

import ml_dtypes
import numpy as np

import batch_transport as bt

ROWS, COLUMNS, PARTS, ITEM = 50_257, 768, 4, 2
WIDTH = COLUMNS // PARTS


def measure(transport: bt.Transport, bits: np.ndarray, path: str, rounds: int) -> None:
    out = np.empty((ROWS, WIDTH), ml_dtypes.bfloat16)

    def selected(first: int) -> None:
        strided = (first * ITEM, WIDTH * ITEM, COLUMNS * ITEM, ROWS)
        transport.request(0, "matrix", strided=strided, into=out).wait()

    def whole(first: int) -> None:
        matrix = np.frombuffer(memoryview(transport.request(0, "matrix").wait()), np.uint16)
        # As integers, which NumPy copies at least as fast as another package's dtype.
        out.view(np.uint16)[:] = matrix.reshape(ROWS, COLUMNS)[:, first : first + WIDTH]

    # Which counter of `stats()` must carry how many bytes.
    ways = {
        "ours": (selected, "fabric_bytes" if path == "tcp" else "copied_bytes", out.nbytes),
        "whole, then sliced": (
            whole,
            "fabric_bytes" if path == "tcp" else "shared_bytes",
            bits.nbytes,
        ),
    }

    def sample(name: str, first: int) -> float:
        fetch, counter, size = ways[name]
        out.view(np.uint16).fill(0)
        before, start = transport.stats().total, perf_counter()
        fetch(first)
        seconds, after = perf_counter() - start, transport.stats().total
        assert getattr(after, counter) - getattr(before, counter) == size, (name, after)
        assert after.fetched_bytes - before.fetched_bytes == size
        if not np.array_equal(out.view(np.uint16), bits[:, first : first + WIDTH]):
            sys.exit("the columns arrived with wrong bytes")
        return seconds

    # The round before the first warms up.
    for number in range(-1, rounds):
        times = {
            name: median(sample(name, part * WIDTH) for part in range(PARTS))
            for name in list(ways)[:: -1 if number % 2 else 1]
        }
        if number >= 0:
            print(json.dumps(times), flush=True)


def main(path: str, rounds: int, rank: int, folder: str) -> None:
    bits = np.random.default_rng(0).integers(1, 1 << 16, (ROWS, COLUMNS), np.uint16)
    provider = "tcp" if path == "tcp" else None
    with bt.open(bt.Bootstrap.directory(folder, rank, 2), provider=provider) as transport:
        if rank == 0:
            transport.publish("matrix", bits.view(ml_dtypes.bfloat16))
        transport.barrier().wait()
        if rank == 1:
            measure(transport, bits, path, rounds)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
