"""Serial queues on brokers that count deliveries, speak TLS, or refuse one queue."""

import pytest
from kombu import Queue

from celery_lockable import operations
from tests.support.rabbit import QUORUM, quorum_queue
from tests.support.waiting import stays, wait_for

on_quorum = pytest.mark.parametrize("broker", ["quorum"])


@pytest.fixture
def post(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])

    def post(label, task="plain", queue="ledger", countdown=None, **script):
        return celery_setup.tasks[task].apply_async((queue, label), script, queue=queue, countdown=countdown)

    return post


def faults(setup):
    return [finding.message for finding in operations.check(setup.app, timeout=0.2) if finding.level == "fault"]


def counts(setup, queue="ledger"):
    with setup.app.connection_for_read() as connection:
        return connection.default_channel.queue_declare(queue, passive=True)


def hand_over(setup, worker):
    """Make the worker give the queue up and take it again."""
    taken = worker.logs().count("Took the serial queue")
    operations.pause(setup.app, "ledger")
    worker.wait_for_log("Gave up the serial queue", taken)
    operations.resume(setup.app, "ledger")
    worker.wait_for_log("Took the serial queue", taken + 1)
    wait_for(lambda: setup.app.conf.broker_url.startswith("redis") or counts(setup).consumer_count)


@on_quorum
def test_hand_overs_cost_no_countdown_and_no_message_that_has_yet_to_start(celery_setup, post):
    celery_setup.configure(task_queues=[quorum_queue("celery"), quorum_queue("ledger")])
    history, worker = celery_setup.history, celery_setup.start_worker(concurrency=1)
    post("fills the pool", queue="celery", hold="end")
    history.started("fills the pool")
    post("later", countdown=10)
    for number in range(12):
        post(number)
    for _ in range(23):
        hand_over(celery_setup, worker)
    history.release("end")
    history.ended(11)
    history.ended("later", timeout=20)
    assert [label for label in history.labels(key="ledger") if label != "later"] == list(range(12))
    assert len(history.runs("later")) == 1
    worker.kill("SIGTERM")
    celery_setup.no_keys_left()


@on_quorum
def test_reconnects_during_a_long_task_cost_no_message_and_repeat_none(celery_setup, post, proxy_to):
    celery_setup.configure(task_queues=[quorum_queue("ledger", {"x-delivery-limit": 2})], task_default_queue="ledger")
    history, proxy = celery_setup.history, proxy_to(celery_setup.broker.container)
    worker = celery_setup.start_worker(broker_url=proxy.url)
    for number in range(4):
        post(number, "plain_late", hold="end")
    history.started(0)
    for drops in range(1, 5):
        proxy.drop_connections()
        worker.wait_for_log("Connected to", drops + 1)
        wait_for(lambda: counts(celery_setup).consumer_count)
        stays(lambda: history.labels() == [0], 0.3)
    history.release("end")
    history.ended(3, timeout=15)
    assert history.labels() == [0, 1, 2, 3]


@on_quorum
def test_a_hand_over_keeps_the_order_of_messages_that_another_consumer_gave_back(celery_setup, post):
    """A quorum queue puts a returned message behind those that were returned before it."""
    celery_setup.configure(task_queues=[quorum_queue("celery"), quorum_queue("ledger")])
    for number in range(12):
        post(number)
    with celery_setup.app.connection_for_read() as connection, connection.channel() as channel:
        channel.basic_consume("ledger", callback=(taken := []).append)
        while len(taken) < 12:
            connection.drain_events(timeout=30)
    operations.pause(celery_setup.app, "ledger")
    history, worker = celery_setup.history, celery_setup.start_worker(concurrency=1)
    post("fills the pool", queue="celery", hold="end")
    history.started("fills the pool")
    operations.resume(celery_setup.app, "ledger")
    worker.wait_for_log("] received", 2)
    hand_over(celery_setup, worker)
    history.release("end")
    history.ended(count=13)
    assert history.labels(key="ledger") == list(range(12))


@on_quorum
def test_a_queue_that_the_broker_refuses_is_reported_and_disturbs_no_other(celery_setup, post):
    queues = [quorum_queue("ledger"), quorum_queue("broken")]
    celery_setup.configure(task_queues=queues, task_default_queue="ledger", lockable_serial_queues="ledger,broken")
    history, worker = celery_setup.history, celery_setup.start_worker()
    for number in range(10):
        post(number, "plain_late", hold="end")
    history.started(0)
    wait_for(lambda: counts(celery_setup, "broken").consumer_count)
    with celery_setup.app.connection_for_write() as connection:
        channel = connection.default_channel
        worker.freeze()  # or it could declare the queue again before the test does
        channel.queue_delete("broken")
        channel.queue_declare("broken", durable=True, auto_delete=False, arguments=QUORUM | {"x-max-length": 5})
        worker.thaw()
        worker.wait_for_log("inequivalent arg 'x-max-length'")
        wait_for(lambda: any("cannot read the serial queue 'broken'" in fault for fault in faults(celery_setup)))
        history.release("end")
        history.ended(9, timeout=15)
        assert history.labels() == list(range(10)) and "lost their connection" not in worker.logs()
        assert worker.logs().count("inequivalent arg") == 1
        channel.queue_delete("broken")
    wait_for(lambda: not faults(celery_setup))
    assert post("mended", queue="broken").get(30) == "mended"


@pytest.mark.parametrize("broker", ["tls"])
def test_a_message_that_tls_has_already_decrypted_does_not_wait_for_more_traffic(celery_setup, post):
    """Without heartbeats to wake the reader, as with this long lease, the queue would stand still."""
    celery_setup.configure(task_queues=[Queue("ledger", max_priority=9)], task_default_queue="ledger")
    celery_setup.configure(lockable_lease=600)
    for number in range(300):
        post(number)
    celery_setup.start_worker()
    celery_setup.history.ended(299, timeout=30)
    assert celery_setup.history.labels() == list(range(300))


@pytest.mark.parametrize("denied", ["-eval", "-hset"])
def test_a_redis_broker_that_denies_the_owner_a_command_is_reported_and_loses_nothing(celery_setup, post, denied):
    server = celery_setup.redis
    server.redis.execute_command("ACL", "SETUSER", "worker", "on", ">secret", "~*", "&*", "+@all", denied)
    celery_setup.configure(lockable_redis=server.url)
    for number in range(3):
        post(number)
    worker = celery_setup.start_worker(broker_url=server.url.replace("//", "//worker:secret@"))
    worker.wait_for_log("ERROR/MainProcess] Cannot read the serial queue 'ledger'", timeout=10)
    wait_for(lambda: any("cannot read the serial queue 'ledger'" in fault for fault in faults(celery_setup)))
    server.redis.execute_command("ACL", "SETUSER", "worker", "+@all")
    celery_setup.history.ended(2)
    assert celery_setup.history.labels() == [0, 1, 2]
    wait_for(lambda: not faults(celery_setup))


def test_an_idle_queue_wakes_though_the_broker_denies_the_command_that_watches_it(celery_setup, post):
    server = celery_setup.redis
    server.redis.execute_command("ACL", "SETUSER", "worker", "on", ">secret", "~*", "&*", "+@all", "-exists")
    celery_setup.configure(lockable_redis=server.url)
    worker = celery_setup.start_worker(broker_url=server.url.replace("//", "//worker:secret@"))
    wait_for(lambda: any(entry["object"] == "exists" for entry in server.redis.acl_log()))
    assert post("first").get(10) == "first"
    assert "idle serial queues are polled" in worker.logs()


def test_fences_grow_on_a_queue_that_mixes_plain_tasks_locks_and_lanes(celery_setup, post):
    celery_setup.configure(lockable_lease=30)  # the owner then reads Redis's clock seldom
    history, tasks = celery_setup.history, celery_setup.tasks
    for number in range(400):
        task = tasks[("finished", "plain", "laned", "plain")[number % 4]]
        task.apply_async((f"key {number}", number), queue="ledger", ignore_result=True)
    worker = celery_setup.start_worker(pool="solo")
    history.ended(399)
    hand_over(celery_setup, worker)
    post("next owner")
    history.ended("next owner")
    tasks["finished"].delay("key 396", "same lock, other queue")
    history.ended("same lock, other queue")
    fences = [run.fence for run in history.runs()]
    assert fences == sorted(set(fences))


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_an_owner_that_waited_for_redis_past_its_lease_takes_no_message_from_the_next(celery_setup, proxy_to):
    celery_setup.configure(lockable_serial_queues="ledger")
    history, proxy = celery_setup.history, proxy_to(celery_setup.redis)
    proxy.cut_after(b"{serial}:saved:ledger")  # it has found the queue free, and is about to consume it
    late = celery_setup.start_worker(lockable_redis=f"{proxy.url}?socket_timeout=100")
    wait_for(proxy.is_cut)
    celery_setup.start_worker()
    for number in range(30):
        celery_setup.tasks["plain"].apply_async(("ledger", number), {"seconds": 0.05, "hold": "end"}, queue="ledger")
    history.started(0)
    history.release("end"), proxy.mend()
    history.ended(count=30)
    assert history.labels() == list(range(30)) and late.ready()
