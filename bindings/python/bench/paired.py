#!/usr/bin/env python3
"""Measures fetches from Python beside the same from Rust and from mpi4py, over tcp on loopback.

It builds the command and the wheel, runs the three in interleaved rounds, and prints a table.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "benches"))

from comparison import network, tools
from comparison.programs import Bench, Record, Setting, listed, records
from comparison.report import interval, shown
from comparison.shell import Command, Failure, output_of, run, started

PAIR = Path(__file__).resolve().with_name("pair.py")
SIZES = {64: "64 B", 4 << 10: "4 KiB", 64 << 20: "64 MiB"}
LARGE = max(SIZES)
LEAST_SPEED, MOST_ADDED_US = 0.95, 5


def install(profile: str, *packages: str) -> Path:
    """Gives a Python that has this checkout's package and `packages`."""
    venv = tools.BUILT / "python"
    tools.prepare([sys.executable, "-m", "venv", venv])
    pip: Command = [venv / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    tools.prepare([*pip, *packages])
    tools.prepare(["env", f"MATURIN_PEP517_ARGS=--profile {profile}", *pip, tools.ROOT])
    return venv / "bin/python"


def through_python(python: Path, version: str) -> list[Record]:
    command: Command = ["env", f"BATCH_TRANSPORT_LIBFABRIC={tools.libfabric(version)}"]
    command += [python, PAIR, listed(list(SIZES))]
    with tempfile.TemporaryDirectory() as folder, started([*command, "0", folder]) as owner:
        results = records(run([*command, "1", folder]))
        output_of(owner)
    return results


def through_mpi4py(python: Path) -> list[Record]:
    command = "mpirun.openmpi --allow-run-as-root -n 2 --bind-to core --mca pml ob1 "
    command += "--mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
    return records(run([*command.split(), python, PAIR, listed(list(SIZES))]))


def estimate(values: list[float]) -> str:
    bounds = interval(values)
    return f"{median(values):.2f}" + (f" ({bounds[0]:.2f} to {bounds[1]:.2f})" if bounds else "")


def verdict(values: list[float], bound: float, is_met: bool) -> str:
    low, high = interval(values) or (bound, bound)
    return ("met" if is_met else "**missed**") + (", within noise" if low <= bound <= high else "")


def row(size: int, python: list[float], rust: list[float], mpi: list[float]) -> list[str]:
    def speed(peer: list[float]) -> list[float]:
        return [theirs / ours for ours, theirs in zip(python, peer, strict=True)]

    added = [ours - theirs for ours, theirs in zip(python, rust, strict=True)]
    if size == LARGE:
        judged, bound, target = speed(rust), LEAST_SPEED, f"speed ≥ {LEAST_SPEED} of Rust's"
        is_met = median(judged) >= bound
    else:
        judged, bound, target = added, MOST_ADDED_US, f"adds < {MOST_ADDED_US} µs"
        is_met = median(judged) < bound
    return [
        SIZES[size],
        *(shown(median(times), "median_us") for times in (python, rust, mpi)),
        "" if size == LARGE else estimate(added),
        estimate(speed(rust)),
        estimate(speed(mpi)),
        f"{target}: {verdict(judged, bound, is_met)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="an interval takes at least 6")
    parser.add_argument("--libfabric", choices=["1.17", "2.6"], default="1.17")
    parser.add_argument("--profile", default="release", help="the Cargo profile to measure")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    tools.install("mpirun.openmpi")
    version, python = arguments.libfabric, install(arguments.profile, "mpi4py")
    setting = Setting(arguments.profile, network.CONGESTION.read_text().strip(), None)
    programs: dict[str, Callable[[], list[Record]]] = {
        "Python": lambda: through_python(python, version),
        "Rust": lambda: Bench("tcp", version, "--pattern pair").run(setting, list(SIZES)),
        "mpi4py": lambda: through_mpi4py(python),
    }
    times: dict[int, dict[str, list[float]]] = {
        size: {name: [] for name in programs} for size in SIZES
    }
    for number in range(arguments.rounds):
        print(f"round {number + 1} of {arguments.rounds}", file=sys.stderr)
        for name in list(programs)[:: -1 if number % 2 else 1]:
            for record in programs[name]():
                times[record["size"]][name].append(record["median_us"])

    heading = [
        "Size",
        *programs,
        "µs added to Rust",
        "Speed / Rust's",
        "Speed / mpi4py's",
        "Target",
    ]
    rows = [heading, ["---"] * len(heading), *(row(size, *times[size].values()) for size in SIZES)]
    print(
        f"libfabric {version}, tcp on loopback under {setting.congestion}, {os.cpu_count()} cores, "
        f"{arguments.profile} profile. Medians of {arguments.rounds} rounds, with 95% intervals.\n"
    )
    print("\n".join("| " + " | ".join(cells) + " |" for cells in rows))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(str(failure))
