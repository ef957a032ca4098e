"""The checker knows what still holds when a call replaces itself, is terminated, or has its lock taken away."""

import pytest

from tests.faults.story import Story
from tests.faults.workload import KINDS, LONGEST_BODY, SERIAL_TIMEOUT, plans


def test_the_set_up_draws_each_intervention():
    drawn = [plan for number in range(3000) for plan in plans(1, number, 100, with_interventions=True)]
    done = (plan for plan in drawn if plan.ending == "replace" or plan.revoke or plan.frees_the_lock)
    assert {plan.kind for plan in done} == {"revoked", *(name for name, kind in KINDS.items() if kind.intervention)}
    assert {plan.time_limit for plan in drawn if plan.kind == "serial"} == {SERIAL_TIMEOUT}


@pytest.mark.parametrize("kind", ["unlocked", "released"])
@pytest.mark.parametrize(("frees", "violations"), [(True, []), (False, ["duplicate"])])
def test_a_call_may_pass_a_lock_only_if_somebody_freed_it(story, kind, frees, violations):
    story.run(story.call(kind, 0, frees_the_lock=True), 1, 2)
    story.run(story.call(kind, 1.5, frees_the_lock=frees), 2.5, 3)
    assert story.violations() == violations


@pytest.mark.parametrize(("kind", "violations"), [("unlocked", ["overlap"]), ("released", [])])
def test_release_lets_bodies_overlap_and_unlock_does_not(story, kind, violations):
    story.run(story.call(kind, 0), 1, 2)
    story.run(story.call(kind, 1.5, frees_the_lock=True), 1.6, 3, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("kind", "loser", "violations"),
    [("released", "w1", []), ("released", "w3", ["error"]), ("unlocked", "w1", ["error"])],
)
def test_only_the_holder_of_a_released_lock_may_lose_its_lease(story, kind, loser, violations):
    story.run(story.call(kind, 0), 1, 2)
    story.run(story.call(kind, 1.5, frees_the_lock=True), 2.5, 3, on="w2")
    story.add("lease_lost", 1.8, key=f"{kind}-0", process=loser)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("second", "start", "violations"), [(1.6, 2.5, []), (1.2, 2.5, ["duplicate"]), (1.6, 1.7, ["overlap"])]
)
def test_a_revoke_lets_the_next_call_in_but_not_start(story, second, start, violations):
    story.run(first := story.call("terminated", 0, revoke=True), 1, 2)
    story.add("revoking", 1.5, call=first)
    story.run(story.call("terminated", second), start, 3, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("fault", "result", "violations"),
    [("redis outage", "TaskLocked", []), ("redis outage", None, ["lost"]), ("full backend", "TaskLocked", ["lost"])],
)
def test_a_replacement_is_owed_unless_redis_could_not_pass_the_lock_on(fault, result, violations):
    story = Story("rabbitmq")
    story.run(call := story.call("replacing", 0, ending="replace"), 1, 1.1, "retry")
    story.fault(fault, 1, 3)
    story.add("aftermath", 20, results={call: result}, failed_at={call: 4.5} if result else {})
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("fault", "revoked", "violations"),
    [("full backend", 1.2, []), ("cut off", 1.2, []), ("cut off", 3, ["lost"]), ("drop redis", 1.2, ["lost"])],
)
def test_a_terminated_call_is_recorded_as_revoked_unless_its_worker_could_not_say_so(story, fault, revoked, violations):
    story.run(call := story.call("terminated in lane", 0, revoke=True), 1, 1.25, "cut")
    story.add("revoking", revoked, call=call)
    story.fault(fault, 1.1, 3.5, on="w1" if fault == "cut off" else None)
    story.add("given_up", 3.1, id=call)
    assert story.violations() == violations


@pytest.mark.parametrize(("kind", "violations"), [("terminated", []), ("terminated in lane", ["unwanted"])])
def test_only_a_locked_call_needs_the_result_backend_to_be_cancelled_at_once(story, kind, violations):
    story.fault("full backend", 0, 3)
    story.add("revoking", 0.2, call=(call := story.call(kind, 0, revoke=True)))
    story.add("revoked", 0.3, call=call)
    story.run(call, 0.5, 3)
    assert story.violations() == violations


@pytest.mark.parametrize(("pool", "violations"), [("prefork", ["stuck"]), ("threads", [])])
def test_prefork_stops_a_serial_task_at_the_timeout(story, pool, violations):
    story.add("worker", 0, process="w1", pool=pool)
    story.run(story.call("serial", 0, time_limit=SERIAL_TIMEOUT), 1, 1 + LONGEST_BODY)
    assert story.violations() == violations
