"""The losses that the checker excuses as Celery's own happen with this package switched off."""

import psutil
import pytest
from celery import chord
from celery.worker.request import Request

from tests.faults.cluster import SOLO_SURVIVES_COLD_SHUTDOWN
from tests.support.site import Site
from tests.support.waiting import stays, wait_for


@pytest.fixture
def site(tmp_path, redis_server):
    site = Site(tmp_path, broker_url=redis_server.url, lockable_enabled=False)
    yield site
    site.teardown()


def in_broker(server):
    """Waiting, and delivered but not acknowledged."""
    return server.redis.llen("celery"), server.redis.hlen("unacked")


def test_celery_loses_an_early_ack_task_whose_worker_is_killed(site, redis_server):
    worker = site.start_worker()
    site.app.tasks["plain"].delay(hold="never")
    site.history.started("k")
    wait_for(lambda: in_broker(redis_server) == (0, 0))
    worker.teardown()
    assert in_broker(redis_server) == (0, 0) and site.history.runs()[0].end is None


def test_kombu_loses_even_an_acks_late_message_between_its_fetch_and_the_unacked_hash(site, redis_server):
    site.configure(broker_transport_options={"polling_interval": 60})  # how long one BRPOP waits
    worker = site.start_worker()
    wait_for(lambda: redis_server.redis.info("clients")["blocked_clients"])
    worker.freeze()
    site.app.tasks["plain_late"].delay()
    worker.teardown()
    assert in_broker(redis_server) == (0, 0) and not site.history.runs()


def test_celery_leaves_a_killed_workers_message_until_the_visibility_timeout(site, redis_server):
    worker = site.start_worker()
    site.app.tasks["plain_late"].delay("first", hold="never")
    site.history.started("first")
    worker.teardown()
    site.start_worker()
    site.app.tasks["plain"].delay("second")
    site.history.ended("second")
    wait_for(lambda: in_broker(redis_server) == (0, 1))
    stays(lambda: site.history.labels() == ["first", "second"], 1)


def test_prefork_does_not_ack_a_task_that_starts_just_as_a_warm_shutdown_begins(site, redis_server):
    worker = site.start_worker("-l", "DEBUG", concurrency=1)
    first = site.app.tasks["plain"].delay("first")
    child = psutil.Process(site.history.ended("first").pid)
    # Until the child has reported that task, the pool gives it no other.
    wait_for(lambda: site.app.control.inspect(limit=1).query_task(first.id) == {worker.name: {}})
    child.suspend()
    worker.wait_for_log(f"[{site.app.tasks['plain'].delay('second').id}] received")
    wait_for(lambda: "second" in str(site.app.control.inspect().reserved()))
    worker.kill("SIGTERM")
    worker.wait_for_log("Stopping Pool")
    child.resume()
    site.history.ended("second")
    child.kill()  # or it would wait half a minute for Celery to read its result
    worker.wait()
    assert site.history.labels() == ["first", "second"] and in_broker(redis_server) == (1, 0)


@pytest.mark.skipif(not hasattr(Request, "_success_was_stored"), reason="an older Celery runs the member again")
def test_celery_never_ends_a_chord_if_a_child_dies_between_storing_a_members_result_and_telling_it(site, redis_server):
    site.configure(result_backend=redis_server.url)
    worker = site.start_worker(app="tests.support.dying_member_app")
    tasks = site.app.tasks
    result = chord([tasks["plain_late"].si("member")], tasks["plain"].si("body"))()
    worker.wait_for_log("succeeded before the worker was lost")
    wait_for(lambda: in_broker(redis_server) == (0, 0))
    stays(lambda: site.history.labels() == ["member"] and result.state == "PENDING", 1)


def test_before_celery_5_7_a_busy_solo_worker_survives_a_cold_shutdown(site):
    worker = site.start_worker(pool="solo")
    site.app.tasks["plain_late"].delay(hold="never")
    site.history.started("k")
    worker.kill("SIGQUIT")
    worker.wait_for_log("does not implement kill_job")
    if SOLO_SURVIVES_COLD_SHUTDOWN:
        stays(worker.ready, 5)
    else:
        wait_for(lambda: not worker.ready())
