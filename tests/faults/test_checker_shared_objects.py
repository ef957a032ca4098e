"""The checker finds a write that a shared object lacks, or has twice."""

import pytest


def write(story, name, answer, times):
    call = story.call("object in producer", 1, answer, key=name)
    story.add("found", 9, name=name, times=[(None if name == "Counter" else call, times)])


@pytest.mark.parametrize("name", ["Counter", "List"])
@pytest.mark.parametrize(("times", "violations"), [(1, []), (0, ["lost"]), (2, ["repeat"])])
def test_a_write_that_returned_has_happened_once(story, name, times, violations):
    story.fault("restart redis", 1.5)
    write(story, name, "local", times)
    assert story.violations() == violations


@pytest.mark.parametrize("name", ["Counter", "List"])
@pytest.mark.parametrize(("answer", "fault"), [("error", "redis outage"), ("local", "failover")])
@pytest.mark.parametrize(("times", "violations"), [(0, []), (1, []), (2, ["repeat"])])
def test_a_write_in_doubt_has_happened_at_most_once(story, name, answer, fault, times, violations):
    story.fault(fault, 0.9, 3)
    write(story, name, answer, times)
    assert story.violations() == violations


@pytest.mark.parametrize(("times", "violations"), [(2, []), (0, ["lost"])])
def test_a_work_queues_id_is_handled_at_least_once(story, times, violations):
    write(story, "WorkQueue", "local", times)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("answer", "found", "violations"), [("local", 1, []), ("local", 0, ["lost"]), ("error", 0, [])]
)
def test_a_value_ends_as_the_last_that_was_certainly_written(story, answer, found, violations):
    story.fault("redis outage", 1.9, 3)
    calls = [
        story.call("object in producer", 1, "local", key="Value"),
        story.call("object in producer", 2, answer, key="Value"),
    ]
    story.add("found", 9, name="Value", times=[(calls[found], 1)])
    assert story.violations() == violations
