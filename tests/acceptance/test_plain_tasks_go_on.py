"""Plain tasks run while guarded ones wait for Redis, the broker or the result backend.

Each fault here lasts until the test ends it, and no timeout is shorter than the test. So a loop that waited would fail.
"""

import re

import pytest

from celery_lockable import operations
from celery_lockable.store.scripts import script
from celery_lockable.worker.prefetch import ALLOWANCE
from tests.support.history import most_at_once
from tests.support.processes import RedisServer
from tests.support.waiting import stays, wait_for

EVERY_BROKER = pytest.mark.parametrize("broker", ["redis", "rabbitmq4", "quorum"])

#: Its result backend, and its own way of publishing, each block until the test releases them.
BLOCKING = """
import os, time
from celery_lockable.model.stored_message import StoredMessage
from tests.support.history import History
from tests.support.worker_app import app

history, main = History("."), os.getpid()

def block(owner, name):
    real = getattr(owner, name)

    def blocked(*args, **kwargs):
        if os.getpid() == main:
            history.write(blocked=name)
            while not history.is_released(name):
                time.sleep(0.02)
        return real(*args, **kwargs)

    setattr(owner, name, blocked)

block(type(app.backend), "mark_as_failure"), block(StoredMessage, "publish")
"""


@pytest.fixture
def locks(celery_setup, tmp_path):
    server = RedisServer(tmp_path / "locks")
    celery_setup.configure(lockable_redis=server.url, lockable_lease=60)
    yield server
    server.teardown()


@pytest.fixture
def proxy(locks, proxy_to):
    return proxy_to(locks)


def start_behind(site, proxy, **options):
    return site.start_worker(lockable_redis=f"{proxy.url}?socket_timeout=100", **options)


def run_plain_tasks(site):
    assert [site.tasks["plain"].delay("plain", number).get(30) for number in range(3)] == [0, 1, 2]


def send_guarded(site, count, names=("laned", "finished")):
    for number in range(count):
        site.tasks[names[number % 2]].apply_async((f"k{number}",), ignore_result=True)


def is_idle(locks):
    """The keys that only remember a call stay for a lease, which is long here."""
    return not [key for key in locks.our_keys() if not re.search(r":(done|accepted)$|}:(added|ended):", key)]


def each_ran_once(site, locks, count):
    site.history.ended(count=count + 3)
    wait_for(lambda: is_idle(locks))
    assert sorted(run.key for run in site.history.runs() if run.key != "plain") == sorted(f"k{n}" for n in range(count))


@pytest.mark.parametrize(
    ("pool", "concurrency", "step"),
    [
        ("prefork", 1, "receive"),
        ("prefork", 1, "begin"),
        ("prefork", 2, "end"),
        ("threads", 2, "begin"),
        ("gevent", 2, "begin"),
        ("solo", 1, "receive"),
    ],
)
def test_redis_falls_silent_at_any_step(celery_setup, locks, proxy, pool, concurrency, step):
    # The first call meets the silence. One that got past it could wait to start, in a solo pool's only slot.
    send_guarded(celery_setup, 30, names=("finished", "laned"))
    proxy.cut_after(locks.redis.script_load(script(f"task_lock/{step}").text).encode())
    start_behind(celery_setup, proxy, pool=pool, concurrency=concurrency)
    wait_for(proxy.is_cut)
    run_plain_tasks(celery_setup)
    proxy.mend()
    each_ran_once(celery_setup, locks, 30)


@pytest.mark.parametrize(("broker", "pool"), [("rabbitmq4", "prefork"), ("quorum", "prefork"), ("quorum", "gevent")])
def test_rabbitmq_4_fetches_past_calls_that_wait_out_an_outage(celery_setup, locks, proxy, pool):
    send_guarded(celery_setup, 40)
    proxy.refuse()
    start_behind(celery_setup, proxy, pool=pool)
    run_plain_tasks(celery_setup)
    proxy.mend()
    each_ran_once(celery_setup, locks, 40)


def test_plain_countdowns_do_not_use_up_the_allowance_for_an_outage(celery_setup, locks, proxy):
    for _ in range(ALLOWANCE + 100):
        celery_setup.tasks["plain"].apply_async(countdown=1000, ignore_result=True)
    send_guarded(celery_setup, 16)
    proxy.refuse()
    start_behind(celery_setup, proxy)
    run_plain_tasks(celery_setup)
    proxy.mend()
    each_ran_once(celery_setup, locks, 16)


@EVERY_BROKER
def test_past_the_allowance_calls_go_to_the_back_unless_that_would_change_a_lanes_order(celery_setup, locks, proxy):
    small = (
        "from celery_lockable.worker import prefetch\nfrom tests.support.worker_app import app\nprefetch.ALLOWANCE = 5"
    )
    (celery_setup.directory / "small.py").write_text(small)
    send_guarded(celery_setup, 40)
    for number in range(4):
        celery_setup.app.send_task("laned", ("plain", f"in order {number}"), ignore_result=True)
        celery_setup.app.send_task("finished", ("plain", "once"), {"hold": "end"}, ignore_result=True)
    proxy.refuse()
    worker = start_behind(celery_setup, proxy, app="small")
    run_plain_tasks(celery_setup)
    proxy.mend()
    worker.wait_for_log("Skipped finished", 3)
    celery_setup.history.release("end")
    celery_setup.history.ended(count=48)
    each_ran_once(celery_setup, locks, 40)
    labels = celery_setup.history.labels(key="plain")[3:]
    assert [label for label in labels if label != "once"] == [f"in order {n}" for n in range(4)] and len(labels) == 5


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_neither_the_result_backend_nor_a_lanes_publish_is_awaited_by_the_loop(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    (celery_setup.directory / "blocking.py").write_text(BLOCKING)
    celery_setup.configure(lockable_lease=60)
    celery_setup.start_worker(app="blocking")
    tasks["period"].delay().get(30)
    duplicates = [celery_setup.app.send_task("period") for _ in range(20)]
    first, _ = (tasks["laned"].apply_async(queue="unserved") for _ in range(2))
    assert operations.cancel(celery_setup.app, first.id)  # the next call is ready now, so this worker publishes it
    wait_for(lambda: len(history.events("blocked")) == 2)
    run_plain_tasks(celery_setup)
    history.release("mark_as_failure"), history.release("publish")
    with celery_setup.app.connection_for_read() as broker:
        wait_for(lambda: broker.default_channel.queue_declare("unserved", passive=True).message_count == 2)
    wait_for(lambda: all(result.failed() for result in duplicates))


def test_a_distant_redis_starves_neither_kind_of_task_in_a_pool_of_one(celery_setup, locks, proxy):
    """Each plain task outlasts a round trip, so a call that lends its slot always finds it taken."""
    tasks, history, proxy.delay = celery_setup.tasks, celery_setup.history, 0.02
    for number in range(40):
        tasks["coalesced" if number < 3 else "plain"].delay(number, seconds=0.15)
    start_behind(celery_setup, proxy, concurrency=1)
    history.ended(count=40)
    assert max(map(history.labels().index, range(3))) < 35 and most_at_once(history.runs()) == 1
    wait_for(lambda: is_idle(locks))


@pytest.mark.parametrize(
    ("broker", "pool", "concurrency"),
    [("redis", "prefork", 4), ("redis", "prefork", 1), ("quorum", "prefork", 4), ("rabbitmq4", "threads", 4)],
)
def test_plain_tasks_pass_lanes_that_wait_for_a_distant_redis(celery_setup, locks, proxy, pool, concurrency):
    history, proxy.delay = celery_setup.history, 0.1
    start_behind(celery_setup, proxy, pool=pool, concurrency=concurrency)
    celery_setup.tasks["laned"].delay("plain").get(30)  # until its scripts are loaded, Redis would seem silent
    send_guarded(celery_setup, 200, names=("laned", "laned"))
    run_plain_tasks(celery_setup)
    assert len(history.runs()) < 100
    proxy.delay = 0
    history.ended(count=204)
    each_ran_once(celery_setup, locks, 200)


@pytest.mark.parametrize("broker", ["quorum"])
def test_a_distant_redis_does_not_make_a_worker_hoard_plain_messages(celery_setup, locks, proxy):
    """Each new window of a quorum queue brings 16 messages, of whichever kind."""
    tasks, history, proxy.delay = celery_setup.tasks, celery_setup.history, 0.1
    worker = start_behind(celery_setup, proxy, concurrency=4, worker_prefetch_multiplier=4)
    tasks["laned"].delay("first").get(30)
    send_guarded(celery_setup, 60, names=("laned", "laned"))
    for number in range(400):
        name, key, seconds = ("plain", "plain", 0.1) if number % 4 else ("laned", number, 0)
        tasks[name].apply_async((key,), {"seconds": seconds}, ignore_result=True)
    wait_for(lambda: len(history.runs(key="plain")) > 40)
    received = len(re.findall(r"Task plain\[.*received", worker.logs()))
    assert received - len(history.runs(key="plain")) <= 3 * 16


def test_calls_in_lanes_are_not_starved_by_the_plain_tasks_that_pass_them(celery_setup, locks, proxy):
    """Each plain task outlasts a round trip, so a call whose slot is lent always finds it taken."""
    tasks, history, proxy.delay = celery_setup.tasks, celery_setup.history, 0.02
    for number in range(80):
        tasks["laned"].delay(number, number) if number < 6 else tasks["plain"].delay(number, number, seconds=0.15)
    start_behind(celery_setup, proxy, concurrency=2)
    history.ended(count=80)
    assert max(map(history.labels().index, range(6))) < 60
    wait_for(lambda: is_idle(locks))


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_a_silence_that_only_a_pools_thread_meets_is_noticed_too(celery_setup, locks, proxy, pool):
    tasks = celery_setup.tasks
    worker = start_behind(celery_setup, proxy, pool=pool, worker_prefetch_multiplier=2)
    for number in range(2):
        tasks["plain"].delay("plain", f"fills {number}", hold="end"), celery_setup.history.started(f"fills {number}")
    for number in range(10):
        tasks["finished"].apply_async((number,), ignore_result=True)
    wait_for(lambda: worker.logs().count("Task finished[") >= 4)  # the prefetch is full
    stays(lambda: not celery_setup.history.runs(0), 0.5)
    proxy.cut()
    celery_setup.history.release("end")
    run_plain_tasks(celery_setup)
