"""What a check yields."""

from collections import defaultdict
from typing import NamedTuple

from tests.faults.excuse_kinds import Excuse

FINDINGS = (
    *("overlap", "over the rate", "fence", "out of order", "lost", "repeat", "duplicate", "unwanted"),
    *("stuck", "leftover", "silent", "error"),
)


class Finding(NamedTuple):
    kind: str
    what: str
    excuse: Excuse | None = None
    plain: bool = False  # it befell a task that nothing of ours guards

    @property
    def is_violation(self):
        return not isinstance(self.excuse, Excuse)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
