"""How demand's estimate shares the limits' room among groups."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_lockable.operations.demand import GroupDemand, estimate


def group(wanting, *rooms, stands_for=1, running=0, is_serial=False):
    return GroupDemand(stands_for, wanting, running, is_serial, rooms)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([], (0, 0)),
        ([group(7, running=2)], (7, 2)),
        ([group(7, ("db", 3, 1), ("tokens", 100, 40))], (2, 0)),
        ([group(2, ("db", 3, 1)), group(2, ("db", 3, 1))], (3, 0)),
        ([group(9, ("db", 3, 1), ("stopped", 0, 1)), group(9, ("db", 3, 1))], (3, 0)),
        ([group(9, (f"tenant {n}", 2, 1), stands_for=50, running=1) for n in range(4)], (400, 200)),
        ([group(9, (f"tenant {n}", 2, 1), ("db", 30, 1), stands_for=50) for n in range(4)], (30, 0)),
        ([group(1, stands_for=110 / 100)] * 100, (110, 0)),
        ([group(9, is_serial=True)], (1, 0)),
        ([group(9, is_serial=True, running=1)], (0, 1)),
    ],
)
def test_the_estimate_is_what_the_limits_have_room_for(groups, expected):
    assert estimate(groups) == expected


@given(
    st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 30))),
    st.lists(st.tuples(st.integers(0, 9), st.dictionaries(st.sampled_from("abc"), st.integers(1, 5))), max_size=6),
)
def test_without_sampling_the_estimate_is_how_many_calls_a_worker_could_start_one_by_one(rooms, wants):
    groups = [group(count, *((name, rooms[name], cost) for name, cost in costs.items())) for count, costs in wants]
    started, left = 0, dict(rooms)
    for costs in (costs for count, costs in wants for _ in range(count)):
        if all(left[name] >= cost for name, cost in costs.items()):
            started += 1
            left |= {name: left[name] - cost for name, cost in costs.items()}
    assert estimate(groups).demand == started
