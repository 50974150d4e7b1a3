"""The results of a comparison, and their table."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from .programs import Record
from .targets import MIB, Metric, Target


@dataclass
class Results:
    # What ran, and where.
    about: dict[str, str]
    # By program, the records of each round.
    rounds: dict[str, list[list[Record]]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        return Results(**json.loads(path.read_text()))

    def values(self, metric: Metric) -> list[float]:
        """A figure for each round that has one."""
        return [
            record[metric.field]
            for records in self.rounds.get(repr(metric.program), [])
            for record in records
            if metric.size is None or record["size"] == metric.size
        ]


def interval(values: list[float]) -> tuple[float, float] | None:
    """A confidence interval of at least 95% for the median, which takes six values or more.

    Order statistics assume no distribution, and one wild round barely moves them.
    """
    count, ordered = len(values), sorted(values)
    found, tail = None, 0
    for rank in range(count // 2):
        tail += math.comb(count, rank)
        if 2 * tail / 2**count <= 0.05:
            found = (ordered[rank], ordered[-1 - rank])
    return found


def shown(value: float, name: str) -> str:
    if name in ("instructions", "bytes_per_peer"):
        return f"{value:,.0f}"
    if name == "mean_us":
        return f"{value:.2f} µs"
    if name.endswith("_us"):
        return f"{value:.1f} µs" if value < 1e4 else f"{value / 1e3:.1f} ms"
    if name.endswith("_bytes"):
        return f"{value / MIB:.1f} MiB"
    if name.endswith("_share"):
        return f"{value:.2%}"
    if name == "gbps":
        return f"{value:.3g} GB/s"
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def verdict(target: Target, figure: float, bounds: tuple[float, float] | None) -> str:
    if target.bound is None:
        return ""
    met = figure >= target.bound if target.kind == "lead" else figure < target.bound
    unsure = bounds is not None and bounds[0] < target.bound < bounds[1]
    return ("met" if met else "**missed**") + (", within noise" if unsure else "")


def row(target: Target, results: Results) -> list[str]:
    name = target.ours.field
    unit = "ratio" if target.peers else name
    relation = "≥" if target.kind == "lead" else "<"
    goal = "" if target.bound is None else f"{relation} {shown(target.bound, unit)}"
    if any(repr(metric.program) in results.failures for metric in target.metrics):
        return [target.label, "", "", "", "", "", goal, "**failed**"]
    ours, *peers = map(results.values, target.metrics)
    if not all([ours, *peers]):
        return [target.label, "", "", "", "", "", goal, "not run"]

    figures, peer_cell = ours, ""
    if peers:
        more_is_better = name == "gbps"
        theirs = (max if more_is_better else min)(peers, key=median)
        peer_cell = shown(median(theirs), target.peers[0].field)
        ours_on_top = more_is_better or target.kind == "share"
        # An interrupted run may have half a round.
        pairs = zip(ours, theirs, strict=False)
        figures = [mine / other if ours_on_top else other / mine for mine, other in pairs]
    figure, bounds = median(figures), interval(figures)
    return [
        target.label,
        shown(median(ours), name),
        peer_cell,
        shown(figure, unit) if peers else "",
        " to ".join(shown(bound, unit) for bound in bounds or ()),
        str(len(figures)),
        goal,
        verdict(target, figure, bounds),
    ]


def table(targets: list[Target], results: Results) -> str:
    heading = ["Work", "Ours", "Peer", "Ratio", "95% interval", "Rounds", "Target", "Result"]
    rows = [heading, ["---"] * len(heading), *(row(target, results) for target in targets)]
    return "\n".join(
        [
            "; ".join(f"{name}: {value}" for name, value in results.about.items()) + ".",
            "",
            "Figures are medians over rounds, and a ratio is the median of each round's. Against a "
            "peer, a ratio above 1 is in our favour.",
            "",
            *("| " + " | ".join(cells) + " |" for cells in rows),
            "",
        ]
    )
