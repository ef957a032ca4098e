"""A worker whose calls have a real task lock. It takes each through the steps of ``worker/lifecycle.py``."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from celery import states
from celery.app.task import Context
from celery.exceptions import Reject, Retry, WorkerLostError

from celery_lockable import scheduled_calls
from celery_lockable.compat.requests import note_error
from celery_lockable.errors import LockableError
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import run_body_or_hook, run_granted
from celery_lockable.model.header import HEADER, CallPart
from celery_lockable.model.verdicts import Cause, Drop, Ending, Granted, Room, Wait
from celery_lockable.scheduled_calls import keeping
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.task_locks import task_lock
from celery_lockable.worker.limit_set import LimitSet
from tests.simulation.blocking import blocking, wait_for
from tests.simulation.plan import LEASE
from tests.simulation.processes import Pause
from tests.simulation.worker import Worker

_ENDINGS = {Cause.STALE: Ending.DIED, Cause.STORED: Ending.STORED}


class ChildKilled(BaseException):
    """No ``except Exception`` sees it, so nothing that follows the body runs."""


class Declined(Exception):
    """The body has failed."""


class LockWorker(Worker):
    def receive(self, message):
        is_ours = HEADER in message.headers and message in self.world.broker.held[self]
        if is_ours and not ((call := self._received(message).header.call) and call.ticket):
            self._admit(self._received(message))
        else:
            super().receive(message)

    def _deliver(self, message, started, clock_ahead):
        facts = {"start": started.call, "stored_header": started.header, "clock_ahead": clock_ahead}
        self._admit(replace(self._received(message), header=started.header, **facts), started)

    def _admit(self, received, started=None):
        watched = None if started else keeping.for_message(self.world.app, received.message, received.header, "a")
        locks = task_lock.for_message(received, is_reconnecting=bool)
        limits = LimitSet(filter(None, [started, watched, *locks, *scheduled_calls.for_message(received)]))

        async def admit():
            if isinstance(verdict := await limits.receive(), Drop):
                await self._drop(received, limits, verdict)
            else:
                self._in_a_slot(partial(self._start, received, limits))

        self.run(admit())

    async def _drop(self, received, limits, drop):
        self.world.note(f"{self.name} drops {received.header.id}, as {drop.reason}")
        if drop.why is Cause.REFUSED:
            await BlockingCall(Service.BACKEND, drop.record)
        received.message.ack()
        self._release(limits, _ENDINGS.get(drop.why, Ending.DONE))

    def _release(self, limits, ending):
        limits.suspend_renewal()
        for work in limits.release(ending):
            self.run(work)

    async def _start(self, received, limits):
        world, asked_at = self.world, self.world.clock.now
        verdict = await limits.reserve(Start(received.header.id, world.plan.acks_late))
        if isinstance(verdict, Granted) and world.clock.now < asked_at + LEASE:
            return self._release(limits, await blocking(self, self._trace, received, limits))
        for work in limits.undo():
            await work
        verdict = Wait(0, "a pool slot") if isinstance(verdict, Granted) else verdict
        if isinstance(verdict, Wait) and (verdict.room or received.start):
            verdict = await limits.store_call(verdict, verdict.room or Room(verdict.seconds))
        if isinstance(verdict, Drop):
            return await self._drop(received, limits, verdict)
        return self.later(verdict.seconds, partial(self._in_a_slot, partial(self._start, received, limits)))

    def _trace(self, received, limits):
        """What Celery does around a body. It blocks, as a pool's thread does."""
        world, header, message = self.world, received.header, received.message
        charge, grant, leases = world.calls[header.id], limits.commit(header.id), set(self._leases)
        request = Context(id=header.id, ignore_result=world.plan.ignores_results, errbacks=["send it again"])
        task = SimpleNamespace(app=world.app, backend=world.backend, request=request)
        tokens = {token for kind, _, _, token in grant.leases if kind == "task lock"}
        lease = next((it for it in leases if it.token in tokens), None)
        run = None if grant.shared else world.checks.begin_body(self, charge, lambda: lease and lease.valid)
        mishap = charge.mishaps.pop(0) if run and charge.mishaps else None
        if not world.plan.acks_late:
            message.ack()
        try:
            result = run_granted(grant, run_body_or_hook, task, partial(self._body, header, run, mishap), is_body=True)
            world.checks.on_return(charge, run, result)
            if mishap == "die after the body":
                raise ChildKilled
            vars(message)["lockable_succeeded"] = True
            self._store(charge, states.SUCCESS, result)
        except Retry:
            self._store(charge, states.RETRY, None)
        except Reject:
            message.requeue()
            return Ending.AGAIN
        except ChildKilled:
            vars(message).pop("lockable_on_kill")()
            self._fail(charge, message, WorkerLostError("the child was killed"))
        except (Declined, LockableError) as error:
            self._fail(charge, message, error)
        message.ack()
        return Ending.DONE

    def _body(self, header, run, mishap):
        world = self.world
        wait_for(Pause(world.calls[header.id].seconds))
        if mishap == "retry":
            token = world.new_token()
            lock, call = replace(header.lock, ticket=token), header.lane and CallPart(token)
            world.send(self, replace(header, retries=header.retries + 1, lock=lock, call=call), header)
        errors = {"retry": Retry, "fail": Declined, "die": ChildKilled, "again": Declined}
        if world.plan.acks_late:
            errors["again"] = partial(Reject, requeue=True)
        world.checks.end_body(run, has_succeeded=mishap not in errors)
        self._take_a_moment()
        if mishap in errors:
            raise errors[mishap]()
        return header.id + " " * (9000 if world.plan.has_large_results else 0)

    def _take_a_moment(self):
        """These are the worst moments for a kill or a freeze."""
        if self.world.strikes("kill", 0.08):
            self.world.kill_and_replace(self)
        elif self.world.strikes("freeze", 0.08):
            self.freeze(LEASE + 1)
        wait_for(Pause(self.world.latency()))

    def _store(self, charge, state, result):
        self._take_a_moment()
        if not self.world.plan.ignores_results:
            self.world.backend.store(charge.id, state, result)
        self.world.checks.on_result(charge, state)
        self._take_a_moment()

    def _fail(self, charge, message, error):
        note_error(message, error)
        self._store(charge, states.FAILURE, error)
