"""A serial queue's reader on a Redis broker, without a worker."""

from celery_lockable import runtime
from celery_lockable.worker.serial.redis_transport import RedisReader, RedisTransport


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
