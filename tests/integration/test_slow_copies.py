"""A command whose reply is lost is sent again, and its first copy may reach Redis after any later command."""

import pytest

from celery_lockable import runtime, signals
from celery_lockable.limits.protocol import Start
from celery_lockable.locks.semaphores import Kind, PermitRequest, Wanted
from celery_lockable.model.header import Header, LockPart
from celery_lockable.model.verdicts import Ending
from celery_lockable.serial.owners import Membership
from celery_lockable.store.commands import Conversation
from celery_lockable.store.server import Server
from celery_lockable.task_locks.claims import Begin, Begun, Claim, ClaimState, TaskLease, TaskLock
from celery_lockable.task_locks.task_lock import RunLock
from tests.support.site import LEASE
from tests.support.waiting import stays


@pytest.fixture
def store(site):
    return runtime.store_for(site.app)


def claim(name):
    return Claim(f"ticket of {name}", name, "charge", "finished")


def receive(delivery, *, first_delivery=False):
    return delivery.receive(locks=True, first_delivery=first_delivery, eta=None)


def delivery_of(store, name, *, first_delivery=False):
    delivery = TaskLease(store, "key", claim(name))
    store.run(receive(delivery, first_delivery=first_delivery))
    return delivery


def sent(store, command):
    """Send the command, and return it as its own slow copy."""
    store.run(command)
    return command


def test_a_slow_undo_lets_no_other_call_run_beside_the_body(store):
    first, second = delivery_of(store, "first"), delivery_of(store, "second")
    store.run(first.begin())
    slow = sent(store, first.undo(lock_again=False))
    assert isinstance(store.run(first.begin()), Begun)
    store.run(slow)
    assert store.run(second.begin()) is Begin.BUSY


@pytest.mark.parametrize("since", ["undone", "finished", "refused"])
def test_a_slow_begin_keeps_no_call_waiting_for_a_body_that_does_not_run(store, since):
    first, second, third = (delivery_of(store, name) for name in ("first", "second", "third"))
    if since == "refused":
        store.run(third.begin())
    slow = sent(store, first.begin())
    store.run({"undone": first.undo(lock_again=False), "finished": first.finish(), "refused": third.finish()}[since])
    store.run(slow)
    assert isinstance(store.run(second.begin()), Begun)


def test_a_begin_whose_reply_was_lost_is_granted_again(store):
    assert isinstance(store.run(sent(store, delivery_of(store, "first").begin())), Begun)


def test_a_slow_receive_does_not_revive_a_copy_of_a_call_that_has_run(store):
    first, copy = delivery_of(store, "call", first_delivery=True), delivery_of(store, "call")
    store.run(copy.begin())
    store.run(copy.end("done", 30, 30, ""))
    store.run(receive(first, first_delivery=True))
    assert store.run(first.begin()) is Begin.COMPLETED


@pytest.mark.parametrize(("ending", "state"), [("done", None), ("again", "queued"), ("stored", "queued")])
def test_a_slow_receive_leaves_the_lock_as_its_delivery_left_it(store, ending, state):
    lock = TaskLock(store, "key")
    store.run(lock.admit(claim("call"), ClaimState.QUEUED, 600, "request"))
    delivery = delivery_of(store, "call", first_delivery=True)
    store.run(delivery.end(ending, 600, 600, ""))
    store.run(receive(delivery, first_delivery=True))
    holder = store.run(lock.holder())
    assert (holder and holder.state) == state


def test_a_slow_end_does_not_drop_a_later_call_with_the_same_task_id(store):
    slow = sent(store, delivery_of(store, "call", first_delivery=True).end("done", 30, 30, ""))
    later = delivery_of(store, "call", first_delivery=True)
    store.run(slow)
    assert isinstance(store.run(later.begin()), Begun)


def test_an_end_whose_reply_was_lost_names_the_same_call_to_wake(store):
    first, second = delivery_of(store, "first"), delivery_of(store, "second")
    store.run(first.begin())
    store.run(second.end("stored", 600, 600, "lock key"))
    assert store.run(sent(store, first.end("done", 30, 30, ""))) == "lock key"


def test_a_slow_admit_does_not_cut_a_period_short(store):
    lock, call = TaskLock(store, "key"), claim("call")._replace(mode="period")
    slow = sent(store, lock.admit(call, ClaimState.SENDING, 30, call.ticket, period=600))
    store.run(lock.sent(call, ClaimState.PERIOD, 600))
    store.run(slow)
    assert store.run(lock.holder()).ttl > 500


def test_a_slow_acquire_does_not_cut_an_extended_permit_short(store, redis_server):
    request = PermitRequest(store, Wanted(Kind.LOCK, "report", 1), "token", 30)
    slow = sent(store, request.take_if_free())
    store.run(request.extend(600))
    store.run(slow)
    assert redis_server.redis.ttl(request.keys.leases) > 500


def test_a_slow_sync_does_not_take_a_serial_queue_from_its_owner(store, monkeypatch):
    owner, other, run, syncs = Membership(store, "owner"), Membership(store, "other"), Server.run, []
    monkeypatch.setattr(Server, "run", lambda *words: syncs.append(words) or run(*words))
    owner.sync(["ledger"], [], False, {}, news=True)
    owner.sync(["ledger"], ["ledger"], False, {}, news=True)
    run(*syncs[0])
    other.sync(["ledger"], ["ledger"], False, {}, news=True)
    for member in (owner, other):
        store.renewer.drop(member.lease)
    assert (owner.owns, other.owns) == (("ledger",), ())


def test_a_lost_claim_is_reported_once_however_slowly_it_is_taken_again(site, redis_server, request):
    site.configure(lockable_lease=LEASE)
    store = runtime.store_for(site.app)
    lost, part = [], LockPart("key", "finished", 60, "ticket")
    signals.lease_lost.connect(note := lambda key, **_: lost.append(key))
    request.addfinalizer(lambda: signals.lease_lost.disconnect(note))
    lock = RunLock(site.app, store, Header("charge", "id", lock=part), part)
    store.run(lock.take_over())
    redis_server.redis.flushall()
    starting = Conversation(lock.reserve(Start("charge", False)))
    starting.answer(store.send(starting.awaited))
    assert starting.awaited.script == "task_lock/receive"
    stays(lambda: lost == ["key"], LEASE / 2)
    store.run(lock.release(Ending.DIED))
