"""The checker finds each kind of violation, and an excuse holds only for its own fault, process and time."""

import json

import pytest

from tests.faults.checker import check
from tests.faults.faults import BRIEF, DECK, LONG, deck_for, schedule
from tests.faults.report import added, report, summary
from tests.faults.setups import SETUPS
from tests.faults.story import Story
from tests.faults.workload import HANG, KINDS, POOL_SIZE, plans


def test_an_orderly_history_has_no_findings(story):
    for index, kind in enumerate(kind for kind in KINDS for _ in range(2)):
        call = story.call(kind, index * 10, debounce=0.5)
        story.run(call, index * 10 + 1, index * 10 + 2, "retry")
        story.run(call, index * 10 + 3, index * 10 + 4, attempt=1)
    assert check(story.record) == []


@pytest.mark.parametrize(
    ("kind", "attempt", "limit"),
    [("serial", 0, 1), ("lane", 0, 1), ("wide", 0, 3), ("finished", 0, 1), ("lock in task", None, 1)],
)
def test_one_body_over_the_limit_is_an_overlap(story, kind, attempt, limit):
    for index in range(limit + 1):
        assert story.violations() == []
        call = story.call(kind, index * 3, answer="accepted" if attempt == 0 else "local")
        story.run(call, 10 + index, 20, attempt=attempt)
    assert story.violations() == ["overlap"]


@pytest.mark.parametrize(
    ("name", "at", "seconds", "on", "violations"),
    [
        ("long freeze", 1.1, LONG, "w1", []),
        ("cut off", 1.1, LONG, "w1", []),
        ("redis outage", 1.1, LONG, None, []),
        ("brief freeze", 1.1, BRIEF, "w1", ["overlap"]),
        ("long freeze", 1.1, LONG, "w3", ["overlap"]),
        ("long freeze", 3.9, LONG, "w1", ["overlap"]),  # its lease had not yet run out
        ("long freeze", -2.6, LONG, "w1", ["overlap"]),  # it started something new as it woke
        ("drop redis", 1.1, 0.01, None, ["overlap"]),
        ("silent redis", 1.1, LONG, None, []),
        ("slow redis", 1.1, LONG, None, ["overlap"]),
        ("full redis", 1.1, LONG, None, ["overlap"]),
        ("backend outage", 1.1, LONG, None, ["overlap"]),
        ("hung loop", 1.1, HANG, "w1", ["overlap"]),
    ],
)
def test_only_a_holder_suspended_past_its_lease_may_be_overlapped(story, name, at, seconds, on, violations):
    story.run(story.call("serial", 0), 1, 5)
    story.run(story.call("serial", 0.1), 4, 4.1, on="w2")
    story.fault(name, at, seconds, on)
    if not violations or at < 0:
        story.add("lease_lost", max(at + seconds, 1), key="serial-1, serial-0", process="w1")
    assert story.violations() == violations


def test_a_holder_that_was_overlapped_must_signal_it(story):
    story.run(story.call("lane", 0), 1, 5)
    story.run(story.call("lane", 0.1), 4, 4.1, on="w2")
    story.fault("long freeze", 1.1, LONG, "w1")
    assert story.violations() == ["silent"]


@pytest.mark.parametrize("kind", ["serial", "lane", "wide"])
def test_a_call_that_overtakes_is_out_of_order(story, kind):
    calls = [story.call(kind, index / 10) for index in range(KINDS[kind].limit + 1)]
    for index, call in enumerate([calls[-1], *calls[:-1]]):
        story.run(call, 1 + index, 1.5 + index)
    assert story.violations() == ["out of order"]


def test_calls_that_were_made_at_once_have_no_order(story):
    first, second = story.call("lane", 0), story.call("lane", 0.005)
    story.run(second, 1, 2)
    story.run(first, 3, 4)
    assert story.violations() == []


@pytest.mark.parametrize(("kind", "violations"), [("lane", ["out of order"]), ("serial", [])])
def test_a_retry_keeps_its_place_only_in_a_lane(story, kind, violations):
    first, second = story.call(kind, 0), story.call(kind, 0.1)
    story.run(first, 1, 2, "retry")
    story.run(second, 3, 4)
    story.run(first, 5, 6, attempt=1)
    assert story.violations() == violations


@pytest.mark.parametrize("kind", ["serial", "lane"])
@pytest.mark.parametrize(("rerun", "violations"), [(3, []), (5, ["out of order"]), (None, ["lost"])])
def test_an_interrupted_acks_late_task_must_run_again_first(story, kind, rerun, violations):
    first, second = story.call(kind, 0, late=True), story.call(kind, 0.1)
    story.run(first, 1, 1.1, None)
    story.fault("kill worker", 1.15, on="w1")
    story.run(second, 4, 4.1, on="w2")
    if rerun:
        story.run(first, rerun, rerun + 0.1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("name", "at", "details", "violations"),
    [
        ("kill worker", 1.15, {"on": "w1"}, []),
        ("kill child", 1.15, {"on": "w1", "pid": 7}, []),
        ("kill child", 1.15, {"on": "w1", "pid": 8}, ["lost"]),
        ("kill worker", 1.15, {"on": "w2"}, ["lost"]),
        ("kill worker", 9, {"on": "w1"}, ["lost"]),
        ("warm restart", 1.05, {"on": "w1"}, ["lost"]),
    ],
)
def test_an_early_ack_task_may_only_be_cut_short_by_the_death_of_its_process(story, name, at, details, violations):
    story.run(story.call("serial", 0), 1, 1.1, None)
    story.fault(name, at, **details)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("broker", "kind", "at", "lost"),
    [
        ("redis", "finished", 20, 1),  # one fetch was under way, not two
        ("redis", "finished", 10, 2),
        ("redis", "finished", 40, 2),
        ("redis", "lane", 20, 2),
        ("redis", "serial", 20, 2),
        ("rabbitmq", "finished", 20, 2),
    ],
)
def test_the_fetch_window_excuses_one_ordinary_message_on_redis(broker, kind, at, lost):
    story = Story(broker)
    story.call(kind, 16.5)
    story.call(kind, 19.5)
    story.run(story.call("plain", 19.9), 20.1, 20.2, on="w2")
    story.fault("kill worker", at, on="w1")
    assert story.violations() == ["lost"] * lost


@pytest.mark.parametrize(("frozen", "violations"), [(True, []), (False, ["lost"])])
def test_the_fetch_window_stays_open_while_a_worker_is_frozen(frozen, violations):
    story = Story("redis")
    story.add("worker", 0, process="w1", pool="prefork")
    story.call("finished", 19.5)
    story.run(story.call("plain", 19.9), 20.1, 20.2, on="w2")
    if frozen:
        story.fault("long freeze", 20, LONG, "w1")
        story.fault("long freeze", 20.1 + LONG, LONG, "w1")
    story.fault("kill worker", 20.2 + 2 * LONG, on="w1")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("name", "seconds", "late", "violations"),
    [("kill worker", 0.01, False, []), ("kill worker", 0.01, True, ["lost"]), ("cut off", LONG, False, ["lost"])],
)
def test_a_lane_may_only_give_up_an_early_ack_call_and_must_record_its_failure(story, name, seconds, late, violations):
    call = story.call("lane", 0, late=late)
    story.fault(name, 1.01, seconds, "w1")
    assert story.violations() == ["lost"]
    story.add("aftermath", 9, failed_at={call: 4})
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("calls", "failed", "lost"), [(POOL_SIZE, 4, 0), (POOL_SIZE + 1, 4, 1), (1, 9, 1), (1, 0.5, 1)]
)
def test_a_dead_worker_takes_only_a_pool_of_unstarted_calls_with_it_and_only_at_once(story, calls, failed, lost):
    ids = [story.call("lane", 0, key=f"k{index}") for index in range(calls)]
    story.fault("kill worker", 1, on="w1")
    story.add("aftermath", 20, failed_at=dict.fromkeys(ids, failed))
    assert story.violations() == ["lost"] * lost


@pytest.mark.parametrize(("hung", "killed", "violations"), [("w1", 11, []), ("w1", 13, ["lost"]), ("w2", 11, ["lost"])])
def test_a_call_may_fail_before_its_workers_death_only_if_that_worker_hung_until_then(story, hung, killed, violations):
    call = story.call("lane", 0)
    story.fault("hung loop", 0.02, 11, on=hung)
    story.fault("kill worker", killed, on="w1")
    story.add("aftermath", 20, failed_at={call: 2.1})
    assert story.violations() == violations


@pytest.mark.parametrize(("old", "at", "violations"), [("p0", 1, 0), ("p0", 3, 1), ("p1", 1, 1)])
def test_a_new_call_may_only_pass_one_that_version_0_1_has_just_stored(story, old, at, violations):
    story.add("old", 0, process=old)
    first = story.call("lane", 0)
    story.record.calls[first].process = "p0"
    story.run(story.call("lane", at), 4, 4.1)
    story.run(first, 5, 5.1)
    assert story.violations() == ["out of order"] * violations


@pytest.mark.parametrize(
    ("kind", "name", "on", "again", "violations"),
    [
        ("lane", "kill worker", "w1", 5, []),
        ("lane", "kill worker", "w3", 5, ["repeat"]),
        ("lane", "drop broker", None, 5, ["repeat"]),
        ("finished", "drop broker", None, 5, []),
        ("finished", "drop broker", None, 2.5, ["repeat"]),  # a completed attempt is remembered for a lease
        ("serial", "drop broker", None, 5, []),
        ("serial", "drop redis", None, 5, ["repeat"]),
    ],
)
def test_a_finished_call_may_only_repeat_if_its_ack_was_lost(kind, name, on, again, violations):
    story = Story("rabbitmq")
    call = story.call(kind, 0, late=True)
    story.run(call, 1, 2)
    story.fault(name, 2.01, on=on)
    story.run(call, again, again + 1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("kind", "pool", "stopped", "violations"),
    [
        ("plain", "prefork", 0.99, []),
        ("plain", "prefork", 1.9, ["repeat"]),
        ("plain", "threads", 0.99, ["repeat"]),
        ("serial", "prefork", 0.99, ["repeat"]),
    ],
)
def test_a_warm_shutdown_may_repeat_only_a_plain_task_that_prefork_is_starting(story, kind, pool, stopped, violations):
    story.add("worker", 0, process="w1", pool=pool)
    call = story.call(kind, 0)
    story.run(call, 1, 2)
    story.fault("warm restart", stopped, 2, on="w1")
    story.run(call, 4, 5, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("frozen_for", "violations"), [(2 * LONG, []), (BRIEF, ["repeat"])])
def test_a_message_may_only_come_back_by_itself_after_the_visibility_timeout(story, frozen_for, violations):
    call = story.call("period", 0)
    story.run(call, 1, 1.1)
    story.fault("long freeze", 1.11, frozen_for, "w1")
    story.run(call, 7.5, 7.6, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("kind", "at"), [("period", 1.4), ("started", 0.5), ("finished", 2.5)])
def test_a_call_accepted_under_a_held_lock_is_a_duplicate(story, kind, at):
    story.run(story.call(kind, 0), 1, 3)
    story.run(story.call(kind, at), 4, 5)
    assert story.violations() == ["duplicate"]


@pytest.mark.parametrize(
    ("at", "received", "dropped", "violations"),
    [
        (4, 0.1, None, ["duplicate"]),
        (5.1, 0.1, None, []),
        (4, 0.1, 0.01, ["duplicate"]),  # its worker must restore the period
        (4, 4.5, 0.01, []),
        (4, 4.5, 1, ["duplicate"]),
        (1.5, 4.5, 0.01, ["duplicate"]),  # the first lease stands in any case
    ],
)
def test_a_period_longer_than_a_lease_lasts_to_its_end(story, at, received, dropped, violations):
    story.run(story.call("long period", 0), received, received + 0.1)
    story.run(story.call("long period", at), 6, 6.1)
    if dropped:
        story.fault("drop redis", dropped)
    assert story.violations() == violations


def test_a_worker_restores_the_period_of_a_caller_that_was_killed(story):
    story.run(story.call("long period", 0, None), 0.1, 0.2)
    story.fault("kill producer", 0.01, on="p1")
    story.run(story.call("long period", 4), 6, 6.1)
    assert story.violations() == ["duplicate"]


@pytest.mark.parametrize(("at", "violations"), [(4.9, []), (6.5, ["stuck"])])
def test_a_period_lock_ends_with_its_period(story, at, violations):
    story.run(holder := story.call("long period", 0), 1, 2)
    story.call("long period", at, "rejected", holder)
    assert story.violations() == violations


def test_a_lane_that_stands_still_is_stuck_unless_redis_was_down(story):
    story.run(story.call("lane", 0), 30, 31)
    assert story.violations() == ["stuck"]
    story.fault("redis outage", 1, 25)
    assert story.violations() == []


@pytest.mark.parametrize("kind", ["lane", "rate", "serial"])
def test_a_backlog_of_plain_calls_excuses_no_stall(story, kind):
    story.run(story.call(kind, 0), 30, 31)
    story.run(story.call("plain", 1), 25, 26)
    assert story.violations() == ["stuck"]


@pytest.mark.parametrize(("at", "violations"), [(3.5, []), (6, ["stuck"])])
def test_a_task_lock_that_outlives_its_call_by_more_than_a_lease_is_stuck(story, at, violations):
    holder = story.call("finished", 0)
    story.run(holder, 1, 2)
    story.call("finished", at, "rejected", holder)
    assert story.violations() == violations


def test_a_lock_that_nobody_holds_and_nobody_gets_is_stuck(story):
    story.run(story.call("lock in producer", 0, "local"), 1, 2, attempt=None)
    story.add("timeout", 9, key="lock in producer-0")
    assert story.violations() == []
    story.add("timeout", 15, key="lock in producer-0")
    assert story.violations() == ["stuck"]


def test_keys_that_remain_are_stuck_or_left_over(story):
    story.add("aftermath", 1, keys=["lockable:v1:{task:a}:leases", "lockable:v1:taken:a"])
    assert story.violations() == ["stuck", "leftover"]


@pytest.mark.parametrize(("at", "violations"), [(1.1, []), (5, ["leftover"])])
def test_a_call_that_is_cut_off_may_leave_its_count_of_starts(story, at, violations):
    call = story.call("lane", 0, late=True)
    story.record.by_id["id"] = story.record.calls[call]
    story.run(call, 1, 1.1)
    story.fault("kill worker", at, on="w1")
    story.add("aftermath", 9, keys=["lockable:v1:{repeating}:starts:id"])
    assert story.violations() == violations


@pytest.mark.parametrize(("answer", "name", "on"), [("error", "redis outage", None), (None, "kill producer", "p1")])
def test_a_call_without_an_answer_needs_a_fault_and_then_need_not_run(story, answer, name, on):
    story.call("lane", 1, answer)
    assert story.violations() == ["error"]
    story.fault(name, 1, on=on)
    assert story.violations() == []


@pytest.mark.parametrize(
    ("cause", "at", "violations"),
    [("kombu/redis.py", 21, []), ("kombu/redis.py", 50, ["error"]), ("celery_lockable/task.py", 21, ["error"])],
)
def test_a_worker_may_only_crash_in_celerys_own_code_as_the_broker_breaks(story, cause, at, violations):
    story.fault("restart broker", 20)
    story.fault("crash", at, on="w1", cause=cause)
    assert story.violations() == violations


@pytest.mark.parametrize(("file", "violations"), [("worker/dispatcher.py", []), ("worker/submission.py", ["error"])])
def test_only_a_plain_task_may_crash_a_worker_when_its_result_is_refused(story, file, violations):
    story.fault("full backend", 20)
    story.fault("crash", 21, on="w1", cause=f"celery_lockable/{file} ... OutOfMemoryError")
    assert story.violations() == violations


def test_a_hung_shutdown_and_an_unexpected_error_are_violations(story):
    story.add("hung", 1, process="w1", stacks=["in on_cold_shutdown ... celery_lockable/background/loop.py"])
    story.add("hung", 1, process="w2", stacks=["in on_cold_shutdown ... gevent/pool.py", "celery_lockable/locks.py"])
    story.add(
        "hung", 1, process="w3", stacks=["in on_cold_shutdown ... celery_lockable/worker/dispatcher.py ... thread.py"]
    )
    story.add("logged", 1, process="w1", entry="celery_lockable met an unexpected error")
    assert story.violations() == ["stuck", "error"]


@pytest.mark.parametrize(
    ("pool", "aborted", "violations"), [("solo", True, []), ("solo", False, ["stuck"]), ("prefork", True, ["stuck"])]
)
def test_only_a_solo_worker_whose_signal_handler_raised_may_stay_up(story, pool, aborted, violations):
    story.add("worker", 0, process="w1", pool=pool)
    story.add("hung", 1, process="w1", stacks=[], aborted=aborted)
    assert story.violations() == violations


def test_the_report_counts_violations_excuses_and_plain_celery_apart(story):
    for kind in ("serial", "plain"):
        story.run(story.call(kind, 0), 1, 1.1, None)
    story.fault("kill worker", 1.15, on="w1")
    story.call("lane", 5)
    rows = [" ".join(line.split()) for line in report(summary(story.record, check(story.record))).splitlines()]
    assert {"lost 1 1 1", "an early-ack task died with its worker 1 1"} <= set(rows)
    assert "1 violations" in rows


def test_saved_parts_add_up(story):
    story.call("lane", 5)
    story.fault("drop redis", 1)
    for second in range(8):
        story.add("memory", second, used={"Redis": (second + 1) * 1e6})
    part = json.loads(json.dumps(summary(story.record, check(story.record))))
    rows = {" ".join(line.split()) for line in report(added([part, part])).splitlines()}
    assert {
        "2 calls: 2 accepted",
        "2 faults: 2 drop redis",
        "lost 2 0 0",
        "2 violations",
    } <= rows
    assert "Redis 1.5 3.5 5.5 7.5 over 7 s" in rows


@pytest.mark.parametrize(
    ("late", "stopped", "violations"), [(False, "w1", []), (False, "w2", ["lost"]), (True, "w1", ["lost"])]
)
def test_a_cold_shutdown_may_cut_an_early_ack_task_as_it_sends_its_retry(story, late, stopped, violations):
    story.run(story.call("serial", 0, late=late), 1, 1.1, "retry unsent")
    story.fault("cold restart", 1.05, 2, on=stopped)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("taker", "start", "violations"), [("w1", 50, []), ("w3", 50, ["stuck"]), ("w1", 80, ["stuck"])]
)
def test_a_deadlocked_worker_may_keep_a_queue_until_it_is_killed(story, taker, start, violations):
    story.receive(call := story.call("serial", 0, late=True), 1, on=taker)
    story.fault("cold restart", 1.01, 47, on="w1")
    story.add("hung", 48, process="w1", stacks=["in on_cold_shutdown ... billiard/pool.py"])
    story.run(call, start, start + 1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("hung", "violations"), [("w2", []), ("w3", ["repeat"])])
def test_a_worker_may_hang_with_a_message_that_it_has_yet_to_report(story, hung, violations):
    call = story.call("finished", 0)
    story.fault("hung loop", 0.02, 10.5, on=hung)
    story.run(call, 6.2, 6.3)
    story.run(call, 10.6, 10.7, on="w2")
    assert story.violations() == violations


def test_a_process_of_version_0_1_may_neither_hang_nor_log_an_error(story):
    story.add("old", 0, process="p1")
    story.add("hung", 48, process="p1", stacks=[])
    story.add("logged", 1, process="p1", entry="Celery could not take a message")
    assert story.violations() == ["stuck", "error"]


@pytest.mark.parametrize(("hung", "violations"), [("w1", []), ("w3", ["repeat"])])
def test_a_worker_that_hangs_before_its_ack_may_then_be_frozen_past_its_lease(story, hung, violations):
    story.run(call := story.call("serial", 0, late=True), 1, 1.1)
    story.fault("hung loop", 1, 10, on=hung)
    story.fault("long freeze", 11, 3.5, on="w1")
    story.run(call, 13, 13.1, on="w2")
    assert story.violations() == violations


def test_only_a_set_up_with_a_replica_fails_over():
    assert [setup for setup in SETUPS if "failover" in deck_for(setup)] == ["sentinel", "cluster-replica"]
    assert set(DECK) - set(deck_for("redis")) == {"failover"}


def test_a_seed_fixes_the_calls_and_the_faults():
    def drawn(seed):
        return [plan for number in range(2000) for plan in plans(seed, number, 100)], schedule(seed, len(DECK), DECK)

    calls, faults = drawn(1)
    assert drawn(1) == (calls, faults)
    assert drawn(2)[0] != calls and drawn(2)[1] != faults
    usual = {name for name, kind in KINDS.items() if kind.share and not kind.intervention}
    assert {call.kind for call in calls} == usual and {name for name, _ in faults} == set(DECK)
