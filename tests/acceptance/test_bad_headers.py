"""A worker fails a call whose header is malformed, and holds one that only a later release can guard."""

import json

import pytest

from celery_lockable import operations, runtime
from celery_lockable.model.header import HEADER, VERSION, MalformedHeader
from celery_lockable.model.stored_message import StoredMessage
from tests.support.matrix import each_broker
from tests.support.waiting import wait_for

LOCK = {"key": "k", "mode": "finished", "period": 60, "ticket": "abc"}
LANE = {"key": "k", "limit": 1}

FAULTS = {
    "lock.period": {"lock": LOCK | {"period": float("nan")}},
    "lock.key": {"lock": LOCK | {"key": None}},
    "lane.limit": {"lock": LOCK, "lane": LANE | {"limit": 0}},
    "call.id": {"lane": LANE, "call": {}},
    "call.ticket": {"lane": LANE, "call": {"id": "abc", "ticket": "a:b"}},
}


def send(site, task_id, fields, **options):
    header = json.dumps({"v": VERSION, "task": "job", "id": task_id, "retries": 0} | fields)
    return site.app.send_task("job", ("k", task_id), task_id=task_id, headers={HEADER: header}, **options)


@each_broker
def test_a_malformed_header_fails_its_call_and_touches_nothing_else(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    celery_setup.start_worker()
    lane = [celery_setup.tasks["laned"].delay("k", number, hold="end") for number in range(2)]
    celery_setup.history.started(0)
    calls = {field: send(celery_setup, field, fault) for field, fault in FAULTS.items()}
    calls["JSON text"] = celery_setup.app.send_task("job", headers={HEADER: "yes"}, queue="ledger")
    for field, result in calls.items():
        with pytest.raises(MalformedHeader, match=f"is malformed: .*{field}"):
            result.get(30)
    assert celery_setup.tasks["plain"].apply_async(("next",), queue="ledger").get(30) == "next"
    info = operations.lane(celery_setup.app, "k")
    assert (info.waiting, info.admitted, info.limit) == (1, 1, 1) and not list(operations.list_locks(celery_setup.app))
    celery_setup.history.release("end")
    assert [result.get(30) for result in lane] == [0, 1] and celery_setup.history.labels() == [0, "next", 1]


def test_a_call_with_optional_additions_is_still_guarded(celery_setup):
    added = {"lane": LANE | {"new": 1}, "trace": 7, "limits": [{"kind": "hint", "optional": True}]}
    result = send(celery_setup, "added", added)
    celery_setup.start_worker(pool="threads")
    assert result.get(30) == "added" and celery_setup.history.runs()[0].fence


def test_operators_see_a_later_releases_call_for_as_long_as_a_worker_holds_it(celery_setup):
    app, worker = celery_setup.app, celery_setup.start_worker()
    send(celery_setup, "later", {"limits": [{"kind": "quota"}]})
    (call,) = wait_for(lambda: operations.quarantined(app))
    assert (call.task_name, call.task_id) == ("job", "later") and call.host.endswith(f":{worker.pid}")
    (fault,) = [finding.message for finding in operations.check(app, timeout=0.1) if finding.level == "fault"]
    assert "job[later]" in fault and "a limit of the kind 'quota'" in fault
    worker.kill("SIGTERM")
    assert worker.wait() == 0 and not operations.quarantined(app)
    assert not celery_setup.history.runs() and celery_setup.redis.redis.llen("celery") == 1


def test_a_stored_call_whose_header_is_malformed_fails_and_its_lane_moves_on(celery_setup):
    first, bad, last = (celery_setup.tasks["laned"].delay("k", number) for number in range(3))
    redis, messages = celery_setup.redis.redis, f"{runtime.store_for(celery_setup.app).keys.scheduler}messages"
    stored = {call: StoredMessage.decode(data) for call, data in redis.hgetall(messages).items()}
    ((call, message),) = [pair for pair in stored.items() if pair[1].headers["id"] == bad.id]
    message.headers[HEADER] = message.headers[HEADER].replace('"limit":1', '"limit":0')
    redis.hset(messages, call, message.encode())
    celery_setup.start_worker(pool="threads")
    assert (first.get(30), last.get(15)) == (0, 2)
    with pytest.raises(MalformedHeader, match=r"lane\.limit"):
        bad.get(30)
    celery_setup.no_keys_left()
