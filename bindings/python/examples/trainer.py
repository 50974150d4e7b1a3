"""A trainer publishes versions of a safetensors file's tensors; three workers check each version.

    pip install numpy safetensors
    python trainer.py [model.safetensors] [--steps N] [--provider tcp]

Without a file, it makes a small one.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import batch_transport as bt

TRAINER, WORKERS = 0, (1, 2, 3)


def say(line: str) -> None:
    """Writes the line in one piece, since four processes share the terminal."""
    print(line + "\n", end="", flush=True)


def train(transport: bt.Transport, model: Path, steps: int) -> None:
    tensors = load_file(model)
    for version in range(1, steps + 1):
        for name, tensor in tensors.items():
            transport.publish(name, tensor, version=version)
        index = {
            name: (it.dtype.str, it.shape, zlib.crc32(it.data)) for name, it in tensors.items()
        }
        transport.publish("index", json.dumps(index).encode(), version=version)

        # The next step changes the tensors in place while the workers fetch. They see none of it.
        for tensor in tensors.values():
            if tensor.dtype.kind == "f":
                tensor *= 0.99

        # The next publish replaces this version, so every worker must have finished with it.
        transport.barrier().wait()


def work(transport: bt.Transport, steps: int) -> None:
    for version in range(1, steps + 1):
        index = json.loads(bytes(transport.request(TRAINER, "index", version=version).wait()))
        start, size = time.perf_counter(), 0
        requests = [(TRAINER, name) for name in index]
        batches = transport.prefetch(requests, budget=256 << 20, version=version)
        for (name, (dtype, shape, crc)), batch in zip(index.items(), batches, strict=True):
            tensor = np.frombuffer(memoryview(batch), dtype).reshape(shape)  # with no copy
            if batch.version != version or zlib.crc32(tensor.data) != crc:
                raise RuntimeError(f"{name} is not what the trainer published")
            size += tensor.nbytes
        say(
            f"worker {transport.rank}: version {version} is right: {len(index)} tensors, "
            f"{size / 1e6:.1f} MB in {time.perf_counter() - start:.2f} s"
        )
        transport.barrier().wait()
    total = transport.stats().total
    share = (total.fabric_bytes + total.socket_bytes) / max(total.fetched_bytes, 1)
    say(f"worker {transport.rank}: {total.fetched_bytes} bytes, {share:.0%} over the network")


def run_rank(rank: int, folder: str, model: Path, steps: int, provider: str | None) -> None:
    bootstrap = bt.Bootstrap.directory(folder, rank, 1 + len(WORKERS))
    with bt.open(bootstrap, provider=provider) as transport:
        if rank == TRAINER:
            train(transport, model, steps)
        else:
            work(transport, steps)


def generate(model: Path) -> Path:
    random = np.random.default_rng(0)
    shapes = {"embedding": (2000, 256), "weight": (256, 256), "bias": (256,)}
    save_file({name: random.random(shape, np.float32) for name, shape in shapes.items()}, model)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="a safetensors file")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--provider", help="such as tcp; by default, one host shares pages")
    arguments = parser.parse_args()
    if arguments.model and not arguments.model.is_file():
        parser.error(f"{arguments.model} is not a file")

    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or generate(Path(folder, "model.safetensors"))
        shared = (folder, model, arguments.steps, arguments.provider)
        spawn = multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=run_rank, args=(r, *shared)) for r in (TRAINER, *WORKERS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
