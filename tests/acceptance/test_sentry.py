"""Guarded calls under Sentry's integration with Celery, which also monitors beat's ticks."""

from datetime import datetime, timezone

import pytest

from celery_lockable import operations
from tests.support.traced import APP, in_a_caller
from tests.support.waiting import wait_for


@pytest.fixture
def site(celery_setup):
    celery_setup.configure(traced_by="sentry")
    return celery_setup


def errors(history):
    """The type of each exception that Sentry got, or else the text that was logged."""
    events = [each["event"] for each in history.events("event")]
    return [it["exception"]["values"][-1]["type"] if "exception" in it else it["logentry"] for it in events]


def spans(history):
    return [span for each in history.events("span") for span in each["span"]["items"]]


def check_ins(history):
    """By monitor, the first status that closed each check-in which beat opened. Sentry ignores any later one."""
    opened, closed = {}, {}
    for check_in in [event["check_in"] for event in history.events("check_in")]:
        if check_in["status"] == "in_progress":
            opened.setdefault(check_in["monitor_slug"], []).append(check_in["check_in_id"])
        else:
            closed.setdefault(check_in["check_in_id"], check_in["status"])
    return {monitor: [closed.get(each, "open") for each in ids] for monitor, ids in opened.items()}


def become(history, expected):
    try:
        wait_for(lambda: check_ins(history) == expected)
    finally:
        assert check_ins(history) == expected


def tick(app, monitor, task, *args, has_code=True, kwargs=None, **options):
    """Have beat's scheduler send one tick, and return its result. Sentry monitors no schedule under a minute."""
    from celery import Celery
    from celery.beat import ScheduleEntry, Scheduler

    results = []

    class Beat(Scheduler):
        def apply_async(self, *args, **kwargs):
            results.append(super().apply_async(*args, **kwargs))
            return results[0]

    if not has_code:
        app = Celery(broker=app.conf.broker_url, backend=app.conf.result_backend, set_as_current=False)
    beat = Beat(app, lazy=True)
    beat.apply_entry(
        ScheduleEntry(monitor, task, None, None, 60, args, kwargs, options, app=app), producer=beat.producer
    )
    return results[0] if results else None


def test_errors_and_traces_arrive_as_a_plain_tasks_do_and_control_flow_is_no_error(site):
    site.start_worker(app=APP)

    @in_a_caller(site)
    def call(app, history):
        import sentry_sdk

        tasks = app.tasks
        with sentry_sdk.start_span(name="request"):
            for name in "plain", "finished", "laned", "laned":
                tasks[name].delay(name, then=["raise", "raise"]).get(30, propagate=False)
            tasks["limited"].delay(["rate a 100/s"], back_off=[[0.05]]).get(30)
            assert [tasks["period"].apply_async(ignore_result=True).duplicate for _ in range(2)] == [False, True]
            assert operations.cancel(app, tasks["full_batch"].delay("k", [1]).id)
            tasks["full_batch"].delay("k", [1, 2, 3, 4, 5]).get(30)
        sentry_sdk.flush()

    history = site.history
    [request] = [span for span in spans(history) if span["name"] == "request"]

    def runs():
        found = [span for span in spans(history) if span["is_segment"] and span != request]
        return len(found) == 8 and found

    assert {run["trace_id"] for run in wait_for(runs)} == {request["trace_id"]}
    assert errors(history) == ["ValueError"] * 4
    assert {event["event"]["contexts"]["trace"]["trace_id"] for event in history.events("event")} == {
        request["trace_id"]
    }
    assert {span["name"] for span in spans(history) if span["status"] == "error"} == {"plain", "finished", "laned"}


def test_a_retry_and_a_back_off_keep_their_place_in_the_lane(site):
    """Sentry nests a copy of the caller's headers in the message, and Celery gives a retry that copy."""

    @in_a_caller(site)
    def call(app, history):
        app.tasks["laned"].delay("retry", "first", then=["retry"])
        app.tasks["laned"].delay("retry", "second")
        app.tasks["limited_in_order"].delay([], "back-off", "third", back_off=[[0.05]])
        app.tasks["limited_in_order"].delay([], "back-off", "fourth")

    site.start_worker(app=APP)
    site.history.ended(count=6)
    assert site.history.labels(key="retry") == ["first", "first", "second"]
    assert site.history.labels(key="back-off") == ["third", "third", "fourth"]


def test_a_tick_that_beat_drops_closes_its_check_in(site):
    site.configure(lockable_lane_max_length=1)

    @in_a_caller(site, tick)
    def beat(app, history):
        for _ in range(2):
            tick(app, "duplicate", "finished")
            tick(app, "raises", "finished", "raises", on_locked="raise")
            tick(app, "debounced", "debounced", debounce_period=300)
            tick(app, "batched", "full_batch", "k", [1])
        for _ in range(3):
            tick(app, "lane is full", "laned")
        tick(app, "bad option", "job", lock="soon")
        tick(app, "replaced", "newest_running", "newest")
        tick(app, "replaced", "newest_running", "newest")
        assert operations.cancel(app, tick(app, "cancelled", "laned", "cancelled").id)

    assert check_ins(site.history) == {
        "duplicate": ["open", "ok"],
        "raises": ["open", "ok"],
        "debounced": ["ok", "ok"],
        "batched": ["ok", "ok"],
        "lane is full": ["open", "open", "error"],
        "bad option": ["error"],
        "replaced": ["ok", "open"],
        "cancelled": ["error"],
    }


@pytest.mark.parametrize("pool", ["prefork", pytest.param("gevent", marks=pytest.mark.repeat)])
def test_a_tick_that_a_worker_drops_closes_its_check_in(site, pool):
    site.wait_until_listening(site.start_worker(app=APP, pool=pool, concurrency=4))

    @in_a_caller(site, tick)
    def beat(app, history):
        for task in "finished", "joining", "newest_waiting":
            app.tasks[task].delay(task, hold="end")
            history.started(task)
        tick(app, "duplicate", "finished", "finished", has_code=False).get(30, propagate=False)
        tick(app, "joined", "joining", "joining", task_id="joined")
        tick(app, "expired", "laned", "newest_waiting", expires=0.2).get(30, propagate=False)
        tick(app, "revoked", "laned", "newest_waiting").revoke()
        for _ in range(2):
            tick(app, "replaced", "newest_waiting", "newest_waiting", has_code=False)
            tick(app, "debounced", "debounced", has_code=False, debounce_period=300)
        for task in "finished", "period":  # a worker that already has such a tick learns of the cancel at its ETA
            assert operations.cancel(app, tick(app, "cancelled", task, "delayed", countdown=10).id)
        for task in "finished", "period", "laned":
            tick(app, "expired in the broker", task, "late", expires=-1)
        tick(app, "backed off", "limited", ["rate a 100/s"], "backs off", kwargs={"back_off": [[0.05]]})
        tick(app, "its batch fails", "batch", "fails", [1], kwargs={"then": ["raise"]})
        history.release("end")

    expected = {name: ["ok"] for name in ("duplicate", "joined", "backed off", "its batch fails")}
    expected |= {"replaced": ["ok"] * 2, "debounced": ["ok"] * 2, "expired": ["error"], "revoked": ["error"]}
    become(site.history, expected | {"cancelled": ["error"] * 2, "expired in the broker": ["error"] * 3})

    def batchs_statuses():
        check_ins = [event["check_in"] for event in site.history.events("check_in")]
        return {it["check_in_id"]: it["status"] for it in check_ins if it["monitor_slug"] == "its batch fails"}

    wait_for(lambda: sorted(batchs_statuses().values()) == ["error", "ok"], what="the run's own check-in")


def test_the_beat_command_closes_a_duplicates_check_in_and_the_worker_closes_the_holders(site):
    entry = {"task": "finished", "schedule": 3600, "last_run_at": datetime(2020, 1, 1, tzinfo=timezone.utc)}
    site.spawn("beat", "-m", "celery", "-A", APP, "beat", config={"beat_schedule": {"one": entry, "two": dict(entry)}})
    wait_for(lambda: sorted(check_ins(site.history).values()) == [["ok"], ["open"]])
    site.start_worker(app=APP, pool="threads")
    become(site.history, {"one": ["ok"], "two": ["ok"]})
