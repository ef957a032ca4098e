"""A serial queue's reader on a Redis broker, without a worker."""

from celery_lockable import runtime
from celery_lockable.serial.redis_transport import RedisReader, RedisTransport


def test_a_message_is_kept_invisible_while_the_reply_that_brings_it_lies_unread(site, redis_server, monkeypatch):
    site.app.tasks["plain"].apply_async(queue="ledger")
    transport = RedisTransport(site.app, runtime.store_for(site.app))
    redis, run = redis_server.redis, transport.server.run

    def run_and_hang(*arguments):
        reply = run(*arguments)
        redis.zadd("unacked_index", {reply[0]: 1})  # as if the visibility timeout had passed
        transport._keep_invisible()  # which its own thread calls
        return reply

    monkeypatch.setattr(transport.server, "run", run_and_hang)
    message = RedisReader(transport, "ledger", lambda: None).take()
    assert redis.zscore("unacked_index", message.delivery_tag) > 1 and transport.at_work == {message.delivery_tag}


def test_kombu_cannot_restore_a_dead_workers_message_once_a_successor_has_it(site, redis_server):
    site.app.tasks["plain"].apply_async(queue="ledger")
    dead, successor = (RedisTransport(site.app, runtime.store_for(site.app)) for _ in range(2))
    overdue = RedisReader(dead, "ledger", lambda: None).take()
    reader = RedisReader(successor, "ledger", lambda: None)
    message = reader.take()
    with site.app.connection_for_write() as connection:  # kombu lists the overdue tags first, and then does this
        connection.channel().qos.restore_by_tag(overdue.delivery_tag)
    assert message.headers["id"] == overdue.headers["id"] and message.delivery_info["redelivered"]
    message.ack()
    assert redis_server.redis.keys("unacked*") == [] and not redis_server.redis.exists("ledger")


def test_a_requeued_message_comes_again_and_only_its_latest_tag_is_kept_invisible(site):
    site.app.tasks["plain"].apply_async(queue="ledger")
    transport = RedisTransport(site.app, runtime.store_for(site.app))
    reader = RedisReader(transport, "ledger", lambda: None)
    first = reader.take()
    first.requeue()
    again = reader.take()
    assert again.headers["id"] == first.headers["id"] and transport.at_work == {again.delivery_tag}


def test_a_former_owners_late_request_does_not_make_a_finished_task_come_again(site, monkeypatch):
    site.app.tasks["plain"].apply_async(queue="ledger")
    former, successor = (RedisTransport(site.app, runtime.store_for(site.app)) for _ in range(2))
    late, reader = (RedisReader(transport, "ledger", lambda: None) for transport in (former, successor))
    run, running = former.server.run, []

    def run_after_the_queue_has_passed_on(*arguments):
        monkeypatch.undo()
        assert late.close()
        running.append(reader.take())
        return run(*arguments)

    monkeypatch.setattr(former.server, "run", run_after_the_queue_has_passed_on)
    stale = late.take()
    running[0].ack()
    assert reader.take() is None
    assert stale is None and not former.at_work
