"""Many readers of one batch, on hosts whose links to a switch are limited in both directions."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import network, tools
from .programs import Program, Record, Setting, check_version, listed, our_program, records
from .shell import Command, Failure, output_of, run, started


class Rank:
    """A process of `features --scripted`."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def tell(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def answer(self) -> Record:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            output_of(self.process)
            raise Failure("a rank has exited")
        return dict(json.loads(line))

    def ask(self, line: str) -> Record:
        self.tell(line)
        return self.answer()


Case = Literal["at once", "into", "late", "killed", "stopped", "slow", "unreachable", "one host"]


@dataclass(frozen=True)
class FanOut(Program):
    """One reader alone, and then all. `units` is the slowest one's time over the lone one's.

    It leaves out a first reader that is killed, stopped or slow.
    """

    readers: int
    mbit: int
    case: Case = "at once"
    provider: str = "socket"
    version: str = ""
    relay: str = "auto"

    @contextlib.contextmanager
    def ranks(self, setting: Setting, hosts: list[network.Namespace]) -> Iterator[list[Rank]]:
        command: Command = ["env", "BATCH_TRANSPORT_INTERFACE=eth0"]
        command += [f"BATCH_TRANSPORT_RELAY={self.relay}"]
        if self.case == "one host":
            command += [tools.products(setting.profile)["features"]]
            hosts = hosts[:1] + hosts[1:] * self.readers
        else:
            command += our_program(setting, "features", self.provider, self.version)
        with contextlib.ExitStack() as stack:
            commands = (it.wrap([*command, f"--scripted={at}"]) for at, it in enumerate(hosts))
            yield [Rank(stack.enter_context(started(it, subprocess.PIPE))) for it in commands]

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        [size] = sizes
        count = 1 if self.case == "one host" else self.readers
        with (
            network.switched(1 + count, self.mbit, setting.congestion) as lan,
            self.ranks(setting, lan.hosts) as [owner, *readers],
        ):
            fetch = f"into {size}" if self.case == "into" else "fetch"
            address = owner.ask(f"publish {size}")["address"]
            for reader in readers:
                reader.ask(f"connect {address}")
            # A pooled buffer of this fetch would count as a copy.
            alone = readers[-1].ask(f"into {size}" if self.case == "one host" else fetch)
            unit = alone["ended"] - alone["began"]
            if self.case != "one host" and self.relay != "off":
                # As the peers do, it has used its buffers before.
                self.race(lan, readers, fetch, 0, "at once")
            owner.ask(f"publish {size}")
            sent = lan.sent(0)
            results = self.race(lan, readers, fetch, unit, self.case)
            for reader in readers:
                reader.ask("verify")
            # Only now has each of them touched the pages that they share.
            memory = sum(reader.ask("verify")["memory_bytes"] for reader in readers)
            sent = lan.sent(0) - sent
        if self.case != "one host" and any(it["network_bytes"] != size for it in results):
            raise Failure("some bytes did not come the way that was asked for")
        check_version(results, self.version)
        first = min(it["began"] for it in results)
        is_late = self.case in ("late", "into")
        slowest = max(it["ended"] - (it["began"] if is_late else first) for it in results)
        return [
            {
                "size": size,
                "median_us": slowest * 1e6,
                "alone_us": unit * 1e6,
                "units": slowest / unit,
                "copies_sent": sent / size,
                "copies_held": memory / size,
            }
        ]

    def race(
        self, lan: network.Lan, readers: list[Rank], fetch: str, unit: float, case: Case
    ) -> list[Record]:
        """Takes the first reader out of `readers` if it is not to be waited for."""
        first = readers[0]
        if case == "slow":
            lan.limit(1, self.mbit // 10)
        if case == "unreachable":
            lan.hosts[1].run("nft add table inet t")
            lan.hosts[1].run("nft add chain inet t c { type filter hook input priority 0 ; }")
            lan.hosts[1].run("nft add rule inet t c tcp flags syn / syn,ack drop")
        for at, reader in enumerate(readers):
            reader.tell(fetch)
            if case == "late":
                time.sleep(unit * (0.1, 0.45, 0.8, 0.25, 1.05, 0.6, 0.05, 0)[at % 8])
            elif reader is first and case in ("killed", "stopped", "slow", "unreachable"):
                # So that it is the first.
                time.sleep(0.01)
        if case in ("killed", "stopped"):
            time.sleep(unit / 2)
            os.kill(first.process.pid, signal.SIGKILL if case == "killed" else signal.SIGSTOP)
        if case in ("killed", "stopped", "slow"):
            readers.remove(first)
        results = [reader.answer() for reader in readers]
        if first not in readers:
            first.process.kill()
        return results


@dataclass(frozen=True)
class AllToAll(Program):
    ranks: int
    mbit: int
    relay: str

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        program = our_program(setting, "batch-transport", "socket", "")
        program += ["bench", "--json", "--pattern", "all-to-all", "--size", listed(sizes)]
        with (
            network.switched(self.ranks, self.mbit, setting.congestion) as lan,
            tempfile.TemporaryDirectory() as folder,
            contextlib.ExitStack() as stack,
        ):
            program += ["--iters", "5", "--interface", "eth0", "--bootstrap-dir", folder]
            job: Command = ["env", f"BATCH_TRANSPORT_RELAY={self.relay}", f"PMI_SIZE={self.ranks}"]
            ranks = []
            for rank, host in enumerate(lan.hosts):
                command = host.wrap([*job, f"PMI_RANK={rank}", *program, "--job", "comparison"])
                ranks.append(stack.enter_context(started(command)))
            return records([output_of(rank) for rank in ranks][-1])


@dataclass(frozen=True)
class MpiBcast(Program):
    """Open MPI's algorithms are numbered: 3 is its pipeline, and 9 a scatter and a ring."""

    readers: int
    mbit: int
    algorithm: int
    segment: int = 0

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        [size] = sizes
        with (
            network.switched(1 + self.readers, self.mbit, setting.congestion) as lan,
            tempfile.TemporaryDirectory() as folder,
        ):
            # mpirun takes this for ssh. Each host is named after the process that holds it.
            agent = Path(folder, "enter")
            agent.write_text(
                '#!/bin/sh\nhost=$1; shift\nexec nsenter --net="/proc/${host#h}/ns/net" '
                'unshare --uts sh -c "hostname $host; $*"\n'
            )
            agent.chmod(0o700)
            parameters = {
                "plm_rsh_agent": agent,
                "plm_rsh_no_tree_spawn": 1,
                "routed": "direct",
                "if_base_do_not_resolve": 1,
                "rtc": "^hwloc",
                "pml": "ob1",
                "btl": "tcp,self",
                "mpi_yield_when_idle": 1,
                "coll_tuned_use_dynamic_rules": 1,
                "coll_tuned_bcast_algorithm": self.algorithm,
                "coll_tuned_bcast_algorithm_segmentsize": self.segment,
            }
            command: Command = ["mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none"]
            command += ["--host", ",".join(f"h{host.holder}" for host in lan.hosts)]
            for name, value in parameters.items():
                command += ["--mca", name, str(value)]
            command += [tools.peer("mpi_bcast"), f"sizes={size}", "iters=1"]
            return records(run(lan.switch.wrap(command)))


@dataclass(frozen=True)
class GlooBroadcast(Program):
    readers: int
    mbit: int

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        [size] = sizes
        script = tools.ROOT / "benches/peers/gloo_broadcast.py"
        python: Command = ["env", "GLOO_SOCKET_IFNAME=eth0", tools.python_with_torch(), script]
        with (
            network.switched(1 + self.readers, self.mbit, setting.congestion) as lan,
            tempfile.TemporaryDirectory() as folder,
            contextlib.ExitStack() as stack,
        ):
            ranks = []
            for rank, host in enumerate(lan.hosts):
                arguments = map(str, [f"{folder}/store", rank, len(lan.hosts), size])
                ranks.append(stack.enter_context(started(host.wrap([*python, *arguments]))))
            return records([output_of(rank) for rank in ranks][-1])
