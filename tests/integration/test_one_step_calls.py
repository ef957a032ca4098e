"""Where the broker is the lock's Redis, a call may be locked and published in one step. Nobody can tell."""

import json

import pytest
import redis
from celery import Task, signals
from kombu import Exchange, Queue

from celery_lockable import LockableTask, RedisUnavailable, TaskLocked, operations, runtime
from celery_lockable.store.connections import Link


def nothing(a=0): ...


@pytest.fixture
def define(site, request):
    """The task's first call is made here, as only a call that follows an accepted one takes the one step."""

    def define(**options):
        defaults = {"base": LockableTask, "lock_until": "finished", "ignore_result": True, "shared": False}
        task = site.app.task(name=request.node.name, **defaults | options)(nothing)
        task.apply_async(("first",), queue="elsewhere")
        return task

    return define


@pytest.fixture
def sent(redis_server):
    """The commands that clients sent, leaving out those that scripts ran."""

    def sent(call):
        with redis_server.redis.monitor() as monitor:
            call(), redis_server.redis.echo("end")
            seen = iter(monitor.next_command, None)
            commands = []
            while (entry := next(seen))["command"] != "ECHO end":
                commands += [entry["command"].split()[0]] if entry["client_type"] != "lua" else []
        return [command for command in commands if command in ("EVAL", "EVALSHA", "LPUSH")]

    return sent


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"priority": 5, "expires": 60, "compression": "gzip"},
        {"serializer": "msgpack", "headers": {"redelivered_by": "é"}, "trace": 1},
    ],
)
def test_the_message_is_the_one_that_kombu_would_send(site, define, sent, redis_server, options):
    site.configure(broker_transport_options={"global_keyprefix": "shop:", "sep": "/"})
    task = define()
    assert sent(lambda: task.apply_async((1,), task_id="id", **options)) == ["EVALSHA"]
    Task.apply_async(task, (1,), task_id="id", **options)
    (key,) = redis_server.redis.keys("shop:celery*")
    theirs, ours = map(json.loads, redis_server.redis.lrange(key, 0, -1))
    assert json.loads(ours["headers"].pop("lockable"))["lock"]["admitted"]
    for message in (ours, theirs):
        assert message["properties"].pop("delivery_tag") and ("expires" in options) == bool(
            message["headers"].pop("expires")
        )
        message["properties"] = {name: value for name, value in message["properties"].items() if value is not None}
    assert ours == theirs
    assert [lock.state for lock in operations.list_locks(site.app)] == ["queued", "queued"]


def test_a_rejected_call_sends_no_signal_no_event_and_no_message(site, define, redis_server):
    site.configure(task_send_sent_event=True)
    task, heard = define(), []

    def hear(**details):
        heard.append(details["signal"].name)

    for listened in ([signals.after_task_publish], [signals.before_task_publish, signals.after_task_publish]):
        for signal in listened:
            signal.connect(hear)
        first = task.delay(len(listened))
        redis_server.redis.config_resetstat()
        second = task.delay(len(listened))
        assert second.duplicate and second.id == first.id and heard == [signal.name for signal in listened]
        assert not {"cmdstat_lpush", "cmdstat_publish"} & redis_server.redis.info("commandstats").keys()
        heard.clear()


def test_another_base_class_never_sees_a_rejected_call(define):
    seen = []

    class Auditing(Task):
        def apply_async(self, args=None, *others, **options):
            seen.append(args)
            return super().apply_async(args, *others, **options)

    task = define(base=type("Both", (LockableTask, Auditing), {}))
    assert [task.delay(1).duplicate for _ in range(2)] == [False, True] and seen == [("first",), (1,)]


@pytest.mark.parametrize(
    "queue", [Queue("q", Exchange("topics", "topic"), "a.b"), Queue("q", expires=60)], ids=["topic", "expiring"]
)
def test_a_route_that_only_kombu_can_serve_is_still_locked(define, redis_server, queue):
    task = define()
    assert [task.apply_async((1,), queue=queue).duplicate for _ in range(2)] == [False, True]
    assert redis_server.redis.llen("q") == 1 and task.lock_ttl(1) > 3000


def test_a_call_whose_result_is_stored_is_published_by_the_script_that_lengthens_its_lock(define, sent, redis_server):
    task = define(ignore_result=False)
    assert sent(lambda: task.delay(1)) == ["EVALSHA", "EVALSHA"]
    assert task.delay(1).duplicate and task.lock_ttl(1) > 3000 and redis_server.redis.llen("celery") == 1


@pytest.mark.parametrize("ignore_result", [True, False])
def test_a_call_that_is_sent_again_after_a_lost_reply_is_published_once(
    define, redis_server, monkeypatch, ignore_result
):
    task, ask = define(ignore_result=ignore_result), Link.ask
    monkeypatch.setattr(Link, "ask", lambda *args, **kwargs: ask(*args, **kwargs) and ask(*args, **kwargs))
    assert not task.delay(1).duplicate and redis_server.redis.llen("celery") == 1


def test_a_publish_whose_reply_times_out_raises_and_is_not_made_again(define, redis_server, monkeypatch):
    task, ask = define(ignore_result=False), Link.ask

    def late(link, commands, *writes):
        replies = ask(link, commands, *writes)
        if b"celery" in commands[0]:
            raise redis.TimeoutError
        return replies

    task.apply_async(("so that Redis knows the script",), queue="elsewhere")
    monkeypatch.setattr(Link, "ask", late)
    with pytest.raises(RedisUnavailable):
        task.delay(1)
    assert redis_server.redis.llen("celery") == 1


def test_a_rejection_shows_no_exception_of_our_own_before_it(define):
    task = define(on_locked="raise")
    task.delay(1)
    with pytest.raises(TaskLocked) as raised:
        task.delay(1)
    assert raised.value.__context__ is None


@pytest.mark.parametrize("ignore_result", [True, False])
def test_a_call_that_fails_takes_no_lock(define, redis_server, ignore_result):
    task = define(ignore_result=ignore_result)
    redis_server.redis.set("celery", "not a list")
    with pytest.raises(Exception, match="WRONGTYPE"):
        task.delay(1)
    assert not task.is_locked(1)
    task.apply_async((2,), queue="elsewhere")
    redis_server.kill()
    with pytest.raises(RedisUnavailable):
        task.delay(3)


def test_another_database_of_the_same_server_is_not_the_broker(site, define, redis_server):
    site.configure(lockable_redis=redis_server.url.removesuffix("0") + "1")
    define().delay(1)
    assert redis_server.redis.llen("celery") == 1 and not runtime.store_for(site.app).server.client.exists("celery")


def test_a_lock_gets_its_full_length_after_redis_forgets_its_scripts(define, redis_server):
    task = define(ignore_result=False)
    for number in range(3):
        task.delay(number)
        assert task.lock_ttl(number) > 3000
        redis_server.redis.script_flush()


def test_a_call_that_follows_rejections_is_accepted_the_moment_that_the_lock_is_free(define, redis_server):
    task = define()
    first, *duplicates = (task.delay(1) for _ in range(4))
    assert {(result.duplicate, result.id) for result in duplicates} == {(True, first.id)}
    assert task.unlock(1) and not task.delay(1).duplicate and task.delay(1).duplicate
    assert not task.apply_async((1,), retries=1).duplicate and redis_server.redis.llen("celery") == 3
