"""One owned serial queue, without a broker or a Redis."""

from types import SimpleNamespace

from celery_lockable.serial.owned_queue import OwnedSerialQueue
from celery_lockable.store.lease import Lease


def test_a_freeze_just_before_the_body_cannot_give_a_fence_above_the_next_owners():
    redis = SimpleNamespace(clock=1000)
    runner = OwnedSerialQueue(
        "ledger",
        Lease("serial queue", "ledger", (), "token", 30),
        SimpleNamespace(post=lambda work: None),
        open_reader=lambda notify: SimpleNamespace(fault=None),
        can_deliver=lambda: True,
        deliver=None,
        redis_clock=lambda: redis.clock,
        on_quiet=None,
    )
    assert runner.mark_running("post")
    redis.clock = 9000  # the process was frozen, and another worker has owned the queue since
    assert runner.next_fence(0) == 1000
