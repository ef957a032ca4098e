"""Only an injected fault or a heartbeat is evidence. What the package says of itself excuses nothing."""

import socket
import time

import pytest

from tests.faults.faults import BRIEF, LONG
from tests.faults.record import Record
from tests.faults.story import Story
from tests.faults.workload import HANG
from tests.support.site import Site
from tests.support.waiting import wait_for


def overlap(story, kind="lane"):
    """The first holder, whose pid is 7, says that it lost its lease."""
    answer, attempt = ("accepted", 0) if kind == "lane" else ("local", None)
    story.run(story.call(kind, 0, answer), 1, 5, attempt=attempt)
    story.run(story.call(kind, 0.1, answer), 4, 4.1, on="w2", attempt=attempt)
    story.add("lease_lost", 4.9, key=f"{kind}-0", process="w1")


def test_lease_lost_alone_excuses_no_overlap_and_is_itself_an_error(story):
    overlap(story)
    assert story.violations() == ["overlap", "error"]


@pytest.mark.parametrize(
    ("at", "seconds", "on", "violations"),
    [
        (2, 2.5, "w1", []),
        (2, 2.5, None, []),  # Redis was starved
        (2, 2.5, "w3", ["overlap", "error"]),
        (2, BRIEF, "w1", ["overlap", "error"]),
        (3.5, 1.3, "w1", ["overlap"]),  # the overlap came before the lease could have run out
    ],
)
def test_an_overlap_is_excused_if_a_heartbeat_shows_its_holder_starved(story, at, seconds, on, violations):
    overlap(story)
    story.stall(at, seconds, on)
    assert story.violations() == violations


@pytest.mark.parametrize(("second", "violations"), [(2.6, []), (3, ["overlap", "error"])])
def test_short_stalls_add_up_only_if_no_beat_lies_between_them(story, second, violations):
    overlap(story)
    story.stall(2, 0.6, "w1")
    story.stall(second, 0.6, "w1")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("kind", "pid", "violations"), [("lock in task", 7, []), ("lock in task", 8, ["overlap"]), ("lane", 7, ["overlap"])]
)
def test_a_starved_child_excuses_only_a_lock_that_it_renews_itself(story, kind, pid, violations):
    overlap(story, kind)
    story.stall(2, 2.5, "w1", pid)
    assert [each for each in story.violations() if each != "lost"] == violations


@pytest.mark.parametrize(
    ("name", "at", "seconds", "on", "violations"),
    [
        ("long freeze", 16, LONG, "w1", []),
        ("hung loop", 12, HANG, "w1", []),
        ("long freeze", 16, LONG, "w2", ["error"]),
        ("long freeze", 5, LONG, "w1", ["error"]),
        ("drop redis", 19, 0.01, None, ["error"]),
    ],
)
def test_a_live_process_may_only_lose_a_lease_if_it_was_held_up(story, name, at, seconds, on, violations):
    story.fault(name, at, seconds, on)
    story.add("lease_lost", 20, key="lane-0", process="w1")
    assert story.violations() == violations


@pytest.mark.parametrize(("frozen", "violations"), [("w1", []), ("w2", ["out of order", "error"])])
def test_a_call_that_rejoined_its_lane_may_only_be_passed_if_its_worker_was_held_up(story, frozen, violations):
    first, second = story.call("lane", 0), story.call("lane", 0.1)
    story.fault("long freeze", 0.21, LONG, frozen)
    story.run(second, 3, 4, on="w3")
    story.run(first, 9, 10, on="w3")
    story.add("lease_lost", 3.8, key="lane-0", process="w1")
    story.add("rejoined", 3.8, id=first, process="w1")
    assert story.violations() == violations


def test_a_heartbeat_records_that_its_process_was_stopped(tmp_path):
    site = Site(tmp_path, broker_url="memory://", is_control_run=True)
    process = site.spawn("p1", "-c", "import time, tests.faults.app; time.sleep(0.2); print('up'); time.sleep(60)")
    try:
        process.wait_for_log("up")
        process.freeze()
        frozen = time.time()
        time.sleep(BRIEF)
        thawed = time.time()
        process.thaw()
        wait_for(lambda: any(each["until"] >= thawed for each in site.history.events("until")))
    finally:
        process.teardown()
    stalls = Record().read(tmp_path).stalls
    assert any(each.process == "p1" and each.at < frozen + 0.1 and thawed <= each.until for each in stalls)


_FORKS_A_LARGE_CHILD = """
import os, socket, sys, time
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
if not os.fork():
    memory = [bytearray(b"x" * 1000) for _ in range(200_000)]  # the kernel frees this before it closes the socket
    print("up", flush=True)
time.sleep(60)
"""


def test_a_killed_worker_has_no_connection_left_when_its_fault_is_over(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        worker = Site(tmp_path, broker_url="memory://").spawn("w1", "-c", _FORKS_A_LARGE_CHILD, server.getsockname()[1])
        try:
            worker.wait_for_log("up")
        finally:
            worker.teardown()
        with server.accept()[0] as connection:
            assert connection.recv(1, socket.MSG_DONTWAIT) == b""


@pytest.mark.parametrize("kind", ["plain", "lock in task"])
def test_a_plain_task_that_no_fault_struck_must_run_exactly_once(story, kind):
    story.call(kind, 0)
    twice = story.call(kind, 1)
    story.run(twice, 2, 2.1)
    story.run(twice, 3, 3.1)
    assert story.violations() == ["lost", "repeat"]


@pytest.mark.parametrize(("broker", "violations"), [("redis", []), ("rabbitmq", ["error"])])
def test_trouble_in_redis_may_only_fail_a_plain_call_if_redis_is_its_broker(broker, violations):
    story = Story(broker)
    story.fault("redis outage", 0.5, LONG)
    story.call("plain", 1, "error")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("cause", "violations"), [("long freeze", []), ("full pool", []), ("cut off", ["repeat"]), (None, ["repeat"])]
)
def test_only_a_fault_or_a_full_pool_may_hold_a_plain_task_past_the_visibility_timeout(story, cause, violations):
    call = story.call("plain", 0)
    for _ in range(4 * (cause == "full pool")):
        story.run(story.call("plain", 0), 0.05, 7.9)
    if cause in ("long freeze", "cut off"):
        story.fault(cause, 0.2, 2 * LONG, "w1")
    story.run(call, 7, 7.1, on="w2")
    story.run(call, 8, 8.1, received=0.1)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("late", "at", "again", "violations"), [(True, 0.5, 8, 0), (False, 0.5, 8, 1), (True, 3, 8, 1), (True, 0.5, 3, 1)]
)
def test_a_plain_task_whose_result_was_refused_may_come_back_after_the_visibility_timeout(
    story, late, at, again, violations
):
    call = story.call("plain", 0, late=late, ending="raise")
    story.fault("full backend", at, LONG)
    story.run(call, 1, 1.1)
    story.run(call, again, again + 0.1, on="w2")
    assert story.violations() == ["repeat"] * violations


@pytest.mark.parametrize(("pool", "violations"), [("solo", []), ("threads", ["repeat"])])
def test_only_the_solo_pool_requeues_a_plain_task_whose_result_was_refused(story, pool, violations):
    story.add("worker", 0, process="w1", pool=pool)
    call = story.call("plain", 0, late=True, ending="raise")
    story.fault("full backend", 0.5, LONG)
    story.run(call, 1, 1.1)
    story.run(call, 1.2, 1.3, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("closed_at", "violations"), [(1.15, []), (5, ["repeat"])])
def test_a_plain_task_whose_result_was_refused_comes_back_when_the_run_stops_its_worker(story, closed_at, violations):
    call = story.call("plain", 0, late=True, ending="raise")
    story.fault("full backend", 0.5, LONG)
    story.run(call, 1, 1.1)
    story.add("closing", closed_at)
    story.run(call, 1.2, 1.3, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("at", "on", "violations"), [(31, "w1", []), (31, "w2", ["error"]), (1.5, "w1", ["error"]), (40, "w1", ["error"])]
)
def test_a_cold_shutdown_that_blocks_the_loop_may_cost_its_worker_a_lease(story, at, on, violations):
    story.fault("cold restart", 1, 30, on)
    story.add("lease_lost", at, key="lane-0", process="w1")
    assert story.violations() == violations


@pytest.mark.parametrize(("on", "violations"), [("w1", []), ("w3", ["out of order"])])
def test_a_lane_may_move_on_without_a_call_that_a_long_cold_shutdown_gives_back(story, on, violations):
    first = story.call("lane", 0)
    story.fault("cold restart", 1, 30, on)
    story.run(story.call("lane", 0.1), 4, 25, on="w2")
    story.add("rejoined", 30.5, id=first, process="w1")
    story.run(first, 31, 32, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("ending", "killed", "violations"), [("retry", 5, []), ("retry", 12, ["lost"]), ("return", 5, ["lost"])]
)
def test_a_body_that_sends_a_retry_may_be_killed_well_after_its_last_tick(story, ending, killed, violations):
    story.fault("restart redis", 1)
    story.run(story.call("lane", 0, ending=ending), 3, 3, None)
    story.fault("kill child", killed, on="w1", pid=7)
    assert story.violations() == violations


@pytest.mark.parametrize(("busy_for", "violations"), [(6, []), (1, ["repeat"])])
def test_a_busy_worker_may_hold_a_call_past_the_visibility_timeout_and_then_give_it_back(story, busy_for, violations):
    story.add("worker", 0, process="w1", pool="solo")
    call = story.call("plain", 0, late=True)
    story.receive(call, 0.1)
    story.run(story.call("plain", 0), 0.2, busy_for)
    story.run(call, 6.5, 6.6, on="w2")
    story.run(call, 7, 7.1, on="w3")
    assert story.violations() == violations


@pytest.mark.parametrize(("fault", "violations"), [("backend outage", []), ("full backend", ["lost"])])
def test_a_replaced_call_may_be_taken_for_dead_while_its_workers_loop_waits_for_the_backend(story, fault, violations):
    call = story.call("newest running", 0)
    story.fault(fault, 0, LONG)
    story.run(story.call("newest running", 0.4), 3.6, 3.7)
    story.add("aftermath", 9, results={call: "WorkerLostError"}, failed_at={call: 3.7})
    assert story.violations() == violations


@pytest.mark.parametrize(("pool", "violations"), [("solo", []), ("threads", ["repeat"])])
def test_a_busy_solo_worker_may_run_a_message_that_it_reads_long_after_the_broker_dropped(pool, violations):
    story = Story("rabbitmq")
    story.add("worker", 0, process="w1", pool=pool)
    story.run(story.call("plain", 0), 0.1, 2.5)
    call = story.call("plain", 0.2)
    story.fault("drop broker", 1)
    story.run(call, 2.6, 2.7)
    story.run(call, 2.8, 2.9, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("others_made_at", "violations"), [(0, []), (0.2, ["repeat"])])
def test_a_plain_task_may_wait_past_the_visibility_timeout_behind_short_calls_only_if_they_are_older(
    story, others_made_at, violations
):
    call = story.call("plain", 0.1)
    for number in range(70):
        story.run(story.call("lane", others_made_at, key=f"lane-{number}"), 0.3 + number / 10, 0.301 + number / 10)
    story.run(call, 7, 7.1, on="w2")
    story.run(call, 8, 8.1, received=0.15)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("step", "waits_in", "violations"),
    [("terminate", "amqp", []), ("terminate", "celery_lockable", ["stuck"]), ("stop", "amqp", ["stuck"])],
)
def test_only_a_cold_shutdown_may_hang_after_its_signal_handler_and_not_in_our_code(story, step, waits_in, violations):
    stack = f'File "celery/worker/worker.py", line 334, in {step}\nFile "{waits_in}/transport.py", line 648, in _read'
    story.add("hung", 50, process="w1", stacks=[stack])
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("given_back_by", "start", "violations"), [("w1", 35.1, []), ("w3", 35.1, ["stuck"]), ("w1", 50, ["stuck"])]
)
def test_a_call_that_was_taken_for_dead_starts_late_if_its_worker_hung_before_giving_it_back(
    story, given_back_by, start, violations
):
    call = story.call("lane", 0)
    story.fault("cold restart", 0.1, 40, on="w1")
    story.add("rejoined", 35, id=call, process=given_back_by)
    story.run(call, start, start + 0.1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("delay", "violations"), [("backend outage", []), ("redis outage", ["repeat"])])
def test_trouble_with_a_redis_that_is_not_the_broker_does_not_keep_a_worker_from_reading_a_plain_task(
    delay, violations
):
    story = Story("rabbitmq")
    story.add("worker", 0, process="w1", pool="threads")
    call = story.call("plain", 0)
    story.fault(delay, 0.1, LONG)
    story.fault("drop broker", 1)
    story.run(call, 3.7, 3.8)
    story.run(call, 4, 4.1, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize(("dropped_at", "violations"), [(3, []), (0.1, ["repeat"])])
def test_a_busy_worker_may_be_sent_a_message_again_before_it_has_started_the_first_copy(dropped_at, violations):
    story = Story("rabbitmq")
    call = story.call("plain", 1.5)
    story.fault("drop broker", dropped_at)
    story.run(call, 6, 6.1, received=1.6)
    story.run(call, 6.5, 6.6, received=5.9)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("is_cluster", "killed_at", "violations"), [(True, 1.1, []), (True, 5, ["leftover"]), (False, 1.1, ["leftover"])]
)
def test_only_on_a_cluster_may_a_death_leave_the_note_of_a_task_lock(story, is_cluster, killed_at, violations):
    story.add("setup", 0, broker="redis", holds_locks=False, is_cluster=is_cluster)
    story.run(story.call("period", 0, holder="id"), 1, 1.1)
    story.fault("kill worker", killed_at, on="w1")
    story.add("aftermath", 9, keys=["lockable:v1:call:id"])
    assert story.violations() == violations


@pytest.mark.parametrize(("notes", "violations"), [(1, []), (2, ["leftover"])])
def test_a_caller_that_is_killed_may_leave_one_note_on_a_cluster(story, notes, violations):
    story.add("setup", 0, broker="redis", holds_locks=False, is_cluster=True)
    story.call("period", 1, None)
    story.fault("kill producer", 1.1, on="p1")
    story.add("aftermath", 9, keys=[f"lockable:v1:call:unknown-{number}" for number in range(notes)])
    assert story.violations() == violations
