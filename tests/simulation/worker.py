"""A worker. Its Taker, Turns, Starter, SchedulerChores and limits are real. Celery and the tasks are made up."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from celery import states

from celery_lockable.compat.requests import note_error
from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.protocol import Received, Start
from celery_lockable.limits.running import Grant
from celery_lockable.locks.rates import need_of_rate
from celery_lockable.model.header import HEADER, NUDGE, CallPart, Header
from celery_lockable.model.verdicts import Drop, Ending, Room, Wait
from celery_lockable.rate_limit import correct_cost
from celery_lockable.scheduled_calls.arriving import Arriving
from celery_lockable.scheduled_calls.in_place import InPlace
from celery_lockable.scheduler import Scheduler
from celery_lockable.store.commands import Conversation
from celery_lockable.worker.taker import Taker
from tests.simulation import clients
from tests.simulation.blocking import blocking
from tests.simulation.processes import Pause, Process


def _without_redis(work):
    """As when a worker that has lost its broker stops waiting for Redis too."""
    with suppress(RedisUnavailable):
        Conversation(work).finish(lambda _: RedisUnavailable("the worker no longer waits"))


class Loop:
    """It stands in for the worker's ``Loop`` and its ``Conversations``."""

    round_trip, is_redis_silent = 0.001, False

    def __init__(self, worker):
        self._worker, self.listen = worker, worker.listen

    def later(self, seconds, action):
        self._worker.later(seconds, partial(self._worker.on_the_loop, action))

    def post(self, action):
        self.later(0, action)

    def run(self, work, then, *, retry_in_outage):
        return self._worker.run(work, partial(self._worker.on_the_loop, then))


class Worker(Process):
    """It also stands in for the ``Consumer``, the ``Pool``, the ``Prefetch`` and the ``SlowRedisMonitor``."""

    broker_type, has_room, is_held_up = "redis", True, False

    def __init__(self, world, name, queues, size):
        super().__init__(world, name)
        self.queues, self.size, self.is_open = queues, size, True
        self.is_serial = queues == ["serial"]
        self.is_solo = size == 1 and not self.is_serial and "solo pool" in world.plan.features
        self._for_the_loop = deque()
        self.queue_names = [] if self.is_serial else queues
        self._prefetch, self._outside_the_prefetch = 1 if self.is_serial else size * world.random.choice([1, 4]), set()
        #: The pool: how many slots are in use, what waits for one, and each plain request with who awaits its end.
        self.busy, self._backlog, self.requests = 0, deque(), {}
        self._bodies, self._is_leaving, self._has_shut_down = {}, False, False
        loop = Loop(self)
        shared = SimpleNamespace(
            app=world.app,
            store=self.store,
            settings=self.store.settings,
            broker="broker",
            queue_names=queues,
            consumer=self,
            pool=self,
            prefetch=self,
            slow_redis=self,
            publisher=SimpleNamespace(producer=lambda: world.broker),
            loop=loop,
            conversations=loop,
        )
        self.taker = Taker(
            shared,
            deliver=self._deliver,
            add_again=self._add,
            stop_replaced=self._stop_replaced,
            may_start=lambda: True,
        )
        self.taker._expects_calls = True  # the simulation gives its options to calls, and not to classes
        self.channel = None
        self.post(self.taker.start)
        self.later(0.5, self._tick)

    def _tick(self):
        self.later(0.5, self._tick)
        if "network" in self.world.plan.faults and "plain tasks" in self.world.plan.features:
            self.is_held_up = not self.is_held_up  # a draw here would give every seed another meaning
        if self.is_held_up:
            self.on_the_loop(self.taker.on_held_up)
        self.on_the_loop(self.taker.tick)
        if self._is_leaving and not (self.busy or self.unfinished or self.taker.has_reports):
            self._is_leaving = False
            self.run(self.taker.leave(is_final=True), lambda _: self.kill())

    def on_the_loop(self, action, *arguments):
        """A solo pool runs its task on the loop, which does nothing else meanwhile."""
        self._for_the_loop.append(partial(action, *arguments))
        while self._for_the_loop and not self.is_blocked:
            self._for_the_loop.popleft()()

    @property
    def is_blocked(self):
        return self.is_solo and self.busy > 0

    def listen(self, channel, hear):
        self.channel, self.world.listeners[channel] = channel, (self, hear)
        self.world.redis.listen(channel, is_listening=True)

    def kill(self):
        super().kill()
        self.world.redis.listen(self.channel or "", is_listening=False)
        self.world.broker.take_back_from(self)

    def shut_down(self):
        self.world.fault(f"{self.name} shuts down")
        self.is_open, self._is_leaving, self._has_shut_down = False, True, True
        self.taker.close()
        self.run(self.taker.leave(is_final=False))

    def reconnect(self):
        def reopen():
            self.is_open = not self._has_shut_down
            self.world.broker.deliver()

        self.world.fault(f"{self.name} loses its connection to the broker", 0.5)
        self.is_open = False
        self.taker.close()
        self.run(self.taker.leave(is_final=False))
        self.world.broker.take_back_from(self)
        self.later(0.5, reopen)

    # As the consumer and its prefetch

    def takes_a_message_from(self, queue):
        has_room = len(self.world.broker.held[self]) < self._prefetch + len(self._outside_the_prefetch)
        return self.is_alive and self.is_open and queue in self.queues and has_room

    def consumes(self, queue):
        return queue in self.queue_names

    def queue_of(self, message):
        return message.delivery_info["routing_key"]

    def count_as_reserved(self):
        return lambda: None

    def wait_for_rate_limit(self, task):
        return 0, 0

    def raise_for(self, message):
        self._outside_the_prefetch.add(message)
        self.world.broker.deliver()
        return True

    def lower_for(self, message):
        self._outside_the_prefetch.discard(message)

    def receive(self, message):
        if not self.is_open or message not in self.world.broker.held[self]:
            return
        if NUDGE in message.headers:
            message.ack()
            self.taker.on_nudge(message.headers[NUDGE])
        elif HEADER not in message.headers:
            self.taker.give_to_pool(message, message)  # Celery would make a request of it
        elif self.is_serial:
            self.run(self._run_in_place(self._received(message)))
        elif (call := self._received(message).header.call).ticket:
            self.taker.receive(message, call)
        else:
            self._add(message)

    def _received(self, message):
        world, fields = self.world, message.headers
        header = Header.decode(fields[HEADER], fields["task"], fields["id"])
        facts = (world.new_token(), None, message.delivery_info.get("redelivered", False), False, lambda: world.broker)
        return Received(world.app, self.store, header, message, fields, *facts, self.queue_of(message), self.is_serial)

    def _add(self, message):
        async def add(arriving):
            await arriving.on_receive()
            message.ack()
            await arriving.release(Ending.STORED)

        self.run(add(Arriving(self._received(message))))

    # As the pool

    def without_blocking(self, action, *arguments):
        action(*arguments)

    def to_pool(self, request):
        async def plain_task():
            request.ack()
            await Pause(0.15)
            for on_finish in self.requests.pop(request):
                on_finish(request)

        self.requests.setdefault(request, [])
        self._in_a_slot(plain_task)

    def _in_a_slot(self, work=None):
        def on_end(_):
            self.busy -= 1
            self.on_the_loop(self._in_a_slot)

        self._backlog.extend([work] if work else [])
        if self._backlog and self.busy < self.size:
            self.busy += 1
            self.run(self._backlog.popleft()(), on_end)

    def _deliver(self, message, started, clock_ahead):
        async def deliver():
            if isinstance(verdict := await started.reserve(Start("", False)), Wait) or not self.is_open:
                await started.release(Ending.AGAIN)
            elif room := self._busy_lock(started.header):
                storing = started.store_call(verdict if isinstance(verdict, Wait) else Wait(0, "a task lock"), room)
                await storing if self.world.random.random() < 0.8 else _without_redis(storing)
                await started.release(Ending.AGAIN)
            else:
                await started.release(await self._run_body(started, started.header, message))
            message.ack()

        self._in_a_slot(deliver)

    def _busy_lock(self, header):
        """As if a task lock kept the body from beginning. The news of its release may be lost."""
        mishaps, random = self.world.calls[header.id].mishaps, self.world.random
        mishap = mishaps.pop(0) if mishaps[:1] in (["busy"], ["await"]) else None
        if mishap == "await" and random.random() < 0.8:
            wake = Scheduler(self.store).wake("a lock", everyone=random.random() < 0.5)
            self.later(0.1, partial(self.run, wake))
        return mishap and Room(random.choice([0.05, 0.5]), "lock", "a lock" if mishap == "await" else None)

    async def _run_in_place(self, received):
        if not (received.header.lane or received.header.call.ticket):
            received.header.call = None
        limit = InPlace(received)
        verdict = await limit.on_receive()
        while not isinstance(verdict, Drop) and isinstance(verdict := await limit.reserve(Start("", False)), Wait):
            await Pause(max(verdict.seconds, 0.15))  # less often than it asks, as each try costs time
        if isinstance(verdict, Drop):
            received.message.ack()
            return await limit.release(Ending.STORED)
        self.busy += 1
        ending = await self._run_body(limit, received.header, received.message)
        await limit.release(ending)
        self.busy -= 1
        received.message.reject(requeue=ending is not Ending.DONE and not received.header.call)

    async def _run_body(self, limit, header, message):
        world, call, leases = self.world, self.world.calls[header.id], []
        grant = Grant(header.id)
        grant.add = lambda lease, _: leases.append(lease)  # a real grant keeps only copies, which are not renewed
        limit.commit(grant)
        if not (call.acks_late or self.is_serial):
            message.ack()
        token = leases[0].token[1:]
        holder = world.checks.begin_body(self, header, token, lambda: all(it.valid for it in leases), leases[0].renewed)
        items = json.loads(message.body)[0][0]
        if call.batch:
            world.checks.batches.on_body(header.id, items)
        work = self._bodies[token] = Pause(call.seconds)
        await work
        is_told_to_stop = not self._bodies.pop(token, None)
        for rate in grant.rates if call.reports is not None else ():
            need = need_of_rate(rate.name, rate.rate, rate.limit)
            await blocking(self, correct_cost, self.store, need, rate.units * (call.reports - 1), grant.started_at)
        mishap = call.mishaps.pop(0) if call.mishaps else None
        if is_told_to_stop and await Scheduler(self.store).is_replaced(token, stops=True):
            outcome = "stopped"
        elif mishap in ("retry", "back off"):
            outcome = "retried"
            await self._retry(call, header, token, items, backs_off=mishap == "back off")
        else:
            outcome = {"again": "requeued", "die": "crashed", "fail": "failed"}.get(mishap, "succeeded")
        world.checks.end_body(holder, header, token, outcome)
        if outcome == "succeeded":
            world.backend.store(header.id, states.SUCCESS)
        elif outcome == "failed":
            note_error(message, error := ValueError("the body has failed"))
            world.backend.store(header.id, states.FAILURE, error)
            world.on_failure(call)
            if world.strikes("kill", 0.15):  # before it can keep the call, or pause its lane
                world.kill_and_replace(self)
                await Pause(0)
        return {"requeued": Ending.AGAIN, "crashed": Ending.DIED}.get(outcome, Ending.DONE)

    async def _retry(self, call, header, token, items, *, backs_off):
        world, delay = self.world, self.world.random.choice([0, 0.05, 0.5])
        rates = [limit for limit in header.limits if limit.rate]
        for rate in rates if backs_off else ():
            await Scheduler(self.store).back_off(rate.name, 0.4)
        if backs_off and call.lane and not rates:
            await Scheduler(self.store).back_off_lane(call.lane, 0.4)
        retry = replace(header, retries=header.retries + 1, back_offs=int(backs_off), replaces=None, debounce=None)
        retry.call = CallPart(f"{header.id}-{world.new_token()}")
        world.checks.expect_retry(header, retry, delay)
        await clients.send(self, call, retry, items, after=token, delay=delay)

    def _stop_replaced(self, tokens):
        for token in sorted(tokens & self._bodies.keys()):
            self._bodies.pop(token).end()
