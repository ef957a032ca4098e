"""One owned serial queue, without a broker or a Redis."""

from types import SimpleNamespace

from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import GRANTED
from celery_lockable.serial.owned_queue import OwnedSerialQueue
from celery_lockable.store.commands import Conversation
from celery_lockable.store.lease import Lease


def test_a_freeze_just_before_the_body_cannot_give_a_fence_above_the_next_owners():
    redis = SimpleNamespace(clock=1000)
    queue = OwnedSerialQueue(
        "ledger",
        SimpleNamespace(lease=Lease("serial queue", "ledger", (), "token", 30), clock=lambda: redis.clock),
        SimpleNamespace(post=lambda work: None),
        time_limit=None,
        open_reader=lambda notify: None,
        can_deliver=lambda: True,
        deliver=None,
        on_quiet=None,
    )
    assert Conversation(queue.reserve(Start("post", False))).result is GRANTED
    redis.clock = 9000  # the process was frozen, and another worker has owned the queue since
    queue.commit(grant := Grant("id"))
    assert grant.fence == 1000
