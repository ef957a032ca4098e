"""The worker's own check: messages that no producer admitted, and second deliveries."""

import json

import pytest

from celery_lockable import ConfigurationError, TaskLocked, send_task
from celery_lockable.model.header import HEADER
from tests.support.history import most_at_once
from tests.support.matrix import each_transport
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


@pytest.mark.parametrize(("broker", "protocol"), [("redis", 2), ("rabbitmq", 2), ("redis", 1)])
def test_plain_send_task_takes_the_lock_at_the_worker_or_is_skipped(celery_setup, protocol):
    celery_setup.configure(task_protocol=protocol)
    app, history = celery_setup.app, celery_setup.history
    worker = celery_setup.start_worker()
    first = app.send_task("finished", ("k", "first"), {"hold": "end"})
    history.started("first")
    assert celery_setup.tasks["finished"].delay().id == first.id
    with pytest.raises(TaskLocked) as caught:
        app.send_task("finished", (), {"key": "k"}).get(30)
    assert caught.value.task_id == first.id
    history.release("end")
    first.get(30)
    app.send_task("finished", ("k", "again"), task_id=first.id)  # a new call, not a copy
    history.ended("again")

    app.send_task("job", ("by option",), lock=30).get(30)
    with pytest.raises(TaskLocked):
        app.send_task("job", ("by option",), lock=30).get(30)
    with pytest.raises(ConfigurationError, match="lock must be"):
        app.send_task("job", lock="soon").get(30)
    assert history.labels() == ["first", "again", "by option"]
    assert "INFO/MainProcess] Skipped finished[" in worker.logs() and "Traceback" not in worker.logs()


def test_a_producer_that_never_imports_the_package_can_pass_a_lock_on_redis(celery_setup):
    celery_setup.start_worker()
    script = f"""if True:
        import celery, sys
        app = celery.Celery(broker={celery_setup.redis.url!r})
        for number in range(3):
            app.send_task("job", ("k", number), lock=30)
        assert "celery_lockable" not in sys.modules
    """
    assert celery_setup.spawn("producer", "-c", script).wait() == 0
    celery_setup.processes[0].wait_for_log("Skipped job[", 2)
    assert celery_setup.history.ended().label == 0


def test_our_send_task_guards_a_plain_task_through_its_retries(celery_setup):
    app = celery_setup.app
    celery_setup.start_worker()
    options = {"lock_key": "ours", "lock_until": "finished", "concurrency_key": "lane"}
    first = send_task(app, "plain", (), {"hold": "end", "then": ["retry_now"]}, **options)
    assert send_task(app, "plain", **options).id == first.id
    celery_setup.history.release("end")
    assert first.get(30) == "k"
    assert most_at_once(celery_setup.history.runs()) == 1
    celery_setup.no_keys_left()


@pytest.mark.parametrize("has_code", [True, False])
def test_beat_never_overlaps_a_slow_task(celery_setup, has_code):
    schedule = {"scan": {"task": "finished", "schedule": 0.1, "kwargs": {"seconds": 0.6}}}
    worker = celery_setup.start_worker()
    where = ["-A", "tests.support.worker_app"] if has_code else ["--config", "beatconfig"]
    (celery_setup.directory / "beatconfig.py").write_text(
        f"broker_url = {celery_setup.redis.url!r}\nbeat_schedule = {schedule!r}"
    )
    beat = celery_setup.spawn("beat", "-m", "celery", *where, "beat", "-l", "INFO", config={"beat_schedule": schedule})
    celery_setup.history.ended(count=3)
    assert most_at_once([run for run in celery_setup.history.runs() if run.end]) == 1
    assert "Traceback" not in beat.logs() + worker.logs()
    assert ("Skipped finished[" in worker.logs()) != has_code
    assert ("Rejected a call of finished" in beat.logs()) == has_code


def send_twice(celery_setup, task, queue="celery", **options):
    """As the Redis broker does when a visibility timeout passes. The copy always goes to the default queue."""
    result = celery_setup.tasks[task].apply_async((), {"hold": "end"}, queue=queue, **options)
    copy = json.loads(celery_setup.redis.redis.lindex(queue, 0))
    copy["properties"]["delivery_tag"] = "copy"
    copy["properties"]["delivery_info"]["routing_key"] = "celery"
    return result, lambda: celery_setup.redis.redis.lpush("celery", json.dumps(copy))


@pytest.mark.parametrize("mode", ["period", "started", "finished"])
def test_a_second_delivery_is_discarded_if_the_first_completes(celery_setup, mode):
    result, redeliver = send_twice(celery_setup, "job_late", lock=1, lock_until=mode)
    worker = celery_setup.start_worker()
    celery_setup.history.started("k")
    redeliver()
    worker.wait_for_log(f"[{result.id}] received", 2)
    celery_setup.history.release("end")
    worker.wait_for_log("Discarded a copy")
    redeliver()
    worker.wait_for_log("Discarded a copy", 2)
    assert result.get(30) == "k" and len(celery_setup.history.runs()) == 1
    celery_setup.no_keys_left()


def test_a_second_delivery_runs_if_the_first_dies(celery_setup):
    history = celery_setup.history
    result, redeliver = send_twice(celery_setup, "finished_late", queue="first")  # so that only `second` gets the copy
    first = celery_setup.start_worker("-Q", "first")
    history.started("k")
    second = celery_setup.start_worker()
    redeliver()
    second.wait_for_log(f"[{result.id}] received")
    stays(lambda: len(history.runs()) == 1, 0.5)
    first.kill()
    assert history.started("k", 2, timeout=LEASE + 5).host == second.name
    history.release("end")
    assert result.get(30) == "k"


def test_a_countdown_longer_than_the_visibility_timeout_runs_once(celery_setup):
    celery_setup.configure(broker_transport_options={"visibility_timeout": 1})
    first = celery_setup.start_worker()
    result = celery_setup.tasks["finished"].apply_async(countdown=7)
    first.wait_for_log(f"[{result.id}] received")
    stays(lambda: not celery_setup.history.runs(), 1.1)
    second = celery_setup.start_worker()  # a starting worker restores what is overdue
    wait_for(lambda: "Discarded a copy" in first.logs() + second.logs())
    assert result.get(30) == "k" and len(celery_setup.history.runs()) == 1


@each_transport
def test_a_broker_reconnect_mid_task_neither_repeats_it_nor_strands_a_prefetched_call(celery_setup, proxy_to):
    tasks, history, proxy = celery_setup.tasks, celery_setup.history, proxy_to(celery_setup.broker.container)
    worker = celery_setup.start_worker(concurrency=1, broker_url=proxy.url, lockable_redis=celery_setup.redis.url)
    running, prefetched = tasks["finished_late"].delay("running", hold="end"), tasks["finished"].delay("prefetched")
    history.started("running")
    worker.wait_for_log(f"[{prefetched.id}] received")
    proxy.drop_connections()
    worker.wait_for_log("Connected to", 2)
    assert tasks["finished_late"].is_locked("running") and tasks["finished"].is_locked("prefetched")
    worker.wait_for_log(f"[{prefetched.id}] received", 2, timeout=20)
    history.release("end")
    assert [running.get(30), prefetched.get(30)] == ["running", "prefetched"]
    celery_setup.no_keys_left()
    assert history.labels() == ["running", "prefetched"]


def test_a_message_from_a_later_release_is_neither_run_nor_dropped(celery_setup):
    worker = celery_setup.start_worker()
    celery_setup.app.send_task("job", headers={HEADER: '{"v":99}'})
    worker.wait_for_log("upgrade this worker")
    assert celery_setup.tasks["plain"].delay("other").get(30) == "other"
    worker.kill("SIGTERM")
    worker.wait()
    assert celery_setup.history.labels() == ["other"] and celery_setup.redis.redis.llen("celery") == 1


def test_a_copy_of_a_call_that_has_been_through_its_lane_leaves_no_lock(celery_setup):
    celery_setup.configure(lockable_lease=30)
    result, redeliver = send_twice(celery_setup, "coalesced", countdown=0.1)
    celery_setup.history.release("end")
    celery_setup.start_worker()
    result.get(30)
    redis = celery_setup.redis.redis
    redis.delete(*wait_for(lambda: redis.keys("*:done")))  # as if its lease had passed, and the lane's mark had not
    redeliver()
    wait_for(lambda: not redis.exists("celery", "unacked"))
    stays(lambda: len(celery_setup.history.runs()) == 1, 0.3)
    wait_for(lambda: not celery_setup.tasks["coalesced"].is_locked(), 5)
