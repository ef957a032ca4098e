"""Workers that share out serial queues, with stand-ins for their pools and loops."""

from types import SimpleNamespace

import pytest

from celery_lockable import operations, runtime
from celery_lockable.serial import SerialQueues
from tests.support.waiting import stays, wait_for


class SaturatedWorker:
    """Its tasks are so short that a look finds none running, yet others always wait. No serial message gets a slot."""

    def __init__(self, app, name):
        self.queuing = 8
        pool = SimpleNamespace(is_full=lambda: False, has_slots=True, count_queuing=lambda: self.queuing)
        self.loop = SimpleNamespace(post=lambda action: None, closed=False)
        self.serial = SerialQueues(app, SimpleNamespace(hostname=name), pool, self.loop, None, lambda: False)
        consumer = SimpleNamespace(_basic_consume=None, cancel_by_queue=None)
        self.serial.start(consumer)
        consumer._basic_consume(app.amqp.queues["ledger"])


@pytest.fixture
def workers(site):
    site.configure(lockable_serial_queues="ledger", lockable_lease=30)
    operations.pause(site.app, "ledger")
    workers = {name: SaturatedWorker(site.app, name) for name in ("w1", "w2")}
    yield workers
    for worker in workers.values():
        worker.serial.shutdown()
        worker.loop.closed = True


def test_a_queue_keeps_its_owner_while_every_pool_is_full_and_moves_once_one_has_room(site, redis_server, workers):
    def owner():
        return operations.serial_queues(site.app)[0].owner

    records = runtime.store_for(site.app).keys.serial.records
    wait_for(lambda: b"".join(redis_server.redis.hvals(records)).count(b'"full":true') == 2)
    operations.resume(site.app, "ledger")
    first = wait_for(owner)
    stays(lambda: owner() == first, 1)
    (other,) = workers.keys() - {first}
    workers[other].queuing = 0
    wait_for(lambda: owner() == other, 5)  # sooner than a worker reads the roster unasked
