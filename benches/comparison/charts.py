"""Draws the charts of the docs: `python -m comparison.charts RESULTS.json FOLDER`."""

import sys
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from .programs import Bench, Program, Under
from .report import Results
from .targets import (
    BEST_MPI,
    CROWDS,
    FAN_OUT_LEN,
    MADNESS_MPI,
    MEDIUM,
    SIZES,
    SMALL,
    SOCKET,
    SOCKET_FLOORS,
    STARS,
    Metric,
    size_name,
)

# Colour-blind safe, and told apart in grey by their dashes and markers. Of a line's programs, the
# best at each size is drawn.
LINES: list[tuple[str, tuple[Program, ...], str, str]] = [
    ("batch-transport, sockets", (SOCKET,), "#0072b2", "o-"),
    ("batch-transport, libfabric's tcp", (Bench("tcp", "2.6"),), "#56b4e9", "o--"),
    ("Floor: one bare connection", SOCKET_FLOORS, "#555555", ".:"),
    ("Best MPI", (BEST_MPI,), "#e69f00", "s-"),
    ("MADNESS-style MPI", (MADNESS_MPI,), "#d55e00", "^-"),
]


def draw(results: Results, field: str, sizes: list[int], label: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    best = max if field == "gbps" else min
    for name, programs, colour, style in LINES:
        points = {}
        for size in sizes:
            values = [
                results.values(Metric(Under("cubic", program), size, field)) for program in programs
            ]
            if all(values):
                points[size] = best(map(median, values))
        if points:
            axes.plot(list(points), list(points.values()), style, color=colour, label=name)
    if not axes.lines:
        return
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [size_name(size) for size in sizes])
    if field == "gbps":
        axes.set_ylim(bottom=0)
    else:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    axes.set_title("One fetch over loopback TCP, under cubic")
    axes.set(xlabel="Batch size", ylabel=label)
    save(figure, path)


def draw_readers(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = [("Readers relay", CROWDS, "#0072b2", "o-"), ("relay=off", STARS, "#d55e00", "^--")]
    for name, programs, colour, style in lines:
        units = {it.readers: results.values(Metric(it, FAN_OUT_LEN, "units")) for it in programs}
        if not all(units.values()):
            return
        axes.plot(list(units), list(map(median, units.values())), style, color=colour, label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks([it.readers for it in CROWDS], [str(it.readers) for it in CROWDS])
    axes.set_ylim(bottom=0)
    axes.set_title("128 MiB to many readers at once, over limited links")
    axes.set(xlabel="Readers", ylabel="Time, in units of one reader's (lower is better)")
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    [axes] = figure.axes
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="upper left")
    # The same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})


def main(path: Path, folder: Path) -> None:
    results = Results.load(path)
    latency, bandwidth = folder / "latency.svg", folder / "bandwidth.svg"
    draw(results, "median_us", SMALL + MEDIUM, "Median latency, µs (lower is better)", latency)
    draw(results, "gbps", SIZES, "Bandwidth, GB/s (higher is better)", bandwidth)
    draw_readers(results, folder / "readers.svg")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
