"""The lane scripts against a simple model, through seeded calls, ends, retries, deaths and redeliveries."""

import random

import pytest

from celery_lockable import runtime
from celery_lockable.store.lanes import Joined, Joining, Lane, Missing, SlotState, find_overdue
from celery_lockable.store.lease import new_token
from tests.support.waiting import wait_for


class RunningLane:
    """A lane whose commands are run as they are made."""

    def __init__(self, store, name):
        self.name, self._store, self._lane = name, store, Lane(store, name)

    def __getattr__(self, method):
        return lambda *args, **kwargs: self._store.run(getattr(self._lane, method)(*args, **kwargs))


class World:
    """The model is ``waiting``, ``admitted`` and ``limit``. The rest is what the broker and the workers hold."""

    def __init__(self, store, redis, seed):
        self.store, self.redis, self.random = store, redis, random.Random(seed)
        self.lane = RunningLane(store, f"lane:{seed}")
        self.waiting, self.admitted, self.finished, self.limit = [], set(), [], 1
        self.calls, self.messages = 0, {}
        self.tickets = {}  # call -> its one good ticket
        self.broker = []  # (call, ticket); nothing ever leaves, so any copy may come again at any time
        self.workers = {}  # token -> [call, state]
        self.lapsing = {}  # token -> [call, state], of a worker that died
        self.unanswered = []  # the marks of retries that were published as well

    def twice(self, step):
        """Any script may be sent again by the client; the first reply stands for both."""
        reply = step()
        if self.random.random() < 0.2:
            assert step() in (reply, [], (Joined.EARLIER, []))
        return reply

    def expect_sent(self, slots, again=()):
        filled = []
        while self.waiting and len(self.admitted) < self.limit:
            filled.append(self.waiting.pop(0))
            self.admitted.add(filled[-1])
        assert [(s.call, s.state, s.message) for s in slots] == [
            (call, SlotState.SENDING, self.messages[call]) for call in (*again, *filled)
        ]
        for slot in slots:
            self.tickets[slot.call] = slot.token
            if self.random.random() < 0.9:  # else the sender died
                self.broker.append((slot.call, slot.token))
                self.lane.sent(slot.token, 0)

    def finish(self, call, slots):
        self.admitted.remove(call)
        self.finished.append(call)
        self.expect_sent(slots)

    def call(self):
        self.calls += 1
        call, self.limit = f"c{self.calls}", self.random.choice([1, 1, 2, 3])
        self.messages[call] = call.encode()
        self.waiting.append(call)
        self.expect_sent(
            self.twice(lambda: self.lane.join(call, f"id {call}", call.encode(), self.limit, 1000, Joining()))[1]
        )

    def deliver_unanswered(self):
        mark = self.unanswered.pop()
        answer = self.lane.join(mark, "id", b"a copy", self.limit, 1000, Joining(mark))
        assert answer in ((Joined.EARLIER, []), (Joined.ALREADY_FINISHED, []))
        self.lane.remove_dedup_key(mark)

    def deliver(self):
        if self.unanswered and self.random.random() < 0.1:
            self.deliver_unanswered()
        if self.broker:
            call, ticket = self.random.choice(self.broker[self.random.choice([0, -3]) :])
            token = new_token()
            answer = self.twice(lambda: self.lane.receive(ticket, token))
            assert isinstance(answer, int) if self.tickets.get(call) == ticket else answer is Missing.STALE
            if self.tickets.get(call) == ticket:
                del self.tickets[call]
                self.workers[token] = [call, "held"]

    def work(self):
        if not self.workers:
            return
        token, (call, state) = self.random.choice(list(self.workers.items()))
        if state == "held":
            rerun = self.random.random() < 0.5
            assert isinstance(self.lane.begin("", token, rerun=rerun), int)
            self.workers[token][1] = "late" if rerun else "early"
        elif state != "retrying" and self.random.random() < 0.2:
            self.messages[call] += b"+"
            assert self.twice(lambda: self.lane.retry(token, self.messages[call], token))
            self.unanswered.append(token) if self.random.random() < 0.5 else self.lane.remove_dedup_key(token)
            self.workers[token][1] = "retrying"
        else:
            del self.workers[token]
            again = self.random.random() < 0.1
            slots = self.twice(lambda: self.lane.end(token, f"id {call}", again=again))
            self.expect_sent(slots, [call]) if again or state == "retrying" else self.finish(call, slots)

    def die(self):
        if self.workers:
            token = self.random.choice(list(self.workers))
            self.lapsing[token] = self.workers.pop(token)

    def let_a_lease_pass(self):
        overdue = [*self.lapsing, *self.tickets.values()]
        for token in overdue:
            self.redis.zadd(self.store.keys.lane(self.lane.name).due, {f"{token}:{self.lane.name}": 0}, xx=True)
        assert sorted(token for _, token in find_overdue(self.store).slots) == sorted(overdue)
        for token in self.workers:
            assert self.lane.recover(token) == []
        for token in overdue:
            (slot,) = self.twice(lambda token=token: self.lane.recover(token))
            call, state = self.lapsing.pop(token, (slot.call, "queued"))
            if state == "early":
                assert (slot.call, slot.state) == (call, SlotState.RUNNING)
                self.finish(call, self.lane.end(slot.token, f"id {call}"))
            else:
                assert slot.call == call and slot.message == self.messages[call]
                self.tickets[call] = slot.token
                self.broker.append((call, slot.token))
            if state != "queued":  # it was only frozen, and wakes
                assert self.lane.begin("", token, rerun=True) is Missing.STALE and self.lane.end(token, "") == []


@pytest.mark.parametrize("first_seed", [0, 100])
def test_the_scripts_agree_with_the_model(redis_server, first_seed):
    store = runtime.store_for(redis=redis_server.url)
    for seed in range(first_seed, first_seed + 10):
        world = World(store, redis_server.redis, seed)
        steps = [world.call, world.deliver, world.work, world.die, world.let_a_lease_pass]
        for step in world.random.choices(steps, [3, 8, 8, 1, 1], k=300):
            step()
        while world.admitted:
            world.random.choices(steps[1:], [8, 8, 0, 1])[0]()
        while world.unanswered:
            world.deliver_unanswered()
        assert sorted(world.finished) == sorted(world.messages)
        wait_for(lambda: not redis_server.our_keys())
