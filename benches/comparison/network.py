"""Network namespaces, and links between them. They have no names, and go with their processes."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import tools
from .shell import Command, Failure, run, started, wait_until

CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")


@dataclass(frozen=True)
class Namespace:
    holder: int

    def wrap(self, command: Command) -> Command:
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net", *command]

    def run(self, command: str) -> str:
        return run(self.wrap([*command.split()]))

    def listens_on(self, port: int) -> bool:
        return bool(self.run(f"ss -Hltn sport = :{port}"))


@contextlib.contextmanager
def namespace(congestion: str) -> Iterator[Namespace]:
    if os.geteuid():
        raise Failure("network namespaces need root: use sudo, or `unshare -r`")
    tools.install("ip")
    with started(["unshare", "--net", "tail", f"--pid={os.getpid()}", "-f", "/dev/null"]) as holder:
        # Until the holder is `tail`, it may still be in our own namespace.
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "tail\n", holder)
        space = Namespace(holder.pid)
        space.run("ip link set lo up")
        run(space.wrap(["sh", "-c", f'echo "$1" > {CONGESTION}', "-", congestion]))
        yield space


@dataclass(frozen=True)
class Hosts:
    """Two namespaces, joined by interfaces that have the same names in both."""

    owner: Namespace
    reader: Namespace
    interfaces: list[str]

    def address(self, host: Namespace, link: int = 0) -> str:
        return f"10.77.{link}.{1 if host is self.owner else 2}"

    def bring_up(self) -> None:
        for host in (self.owner, self.reader):
            for link, name in enumerate(self.interfaces):
                host.run(f"ip address add {self.address(host, link)}/24 dev {name}")
                host.run(f"ip link set {name} up")


@contextlib.contextmanager
def shaped_rails(count: int, congestion: str) -> Iterator[Hosts]:
    """Links of 4 Gbit/s each."""
    with namespace(congestion) as owner, namespace(congestion) as reader:
        hosts = Hosts(owner, reader, [f"rail{link}" for link in range(count)])
        for name in hosts.interfaces:
            owner.run(f"ip link add name {name} type veth peer name {name} netns {reader.holder}")
            for host in (owner, reader):
                host.run(f"tc qdisc add dev {name} root tbf rate 4gbit burst 1mb latency 20ms")
        hosts.bring_up()
        yield hosts


@contextlib.contextmanager
def delayed_link(congestion: str) -> Iterator[Hosts]:
    """A link with 2 ms of delay each way, made in user space since not every kernel has netem."""
    tools.install("wirefilter", "vde_plug")
    with namespace(congestion) as owner, namespace(congestion) as reader:
        hosts = Hosts(owner, reader, ["wire"])
        plug: Command = ["vde_plug", "tap://wire"]
        wire: Command = ["=", "wirefilter", "--delay", "2", "="]
        with started(["dpipe", *owner.wrap(plug), *wire, *reader.wrap(plug)]) as cable:
            wait_until(lambda: all("wire" in end.run("ip link") for end in (owner, reader)), cable)
            hosts.bring_up()
            yield hosts
