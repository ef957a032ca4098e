"""A worker's lease lapses, and it speaks up while another worker settles its death. The call must be left once.

The test plays both workers, and tries each order of their commands.
"""

import itertools
import json

import pytest

from celery_lockable import operations, runtime
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.scheduled_calls import chores, keeping
from celery_lockable.scheduled_calls.started import TakenMessage, after_report
from celery_lockable.scheduler import Report, Scheduler, Step, failed_calls
from celery_lockable.store.commands import BlockingCall, Conversation
from tests.support.failing_tasks import add_failing_tasks


def start_and_lapse(store, redis):
    """Start the one waiting call, and end its lease. Return that start, and the chore of settling its death."""
    (group,) = map(json.loads, redis.hvals(f"{store.keys.scheduler}groups"))
    worker = {"broker": group["broker"], "brokers": [group["broker"]], "queues": [group["queue"]]}
    (start,) = store.run(Scheduler(store).step(Step("slow", 1, **worker, slots=1, free=1))).handed
    redis.zadd(timers := f"{store.keys.scheduler}timers", {f"R{start.token}": 0})
    assert not store.run(Scheduler(store).step(Step("other", 1, **worker, may_record=1))).handed
    redis.zadd(timers, {f"J{start.id}": 0})  # the lease ran out long ago, so the chore has waited for a report
    (chore,) = store.run(Scheduler(store).step(Step("other", 2, **worker, may_record=1))).handed
    return start, chore


async def speak_up(app, store, start, how):
    """Do as the slow worker does, if its call has failed ("done") or has never begun ("back")."""
    stored = StoredMessage.decode(start.message)
    if how == "done":
        await keeping.settle(app, store, stored, ValueError(), start=start)
    status = (await Scheduler(store).end(Report(start.token, start.ticket, how))).status
    parts = {name: getattr(stored, name) for name in ("body", "content_type", "content_encoding", "headers")}
    message = TakenMessage(None, **parts, delivery_info={"routing_key": stored.routing_key})
    await after_report(app, store, start, message, stored.header(), how, status)


def send_one_command(store, work):
    while isinstance(work.awaited, BlockingCall):
        work.answer(store.send(work.awaited))
    if work.awaited:
        work.answer(store.send(work.awaited))


@pytest.mark.parametrize("how", ["done", "back"])
@pytest.mark.parametrize("task", ["hook", "hook_late", "entry", "entry_late"])
def test_a_slow_workers_call_is_left_to_run_once_whoever_speaks_first(site, redis_server, task, how):
    add_failing_tasks(site.app, site.directory)
    app, store, redis = site.app, runtime.store_for(site.app), redis_server.redis
    for turns in itertools.combinations(range(5), 2):  # the slow worker's, among the other's
        redis.flushdb()
        result, behind = app.tasks[task].delay("lane"), app.tasks["laned"].delay("lane")
        start, chore = start_and_lapse(store, redis)
        slow, other = Conversation(speak_up(app, store, start, how)), Conversation(chores.record(app, store, chore))
        for turn in range(5):
            send_one_command(store, slow if turn in turns else other)
        for work in (slow, other):
            work.finish(store.send)
        operations.replay(app, result)
        operations.resume(app, lane="lane")
        calls = [json.loads(call) for call in redis.hvals(f"{store.keys.scheduler}calls")]
        assert sorted(call["task_id"] for call in calls) == sorted([result.id, behind.id]), turns
        assert operations.lane(app, "lane").task_id == result.id, turns


@pytest.mark.parametrize("trouble", ["its reply is lost", "its watch lapses"])
def test_a_call_outside_the_scheduler_is_not_kept_again_after_its_replay(site, redis_server, trouble):
    add_failing_tasks(site.app, site.directory)
    app, store, redis = site.app, runtime.store_for(site.app), redis_server.redis
    result, _ = app.tasks["hook"].delay("lane"), app.tasks["laned"].delay("lane")
    start, chore = start_and_lapse(store, redis)
    store.run(chores.record(app, store, chore))  # only to get a kept call and its message
    call = store.run(failed_calls.find(store, result.id))
    (message,) = failed_calls.messages_of(store, [call])
    assert operations.discard(app, result) == 1

    store.run(failed_calls.watch(store, "run", call, message, 60, may_be_replayed=False))
    fail = failed_calls.fail(store, call, message, keep_for=60, next_run=None, start=None, watch="run")
    if trouble == "its reply is lost":
        store.run(fail)
    else:
        redis.zadd(f"{store.keys.scheduler}timers", {"Krun": 0})
        store.run(Scheduler(store).step(Step("other", 3, broker=start.broker, brokers=[start.broker], queues=[])))
    assert operations.replay(app, result) == 1
    assert store.run(fail).status == "late"
    assert operations.failed(app) == []
