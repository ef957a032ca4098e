"""The checker knows which calls may expire, be purged, be refused or be held by a pause."""

import pytest

from tests.faults.cluster import time_of
from tests.faults.workload import EXPIRES, MOST_WAITING


@pytest.mark.parametrize(
    ("start", "revoked_at", "violations"),
    [(0.4, None, []), (0.6, None, ["unwanted"]), (None, 0.6, []), (None, 0.4, ["lost"]), (None, None, ["lost"])],
)
def test_a_call_starts_before_it_expires_or_is_revoked_after(story, start, revoked_at, violations):
    call = story.call("expiring", 0, expires=EXPIRES)
    if start:
        story.run(call, start, start + 0.1)
    story.add("aftermath", 9, revoked_at={call: revoked_at} if revoked_at else {})
    assert story.violations() == violations


@pytest.mark.parametrize(("purged", "runs", "violations"), [(1, 0, []), (3, 0, ["lost"]), (1, 1, ["unwanted"])])
def test_only_a_purge_may_revoke_a_call_and_it_then_never_starts(story, purged, runs, violations):
    call = story.call("purged", 0)
    story.add("purging", purged)
    if runs:
        story.run(call, 4, 5)
    story.add("aftermath", 9, revoked_at={call: 2})
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("waiting", "runs", "violations"),
    [(MOST_WAITING, False, []), (MOST_WAITING - 1, False, ["error"]), (MOST_WAITING, True, ["unwanted"])],
)
def test_only_a_full_lane_refuses_a_call_and_that_call_never_runs(story, waiting, runs, violations):
    story.run(story.call("bounded", 0), 0.1, 2)
    for index in range(waiting):
        story.run(story.call("bounded", 0.2 + index / 10), 3 + index, 3.1 + index)
    refused = story.call("bounded", 1, "full")
    if runs:
        story.run(refused, 8, 9)
    assert story.violations() == violations


@pytest.mark.parametrize(("resumed", "violations"), [(3, []), (5, ["unwanted"])])
def test_only_the_call_that_had_its_slot_starts_in_a_paused_lane(story, resumed, violations):
    story.set_limit("lane", "paused lane-0", 0, 1)
    story.set_limit("lane", "paused lane-0", None, resumed)
    story.run(story.call("paused lane", 0), 2, 2.1)
    story.run(story.call("paused lane", 0.1), 4, 4.1)
    assert story.violations() == violations


@pytest.mark.parametrize(("start", "violations"), [(1.6, []), (1.4, ["unwanted"])])
def test_a_burst_may_end_early_only_after_its_longest_wait(story, start, violations):
    first = story.call("debounce", 0, debounce=1, max_wait=1.5)
    story.run(story.call("debounce", 0.9, holder=first, debounce=1, max_wait=1.5), start, start + 0.1)
    assert story.violations() == violations


@pytest.mark.parametrize(("fault", "violations"), [("full backend", []), ("drop broker", ["error"])])
@pytest.mark.parametrize("text", ["a message, which is requeued", "Could not start a call; trying again"])
def test_only_the_backends_trouble_may_keep_celery_from_revoking_a_call(story, text, fault, violations):
    entry = f"[2027-01-01 02:08:11,120: ERROR] {text}\n in mark_as_revoked"
    story.fault(fault, time_of(entry) - 1, 2)
    story.add("logged", time_of(entry), process="w1", entry=entry)
    assert story.violations() == violations
