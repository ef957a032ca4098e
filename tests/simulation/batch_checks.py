"""The promises of batches: every item reaches exactly one batch, in order, and no batch is over its size."""

from tests.simulation.broken import Broken
from tests.simulation.plan import LEASE


class BatchChecks:
    def __init__(self, world):
        self._world = world
        #: By a batch's task id: the calls that Redis has put in it, in order. By key: the newest batch.
        self._calls_in, self._newest = {}, {}
        self._batch_of, self._started = {}, set()
        #: When each call's items were added. Redis recognises a repeat of that command for only a lease.
        self._added_at, self._has_a_late_repeat = {}, False
        #: The calls whose late repeat added nothing. Redis no longer knew which batch had their items.
        self._asked_too_late = set()

    @property
    def _is_remembered(self):
        return not (self._world.checks.may_have_lost_writes or self._has_a_late_repeat)

    def on_add(self, call, answer, records):
        """Redis has answered a caller's items. ``records`` are its calls just before that."""
        now = self._world.clock.now
        if answer["status"] == "known" and now - self._added_at.get(call.id, now) > LEASE:
            self._asked_too_late.add(call.id)
        if answer["status"] not in ("added", "later") or not self._is_remembered:
            return
        batch, newest = answer["burst_id"], self._newest.get(call.batch.key)
        if now - self._added_at.setdefault(call.id, now) > LEASE:
            self._has_a_late_repeat = True
            return
        if call.id in self._batch_of:
            raise Broken(f"the items of {call.id} are in two batches, {self._batch_of[call.id]} and {batch}")
        if answer["status"] == "later" and (batch != newest or batch in self._started):
            raise Broken(f"{call.id} has joined {batch}, which has started or is not the newest batch")
        if answer["status"] == "added" and self._has_room(newest, call, records):
            raise Broken(f"{call.id} has begun a batch, though {newest} has room and has not started")
        self._newest[call.batch.key], self._batch_of[call.id] = batch, batch
        self._calls_in.setdefault(batch, []).append(call)

    def _has_room(self, batch, call, records):
        """A serial queue's batch closes as its message arrives."""
        if batch in self._started or batch not in records or call.queue == "serial":
            return False
        items = len(self._items_in(batch))
        return records[batch]["state"] != "ending" and items + max(len(call.items), 1) <= call.batch.size

    def _items_in(self, batch):
        return [item for call in self._calls_in[batch] for item in call.items]

    def on_answer(self, call, task_id):
        if self._is_remembered and call.id not in self._asked_too_late and self._batch_of.get(call.id) != task_id:
            raise Broken(f"the caller of {call.id} is given {task_id}, and its items are in another batch")

    def on_start(self, task_id, records):
        """A key's batches start in order if they share a lane of one slot, and nothing changes their places."""
        if task_id in self._calls_in and task_id not in self._started and self._is_remembered:
            call, batches = self._calls_in[task_id][0], list(self._calls_in)
            is_ordered = (
                call.lane and call.lane_limit == 1 and not self._world.plan.features & {"head starts", "set limit"}
            )
            for older in batches[: batches.index(task_id)] if is_ordered else ():
                is_waiting = older not in self._started and records.get(older, {}).get("state", "ending") != "ending"
                if is_waiting and self._calls_in[older][0].batch.key == call.batch.key:
                    raise Broken(f"the batch {task_id} has started before the older batch {older}")
        self._started.add(task_id)

    def on_body(self, task_id, items):
        """A retry, a redelivery and a replay must all get the same items."""
        first = self._world.calls[task_id]
        if len(items) > first.batch.size and items != first.items:
            raise Broken(f"the batch {task_id} is over its size, with {items}")
        if self._is_remembered and items != self._items_in(task_id):
            raise Broken(f"the batch {task_id} has the wrong items: {items}, and not {self._items_in(task_id)}")
