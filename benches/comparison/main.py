"""Runs the programs of the chosen targets in interleaved rounds, and reports."""

import argparse
import contextlib
import os
import platform
import re
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

from . import network, report, tools
from .programs import Program, Setting, Under
from .report import Results
from .shell import Command, Failure
from .targets import CORE, CROWDS, GIB, GROUPS, KIB, MIB, SOCKET, Target

VERSIONS = ["1.17", "2.6"]
ALIASES = {"all": list(GROUPS), "core": [group.__name__ for group in CORE]}


def names(text: str, known: list[str]) -> list[str]:
    """The known names in a comma-separated list, in their own order."""
    chosen = {name for word in text.split(",") for name in ALIASES.get(word, [word.strip()])}
    if unknown := chosen - set(known):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
    return [name for name in known if name in chosen]


def sizes(text: str) -> list[int]:
    units = {"": 1, "B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
    words = [re.fullmatch(r"\s*(\d+)\s*(B|[KMG]iB|)\s*", word) for word in text.split(",")]
    if not all(words):
        raise argparse.ArgumentTypeError("write sizes as in 64,4KiB,1GiB")
    return [int(word[1]) * units[word[2]] for word in words if word]


def parse_arguments() -> argparse.Namespace:
    groups = [f"  {name:10} {group.__doc__}" for name, group in GROUPS.items()]
    parser = argparse.ArgumentParser(
        prog="benches/compare",
        description="Measures batch-transport beside its peers in interleaved rounds, and prints\n"
        "a Markdown table. It builds what it needs, and installs missing Debian packages.",
        epilog="\n".join(["groups:", *groups, f"  {'core':10} {', '.join(ALIASES['core'])}"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--groups", type=lambda text: names(text, list(GROUPS)), default="all", help="default: all")
    add("--sizes", type=sizes, help="only the rows of these sizes, such as 64,1MiB")
    add("--rounds", type=int, default=15, help="default: 15; an interval takes at least 6")
    add("--libfabric", type=lambda text: names(text, VERSIONS), default=VERSIONS, help="1.17,2.6")
    add("--congestion", metavar="NAME", help="run in a namespace that uses, say, reno (needs root)")
    add("--profile", default="release", help="the Cargo profile to measure")
    add("--out", type=Path, help="for the JSON and the table; default: target/compare/CONGESTION")
    add("--charts", type=Path, help="for the charts, such as docs; default: with the table")
    add("--redraw", action="store_true", help="measure nothing: use the results in --out")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def describe(setting: Setting) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "Processor": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "Linux": platform.release(),
        "congestion control": setting.congestion,
        "profile": setting.profile,
    }


def schedule(targets: list[Target], number: int) -> list[tuple[Program, list[int]]]:
    """One round's programs, with all their sizes. Every other round runs backwards, so that drift
    favours no one."""
    wanted: dict[Program, set[int]] = defaultdict(set)
    for target in targets:
        if target.max_rounds is None or number < target.max_rounds:
            for metric in target.metrics:
                wanted[metric.program] |= set() if metric.size is None else {metric.size}
    order = [(program, sorted(sizes)) for program, sizes in wanted.items()]
    return order[::-1] if number % 2 else order


def measure(targets: list[Target], setting: Setting, rounds: int, path: Path) -> Results:
    """Saves after each round. A program that fails is reported, and the others go on."""
    results = Results(describe(setting))
    tools.products(setting.profile)
    for number in range(rounds):
        start = time.monotonic()
        for program, sizes in schedule(targets, number):
            name = repr(program)
            if name in results.failures:
                continue
            try:
                began = time.monotonic()
                records = program.run(setting, sizes)
                if number == 0:
                    print(f"{time.monotonic() - began:5.1f} s: {name}", file=sys.stderr)
                results.rounds.setdefault(name, []).append(records)
            except (Failure, OSError) as failure:
                results.failures[name] = str(failure)
                print(f"{name} failed: {failure}", file=sys.stderr)
        results.save(path)
        took = time.monotonic() - start
        print(f"round {number + 1} of {rounds} took {took:.0f} s", file=sys.stderr)
    return results


def compare(arguments: argparse.Namespace) -> None:
    targets = [
        target
        for group in arguments.groups
        for target in GROUPS[group](arguments.libfabric)
        if not arguments.sizes or target.ours.size in arguments.sizes
    ]
    if not targets:
        raise Failure("no row of these groups has these sizes and libfabric versions")
    congestion = arguments.congestion or network.CONGESTION.read_text().strip()
    out = (arguments.out or tools.BUILT / congestion).resolve()
    out.mkdir(parents=True, exist_ok=True)
    path = out / "results.json"
    if arguments.redraw:
        results = Results.load(path)
    else:
        private = (
            network.namespace(congestion) if arguments.congestion else contextlib.nullcontext()
        )
        with private as space:
            setting = Setting(arguments.profile, congestion, space)
            results = measure(targets, setting, arguments.rounds, path)

    table = report.table(targets, results)
    (out / "table.md").write_text(table)
    print(table, flush=True)
    if {repr(Under("cubic", SOCKET)), repr(CROWDS[-1])} & set(results.rounds):
        draw: Command = [tools.python_with_matplotlib(), "-m", "comparison.charts", path]
        tools.prepare(["env", "PYTHONPATH=benches", *draw, (arguments.charts or out).resolve()])
    print(f"the results are in {out}", file=sys.stderr)
    if results.failures:
        raise Failure(f"these programs failed: {', '.join(results.failures)}")


def main() -> None:
    # Unwinding ends the programs that are running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        compare(parse_arguments())
    except (Failure, OSError) as failure:
        sys.exit(f"compare: {failure}")
    except KeyboardInterrupt:
        sys.exit("compare: interrupted; --redraw reports the rounds that finished")
