"""The checker finds a chain or a chord whose last step is lost, comes too soon or runs twice."""

import pytest

from tests.faults.faults import LONG
from tests.faults.story import Story


@pytest.fixture
def story():
    return Story("rabbitmq")


def workflow(story, name, kind="lane", last_kind="lane", *, succeeds=True, **fields):
    """Its first call runs on w1, from 1 to 2. Return its last step."""
    first = story.call(kind, 0, workflow=name, **fields)
    others = [story.call("plain", 0, workflow=name)] if name == "chord" else []
    last = story.last_step(last_kind, first, *others)
    for other in others:
        story.run(other, 0.1, 0.2, on="w2")
        story.add("succeeded", 0.21, call=other)
    story.run(first, 1, 2)
    if succeeds:
        story.add("succeeded", 2.01, call=first)
    return last


@pytest.mark.parametrize("name", ["chain", "chord"])
@pytest.mark.parametrize("kind", ["plain", "lane", "serial"])
@pytest.mark.parametrize(
    ("starts", "violations"), [([3], []), ([], ["lost"]), ([1.5], ["unwanted"]), ([3, 4], ["repeat"])]
)
def test_the_last_step_runs_once_after_the_others(story, name, kind, starts, violations):
    last = workflow(story, name, last_kind=kind)
    for start in starts:
        story.run(last, start, start + 0.1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("runs", "violations"), [(False, []), (True, ["unwanted"])])
def test_the_last_step_must_not_run_after_a_failure(story, runs, violations):
    last = workflow(story, "chain", ending="raise", succeeds=False)
    if runs:
        story.run(last, 3, 4)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("name", "late", "fault", "violations"),
    [
        ("chain", False, ("kill worker", 2.01, 0.01, "w1"), []),
        ("chain", False, ("kill worker", 2.01, 0.01, "w3"), ["lost"]),
        ("chain", True, ("kill worker", 2.01, 0.01, "w1"), ["lost"]),
        ("chain", True, ("drop broker", 2.01), []),
        ("chain", True, ("drop broker", 5), ["lost"]),
        ("chain", True, ("backend outage", 1, LONG), ["lost"]),
        ("chord", True, ("backend outage", 1, LONG), []),
        ("chord", True, ("redis outage", 1, LONG), ["lost"]),
    ],
)
def test_only_a_fault_at_the_end_of_a_step_may_keep_the_next_from_being_sent(story, name, late, fault, violations):
    workflow(story, name, late=late, succeeds=False)
    story.fault(*fault)
    assert story.violations() == violations


@pytest.mark.parametrize(("at", "violations"), [(1, []), (6, ["lost"])])
def test_a_chord_fails_if_the_backend_refused_the_result_of_any_run_of_a_member(story, at, violations):
    workflow(story, "chord", "plain", late=True, succeeds=False)
    story.fault("drop broker", 1.5)
    story.fault("full backend", at, 1.5)
    story.run(0, 20, 20.1, on="w2")
    story.add("succeeded", 20.11, call=0)
    assert story.violations() == violations


def test_a_chord_must_end_though_a_member_in_a_lane_died_with_its_result_stored(story):
    workflow(story, "chord", "lane", late=True, succeeds=False)
    story.fault("kill worker", 2.01, on="w1")
    story.add("aftermath", 9, results={0: 0})
    assert story.violations() == ["lost"]


@pytest.mark.parametrize(
    ("name", "child", "results", "violations"),
    [
        ("chord", 7, {0: 0}, []),
        ("chord", 8, {0: 0}, ["lost"]),
        ("chord", 7, {}, ["lost"]),
        ("chain", 7, {0: 0}, ["lost"]),
    ],
)
def test_celery_drops_a_chord_if_a_members_child_dies_with_its_result_stored(story, name, child, results, violations):
    workflow(story, name, "plain", late=True, succeeds=False)
    story.fault("kill child", 2.01, on="w1", pid=child)
    story.add("aftermath", 9, results=results)
    assert story.violations() == violations


@pytest.mark.parametrize(("runs", "violations"), [(2, []), (3, ["repeat", "repeat"])])
def test_the_last_step_may_run_as_often_as_the_step_before_it(story, runs, violations):
    last = workflow(story, "chain", late=True)
    story.fault("kill worker", 2.02, on="w1")
    story.run(0, 4, 4.1, on="w2")
    for start in range(5, 5 + runs):
        story.run(last, start, start + 0.1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("at", "violations"), [(2, []), (0.5, ["out of order"])])
def test_the_last_step_keeps_its_place_in_a_lane_unless_redis_was_away_as_it_was_sent(story, at, violations):
    last = workflow(story, "chain")
    story.fault("drop redis", at)
    story.run(story.call("lane", 2.5, key="lane-9"), 3, 3.1)
    story.run(last, 4, 4.1)
    assert story.violations() == violations


@pytest.mark.parametrize(("name", "violations"), [("chord", []), ("chain", ["lost"])])
def test_a_second_run_of_a_killed_step_must_send_the_next_unless_it_had_completed_a_chord(story, name, violations):
    workflow(story, name, late=True, succeeds=False)
    story.fault("kill worker", 2.01, on="w1")
    story.run(0, 4, 4.1, on="w2")
    story.add("succeeded", 4.11, call=0)
    assert story.violations() == violations


@pytest.mark.parametrize(("at", "violations"), [(2.01, []), (6, ["lost"])])
def test_a_chord_ends_if_its_body_could_not_be_sent_after_a_members_first_run(story, at, violations):
    workflow(story, "chord", "plain", late=True)
    story.fault("drop broker", 1.5)
    story.fault("drop broker", at)
    story.run(0, 20, 20.1, on="w2")
    story.add("succeeded", 20.11, call=0)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("name", "was_given_up", "outage", "violations"),
    [("chord", 1, LONG, []), ("chord", 0, LONG, ["lost"]), ("chord", 1, 0.1, ["lost"]), ("chain", 1, LONG, ["lost"])],
)
@pytest.mark.parametrize("body", ["lane", "plain"])
def test_a_chord_stays_failed_if_a_member_was_taken_for_dead(story, name, body, was_given_up, outage, violations):
    last = workflow(story, name, last_kind=body)
    story.fault("cut off", 1.5 - outage, outage, on="w1")
    story.add("worker", 0, process="w1", pool="prefork")
    if was_given_up:
        story.add("given_up", 1.6, id=story.record.calls[last].after[0].id)
    assert story.violations() == violations


def test_an_outage_of_the_backend_does_not_excuse_giving_up_on_a_member_that_had_begun(story):
    last = workflow(story, "chord")
    story.fault("backend outage", 10, LONG)
    story.add("worker", 0, process="w1", pool="prefork")
    story.add("given_up", 13, id=story.record.calls[last].after[0].id)
    assert story.violations() == ["lost"]
