"""The bytes that four readers of column shards receive from two owners of row shards."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import batch_transport as bt
from batch_transport import tensors

from .common import new_model


def shards(state: Mapping[str, Any], axis: int, count: int, index: int) -> dict[str, tensors.Shard]:
    """Matrices are divided along `axis`, and all else is replicated."""
    copies: dict[int, tensors.Shard] = {}
    for whole in state.values():
        part, offset = whole, [0] * whole.ndim
        if whole.ndim == 2:
            start, end = (whole.shape[axis] * at // count for at in (index, index + 1))
            part, offset[axis] = whole.narrow(axis, start, end - start), start
        copies[whole.data_ptr()] = tensors.Shard(part.clone().contiguous(), offset, whole.shape)
    return {name: copies[whole.data_ptr()] for name, whole in state.items()}


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def run(model: str, rounds: int) -> None:
    state = new_model(model).state_dict()
    with contextlib.ExitStack() as stack:
        opened = (bt.open(bt.Bootstrap.manual(rank), backend="socket") for rank in range(6))
        ranks = [stack.enter_context(contextlib.closing(transport)) for transport in opened]
        owners, readers = ranks[:2], ranks[2:]
        for owner in owners:
            tensors.publish(owner, "weights", shards(state, 0, 2, owner.rank))
        for index, reader in enumerate(readers):
            for owner in owners:
                reader.connect(owner.rank, owner.address())
            live, expected = (shards(state, 1, 4, index) for _ in range(2))
            own = sum(shard.tensor.zero_().nbytes for shard in set(live.values()))
            before = loopback_bytes()
            tensors.load(reader, [0, 1], "weights", into=live)
            wire = (loopback_bytes() - before) / own
            assert all(torch.equal(live[name].tensor, expected[name].tensor) for name in state)
            print(
                f"reader {index}: {reader.stats().total.socket_bytes / own:.4f} times its own "
                f"{own / 1e6:.1f} MB; {wire:.4f} with every packet in both directions; "
                f"target 1.05: {'met' if wire <= 1.05 else 'MISSED'}"
            )
