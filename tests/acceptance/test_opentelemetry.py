"""Guarded calls under OpenTelemetry's instrumentation of Celery."""

import pytest

from celery_lockable import LaneFull, operations
from tests.support.traced import APP, in_a_caller
from tests.support.waiting import wait_for


@pytest.fixture
def site(celery_setup):
    celery_setup.configure(traced_by="opentelemetry", lockable_keep_failed=300)
    yield celery_setup
    assert not [each.name for each in celery_setup.processes if "detach context" in each.logs()]
    assert not [each.name for each in celery_setup.processes if "no existing span" in each.logs()]


def under(name):
    from opentelemetry import trace

    return trace.get_tracer("test").start_as_current_span(name)


def ended_spans(history):
    """Wait until every span that was started has ended, and return them by id."""

    def all_ended():
        spans = {event["span"]: event for event in history.events("span")}
        return spans.keys() == {event["opened"] for event in history.events("opened")} and spans

    return wait_for(all_ended, 10, what="every span to end")


def runs_by_root(history):
    """The spans of the runs, in order, by the name of the span at the root of their trace."""
    spans, runs = ended_spans(history), {}
    for run in [span for span in spans.values() if span["name"].startswith("run/")]:
        root = run
        while root["parent"]:
            root = spans[root["parent"]]
        runs.setdefault(root["name"], []).append(run)
    return runs


@pytest.mark.parametrize("pool", ["prefork", pytest.param("gevent", marks=pytest.mark.repeat)])
def test_each_run_is_in_its_callers_trace_and_has_its_lock_lane_and_wait(site, pool):
    site.start_worker(app=APP, pool=pool)

    @in_a_caller(site, under)
    def call(app, history):
        import time

        tasks = app.tasks
        tasks["laned"].delay("lane", "holder", hold="lane")
        with under("parked"):
            parked = tasks["coalesced"].apply_async(("lane", "parked"), lock_key="its lock")
        history.started("holder")
        time.sleep(0.3)
        history.release("lane")
        with under("plain"):
            tasks["plain"].delay("plain").get(30)
        with under("retried"):
            tasks["laned"].delay("retried", then=["retry"]).get(30)
        with under("backed off"):
            tasks["limited"].delay(["rate a 100/s"], "backed off", back_off=[[0.05]]).get(30)
        with under("replayed"):
            failed = tasks["finished"].delay("replayed", then=["raise"])
        wait_for(lambda: operations.replay(app, failed.id))
        history.ended("replayed", count=2)
        for name, period in ("superseded", 300), ("debounced", 0.05):
            with under(name):
                debounced = tasks["debounced"].apply_async(("burst",), debounce_period=period)
        for name, items in ("batched", [1]), ("added", [2, 3, 4, 5]):
            with under(name):
                batched = tasks["full_batch"].delay("batch", items)
        for result in parked, debounced, batched:
            result.get(30)

    runs = runs_by_root(site.history)
    counts = {"parked": 1, "plain": 1, "retried": 2, "backed off": 2, "replayed": 2, "debounced": 1, "batched": 1}
    assert {root: len(spans) for root, spans in runs.items()} == counts | {"apply_async/laned": 1}
    [parked], [plain] = runs["parked"], runs["plain"]
    assert (parked["celery_lockable.lock_key"], parked["celery_lockable.lane"]) == ("its lock", "lane")
    assert 0.3 <= parked["celery_lockable.waited_seconds"] < 120
    assert not [name for name in plain if name.startswith("celery_lockable")]
    assert [run["celery_lockable.lane"] for run in runs["retried"]] == ["retried", "retried"]
    assert [run["failed"] for run in runs["backed off"] + runs["replayed"]] == [False, False, True, False]


def test_a_call_that_is_rejected_refused_or_tried_again_leaves_no_span_open(site):
    site.configure(lockable_lane_max_length=1)

    @in_a_caller(site, under)
    def call(app, history):
        from opentelemetry import trace

        tasks = app.tasks
        with under("request") as request:
            assert [tasks["finished"].delay().duplicate for _ in range(2)] == [False, True]
            tasks["laned"].delay(), tasks["laned"].delay()
            with pytest.raises(LaneFull):
                tasks["laned"].delay()
            assert trace.get_current_span() is request
            # The second call is first made with the id of a batch that is gone.
            assert operations.cancel(app, tasks["full_batch"].delay("k", [1]).id)
            tasks["full_batch"].delay("k", [2])
            assert trace.get_current_span() is request
        assert not getattr(tasks["full_batch"], "__otel_task_span")._spans

    spans = [(span["name"].removeprefix("apply_async/"), span["failed"]) for span in ended_spans(site.history).values()]
    lanes, batches = [("laned", False), ("laned", False), ("laned", True)], [("full_batch", False)] * 3
    assert spans == [("finished", False), *lanes, *batches, ("request", False)]


def test_threads_that_add_to_one_burst_each_end_their_own_span(site):
    @in_a_caller(site, under)
    def call(app, history):
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier

        from celery.signals import before_task_publish
        from opentelemetry import trace

        def request(name):
            with under(name) as span:
                app.tasks["debounced"].apply_async(debounce_period=300)
                assert trace.get_current_span() is span

        request("first")
        both_are_sending = Barrier(2)
        before_task_publish.connect(lambda **_: both_are_sending.wait(30), weak=False)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(request, ["second", "third"]))

    assert len(ended_spans(site.history)) == 6


def test_nothing_imports_opentelemetry_or_sentry_for_an_app_that_does_not(celery_setup):
    code = """import sys
from tests.support.worker_app import app
app.tasks["laned"].delay(), app.tasks["period"].delay(), app.tasks["period"].delay()
assert not [name for name in sys.modules if name.startswith(("opentelemetry.instrumentation", "sentry_sdk"))]
"""
    caller = celery_setup.spawn("caller", "-c", code)
    assert caller.wait() == 0, caller.logs()
