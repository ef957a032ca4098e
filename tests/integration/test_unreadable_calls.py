"""Operators can look at and purge a lane in which another release parked a call that this one cannot read."""

import json

import pytest

from celery_lockable import operations as ops
from celery_lockable import runtime
from celery_lockable.model.header import HEADER, VERSION, MalformedHeader
from celery_lockable.model.stored_message import StoredMessage


def message(call, **changes):
    header = {"v": VERSION, "task": "laned", "id": call, "retries": 0, "lane": {"key": "a", "limit": 1}}
    headers = {"task": "laned", "id": call, HEADER: json.dumps(header | changes)}
    return StoredMessage("", "celery", "application/json", "utf-8", headers, {}, b'[["a"], {}, {}]').encode()


@pytest.mark.parametrize(
    "stored",
    [lambda call: message(call, lock={"key": None}), lambda call: message(call, v=VERSION + 1), lambda call: b"1"],
    ids=["malformed", "newer", "overwritten"],
)
def test_an_unreadable_call_stops_neither_status_nor_a_purge(site, redis_server, stored):
    first, second, sound = (site.app.tasks["laned"].delay("a") for _ in range(3))
    base, redis = runtime.store_for(site.app).keys.scheduler, redis_server.redis
    for result in (first, second):
        assert not redis.hset(f"{base}messages", redis.hget(f"{base}ids", result.id), stored(result.id))
    assert [(lane.task_id, lane.waiting) for lane in ops.lanes(site.app).longest] == [(first.id, 2)]
    assert ops.purge(site.app, "a") == 2
    assert (second.state, sound.state) == ("REVOKED", "REVOKED")
    assert ops.lanes(site.app).unfinished_purges == {}


def test_a_caller_that_passes_a_malformed_header_is_refused(site, redis_server):
    with pytest.raises(MalformedHeader, match="must be JSON text"):
        site.app.tasks["laned"].apply_async(("a",), headers={HEADER: "yes"})
    assert redis_server.redis.keys() == []
