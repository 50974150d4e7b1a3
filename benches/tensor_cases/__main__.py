"""Runs the cases that are named, or all. benches/tensors starts this in a namespace of its own."""

import argparse
import functools
from collections.abc import Callable

from . import against_gloo, against_ray, reshard

CASES: dict[str, Callable[[str, int], None]] = {
    "loopback": functools.partial(against_gloo.run, is_limited=False),
    "limited": functools.partial(against_gloo.run, is_limited=True),
    "reshard": reshard.run,
    "host": against_ray.weights,
    "shuffle": against_ray.shuffle,
}

parser = argparse.ArgumentParser("benches/tensors")
parser.add_argument("model", help=argparse.SUPPRESS)
parser.add_argument("cases", nargs="*", metavar="CASE", choices=CASES)
parser.add_argument("--rounds", type=int, default=11)
arguments = parser.parse_intermixed_args()
for case in arguments.cases or CASES:
    print(f"== {case}", flush=True)
    CASES[case](arguments.model, arguments.rounds)
