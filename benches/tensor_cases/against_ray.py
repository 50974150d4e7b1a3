"""Ray actors on one host, through this library and through Ray's object store."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch

import batch_transport as bt
import batch_transport.ray
from batch_transport import tensors

from .common import OURS, disturb, logits, new_model, report, take_turns

RANKS = 4
# Each actor's table has 128 MiB.
ROWS, COLUMNS = 1 << 22, 4


@contextlib.contextmanager
def cluster() -> Iterator[Callable[..., list[Any]]]:
    """Gives a function that makes a job of actors."""
    jobs = itertools.count()

    def actors(kind: type, *arguments: object) -> list[Any]:
        remote, job = ray.remote(num_cpus=0, enable_tensor_transport=True)(kind), str(next(jobs))
        meetings = (bt.Bootstrap.directory(folder, rank, RANKS, job) for rank in range(RANKS))
        return [remote.remote(meeting, *arguments) for meeting in meetings]

    with tempfile.TemporaryDirectory() as folder:
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2 << 30)
        try:
            yield actors
        finally:
            ray.shutdown()


def timed(start: Callable[[], list[Any]]) -> tuple[float, list[Any]]:
    # Whatever the last round left to free in the background does not count against this one.
    time.sleep(0.2)
    began = time.monotonic()
    results = ray.get(start())
    return time.monotonic() - began, results


class Replica:
    def __init__(self, bootstrap: bt.Bootstrap, folder: str) -> None:
        self.model, self.transport = new_model(folder), bt.open(bootstrap)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clone()

    def disturb(self) -> None:
        disturb(self.model)

    def logits(self) -> Any:
        return logits(self.model).float().numpy()

    def publish(self, step: int) -> None:
        tensors.publish(self.transport, "weights", self.model.state_dict(), version=step)

    def load(self, step: int) -> None:
        tensors.load(self.transport, 0, "weights", into=self.model.state_dict(), min_version=step)

    def arrays(self) -> list[Any]:
        """Ray copies NumPy's arrays once, and its readers map them. It would pickle tensors."""
        return [parameter.view(torch.int16).numpy() for parameter in self.model.parameters()]

    def copy(self, arrays: list[Any]) -> None:
        for ours, theirs in zip(self.arrays(), arrays, strict=True):
            np.copyto(ours, theirs)


def weights(model: str, rounds: int) -> None:
    with cluster() as actors:
        (trainer, *workers), steps = actors(Replica, model), itertools.count(1)

        def ours() -> list[Any]:
            step = next(steps)
            return [trainer.publish.remote(step), *(it.load.remote(step) for it in workers)]

        def theirs() -> list[Any]:
            arrays = trainer.arrays.remote()
            return [worker.copy.remote(arrays) for worker in workers]

        def checked(sync: Callable[[], list[Any]]) -> float:
            ray.get(trainer.disturb.remote())
            seconds, _ = timed(sync)
            first, *others = ray.get([it.logits.remote() for it in (trainer, *workers)])
            assert all(np.array_equal(first, other) for other in others)
            return seconds

        ways = {OURS: lambda: checked(ours), "Ray's object store": lambda: checked(theirs)}
        report(take_turns(ways, rounds), 1.2)


class Shuffler:
    """Has a table in a part for each actor, and adds up every column of the parts that it gets."""

    def __init__(self, bootstrap: bt.Bootstrap) -> None:
        self.transport = bt.open(bootstrap)
        values = np.arange(ROWS * COLUMNS).reshape(RANKS, COLUMNS, -1) + self.transport.rank
        self.tables = [pa.table(list(part), list("abcd")) for part in values]

    def part(self, to: int) -> Any:
        return self.tables[to]

    def parts_for_others(self) -> list[Any]:
        return [table for to, table in enumerate(self.tables) if to != self.transport.rank]

    def add(self, *tables: Any) -> int:
        tables = (self.tables[self.transport.rank], *tables)
        chunks = (chunk for table in tables for column in table for chunk in column.chunks)
        return sum(int(chunk.to_numpy().sum()) for chunk in chunks)

    def exchange(self, step: int) -> int:
        transport, rank = self.transport, self.transport.rank
        others = [(rank + distance) % RANKS for distance in range(1, RANKS)]
        fetches = transport.request_many([(other, rank) for other in others], version=step)
        for to in others:
            writer = transport.writer(self.tables[to].nbytes + 4096)
            with pa.ipc.new_stream(writer, self.tables[to].schema) as stream:
                stream.write_table(self.tables[to])
            transport.publish(to, writer.finish(), version=step)
        received = (pa.ipc.open_stream(pa.py_buffer(it.wait())).read_all() for it in fetches)
        return self.add(*received)


def shuffle(model: str, rounds: int) -> None:
    batch_transport.ray.register("tables", pa.Table)
    with cluster() as actors:
        # A process that has used a tensor transport pickles that type for the object store too, so
        # the object store has actors of its own.
        ours, theirs = actors(Shuffler), actors(Shuffler)
        steps, totals = itertools.count(1), set()
        others = [[other for other in range(RANKS) if other != rank] for rank in range(RANKS)]

        def direct() -> list[Any]:
            step = next(steps)
            return [shuffler.exchange.remote(step) for shuffler in ours]

        def as_transport() -> list[Any]:
            part = [it.part.options(tensor_transport="tables") for it in ours]
            parts = [[part[other].remote(to) for other in others[to]] for to in range(RANKS)]
            return [it.add.remote(*parts[to]) for to, it in enumerate(ours)]

        def object_store() -> list[Any]:
            made = [it.parts_for_others.options(num_returns=RANKS - 1).remote() for it in theirs]
            parts = [[made[at][others[at].index(to)] for at in others[to]] for to in range(RANKS)]
            return [it.add.remote(*parts[to]) for to, it in enumerate(theirs)]

        def checked(start: Callable[[], list[Any]]) -> float:
            seconds, sums = timed(start)
            totals.add(tuple(sums))
            assert len(totals) == 1
            return seconds

        ways = {
            f"{OURS}, called by the actors": lambda: checked(direct),
            f"{OURS}, as Ray's transport": lambda: checked(as_transport),
            "Ray's object store": lambda: checked(object_store),
        }
        report(take_turns(ways, rounds), 1.1)
