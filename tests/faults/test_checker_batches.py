"""The checker finds an item that reaches no batch or two, a batch that is too large, and items out of order."""

import pytest

from tests.faults.faults import LONG
from tests.faults.workload import BATCH_SIZE


def gather(story, *lengths, at=0, kind="batch", **fields):
    """Make one call for each length, one after another. All get the id of the first."""
    first = story.call(kind, at, items=lengths[0], **fields)
    later = enumerate(lengths[1:], start=1)
    return [first, *(story.call(kind, at + n / 10, holder=first, items=length, **fields) for n, length in later)]


@pytest.mark.parametrize(
    ("items", "violations"),
    [
        ("a0 a1 b0 c0", []),
        ("a0 a1 c0", ["lost"]),
        ("a0 b0 c0", ["lost"]),
        ("a0 a1 b0 b0 c0", ["repeat"]),
        ("a0 a1 c0 b0", ["out of order"]),
        ("a1 a0 b0 c0", ["out of order"]),
        ("a0 b0 a1 c0", ["out of order"]),
    ],
)
def test_a_batch_has_each_of_its_calls_items_once_and_in_order(story, items, violations):
    calls = gather(story, 2, 1, 1)
    story.run_batch(calls, 2, 3, [("abc".index(call), int(index)) for call, index in items.split()])
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("lengths", "violations"), [((1, BATCH_SIZE - 1), []), ((1, BATCH_SIZE), ["unwanted"]), ((BATCH_SIZE + 1,), [])]
)
def test_only_one_long_list_may_exceed_the_size(story, lengths, violations):
    story.run_batch(gather(story, *lengths), 2, 3)
    assert story.violations() == violations


def test_calls_with_other_arguments_share_no_batch(story):
    story.run_batch([story.call("batch", 0), story.call("batch", 0.1, holder=0, key="another")], 2, 3)
    assert story.violations() == ["unwanted"]


@pytest.mark.parametrize(
    ("faults", "violations"),
    [
        ([], ["repeat"]),
        ([("drop redis", 0.105)], ["repeat"]),
        ([("drop redis", 0.105), ("freeze producer", 0.106, LONG, "p1")], []),
    ],
)
def test_a_call_is_in_one_batch_even_if_a_reply_was_lost(story, faults, violations):
    calls = gather(story, 1, 1)
    story.run_batch(calls, 2, 3)
    story.run_batch([story.call("batch", 4), calls[1]], 7, 8, [(2, 0), (1, 0)])
    for fault in faults:
        story.fault(*fault)
    assert [each for each in story.violations() if each != "out of order"] == violations


@pytest.mark.parametrize("answer", ["error", None])
@pytest.mark.parametrize("arrives", [True, False])
def test_a_call_with_no_answer_may_or_may_not_be_in_a_batch(story, answer, arrives):
    calls = [*gather(story, 1), story.call("batch", 0.1, answer), story.call("batch", 0.2, holder=0)]
    story.fault("drop redis", 0.105)
    story.fault("kill producer", 0.105, on="p1")
    story.run_batch(calls if arrives else calls[::2], 2, 3)
    assert story.violations() == []


@pytest.mark.parametrize(("again", "violations"), [(2, []), (1, ["lost"]), (0, ["lost"])])
def test_an_acks_late_batch_that_dies_runs_again_whole(story, again, violations):
    story.run_batch(calls := gather(story, 1, 1, late=True), 2, 2.1, outcome=None)
    story.fault("kill worker", 2.15, on="w1")
    if again:
        story.run_batch(calls[:again], 5, 6, on="w2")
    assert story.violations() == violations


def test_a_batch_that_never_ran_is_one_loss(story):
    gather(story, 1, 1, 1)
    assert story.violations() == ["lost"]


def test_a_failover_may_lose_no_item(story):
    story.run_batch(gather(story, 1, 1)[:1], 2, 3)
    story.fault("failover", 0.1)
    assert story.violations() == ["lost"]


@pytest.mark.parametrize(("second_at", "violations"), [(0.05, ["out of order"]), (0.5, [])])
def test_a_call_joins_no_batch_once_a_newer_one_has_begun(story, second_at, violations):
    first, second = gather(story, 1, 1), gather(story, 1, at=second_at)
    story.run_batch(first, 2, 3)
    story.run_batch(second, 4, 5)
    assert story.violations() == violations


@pytest.mark.parametrize(("kind", "violations"), [("batch in lane", ["out of order"]), ("batch", [])])
def test_the_batches_of_a_lane_run_in_order(story, kind, violations):
    first, second = gather(story, 1, 1, kind=kind), gather(story, 1, 1, at=3, kind=kind)
    story.run_batch(second, 6, 7)
    story.run_batch(first, 8, 9)
    assert story.violations() == violations
