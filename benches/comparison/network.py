"""Network namespaces, and links between them. They have no names, and go with their processes."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import tools
from .shell import Command, Failure, run, started, wait_until

CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")


@dataclass(frozen=True)
class Namespace:
    holder: int
    congestion: str

    def wrap(self, command: Command) -> Command:
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net", *command]

    def run(self, command: str) -> str:
        return run(self.wrap([*command.split()]))

    def route(self, route: str) -> None:
        """A namespace may not make cubic its default unless the host allows it, but a route may."""
        self.run(f"ip route replace {route} congctl {self.congestion}")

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
        space = Namespace(holder.pid, congestion)
        space.run("ip link set lo up")
        space.route("local 127.0.0.1 dev lo table local")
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
                host.route(f"10.77.{link}.0/24 dev {name}")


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


@dataclass(frozen=True)
class Lan:
    """Hosts whose `eth0` are on one switch."""

    switch: Namespace
    hosts: list[Namespace]

    def limit(self, host: int, mbit: int) -> None:
        """Limits what a host sends, and what the switch sends to it."""
        for space, name in [(self.hosts[host], "eth0"), (self.switch, f"port{host}")]:
            space.run(
                f"tc qdisc replace dev {name} root tbf rate {mbit}mbit burst 128kb latency 20ms"
            )

    def sent(self, host: int) -> int:
        table = Path(f"/proc/{self.hosts[host].holder}/net/dev").read_text()
        return int(table.split("eth0:")[1].split()[8])


@contextlib.contextmanager
def switched(count: int, mbit: int, congestion: str) -> Iterator[Lan]:
    tools.install("nft")
    with contextlib.ExitStack() as stack:
        switch, *hosts = (stack.enter_context(namespace(congestion)) for _ in range(count + 1))
        lan = Lan(switch, hosts)
        switch.run("ip link add br0 up type bridge")
        switch.run("ip address add 10.77.0.254/24 dev br0")
        for at, host in enumerate(hosts):
            switch.run(f"ip link add port{at} type veth peer name eth0 netns {host.holder}")
            switch.run(f"ip link set port{at} master br0 up")
            host.run(f"ip address add 10.77.0.{at + 1}/24 dev eth0")
            host.run("ip link set eth0 up")
            host.route("10.77.0.0/24 dev eth0")
            lan.limit(at, mbit)
        yield lan


@contextlib.contextmanager
def link_limited_per_flow(congestion: str) -> Iterator[Hosts]:
    """A link on which the owner sends 1 Gbit/s to each of the reader's ports, as a cloud would.

    Ports are told apart by eight of their bits, so two flows may share a limit.
    """
    with namespace(congestion) as owner, namespace(congestion) as reader:
        owner.run(f"ip link add name flows type veth peer name flows netns {reader.holder}")
        lines = ["qdisc add dev flows root handle 1: htb"]
        for number in range(256):
            flow = f"1:{number + 1:x}"
            lines += [
                f"class add dev flows classid {flow} htb rate 1gbit burst 256kb cburst 256kb"
                " quantum 65536",
                f"filter add dev flows parent 1: protocol ip prio 1 u32"
                f" match ip dport {number << 1} 0x1fe flowid {flow}",
            ]
        with tempfile.NamedTemporaryFile("w") as script:
            print(*lines, sep="\n", file=script, flush=True)
            owner.run(f"tc -batch {script.name}")
        hosts = Hosts(owner, reader, ["flows"])
        hosts.bring_up()
        yield hosts


@contextlib.contextmanager
def delayed_link(congestion: str) -> Iterator[Hosts]:
    """A link with 2 ms of delay each way, made in user space since not every kernel has netem."""
    tools.install("wirefilter", "vde_plug")
    with contextlib.ExitStack() as stack:
        owner, reader = (stack.enter_context(namespace(congestion)) for _ in range(2))
        plug: Command = ["vde_plug", "tap://wire"]
        delay: Command = ["wirefilter", "--delay", "2"]
        ring = [owner.wrap(plug), delay, reader.wrap(plug), delay]
        # Plain pipes split frames, and now and then the link loses their bounds for good.
        pipes = [os.pipe2(os.O_DIRECT | os.O_CLOEXEC) for _ in ring]
        for at, command in enumerate(ring):
            source, sink = pipes[at - 1][0], pipes[at][1]
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 1 << 20)
            part = stack.enter_context(started(command, source, sink))
            os.close(source)
            os.close(sink)
        wait_until(lambda: all("wire" in end.run("ip link") for end in (owner, reader)), part)
        hosts = Hosts(owner, reader, ["wire"])
        hosts.bring_up()
        yield hosts
