"""How each program is run, with the transport and settings that suit it."""

import contextlib
import json
import os
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any

from . import network, tools
from .shell import Command, Failure, output_of, run, started, wait_until

Record = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """What all the programs of a comparison share."""

    profile: str
    congestion: str
    # Where programs on loopback run, if not in our own namespace.
    namespace: network.Namespace | None

    def run(self, command: Command) -> list[Record]:
        return records(run(self.namespace.wrap(command) if self.namespace else command))


def records(output: str) -> list[Record]:
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def listed(sizes: list[int]) -> str:
    return ",".join(map(str, sizes))


def check_version(results: list[Record], version: str) -> list[Record]:
    for result in results:
        if result["libfabric"] not in (version, None):
            raise Failure(f"libfabric {result['libfabric']} ran in place of {version}")
    return results


def our_program(setting: Setting, name: str, provider: str, version: str) -> Command:
    """`provider` may also be `socket`, for that backend, which has no version."""
    program = tools.products(setting.profile)[name]
    if provider == "socket":
        return ["env", "BATCH_TRANSPORT_BACKEND=socket", program]
    library = f"BATCH_TRANSPORT_LIBFABRIC={tools.libfabric(version)}"
    return ["env", library, f"BATCH_TRANSPORT_PROVIDER={provider}", program]


class Program(ABC):
    """Equal programs run once a round, however many targets use them."""

    @abstractmethod
    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        """Gives a record for each size, or one record if the program has sizes of its own."""


@dataclass(frozen=True)
class Under(Program):
    """Another program, in a namespace with a congestion control of its own."""

    congestion: str
    program: Program

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        with network.namespace(self.congestion) as space:
            return self.program.run(Setting(setting.profile, self.congestion, space), sizes)


@dataclass(frozen=True)
class Bench(Program):
    provider: str
    version: str = ""
    options: str = ""

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        command = our_program(setting, "batch-transport", self.provider, self.version)
        command += ["bench", "--json", "--size", listed(sizes), *self.options.split()]
        return check_version(setting.run(command), self.version)


@dataclass(frozen=True)
class Feature(Program):
    scenario: str
    provider: str
    version: str = ""

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        command = our_program(setting, "features", self.provider, self.version)
        return check_version(setting.run([*command, self.scenario]), self.version)


@dataclass(frozen=True)
class Engine(Program):
    """The engine over a NIC that does nothing: timed, or with its instructions counted."""

    scenario: str
    counted: bool = False

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        command: Command = [tools.products(setting.profile)["engine"], *self.scenario.split()]
        if not self.counted:
            return setting.run(command)
        tools.install("valgrind")
        with tempfile.NamedTemporaryFile("r") as counts:
            valgrind: Command = ["valgrind", "--tool=callgrind", "--toggle-collect=measured"]
            [record] = setting.run([*valgrind, f"--callgrind-out-file={counts.name}", *command])
            [total] = [line.split()[1] for line in counts if line.startswith("totals:")]
        if not int(total):
            raise Failure("callgrind counted nothing")
        return [record | {"instructions": int(total) / record["operations"]}]


@dataclass(frozen=True)
class Floor(Program):
    provider: str
    version: str
    options: str = ""

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        # In 1.17 the native provider is called net, and tcp is the slower one under ofi_rxm.
        provider = "net" if (self.provider, self.version) == ("tcp", "1.17") else self.provider
        command: Command = ["env", f"LD_LIBRARY_PATH={tools.libfabric(self.version).parent}"]
        command += [tools.peer("floor"), f"provider={provider}", f"sizes={listed(sizes)}"]
        return check_version(setting.run([*command, *self.options.split()]), self.version)


@dataclass(frozen=True)
class SocketFloor(Program):
    send: str

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        options = [f"send={self.send}", f"sizes={listed(sizes)}"]
        return setting.run([tools.peer("socket_floor"), *options])


@dataclass(frozen=True)
class Mpi(Program):
    # Open MPI's own tcp or vader (shared memory), or ucx for UCX's tcp.
    transport: str
    options: str = ""
    program: str = "mpi_pair"
    ranks: int = 2

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        parameters = {
            "pml": "ob1",
            "btl": f"{self.transport},self",
            "btl_tcp_if_include": "lo",
            "oob_tcp_if_include": "lo",
            "mpi_yield_when_idle": str(int(self.ranks > 2)),
        }
        command: Command = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
        command += ["-n", str(self.ranks), "--bind-to", "core" if self.ranks == 2 else "none"]
        if self.transport == "ucx":
            parameters |= {"pml": "ucx", "btl": "self", "osc": "^ucx"}
            parameters |= {"pml_ucx_tls": "any", "pml_ucx_devices": "any"}
            command += ["-x", "UCX_TLS=tcp,self", "-x", "UCX_NET_DEVICES=lo"]
        if self.program == "mpi_rows":
            parameters["osc"] = "pt2pt"
        for name, value in parameters.items():
            command += ["--mca", name, value]
        command += [tools.peer(self.program), f"sizes={listed(sizes)}", *self.options.split()]
        return setting.run(command)


@cache
def exchange_work(setting: Setting, provider: str, version: str, size: int) -> int:
    """Calibrated once, so that every program does the same work in every round."""
    calibration = Bench(provider, version, "--pattern exchange --ranks 4 --iters 1")
    return int(calibration.run(setting, [size])[0]["work"])


@dataclass(frozen=True)
class Exchange(Program):
    provider: str
    version: str
    # The options of the MPI peer, or None for batch-transport.
    mpi: str | None = None

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        [size] = sizes
        work = exchange_work(setting, self.provider, self.version, size)
        options = f"--pattern exchange --ranks 4 --iters 1 --work {work}"
        program: Program = (
            Bench(self.provider, self.version, options)
            if self.mpi is None
            else Mpi("tcp", f"pattern=exchange iters=1 work={work} {self.mpi}", "mpi_patterns", 4)
        )
        return program.run(setting, sizes)


@dataclass(frozen=True)
class UcxGet(Program):
    """A bare one-sided read on one host, whose size and key are known in advance.

    Over tcp a read needs the owner to poll, which ucx_perftest's does about once a millisecond.
    That would measure the tool, so UCX's tcp is measured under the MPI peer.
    """

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        tools.install("ucx_perftest")
        # Its server listens on every interface, so it gets a namespace with only loopback.
        with network.namespace(setting.congestion) as space:
            return [self.measure(space, size) for size in sizes]

    def measure(self, space: network.Namespace, size: int) -> Record:
        port, cores = 13337, sorted(os.sched_getaffinity(0))
        iters = min(max((1 << 28) // size, 3), 5000)
        base = space.wrap(["env", "UCX_TLS=sm", "ucx_perftest"])
        test = f"-t ucp_get -s {size} -n {iters} -w {iters // 10 + 1} -O 1 -f -v"
        with started([*base, "-p", str(port), "-c", str(cores[0])]) as server:
            wait_until(lambda: space.listens_on(port), server)
            client = f"127.0.0.1 -p {port} -c {cores[1]} {test}"
            lines = run([*base, *client.split()]).splitlines()
            output_of(server)
        # The columns start with the iterations, then the median, last and overall latency.
        columns = [line for line in lines if line.strip()[:1].isdigit()][-1].split(",")
        overall = float(columns[3])
        # Its median is of a window of recent samples, and is zero when there were few.
        median = min(float(columns[1]) or overall, overall)
        return {"size": size, "median_us": median, "gbps": size / median / 1e3}


@dataclass(frozen=True)
class Link:
    """Shaped rails between two namespaces, or with no rails the delayed link."""

    rails: int = 0
    is_limited_per_flow: bool = False

    def connect(self, setting: Setting) -> contextlib.AbstractContextManager[network.Hosts]:
        if self.is_limited_per_flow:
            return network.link_limited_per_flow(setting.congestion)
        if self.rails:
            return network.shaped_rails(self.rails, setting.congestion)
        return network.delayed_link(setting.congestion)


@dataclass(frozen=True)
class BenchOver(Program):
    link: Link
    provider: str
    version: str = ""

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        program = our_program(setting, "batch-transport", self.provider, self.version)
        with self.link.connect(setting) as hosts, tempfile.TemporaryDirectory() as folder:
            program += ["bench", "--json", "--size", listed(sizes), "--iters", "3"]
            program += ["--interface", ",".join(hosts.interfaces), "--bootstrap-dir", folder]
            program += ["--job", "comparison"]
            # The two ranks are told who they are as MPICH's launcher would tell them.
            job: Command = ["env", "PMI_SIZE=2"]
            with started(hosts.owner.wrap([*job, "PMI_RANK=0", *program])) as owner:
                results = records(run(hosts.reader.wrap([*job, "PMI_RANK=1", *program])))
                output_of(owner)
        return check_version(results, self.version)


@dataclass(frozen=True)
class Iperf(Program):
    link: Link
    seconds: int

    def run(self, setting: Setting, sizes: list[int]) -> list[Record]:
        tools.install("iperf3")
        with self.link.connect(setting) as hosts:
            address = hosts.address(hosts.reader)
            with started(hosts.reader.wrap(["iperf3", "-s", "-1", "-B", address])) as server:
                wait_until(lambda: hosts.reader.listens_on(5201), server)
                # The first second is left out, as the warm-up is in `bench`.
                output = hosts.owner.run(f"iperf3 -c {address} -O 1 -t {self.seconds} --json")
        if not (rate := json.loads(output)["end"]["sum_received"]["bits_per_second"]):
            raise Failure("iperf3 reported no bytes")
        return [{"gbps": rate / 8e9}]
