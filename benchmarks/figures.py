"""Rounds, and the rows made of them."""

import statistics
from dataclasses import dataclass

#: What ``--size`` was.
size = 1


def sized(count):
    return max(round(count * size), min(count, 20))


def interleave(rounds, variants):
    """Run each variant once a round, in a rotating order, so that a change in load falls on all alike."""
    results, order = {name: [] for name in variants}, list(variants)
    for _ in range(rounds):
        for name in order:
            results[name].append(variants[name]())
        order.append(order.pop(0))
    return results


@dataclass
class Row:
    """``values`` has one figure for each round. Only a row with ``beside`` is a ratio."""

    work: str
    beside: str
    values: list[float]

    @classmethod
    def ratio(cls, work, beside, ours, theirs):
        return cls(work, beside, [a / b for a, b in zip(ours, theirs, strict=True)])

    def __str__(self):
        low, middle, high = (_number(find(self.values)) for find in (min, statistics.median, max))
        spread = f"{low} to {high}" if len(self.values) > 1 else ""
        return f"| {self.work} | {self.beside} | {middle} | {spread} |"


def _number(value):
    return f"{value:.2f}" if abs(value) < 20 else f"{value:,.0f}"


HEADING = "| Work | Beside | Median | Range |\n|---|---|---|---|"
