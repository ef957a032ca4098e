"""What a worker plans for a message, from the message alone."""

from types import SimpleNamespace

import pytest
from celery import Celery

from celery_lockable import ConfigurationError, LockableTask
from celery_lockable.model.header import HEADER, CallPart, Header, LanePart, LockPart
from celery_lockable.settings import Settings
from celery_lockable.worker import admission
from celery_lockable.worker.admission import CannotGuard, Fail, Guard

LOCK, LANE = LockPart("key", "finished", 60, "ticket", admitted=True), LanePart("lane", 1)
SENT = Header("job", "id", 0, LOCK, LANE, call=CallPart("call", "123"))


def plan_for(header=None, properties=None, *, known=True, task_options=None, redelivered=False, **fields):
    app = Celery(set_as_current=False)

    @app.task(name="job" if known else "other", base=LockableTask, shared=False, **task_options or {})
    def job(account): ...

    headers = {"task": "job", "id": "id", HEADER: header, **fields}
    info = {"redelivered": redelivered}
    message = SimpleNamespace(headers=headers, properties=properties or {}, delivery_info=info, payload=((7,), {}, {}))
    return admission.plan_for(app, Settings(), message)


def test_a_senders_header_is_obeyed_without_the_tasks_code():
    assert plan_for(SENT.encode(), known=False) == Guard(SENT, None, first_delivery=False)


@pytest.mark.parametrize("facts", [{"retries": 1}, {"x-death": [{"reason": "rejected"}]}])
def test_a_new_attempt_with_the_old_header_is_accepted_under_new_names_and_joins_its_lane_again(facts):
    header = plan_for(SENT.encode(), **facts).header
    assert header.lock.admitted and header.lock.ticket != LOCK.ticket
    assert header.lane == LANE and header.call.ticket is None and header.call.id != SENT.call.id


def test_a_plain_message_gets_its_classs_limits_under_a_name_that_its_copies_share():
    found = plan_for(task_options={"lock_until": "started", "concurrency_key": "account:{account}"}, retries=2)
    assert (found.attempt, found.header.lock.ticket, found.header.lock.admitted) == ("id.2.0", "id.2.0", False)
    assert found.header.lane == LanePart("account:7", 1)


@pytest.mark.parametrize(
    ("facts", "first"), [({}, True), ({"redelivered": True}, False), ({"eta": "2030-01-01"}, False)]
)
def test_a_plain_message_counts_as_a_new_call_unless_it_may_be_a_copy(facts, first):
    found = plan_for(properties={"lock": "10"}, **facts)
    assert (found.header.lock.period, found.first_delivery) == (10, first)


def test_another_calls_header_is_not_this_ones():
    assert plan_for(Header("job", "other", 0, LOCK).encode()).header.lock is None


def test_an_unknown_task_is_left_to_celery():
    assert plan_for(properties={"lock": 10}, known=False) is None


@pytest.mark.parametrize("message", [{"properties": {"lock": "soon"}}, {"header": "not JSON"}])
def test_what_no_worker_could_guard_fails(message):
    found = plan_for(**message)
    assert isinstance(found, Fail) and isinstance(found.error, ConfigurationError)


def test_what_a_later_release_wrote_is_held():
    found = plan_for('{"v":99,"task":"job","id":"id"}')
    assert isinstance(found, CannotGuard) and "upgrade" in found.reason
