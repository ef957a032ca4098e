"""The processes that are not workers: callers, operators, and threads that use a limit themselves."""

from contextlib import suppress
from dataclasses import replace
from json import dumps

from celery_lockable import operations
from celery_lockable.errors import LaneFull, LockableError, LockLost
from celery_lockable.limits.sending import Sending
from celery_lockable.locks.semaphores import InLine, Kind, PermitRequest, Wanted
from celery_lockable.model.header import HEADER, CallPart, Header, LanePart
from celery_lockable.model.second_calls import Debounce, Replace
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.rate_limit import RateLimit
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduled_calls.scheduled_sending import OutgoingToShare, WrongId
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.additions import add, describe_call, most_waiting
from celery_lockable.store.lease import millis
from tests.simulation.blocking import blocking, wait_for
from tests.simulation.plan import LEASE
from tests.simulation.processes import Pause


def header_of(call):
    header = Header(call.task, call.id, limits=call.limits, call=CallPart(call.id), head_start=call.head_start)
    header.lane = call.lane and LanePart(call.lane, call.lane_limit)
    header.replaces = call.replaces and Replace(call.replaces)
    header.debounce = call.burst and Debounce(call.burst, 0.2, 0.5)
    header.items_at = 0 if call.batch else None
    return header


def headers_for(header):
    return {"task": header.task, "id": header.id, "retries": header.retries, HEADER: header.encode()}


async def make_call(process, call):
    with suppress(LaneFull):
        if call.batch or call.shares_id:
            await blocking(process, _share, process, call)
        else:
            await send(process, call, header_of(call), [])


def _share(process, call):
    """As ``Call._share`` does, with Celery's part made up."""
    world, header = process.world, header_of(call)
    if call.shares_id:  # its burst's task id may come to stand for another caller's call
        header.call = CallPart(world.new_token())
        world.calls[header.call.id] = call
    sending = Sending(world.app, process.store, header, {})
    outgoing = OutgoingToShare(sending, call.batch or header.debounce)
    options = {"exchange": _exchange_of(call), "routing_key": call.queue, "priority": call.priority}
    options |= {"serializer": "json", "expiration": call.expires_in}
    for tries in range(100):
        header = outgoing.next_try(is_last=tries >= 2)
        with suppress(WrongId):
            outgoing.intercept(world.broker).publish([[call.items], {}, {}], headers=headers_for(header), **options)
            break
    world.checks.accept(replace(header, id=outgoing.task_id))
    if call.batch:
        world.checks.batches.on_answer(call, outgoing.task_id)


def _exchange_of(call):
    return "" if call.is_route_certain else "unknown"


async def send(process, call, header, items, *, after=None, delay=0):
    """As ``OutgoingCall`` does."""
    world, store, broker = process.world, process.store, process.world.broker
    route, body = (_exchange_of(call), call.queue), dumps([[items], {}, {}]).encode()
    message = StoredMessage(*route, "application/json", "utf-8", headers_for(header), {"priority": call.priority}, body)
    if (call.is_added_by_a_worker and not after) or (call.queue == "serial" and not call.lane):
        world.checks.accept(header)
        return message.publish(broker)
    new = describe_call(world.app, store.settings, header, message, None)
    new.publishes, new.accepted, new.after, new.delay = True, bool(after), after, millis(delay) if delay else None
    new.expires_in = call.expires_in and millis(call.expires_in)
    if not after:
        new.most_parked = most_waiting(world.app, store.settings, header)
    answer = await add(store, header, new, message)
    world.checks.accept(header)
    for chore in answer.handed:
        if chore.kind == "publish":
            chores.with_ticket(message, header, replace(chore, copies=0)).publish(broker)
            if chore.confirm:
                await Scheduler(store).chore_done(chore)
    await record(process, answer)
    if answer.nudge:
        chores.nudge(world.app, broker, new.group.broker, call.queue)


async def record(process, answer):
    await chores.record_all(
        process.world.app, process.store, [chore for chore in answer.handed if chore.kind == "record"]
    )


async def cancel(process, task_id):
    answer = await Scheduler(process.store).cancel(task_id, process.name)
    await record(process, answer)


async def pause(process, name, seconds):
    await _set_paused(process, name, paused=True)
    await Pause(seconds)
    await resume(process, name)


async def resume(process, name):
    await _set_paused(process, name, paused=False)


async def _set_paused(process, name, *, paused):
    if name in process.world.plan.lanes:
        await _operate(process, operations.pause if paused else operations.resume, lane=name)
    else:
        await Scheduler(process.store).pause_limit(name, paused=paused)


async def _operate(process, operation, *arguments, **options):
    """Run one of the real operations, and return whether it finished. It stops if it loses its ``ResultsLock``."""
    try:
        await blocking(process, operation, process.world.app, *arguments, **options)
    except LockableError as error:
        if not isinstance(error.__cause__, LockLost):
            raise error.__cause__ or error from None
        return False
    return True


async def purge(process, lane, by_pattern):
    parked = process.world.checks.watch_parked(lane)
    await _operate(process, operations.purge, **{"lane": f"{lane}*"} if by_pattern else {"key": lane})
    process.world.checks.after_purge(parked)


async def replay(process):
    await _operate(process, operations.replay, task="*")


async def discard(process, task_id):
    await _operate(process, operations.discard, task_id)


async def set_limit(process, name, values, burst):
    """Give a limit each value for a while, and then reset it."""
    for value, seconds in values:
        await _operate(process, operations.set_limit, *name.split(":"), value, burst=burst)
        await Pause(seconds)
    await reset_limit(process, name)


async def reset_limit(process, name):
    await _operate(process, operations.reset_limit, *name.split(":"))


class OperatorsLock:
    """It stands in for ``ResultsLock``, whose own way to wait needs real threads."""

    def __init__(self, store):
        self._process = store.renewer
        self._request = PermitRequest(store, Wanted(Kind("lock"), "results", 1), self._process.name, LEASE)

    def __enter__(self):
        wait_for(_take_permit(self._process, self._request))
        self._process.keep(self._request.lease)
        return self

    def __exit__(self, *_):
        self._process.drop(self._request.lease)
        self._process.store.run(self._request.give_up())

    def check(self):
        if not self._request.lease.valid:
            raise LockLost("the operator was held up")


async def use_limits(process, limits, seconds):
    """A thread in nested ``with`` blocks, one for each limit."""
    if not limits:
        return await Pause(seconds)
    limit, checks = limits[0], process.world.checks
    checks.thread_waits(process, limit)
    if limit.rate:
        rate = RateLimit(limit.name, limit.rate, burst=limit.limit, cost=limit.cost)
        await blocking(process, rate.acquire)
        checks.thread_waits(process, None)
        await use_limits(process, limits[1:], seconds)
        if (times := process.world.plan.reported_cost()) is not None:
            await blocking(process, rate.report_cost, limit.units * times)
        return None
    request = PermitRequest(process.store, Wanted(Kind(limit.kind), limit.name, limit.limit), process.name, LEASE)
    await _take_permit(process, request)
    checks.thread_waits(process, None)
    process.keep(request.lease)
    holder = checks.hold(process, process.name, [limit], lambda: request.lease.valid, request.lease.renewed)
    await use_limits(process, limits[1:], seconds)
    checks.release(holder)
    process.drop(request.lease)
    await request.give_up()


async def _take_permit(process, request):
    world, turn, news = process.world, None, []

    def hear(_):
        news.append(True)
        wait.end()

    world.listeners[request.keys.wake], wait = (process, hear), Pause(0)
    while True:
        request.lease.renewed = world.clock.now
        news.clear()
        answer = await request.take_or_wait(LEASE, turn)
        if not isinstance(answer, InLine):
            return
        turn, wait = answer.turn, Pause(0 if news else min(LEASE / 3, answer.next_lapse))
        await wait
