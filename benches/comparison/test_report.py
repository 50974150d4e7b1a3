"""Run with `python3 -m unittest discover -s benches`."""

import unittest

from .programs import Bench, Floor
from .report import Results, interval, row
from .targets import Metric, Target

OURS, PEER = Bench("tcp", "2.6"), Floor("tcp", "2.6")


def judge(field: str, ours: list[float], theirs: list[float], bound: float) -> list[str]:
    """The ratio, the interval and the result."""
    rounds = {
        repr(program): [[{"size": 64, field: value}] for value in values]
        for program, values in [(OURS, ours), (PEER, theirs)]
    }
    target = Target("", Metric(OURS, 64, field), (Metric(PEER, 64, field),), bound)
    cells = row(target, Results({}, rounds))
    return [cells[3], cells[4], cells[-1]]


class Report(unittest.TestCase):
    def test_the_interval_is_that_of_the_sign_test(self) -> None:
        self.assertEqual(interval([float(n) for n in range(15, 0, -1)]), (4, 12))
        self.assertEqual(interval([1, 2, 3, 4, 5, 6]), (1, 6))
        self.assertIsNone(interval([1, 2, 3, 4, 5]))

    def test_less_time_and_more_bandwidth_are_both_a_lead(self) -> None:
        self.assertEqual(judge("median_us", [10], [20], 1.3), ["2.00", "", "met"])
        self.assertEqual(judge("gbps", [10], [20], 1.3), ["0.50", "", "**missed**"])

    def test_rounds_are_paired_and_an_interval_across_the_bound_is_noise(self) -> None:
        cells = judge("median_us", [1, 10, 100, 1, 10, 100], [2, 20, 200, 2, 20, 100], 1.5)
        self.assertEqual(cells, ["2.00", "1.00 to 2.00", "met, within noise"])
