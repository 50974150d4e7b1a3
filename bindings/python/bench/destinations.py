#!/usr/bin/env python3
"""Measures fetches into the caller's memory beside what a program would do without them.

It builds the wheel, runs columns.py and blocks.py, which interleave their rounds, and prints a
table of paired ratios.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "benches"))

from paired import estimate, install, verdict

from comparison import network, tools
from comparison.programs import Record, records
from comparison.shell import Command, Failure, output_of, run, started

HERE = Path(__file__).resolve().parent
#: For each program, its cases: the argument, the row's name and the least ratio of speeds.
CASES = {
    "columns": [("tcp", "Columns, over tcp", 2.5), ("host", "Columns, on one host", 1)],
    "blocks": [(str(kib << 10), f"Blocks of {kib} KiB", 1.3) for kib in (64, 256, 1024, 2048)],
}


def between_two_ranks(command: Command) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder, started([*command, "0", folder]) as owner:
        results = records(run([*command, "1", folder]))
        output_of(owner)
    return results


def row(name: str, target: float, rounds: list[Record]) -> list[str]:
    """Compares with the fastest of the other ways."""
    times = {way: median(it[way] for it in rounds) for way in rounds[0]}
    ours = times.pop("ours")
    best = min(times, key=times.__getitem__)
    speeds = [it[best] / it["ours"] for it in rounds]
    return [
        name,
        f"{ours * 1e3:.1f} ms",
        f"{times[best] * 1e3:.1f} ms, {best}",
        estimate(speeds),
        f"≥ {target}: {verdict(speeds, target, median(speeds) >= target)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=15, help="an interval takes at least 6")
    parser.add_argument("--libfabric", choices=["1.17", "2.6"], default="1.17")
    parser.add_argument("--profile", default="release", help="the Cargo profile to measure")
    parser.add_argument("--python", help="has the package, numpy and ml_dtypes; nothing is built")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    python = arguments.python or install(arguments.profile, "numpy", "ml_dtypes")
    command: Command = ["env", f"BATCH_TRANSPORT_LIBFABRIC={tools.libfabric(arguments.libfabric)}"]
    heading = ["Case", "With `into`", "The other way", "Speed / the other's", "Target"]
    rows = [heading, ["---"] * len(heading)]
    for program in [arguments.only] if arguments.only else CASES:
        for case, name, target in CASES[program]:
            print(name, file=sys.stderr)
            ranks: Command = [python, HERE / f"{program}.py", case, str(arguments.rounds)]
            rows.append(row(name, target, between_two_ranks([*command, *ranks])))
    print(
        f"Columns over tcp of libfabric {arguments.libfabric}, and blocks over sockets, under "
        f"{network.CONGESTION.read_text().strip()}, {os.cpu_count()} cores. "
        f"Medians of {arguments.rounds} rounds, with 95% intervals.\n"
    )
    print("\n".join("| " + " | ".join(cells) + " |" for cells in rows))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(str(failure))
