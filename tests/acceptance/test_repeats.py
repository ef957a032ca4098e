"""A call that keeps coming back is slowed down and shown, and fails at ``max_deliveries``."""

import pytest

from celery_lockable import TooManyDeliveries, operations, runtime
from tests.support.matrix import each_broker
from tests.support.waiting import stays, wait_for

GUARDS = {"lane": ("laned_late", {}), "lock": ("finished_late", {}), "serial": ("plain_late", {"queue": "ledger"})}


@each_broker
def test_the_setting_fails_a_call_under_any_guard_and_others_go_on(celery_setup):
    celery_setup.configure(lockable_serial_queues="ledger", lockable_max_deliveries="3")
    history = celery_setup.history
    celery_setup.start_worker()
    script = {"then": ["requeue", "die", "requeue", "requeue"]}
    results = {
        guard: celery_setup.tasks[task].apply_async((guard,), script, **options)
        for guard, (task, options) in GUARDS.items()
    }
    for guard, (task, options) in GUARDS.items():
        task, result = celery_setup.tasks[task], results[guard]
        with pytest.raises(TooManyDeliveries, match="has started 3 times"):
            result.get(60)
        wait_for(lambda task=task, guard=guard: guard != "lock" or not task.is_locked(guard))
        assert task.apply_async((guard, "next"), **options).get(30) == "next" and len(history.runs(guard)) == 3
    wait_for(lambda: not [key for key in celery_setup.redis.our_keys() if "repeating" in key])


def test_a_class_option_counts_killed_workers_but_not_hand_backs_or_retries(celery_setup):
    task, history = celery_setup.tasks["limited_late"], celery_setup.history
    worker = celery_setup.start_worker(concurrency=1)
    celery_setup.tasks["plain"].delay("fills the pool", hold="end"), history.started("fills the pool")
    result = task.delay("lane", "doomed", hold="never")
    wait_for(lambda: not celery_setup.redis.redis.llen("celery"))
    worker.kill()
    for count in (1, 2):
        worker = celery_setup.start_worker()
        history.started("doomed", count)
        worker.kill()
    celery_setup.start_worker()
    with pytest.raises(TooManyDeliveries):
        result.get(30)
    assert task.delay("lane", "fine", then=["requeue", "retry", "requeue"]).get(30) == "fine"


def test_a_lanes_call_with_one_delivery_does_not_run_again_if_it_ends_while_cut_off(celery_setup, proxy_to):
    celery_setup.configure(lockable_max_deliveries=1)
    app, task, history = celery_setup.app, celery_setup.tasks["laned_late"], celery_setup.history
    celery_setup.queues.add("elsewhere")
    proxy = proxy_to(celery_setup.redis)
    celery_setup.start_worker("-Q", "elsewhere")  # it settles the death, but cannot take the call
    celery_setup.start_worker("-Q", "celery", pool="threads", lockable_redis=proxy.url)
    task.apply_async(("lane", "once"), {"hold": "end"}, ignore_result=True)
    history.started("once")
    proxy.refuse()
    history.release("end")
    calls = f"{runtime.store_for(app).keys.scheduler}calls"
    wait_for(lambda: b'"redeliveries"' in b"".join(celery_setup.redis.redis.hvals(calls)))
    proxy.mend()
    assert task.delay("lane", "next").get(30) == "next"
    assert history.labels() == ["once", "next"]


def test_without_a_limit_repeats_slow_down_and_operators_see_them(celery_setup):
    celery_setup.configure(lockable_serial_queues="ledger")
    app, history, worker = celery_setup.app, celery_setup.history, celery_setup.start_worker()
    results = {
        guard: celery_setup.tasks[task].apply_async((guard,), {"then": ["requeue"] * 99}, **options)
        for guard, (task, options) in GUARDS.items()
    }
    for guard, result in results.items():
        history.ended(guard, count=7)
        info = wait_for(
            lambda result=result: (it := operations.explain(app, result.id)) and it.state == "blocked" and it
        )
        starts = [run.start for run in history.runs(guard)]
        assert starts[6] - starts[5] > 3.5 and info.deliveries >= 7 and "max_deliveries" in info.reason
    assert {call.task_id for call in operations.repeating(app)} == {result.id for result in results.values()}
    assert "has started 3 times" in worker.logs()
    for guard in ("lane", "lock"):
        wait_for(lambda guard=guard: operations.cancel(app, results[guard].id))  # it may be in one of its runs
    wait_for(lambda: [call.task_id for call in operations.repeating(app)] == [results["serial"].id], 60)


def test_a_lane_does_not_keep_feeding_a_worker_that_lacks_the_package(celery_setup):
    celery_setup.configure(lockable_lease=0.5)
    app, task, history = celery_setup.app, celery_setup.tasks["laned"], celery_setup.history
    celery_setup.queues.add("elsewhere")
    celery_setup.start_worker("-Q", "elsewhere")
    careless = celery_setup.start_worker(lockable_enabled=False)
    _, second = task.delay("lane", 0), task.delay("lane", 1)
    history.ended(0)
    stays(lambda: history.labels() == [0], 3)
    findings = {(it.level, it.subject): it.message for it in operations.check(app)}
    assert "'celery'" in findings["fault", "lanes"] and careless.name in findings["warning", "workers"]
    careless.kill(), celery_setup.start_worker(lockable_lease=5)
    assert second.get(30) == 1
