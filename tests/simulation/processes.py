"""The virtual clock, and processes that can die, freeze, and lose their commands on the way to Redis."""

import heapq
import itertools
from collections import deque
from functools import partial

from celery_lockable.errors import LockableError
from celery_lockable.store.commands import BlockingCall, Command, Conversation

_EPOCH = 1_800_000_000
#: Any other script is sent so seldom that it needs a higher chance of a fault.
_FREQUENT = {"scheduler/step", "scheduler/start", "lease/renew", "rate/take", "semaphore/acquire"}


class Clock:
    def __init__(self):
        self.now, self._events, self._numbers = 0.0, [], itertools.count()

    @property
    def micros(self):
        """As Redis tells the time."""
        return _EPOCH * 10**6 + int(self.now * 1e6)

    def from_redis(self, ms):
        return ms / 1000 - _EPOCH

    @property
    def next_at(self):
        return self._events[0][0]

    def later(self, seconds, action):
        heapq.heappush(self._events, (self.now + max(seconds, 0) + 1e-6, next(self._numbers), action))

    def step(self):
        self.now, _, action = heapq.heappop(self._events)
        action()


class Pause:
    """A coroutine awaits this to sleep. ``end`` wakes it early."""

    def __init__(self, seconds):
        self.seconds, self.wake = seconds, None

    def __await__(self):
        yield self

    def end(self):
        wake, self.wake = self.wake, None
        if wake:
            wake(None)


class Process:
    """It also stands in for the renewer of its leases."""

    def __init__(self, world, name):
        self.world, self.name, self.is_alive, self.is_frozen = world, name, True, False
        self.unfinished, self._held_up, self._leases = 0, deque(), set()
        self.store = world.store_for(renewer=self)

    def later(self, seconds, action):
        self.world.clock.later(seconds, partial(self._do, action))

    def post(self, action):
        self.later(0, action)

    def _do(self, action):
        if self.is_frozen:
            self._held_up.append(action)
        elif self.is_alive:
            self.world.running = self
            action()

    def kill(self):
        self.world.fault(f"{self.name} is killed", self.world.plan.permit_lease or 0)
        self.is_alive = False

    def freeze(self, seconds):
        if not self.is_frozen:
            self.world.fault(f"{self.name} freezes for {seconds} s", seconds)
            self.is_frozen = True
            self.world.clock.later(seconds, self._thaw)

    def _thaw(self):
        self.is_frozen = False
        while self._held_up and not self.is_frozen:  # one of these actions may freeze it again
            self._do(self._held_up.popleft())

    def run(self, work, then=None):
        """Only the errors that the simulation makes itself are expected. Any other ends the run."""
        self.unfinished += 1

        def go_on(reply):
            try:
                conversation.answer(reply)
            except Refused as error:
                return finish(error)
            wait()

        def wait():
            awaited = conversation.awaited
            if isinstance(awaited, Command):
                self._send(awaited, go_on)
            elif isinstance(awaited, BlockingCall):
                self.later(self.world.latency(), lambda: go_on(awaited.do()))
            elif isinstance(awaited, Pause):
                awaited.wake = go_on
                self.later(awaited.seconds, awaited.end)
            else:
                self.post(partial(finish, conversation.result))

        def finish(result):
            self.unfinished -= 1
            if then:
                then(result)

        conversation = Conversation(work)
        wait()
        return conversation

    def _send(self, command, answer, *, is_first_try=True):
        """A command that gets no reply is sent again. A first copy that was only slow may then come second."""
        world, random = self.world, self.world.random
        there, back, resend_in = world.latency(), world.latency(), None
        if world.strikes("network", 0.08 if command.script in _FREQUENT else 0.2):
            what = random.choice(["drops", "drops the reply to", "delays", "delays the reply to", "repeats", "refuses"])
            seconds = random.choice([0.01, 0.1, 0.6, 1.5, 3.5] if what.startswith("delays") else [0.01, 0.1, 0.6])
            world.fault(f"the network {what} {self.name}'s {command.script} ({seconds} s)", seconds)
            if what == "refuses" and is_first_try and command.script == "scheduler/step":
                return self.later(there, partial(answer, Refused()))
            there, back, resend_in = {
                "drops the reply to": (there, None, seconds),
                "delays": (seconds, back, None),
                "delays the reply to": (there, seconds, None),
                "repeats": (seconds, None, seconds / 2),
            }.get(what, (None, None, seconds))

        def arrive():
            reply = world.execute(self, command)
            if back is not None:
                self.later(back, partial(answer, reply))

        if there is not None:
            world.clock.later(there, arrive)
        if resend_in is not None:
            self.later(resend_in, partial(self._send, command, answer, is_first_try=False))

    def keep(self, lease, is_wanted=None):
        if lease in self._leases:
            return
        self._leases.add(lease)
        self._renew_later(lease)

    def _renew_later(self, lease):
        self.later(lease.renewed + lease.seconds / 3 - self.world.clock.now, partial(self._renew, lease))

    def drop(self, lease):
        self._leases.discard(lease)

    def report_lost(self, lease):
        lease.lost = True

    def _renew(self, lease):
        asked_at = self.world.clock.now

        def note(is_held):
            if not is_held:
                self.drop(lease)
                self.report_lost(lease)
            elif lease in self._leases:
                lease.renewed = max(lease.renewed, asked_at)
                self._renew_later(lease)

        if lease in self._leases:
            keys = (*lease.keys, lease.index) if lease.index else lease.keys
            arguments = (lease.token, int(lease.seconds * 1000), int(lease.is_sending))
            self._send(Command("lease/renew", keys, arguments, bool), note)


class Refused(LockableError):
    """Redis has answered with an error."""
