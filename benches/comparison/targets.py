"""What is compared with what, and the ratio that each comparison should reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from .fan_out import AllToAll, Case, FanOut, GlooBroadcast, MpiBcast
from .programs import (
    Bench,
    BenchOver,
    Engine,
    Exchange,
    Feature,
    Floor,
    Iperf,
    Link,
    Mpi,
    Program,
    SocketFloor,
    UcxGet,
    Under,
)

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SMALL, MEDIUM, LARGE = [64, 4 * KIB], [64 * KIB, MIB], [64 * MIB, GIB]
SIZES = SMALL + MEDIUM + LARGE

MADNESS_STYLE = "buffer=fresh drive=thread"
MADNESS_MPI, BEST_MPI, UCX_MPI = Mpi("tcp", MADNESS_STYLE), Mpi("tcp"), Mpi("ucx")


@dataclass(frozen=True)
class Metric:
    """A field of one program's record for one size."""

    program: Program
    size: int | None = None
    field: str = "median_us"


@dataclass(frozen=True)
class Target:
    label: str
    ours: Metric
    # Of several peers the best one counts. With none, the bound is on our figure itself.
    peers: tuple[Metric, ...] = ()
    bound: float | None = None
    # "lead" is how many times better we are, and "share" is our figure over the peer's.
    kind: Literal["lead", "share"] = "lead"
    # Set for a figure that hardly varies, or that takes long to get.
    max_rounds: int | None = None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return (self.ours, *self.peers)


Targets = Iterator[Target]


def size_name(size: int) -> str:
    units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")]
    return next(f"{size // unit} {name}" for unit, name in units if size % unit == 0)


def floors(version: str, provider: str = "tcp", options: str = "") -> tuple[Program, ...]:
    """Raw libfabric, with the two chunk lengths that each win at some size."""
    return tuple(Floor(provider, version, f"chunk={chunk} {options}") for chunk in (MIB, MIB // 2))


def races(
    label: str,
    ours: Program,
    peer: Program | tuple[Program, ...],
    sizes: list[int],
    bound: float | None,
) -> Targets:
    """A target at each size, whose name takes the place of `{}` in the label."""
    for size in sizes:
        peers = peer if isinstance(peer, tuple) else (peer,)
        theirs = tuple(Metric(each, size) for each in peers)
        yield Target(label.format(size_name(size)), Metric(ours, size), theirs, bound)


def limit(label: str, ours: Metric, bound: float, max_rounds: int | None = 3) -> Target:
    return Target(label, ours, (), bound, "share", max_rounds)


SOCKET, SOCKET_FLOORS = Bench("socket"), (SocketFloor("copy"), SocketFloor("pages"))


def socket(versions: list[str]) -> Targets:
    """the socket backend at every size, under reno, cubic and BBR; draws the charts (needs root)"""
    for congestion in ("reno", "cubic", "bbr"):
        ours, row = Under(congestion, SOCKET), f"socket under {congestion}, {{}}, against"
        large = 1.0 if congestion == "bbr" else 1.4
        for size, bound in zip(SIZES, [1.9, 1.5, 2.1, 1, large, large], strict=True):
            yield from races(f"{row} best MPI", ours, Under(congestion, BEST_MPI), [size], bound)
        floor = tuple(Under(congestion, program) for program in SOCKET_FLOORS)
        yield from races(f"{row} the floor", ours, floor, SIZES, None)
        if congestion == "cubic":
            madness = Under(congestion, MADNESS_MPI)
            yield from races(f"{row} MADNESS-style MPI", ours, madness, SIZES, None)
        if congestion != "reno":
            over_tcp = Under(congestion, Bench("tcp", versions[-1]))
            yield from races(f"{row} tcp on {versions[-1]}", ours, over_tcp, SIZES, 1)


def links(versions: list[str]) -> Targets:
    """the socket backend on shaped, delayed and per-flow links, against iperf3 (needs root)"""

    def over(link: Link, size: int) -> Metric:
        return Metric(BenchOver(link, "socket"), size, "gbps")

    def iperf(link: Link, seconds: int) -> Metric:
        return Metric(Iperf(link, seconds), field="gbps")

    one, two, per_flow = over(Link(1), 128 * MIB), over(Link(2), 128 * MIB), Link(1, True)
    yield Target("socket, one rail of 4 Gbit/s, against iperf3", one, (iperf(Link(1), 1),), 0.95)
    yield Target("socket, two rails of 4 Gbit/s, against one", two, (one,), 1.8)
    label = "socket, 1 Gbit/s a flow, against one flow of iperf3"
    yield Target(label, over(per_flow, 128 * MIB), (iperf(per_flow, 1),), 4)
    label = "socket, 2 ms of delay each way, against iperf3"
    yield Target(label, over(Link(), 64 * MIB), (iperf(Link(), 3),), 0.9)


def jobs(versions: list[str]) -> Targets:
    """the socket backend with many ranks, keys and rows, against MPI; and its footprint"""
    for pattern in ("incast", "all-to-all"):
        ours = Bench("socket", "", f"--pattern {pattern} --ranks 16")
        mpi = Mpi("tcp", f"pattern={pattern}", "mpi_patterns", 16)
        label = f"socket, {pattern}, 16 ranks, {{}}, against best MPI"
        yield from races(label, ours, mpi, [16 * MIB], 1)
    yield from exchange_targets("socket", "")
    ours, mpi = Bench("socket", "", "--window 16"), Mpi("tcp", "window=16")
    yield from races("socket, {}, window 16, against best MPI", ours, mpi, [64], 1.5)
    for size in (64, 512):
        rows = Metric(Feature("rows", "socket"), field=f"strided_{size}_us")
        theirs = Metric(Mpi("tcp", program="mpi_rows"), size)
        yield Target(f"socket, 4,096 rows of {size} B, against MPI_Get", rows, (theirs,), 1)
    small, large = (
        Metric(Feature("beside", "socket"), field=it) for it in ("small_p99_us", "large_us")
    )
    label = "socket, 64 B beside 1 GiB: p99 over the large fetch's time"
    yield Target(label, small, (large,), 0.05, "share")
    idle = Metric(Feature("idle", "socket"), field="core_share")
    yield limit("socket, an idle rank: share of a core", idle, 0.01)
    peak = Metric(Feature("one-fetch", "socket"), field="excess_bytes")
    yield limit("socket, 1 GiB: peak memory beyond the batch", peak, 64 * MIB)


# The processor must keep up with every link at once, so more readers get slower ones.
FAN_OUT_LEN = 128 * MIB
CROWDS = [FanOut(readers, 500) for readers in (1, 2, 4, 8)] + [FanOut(16, 250), FanOut(32, 125)]
STARS = [FanOut(readers, 500, relay="off") for readers in (1, 2, 4, 8)]


def relays(versions: list[str]) -> Targets:
    """many readers on limited links, against one, MPI_Bcast and gloo (needs root)"""

    def of(program: Program, field: str = "units") -> Metric:
        return Metric(program, FAN_OUT_LEN, field)

    for program in CROWDS + STARS:
        label = f"{program.readers} at once, {program.mbit} Mbit/s, relay={program.relay}"
        bound = {8: 1.25, 32: 1.5}.get(program.readers) if program in CROWDS else None
        yield Target(
            f"{label}, in units of one", of(program), (), bound, "share", None if bound else 1
        )
    cases: list[tuple[Case, str, float]] = [
        ("at once", "at once", 1.25),
        ("into", "into the callers' memory", 1.25),
        ("late", "that come at any time", 1.5),
        ("killed", "of which the first is killed midway", 2),
        ("stopped", "of which the first is stopped midway", 2),
        ("slow", "of which the first has a tenth of the rate", 2),
        ("unreachable", "of which the first takes no connections", 2),
        ("one host", "on one host", 1.25),
    ]
    for provider, version in [("socket", ""), ("tcp", versions[-1])]:
        for case, words, bound in cases:
            if case != ("one host" if version else "at once"):
                program = FanOut(8, 500, case, provider, version)
                rounds = 1 if version and case != "at once" else None
                yield limit(f"{provider}, 8 {words}, in units of one", of(program), bound, rounds)
    neighbours, eight = FanOut(8, 500, "one host"), FanOut(8, 500)
    yield limit("8 on one host: copies sent", of(neighbours, "copies_sent"), 1.1, None)
    yield limit("8 on one host: copies held", of(neighbours, "copies_held"), 1.5, None)
    yield limit("8 at once: copies that the owner sent", of(eight, "copies_sent"), 2, None)
    settings = [(3, 32 * KIB), (3, 128 * KIB), (9, 0)]
    mpi = tuple(of(MpiBcast(8, 500, *it), "median_us") for it in settings)
    yield Target("8 at once, against best MPI_Bcast", of(eight, "median_us"), mpi, 1)
    gloo = of(GlooBroadcast(8, 500), "median_us")
    yield Target("8 at once, against gloo's broadcast", of(eight, "median_us"), (gloo,), 1)
    one, off = (of(programs[0], "median_us") for programs in (CROWDS, STARS))
    yield Target("One reader, against relay=off", one, (off,), 0.98)
    for size in (64 * KIB, 16 * MIB):
        on, off = (Metric(AllToAll(8, 500, relay), size) for relay in ("auto", "off"))
        yield Target(f"all-to-all, 8 ranks, {size_name(size)}, against relay=off", on, (off,), 0.98)


def tcp(versions: list[str]) -> Targets:
    """the basic speeds, against the floor and MADNESS-style MPI"""
    for version in versions:
        ours, row = Bench("tcp", version), f"tcp on {version}, {{}}, against"
        yield from races(f"{row} MADNESS-style MPI", ours, MADNESS_MPI, SMALL, 1.3)
        yield from races(f"{row} MADNESS-style MPI", ours, MADNESS_MPI, LARGE, None)
        yield from races(f"{row} the floor", ours, floors(version), LARGE, 0.9)


def footprint(versions: list[str]) -> Targets:
    """memory, and the processor time of an idle rank"""
    for version in versions:
        idle = Metric(Feature("idle", "tcp", version), field="core_share")
        yield limit(f"An idle rank on {version}: share of a core", idle, 0.01)
        native = "net" if version == "1.17" else "tcp"
        peak = Metric(Feature("one-fetch", native, version), field="excess_bytes")
        yield limit(f"1 GiB on native tcp, {version}: peak memory beyond the batch", peak, 64 * MIB)
        peak = Metric(Feature("prefetch", "tcp", version), field="excess_bytes")
        yield limit(f"Prefetch on {version}: peak memory beyond the budget", peak, 64 * MIB)
    added = Metric(Feature("readers", "auto", versions[-1]), field="added_bytes")
    yield limit("Four readers of 1 GiB on one host: memory added", added, 64 * MIB)


def stream(versions: list[str]) -> Targets:
    """a stream of 4 GiB, and 1,000 keys in one call"""
    program = Feature("stream", "tcp", versions[-1])
    streamed, whole = Metric(program, field="stream_us"), Metric(program, field="whole_us")
    yield Target("A stream of 4 GiB, against a whole fetch", streamed, (whole,), 0.9)
    peak = Metric(program, field="stream_peak_rss_bytes")
    yield limit("A stream of 4 GiB: peak memory", peak, 128 * MIB, None)
    for version in versions:
        program = Feature("many-keys", "tcp", version)
        together, in_turn = (
            Metric(program, None, "together_us"),
            Metric(program, None, "in_turn_us"),
        )
        label = f"1,000 keys of 1 KiB on {version}, against one after another"
        yield Target(label, together, (in_turn,), 5)


def rows(versions: list[str]) -> Targets:
    """4,096 short rows in one request, against MPI_Get with a vector type"""
    # Of Open MPI's one-sided components, only pt2pt runs over its own tcp.
    mpi = Mpi("tcp", program="mpi_rows")
    for version in versions:
        for size in (64, 512):
            for form, bound in [("strided", 1), ("listed", None)]:
                ours = Metric(Feature("rows", "tcp", version), field=f"{form}_{size}_us")
                label = f"4,096 rows of {size} B on {version}, {form}, against MPI_Get"
                yield Target(label, ours, (Metric(mpi, size),), bound)


def host(versions: list[str]) -> Targets:
    """1 GiB on one host with every byte read, against MPI"""
    ours, row = Bench("auto", versions[-1]), "Same host, {} obtained and read, against"
    best, window = Mpi("vader", "read=yes"), Mpi("vader", program="mpi_window")
    yield from races(f"{row} best MPI", ours, best, [GIB], 2.3)
    madness = Mpi("vader", f"read=yes {MADNESS_STYLE}")
    yield from races(f"{row} MADNESS-style MPI", ours, madness, [GIB], 4)
    huge = Mpi("vader", "read=yes pages=huge")
    yield from races(f"{row} best MPI on huge pages", ours, huge, [GIB], None)
    yield from races(f"{row} MPI_Win_allocate_shared", ours, window, [GIB], None)
    yield Target(
        "Same host, 1 GiB published, obtained and read, against MPI_Win_allocate_shared",
        Metric(ours, GIB, "publish_and_fetch_us"),
        (Metric(window, GIB, "publish_and_fetch_us"),),
    )


def neighbours(versions: list[str]) -> Targets:
    """short batches on one host with every byte read, against MPI over shared memory"""
    version, mpi = versions[-1], Mpi("vader", "read=yes")
    ours, replaced = Bench("auto", version), Bench("auto", version, "--replace")
    row, sizes = "Same host, {} obtained and read", [64 * KIB, 512 * KIB, MIB]
    yield from races(f"{row}, against best MPI", ours, mpi, SMALL, 2)
    yield from races(f"{row}, against best MPI", ours, mpi, sizes, 1)
    yield from races(f"{row}, against best MPI", ours, mpi, [64 * MIB], 2.8)
    yield from races(
        f"{row} just after a replace, against best MPI", replaced, mpi, SMALL + sizes, None
    )
    for size in SMALL:
        threads = Metric(Feature("threads", "auto", version), field=f"fetch_{size}_us")
        label = f"{row.format(size_name(size))} by two threads, against best MPI on one"
        yield Target(label, threads, (Metric(mpi, size),))
    for size in sizes[1:]:
        label = (
            f"Same host, {size_name(size)} published, obtained and read, against MPI's bare fetch"
        )
        yield Target(
            label, Metric(replaced, size, "publish_and_fetch_us"), (Metric(mpi, size),), 0.4
        )
    label = "Same host, 1 MiB asked for before it was published, against best MPI"
    yield Target(label, Metric(Feature("awaited", "auto", version)), (Metric(mpi, MIB),))
    many = Feature("many-batches", "auto", version)
    yield limit("4,000 batches of 1 MiB: those asked for", Metric(many, field="asked_for"), 1, 1)
    yield limit("4,000 batches of 1 MiB: descriptors", Metric(many, field="descriptors"), 64, 1)


def publishing(versions: list[str]) -> Targets:
    """publishing a copy against memcpy, and a writer against allocate"""
    copied = [64 * KIB, 256 * KIB, MIB, 2 * MIB - 64, 2 * MIB, 3 * MIB, 16 * MIB, 128 * MIB]
    rows = [("publish", "memcpy", size, 3.0) for size in copied]
    for size in (2 * MIB, 12 * MIB):
        rows += [("hinted", "allocate", size, 1.3), ("unhinted", "allocate", size, 2)]
    for provider in ("auto", "socket", "tcp"):
        program = Feature("publishing", provider, versions[-1])
        for way, other, size, bound in rows:
            ours, theirs = (Metric(program, field=f"{it}_{size}_us") for it in (way, other))
            label = f"{provider}, {way}, {size_name(size)}: its time over that of {other}"
            yield Target(label, ours, (theirs,), bound, "share")


def rails(versions: list[str]) -> Targets:
    """one and two links of 4 Gbit/s, against iperf3 (needs root)"""
    one, two = (
        Metric(BenchOver(Link(it), "tcp", versions[-1]), 128 * MIB, "gbps") for it in (1, 2)
    )
    iperf = Metric(Iperf(Link(1), seconds=1), field="gbps")
    yield Target("One rail of 4 Gbit/s, against iperf3", one, (iperf,), 0.95)
    yield Target("Two rails of 4 Gbit/s, against one", two, (one,), 1.8)


def tuned(versions: list[str]) -> Targets:
    """tcp at every size, against the floor and best MPI"""
    for version in versions:
        ours, row = Bench("tcp", version), f"tcp on {version}, {{}}, against"
        for sizes, of_floor, of_mpi in [(SMALL, 0.9, 1.4), (MEDIUM, 0.95, 1), (LARGE, 0.97, None)]:
            yield from races(f"{row} the floor", ours, floors(version), sizes, of_floor)
            yield from races(f"{row} best MPI", ours, BEST_MPI, sizes, of_mpi)
        yield from races(f"{row} MADNESS-style MPI", ours, MADNESS_MPI, MEDIUM, None)
        ours, mpi = Bench("tcp", version, "--window 16"), Mpi("tcp", "window=16")
        yield from races(
            f"tcp on {version}, {{}}, window 16, against best MPI", ours, mpi, [64], 1.5
        )


def reno(versions: list[str]) -> Targets:
    """tcp at every size under reno, against the floor and best MPI (needs root)"""
    version = versions[-1]
    ours, row = Under("reno", Bench("tcp", version)), f"tcp on {version} under reno, {{}}, against"
    peers = {"the floor": floors(version), "best MPI": (BEST_MPI,)}
    for name, programs in peers.items():
        theirs = tuple(Under("reno", program) for program in programs)
        yield from races(f"{row} {name}", ours, theirs, SIZES, None)


def corners(versions: list[str]) -> Targets:
    """a first fetch into an empty pool, and a small fetch beside a large one"""
    for version in versions:
        first = Metric(Feature("first-fetch", "tcp", version))
        fresh = tuple(Metric(floor, GIB) for floor in floors(version, options="buffer=fresh"))
        label = f"tcp on {version}, 1 GiB into an empty pool, against the floor with a fresh buffer"
        yield Target(label, first, fresh, 0.9)
        program = Feature("beside", "tcp", version)
        small, large = Metric(program, field="small_p99_us"), Metric(program, field="large_us")
        label = f"tcp on {version}, 64 B beside 1 GiB: p99 over the large fetch's time"
        yield Target(label, small, (large,), 0.05, "share")


def tokio(versions: list[str]) -> Targets:
    """`.await` in a task on tokio at 64 B, against `wait`"""
    for version in versions:
        program = Feature("await", "tcp", version)
        waited = Metric(program, field="wait_us")
        for runtime in ("multi-thread", "current-thread"):
            awaited = Metric(program, field=f"{runtime.replace('-', '_')}_us")
            label = f"tcp on {version}, 64 B awaited on {runtime} tokio, against wait"
            yield Target(label, awaited, (waited,), 0.75)


def shm(versions: list[str]) -> Targets:
    """libfabric's shm provider on 2.6, against MPI and the floor"""
    if "2.6" in versions:
        ours, row = Bench("shm", "2.6"), "shm on 2.6, {}, against"
        yield from races(f"{row} MADNESS-style MPI", ours, Mpi("vader", MADNESS_STYLE), [64], 1.5)
        yield from races(f"{row} the floor", ours, floors("2.6", "shm"), MEDIUM + LARGE, 0.9)


def engine(versions: list[str]) -> Targets:
    """the engine alone, and its cost with many ranks and keys"""
    for name, scenario, most in [("chunk", "chunks", 3000), ("small fetch", "small", 6000)]:
        counted = Metric(Engine(scenario, counted=True), field="instructions")
        yield limit(f"Engine alone: instructions per {name}", counted, most, 1)
        timed = Metric(Engine(scenario), field="mean_us")
        yield Target(f"Engine alone: time per {name}", timed, kind="share")
    allocations = Metric(Engine("chunks"), field="allocations")
    yield limit("Engine alone: allocations per chunk", allocations, 0.001)
    for what, few, many in [("ranks", 1000, 10_000), ("keys", 100_000, 1_000_000)]:
        for name, field in [("Instructions", "instructions"), ("Time", "mean_us")]:
            is_counted = field == "instructions"
            programs = (Engine(f"{what} {count}", is_counted) for count in (many, few))
            large, small = (Metric(program, field=field) for program in programs)
            label = f"{name} per fetch with {many:,} {what}, over that with {few:,}"
            yield Target(label, large, (small,), 1.2, "share", 1 if is_counted else None)
    per_peer = Metric(Engine("ranks 10000"), field="bytes_per_peer")
    yield limit("Bytes per peer never contacted", per_peer, KIB)


def scale(versions: list[str]) -> Targets:
    """incast and all-to-all with 16 ranks against MPI, and 64 ranks"""
    size = 16 * MIB
    for pattern in ("incast", "all-to-all"):
        ours = Bench("tcp", versions[-1], f"--pattern {pattern} --ranks 16")
        mpi = Mpi("tcp", f"pattern={pattern}", "mpi_patterns", 16)
        yield from races(f"{pattern}, 16 ranks, {{}}, against best MPI", ours, mpi, [size], 1)
        if pattern == "incast":
            slowest, fastest = Metric(ours, size, "slowest_us"), Metric(ours, size, "fastest_us")
            yield Target(
                "incast: the slowest reader over the fastest", slowest, (fastest,), 1.5, "share"
            )
    native = "net" if versions[-1] == "1.17" else "tcp"
    crowd = Metric(Bench(native, versions[-1], "--pattern all-to-all --ranks 64 --iters 1"), MIB)
    # `bench` fails unless every byte was verified, so any figure here is a pass.
    yield Target("all-to-all, 64 ranks, 1 MiB, verified", crowd, kind="share", max_rounds=1)


def exchange(versions: list[str]) -> Targets:
    """MADNESS's loop with 4 ranks and 256 MiB batches, against MADNESS-style MPI"""
    yield from exchange_targets("tcp", versions[-1])


def exchange_targets(provider: str, version: str) -> Targets:
    ours, size = Exchange(provider, version), 256 * MIB
    # Whether its communication thread should spin or nap depends on the number of cores.
    peers = [Exchange(provider, version, f"{MADNESS_STYLE} nap={nap}") for nap in (0, 20)]
    blocked = Metric(ours, size, "blocked_share")
    yield limit(f"{provider}, exchange: time blocked after the first batch", blocked, 0.02, None)
    for name, field in [("wall time", "median_us"), ("peak memory", "peak_rss_bytes")]:
        theirs = tuple(Metric(peer, size, field) for peer in peers)
        label = f"{provider}, exchange: {name}, against MADNESS-style MPI"
        yield Target(label, Metric(ours, size, field), theirs, 1)


def ucx(versions: list[str]) -> Targets:
    """tcp against the MPI peer over UCX, and shm against UCX's bare read (needs root)"""
    row = f"tcp on {versions[-1]}, {{}}, against best MPI over UCX"
    yield from races(row, Bench("tcp", versions[-1]), UCX_MPI, SIZES, None)
    if "2.6" in versions:
        row = "shm on 2.6, {}, against UCX's bare ucp_get"
        yield from races(row, Bench("shm", "2.6"), UcxGet(), SIZES, None)


def delay(versions: list[str]) -> Targets:
    """a link with 2 ms of delay each way, against iperf3 (needs root)"""
    ours = Metric(BenchOver(Link(), "tcp", versions[-1]), 64 * MIB, "gbps")
    iperf = Metric(Iperf(Link(), seconds=3), field="gbps")
    yield Target("A link with 2 ms of delay each way, against iperf3", ours, (iperf,), 0.9)


Group = Callable[[list[str]], Targets]
CORE: list[Group] = [
    socket,
    links,
    jobs,
    relays,
    tcp,
    footprint,
    stream,
    rows,
    host,
    neighbours,
    publishing,
    rails,
]
OTHERS: list[Group] = [tuned, reno, corners, tokio, shm, engine, scale, exchange, ucx, delay]
GROUPS: dict[str, Group] = {group.__name__: group for group in CORE + OTHERS}
