"""The caller's side of a task lock. It takes three steps:

1. Take the lock for one lease, so that a caller who dies leaves nothing for long.
2. Publish the call, and renew that lease for as long as the broker takes.
3. Give the lock its whole length.

If the broker is the lock's Redis, one script does steps 2 and 3. It does step 1 too, unless someone could notice that
Celery has made a message for a duplicate.
"""

from __future__ import annotations

import logging
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from celery import Celery
from celery.backends.base import Backend
from celery.exceptions import Ignore
from celery.signals import before_task_publish

from celery_lockable import runtime
from celery_lockable.compat.brokers import RedisLayout, list_entry
from celery_lockable.compat.types import App, Producer
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import Grant, run_granted
from celery_lockable.limits.sending import InterceptingProducer, PublishOptions, Sending
from celery_lockable.model.header import LockPart
from celery_lockable.model.message import longest_wait
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.verdicts import Ending, Granted
from celery_lockable.store import Store
from celery_lockable.store.commands import T
from celery_lockable.store.lease import Lease
from celery_lockable.store.server import Server
from celery_lockable.task_locks import success
from celery_lockable.task_locks.claims import ANY_HOLDER, WHILE_STORED, ClaimState, Holder, Push, TaskLock, claim_of
from celery_lockable.task_locks.task_lock import RunLock

logger = logging.getLogger(__name__)

_OWN_CONNECTION = frozenset({"producer", "publisher", "connection"})
_MOST_REJECTED_KEYS, _REJECTED_SECONDS = 1000, 1.0

#: Until when each key counts as just rejected.
_rejected_until: dict[tuple[Server, str], float] = {}
#: By task name, whether this process's last call was accepted. Making a message for a duplicate is wasted work, so a
#: script publishes a task's calls only while they are being accepted.
_last_was_accepted: dict[str, bool] = {}
_layouts: weakref.WeakKeyDictionary[App, tuple[Store, RedisLayout | None]] = weakref.WeakKeyDictionary()


class FoundDuplicate(Ignore):  # type: ignore[misc]
    """The call has met a held lock. Raised through Celery, it also keeps Celery from sending any signal or event.

    Sentry takes an ``Ignore`` for no error.
    """

    def __init__(self, holder: Holder) -> None:
        self.holder = holder


def note_rejection(store: Store, key: str, holder: Holder) -> None:
    """Remember, for up to a second, that a call with this key was rejected."""
    if len(_rejected_until) >= _MOST_REJECTED_KEYS:
        _rejected_until.clear()
    if holder.stored_for < _REJECTED_SECONDS:  # only the full check notices a holder that the scheduler has lost
        _rejected_until[store.server, key] = monotonic() + min(holder.ttl, _REJECTED_SECONDS)


def reject_again(store: Store, key: str) -> Holder | None:
    """If the key was just rejected, ask Redis only for its holder, which is quicker than trying to take the lock."""
    was_just_rejected = monotonic() < _rejected_until.pop((store.server, key), 0)
    return store.run(TaskLock(store, key).reject()) if was_just_rejected else None


class OutgoingLock:
    """The task lock of a call that is being sent.

    ``is_plain`` says that Celery's own ``apply_async`` publishes the call, and no other base class's.
    """

    def __init__(self, call: Sending, part: LockPart, *, is_plain: bool = False) -> None:
        self._call, self._store, self._part, self._is_plain = call, call.store, part, is_plain
        self._lock, self._claim = TaskLock(call.store, part.key), claim_of(call.header, part)
        #: The claim's state and length once the call is in the broker.
        self._state, self._seconds = ClaimState.PERIOD, part.period
        if part.mode != "period":
            self._state, self._seconds = ClaimState.QUEUED, longest_wait(call.app, part.period, call.options)
        self._is_taken = False
        #: The lease from step 1, until step 3.
        self._while_sending: Lease | None = None
        #: The broker's keys, if a script is to publish the call. Celery then needs :meth:`intercept`'s producer.
        self.layout: RedisLayout | None = None

    def take(self, *, is_named: bool = False) -> None:
        """Take the lock or raise FoundDuplicate, unless that is left to the script that publishes.

        A retry takes only a "finished" lock, or one that ``is_named`` in its own options.
        """
        self._part.admitted = self._call.is_retry
        if self._call.is_retry and self._part.mode != "finished" and not is_named:
            return
        if self._may_publish_by_script():
            self.layout = _layout_of_shared_redis(self._call.app, self._store)
        if self.layout and self._may_make_message_first():
            self._part.admitted = True
        else:
            self._admit()

    def intercept(self, real: Producer) -> Producer:
        return InterceptingProducer(real, self._publish)

    def confirm(self) -> None:
        """Give the lock its whole length, as the call has been sent."""
        if self._stop_renewal():
            try:
                self._store.run(self._lock.sent(self._claim, self._state, self._length(self._call.is_stored)))
            except RedisUnavailable as error:  # the call has been sent, so its caller must not see it fail
                logger.warning("The lock of %s may lapse until a worker receives the call. %s", self._name, error)

    def undo(self) -> bool:
        """Free the lock of a call that was not sent. Return whether a duplicate was given its id meanwhile."""
        self._stop_renewal()
        return self._is_taken and self._store.run(self._lock.withdraw(self._claim))

    def run_eagerly(self, run: Callable[[], T]) -> T:
        """Run the call here, and hold its lock as a worker would."""
        if not self._is_taken:
            return run()
        store, header = self._store, self._call.header
        lock, grant = RunLock(self._call.app, store, header, self._part), Grant(header.id)
        self.confirm()
        try:
            store.run(lock.take_over())
            if isinstance(store.run(lock.reserve(Start(header.task, acks_late=False))), Granted):
                lock.commit(grant)
            if not self._part.keeps:  # any other lock is held through the hooks too
                grant.after_body = None
            return run_granted(grant, run)
        finally:
            self._is_taken = not grant.entered  # an error from the body is no failed send, so `undo` must do nothing
            with suppress(LockableError):
                store.run(lock.release(Ending.DIED))  # as no copy can follow, nothing is remembered

    @property
    def _name(self) -> str:
        return f"{self._claim.task_name}[{self._claim.task_id}]"

    def _length(self, is_stored: bool) -> float:
        return WHILE_STORED if is_stored and self._part.mode != "period" else self._seconds

    def _stop_renewal(self) -> bool:
        """Stop renewing the lease from step 1, and return whether there was one."""
        lease, self._while_sending = self._while_sending, None
        if lease:
            self._store.renewer.drop(lease)
        return lease is not None

    def _shares_with(self) -> str:
        """Return whose lock this call may share: anyone's if it is a retry, or that of the task that it replaces."""
        if self._call.is_retry:
            return ANY_HOLDER
        nesting = self._call.options.get("replaced_task_nesting")
        running = nesting and self._call.app.current_worker_task
        return running.request.id if running and nesting > running.request.replaced_task_nesting else ""

    def _admit(self, push: Push | None = None) -> None:
        """Take the lock, or raise FoundDuplicate. With ``push``, publish the call too."""
        call, store, part = self._call, self._store, self._part
        length = self._length(call.header.is_scheduled)
        for_one_lease = not push and length > store.settings.lease
        state, seconds = (ClaimState.SENDING, store.settings.lease) if for_one_lease else (self._state, self._seconds)
        period = part.period if for_one_lease and part.mode == "period" else 0
        admit = self._lock.admit(
            self._claim, state, seconds, part.ticket, self._shares_with(), period=period, push=push
        )
        _last_was_accepted[call.header.task] = False
        try:
            if holder := store.run(success.admit(call.app, self._lock, part, admit)):
                raise FoundDuplicate(holder)
            if store.server.is_cluster:
                store.run(self._lock.index_of(self._claim).note(length))
        except RedisUnavailable as error:
            if not call.tolerates_outage():
                raise
            return logger.warning("Sending %s unchecked, for the worker to check. %s", self._name, error)
        part.admitted = _last_was_accepted[call.header.task] = True
        self._is_taken = not push  # a call that is in the broker keeps its lock, whatever fails afterwards
        if for_one_lease:  # If an error skips both `confirm` and `undo`, the renewals end when this object is freed.
            self._while_sending, this = self._lock.lease_while_sending(self._claim), weakref.ref(self)
            store.renewer.keep(self._while_sending, lambda: this() is not None)

    def _may_publish_by_script(self) -> bool:
        call = self._call
        return (
            self._is_plain
            and _last_was_accepted.get(call.header.task, False)
            and type(call.app).send_task is Celery.send_task
            and _OWN_CONNECTION.isdisjoint(call.options)
            and not (call.header.is_scheduled or call.tolerates_outage())
        )

    def _may_make_message_first(self) -> bool:
        """Whether Celery may make the message before the lock is taken. No user's code may see a rejected call.

        Nor may a result backend be told to expect the result first. In an outage, Celery would then block for 20 s and
        raise an error of its own, where the lock raises RedisUnavailable at once.
        """
        call = self._call
        return (
            not self._part.keeps
            and len(before_task_publish.receivers) == 1  # our own
            and (call.options["ignore_result"] or type(call.app.backend).on_task_call is Backend.on_task_call)
        )

    def _publish(self, producer: Producer, message: StoredMessage, options: PublishOptions) -> bool:
        """Do the steps that are left in one script. Return False if kombu must publish the call after all."""
        assert self.layout
        push = _push_for(self.layout, message, options)
        if not self._is_taken:
            self._admit(push)
            return push is not None
        if not (push and self._while_sending):
            return False
        # After an error kombu must not try too, as a stalled Redis may yet run the script.
        self._store.run(self._lock.sent(self._claim, self._state, self._seconds, push))
        self._stop_renewal()
        self._is_taken = False
        return True


def _push_for(layout: RedisLayout, message: StoredMessage, options: PublishOptions) -> Push | None:
    """Return the push that kombu would make. None if kombu must look up an exchange or put off a queue's expiry."""
    queues = options.get("declare") or ()
    if message.exchange or any(it.expires or "x-expires" in (it.queue_arguments or ()) for it in queues):
        return None
    queue, properties = message.routing_key, message.properties
    if (seconds := options.get("expiration")) is not None:
        properties["expiration"] = str(int(seconds * 1000))
    content, headers = (message.content_type, message.content_encoding), options["headers"] | message.headers
    entry = list_entry(queue, message.body, content, headers, properties)
    return Push(layout.list_for(queue, properties.get("priority")), entry)


def _layout_of_shared_redis(app: App, store: Store) -> RedisLayout | None:
    """Return the broker's keys, if the lock's scripts can reach them."""
    if (known := _layouts.get(app)) is None or known[0] is not store:
        known = _layouts[app] = (store, RedisLayout(app) if _is_the_broker(app, store) else None)
    return known[1]


def _is_the_broker(app: App, store: Store) -> bool:
    """Whether kombu's own transport publishes to the lock's Redis: the same server, database and login."""
    broker = app.connection_for_write()
    is_single = broker.transport_cls in ("redis", "rediss") and len(broker.alt) <= 1
    is_known = is_single or broker.transport_cls == "sentinel"
    unusual = {"body_encoding", "client"} & broker.transport_options.keys()
    if not is_known or unusual or app.conf.broker_read_url != app.conf.broker_write_url:
        return False
    # A hash tag suggests a sharded Redis, where one script cannot reach keys with different tags.
    ours, kombus = (re.findall(r"\{(.*?)\}", prefix)[:1] for prefix in (store.keys.root, RedisLayout(app).prefix))
    return ours == kombus and runtime.broker_server(app).is_same_as(store.server)
