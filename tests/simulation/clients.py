"""The processes that are not workers: callers, operators, and threads that use a limit themselves."""

from dataclasses import replace

from celery_lockable import operations
from celery_lockable.limits import jobs
from celery_lockable.limits.additions import add, describe_call
from celery_lockable.locks.rate import RateLimit
from celery_lockable.model.header import HEADER, CallPart, Header, LanePart
from celery_lockable.model.second_calls import Debounce, Replace
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.store.lease import millis
from celery_lockable.store.scheduler import Scheduler
from celery_lockable.store.semaphores import InLine, Kind, PermitRequest, Wanted
from tests.simulation.blocking import blocking
from tests.simulation.plan import LEASE
from tests.simulation.processes import Pause


def header_of(call):
    header = Header("late" if call.acks_late else "early", call.id, limits=call.limits, call=CallPart(call.id))
    header.lane = call.lane and LanePart(call.lane, call.lane_limit)
    header.replaces = call.replaces and Replace(call.replaces)
    header.debounce = call.burst and Debounce(call.burst, 0.2, 0.5)
    return header


async def make_call(process, call):
    header, world = header_of(call), process.world
    while call.shares_id:
        known = await Scheduler(process.store).burst_id(call.burst, header.task)
        name = world.new_token()
        header = replace(header, id=known or f"{call.id}-{name}", call=CallPart(name))
        world.calls[name] = world.calls[header.id] = call
        if await send(process, call, header, expects=known or "") != "wrong":
            return
    await send(process, call, header)


async def send(process, call, header, *, after=None, delay=0, expects=None):
    """As ``OutgoingCall`` does, which cannot run here because it blocks."""
    world, store, broker = process.world, process.store, process.world.broker
    headers = {"task": header.task, "id": header.id, "retries": header.retries, HEADER: header.encode()}
    exchange, properties = "" if call.is_route_certain else "unknown", {"priority": call.priority}
    message = StoredMessage(exchange, call.queue, "application/json", "utf-8", headers, properties, b"[[], {}, {}]")
    if (call.is_added_by_a_worker and not after) or (call.queue == "serial" and not call.lane):
        world.checks.accept(header)
        return message.publish(broker)
    new = describe_call(world.app, store.settings, header, message, None)
    new.publishes, new.accepted, new.after, new.delay = True, bool(after), after, millis(delay) if delay else None
    new.expires_in = call.expires_in and millis(call.expires_in)
    new.expects = expects
    answer = await add(store, header, new, message)
    if answer.status != "wrong":
        world.checks.accept(header)
    for job in answer.handed:
        if job.kind == "publish":
            jobs.with_ticket(message, header, replace(job, copies=0)).publish(broker)
            if job.confirm:
                await Scheduler(store).job_done(job)
    await record(process, answer)
    if answer.nudge:
        jobs.nudge(world.app, broker, new.group.broker, call.queue)
    return answer.status


async def record(process, answer):
    await jobs.record_all(process.world.app, process.store, [job for job in answer.handed if job.kind == "record"])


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
        await record(process, await Scheduler(process.store).change_lane(name, paused=paused))
    else:
        await Scheduler(process.store).pause_limit(name, paused=paused)


async def purge(process, lane):
    await blocking(process, operations.purge, process.world.app, lane)


async def use_limits(process, limits, seconds):
    """A thread in nested ``with`` blocks, one for each limit."""
    if not limits:
        return await Pause(seconds)
    limit, checks = limits[0], process.world.checks
    checks.thread_waits(process, limit)
    if limit.rate:
        await blocking(process, RateLimit(limit.name, limit.rate, burst=limit.limit).acquire)
        checks.thread_waits(process, None)
        return await use_limits(process, limits[1:], seconds)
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
