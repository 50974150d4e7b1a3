"""A trainer's weights to three workers' live parameters, over sockets and by gloo's broadcast."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import batch_transport as bt
from batch_transport import tensors
from comparison.network import Namespace, namespace
from comparison.shell import output_of, started

from .common import OURS, disturb, logits, new_model, report, take_turns

RANKS = 4
LIMIT = "root tbf rate 2gbit burst 1mb latency 20ms"


@contextlib.contextmanager
def switched_hosts() -> Iterator[list[Namespace]]:
    """A host for each rank, with a link to one switch that is limited in both directions."""
    with contextlib.ExitStack() as stack:
        switch, *hosts = (stack.enter_context(namespace("cubic")) for _ in range(1 + RANKS))
        switch.run("ip link add name switch up type bridge")
        for rank, host in enumerate(hosts):
            switch.run(f"ip link add name port{rank} type veth peer name net netns {host.holder}")
            switch.run(f"ip link set port{rank} master switch up")
            switch.run(f"tc qdisc add dev port{rank} {LIMIT}")
            host.run(f"tc qdisc add dev net {LIMIT}")
            host.run(f"ip address add 10.77.0.{1 + rank}/24 dev net")
            host.run("ip link set net up")
            host.route("10.77.0.0/24 dev net")
        yield hosts


def run(model: str, rounds: int, is_limited: bool) -> None:
    with contextlib.ExitStack() as stack:
        if is_limited:
            hosts, first, interface = stack.enter_context(switched_hosts()), "10.77.0.1", "net"
        else:
            hosts, first, interface = (
                [stack.enter_context(namespace("cubic"))] * RANKS,
                "127.0.0.1",
                "lo",
            )
        job = [f"WORLD_SIZE={RANKS}", f"MASTER_ADDR={first}", "MASTER_PORT=29500"]
        # On loopback the default would share pages, and use no network.
        job += [f"GLOO_SOCKET_IFNAME={interface}", "BATCH_TRANSPORT_BACKEND=socket"]
        program = [
            sys.executable,
            "-m",
            __name__,
            model,
            str(rounds),
            "1.0" if is_limited else "1.2",
        ]
        ranks = [
            stack.enter_context(started(host.wrap(["env", f"RANK={rank}", *job, *program])))
            for rank, host in enumerate(hosts)
        ]
        print("".join(map(output_of, ranks)), end="", flush=True)


def memory(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) << 10


def largest(number: float) -> float:
    numbers = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(numbers, dist.ReduceOp.MAX)
    return float(numbers)


def run_rank(transport: bt.Transport, folder: str, rounds: int, target: float) -> None:
    model, steps = new_model(folder), itertools.count(1)
    parameters, is_trainer = list(model.parameters()), transport.rank == 0
    # gloo is at its best if the parameters are views of one buffer.
    flat = torch.nn.utils.parameters_to_vector(parameters)
    torch.nn.utils.vector_to_parameters(flat, parameters)

    def ours() -> None:
        if is_trainer:
            tensors.publish(transport, "weights", model.state_dict(), version=next(steps))
        else:
            tensors.load(transport, 0, "weights", into=model.state_dict(), min_version=next(steps))

    def each_tensor() -> None:
        for work in [dist.broadcast(parameter, 0, async_op=True) for parameter in parameters]:
            work.wait()

    def pieces() -> None:
        for work in [dist.broadcast(piece, 0, async_op=True) for piece in flat.split(2 << 20)]:
            work.wait()

    def timed(sync: Callable[[], object]) -> float:
        """From the trainer's start until the last worker has the weights. They share a clock."""
        if is_trainer:
            disturb(model)
        dist.barrier()
        start = time.monotonic()
        sync()
        seconds = largest(time.monotonic()) - largest(start if is_trainer else 0)
        mine = logits(model)
        dist.broadcast(trainers := mine.clone(), 0)
        assert torch.equal(mine, trainers), "a worker's logits are not the trainer's"
        return seconds

    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    for _ in range(3):
        ours()
        dist.barrier()
    extra = largest(0 if is_trainer else memory("VmHWM") - before)

    ways: dict[str, Callable[[], object]] = {
        OURS: ours,
        "gloo, each tensor at once": each_tensor,
        "gloo, one flat buffer": lambda: dist.broadcast(flat, 0),
        "gloo, a flat buffer in pieces of 4 MiB": pieces,
    }
    times = take_turns({name: functools.partial(timed, way) for name, way in ways.items()}, rounds)
    assert is_trainer or transport.stats().total.socket_bytes > rounds * flat.nbytes
    if is_trainer:
        report(times, target)
        print(f"a worker's extra memory: {extra / 2**20:.1f} MiB for {flat.nbytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with bt.open(bt.Bootstrap.torch()) as opened:
        run_rank(opened, sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
    dist.destroy_process_group()
