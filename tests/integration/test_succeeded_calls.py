"""``lock_until="succeeded"`` for callers and in eager mode, against a real Redis and no worker."""

import json
import subprocess
import sys
from datetime import timedelta

import pytest

from celery_lockable import ArgumentsDiffer, ConfigurationError, LockableError, LockableTask, TaskLocked, operations
from tests.support.site import ROOT
from tests.support.waiting import wait_for

ONCE = {"lock_until": "succeeded", "lock_period": 600, "lock_key": "charge:{key}"}


@pytest.fixture
def runs():
    return []


@pytest.fixture
def define(site, runs):
    def charge(key, cents=1, note=None):
        runs.append(key)
        return f"receipt {len(runs)}"

    def define(function=charge, **options):
        return site.app.task(**{"name": "t", "base": LockableTask, "shared": False} | ONCE | options)(function)

    return define


@pytest.fixture
def eager(site):
    site.configure(task_always_eager=True)


@pytest.fixture
def headers(redis_server):
    """Our header of each message in the broker, oldest first."""
    entries = lambda: reversed(redis_server.redis.lrange("celery", 0, -1))  # noqa: E731
    return lambda: [json.loads(json.loads(entry)["headers"]["lockable"]) for entry in entries()]


def test_it_needs_a_period_and_takes_one_as_users_type_it(define, headers):
    task = define(lock_period=None, lock_until=" Succeeded ")
    with pytest.raises(ConfigurationError, match="needs a period"):
        task.delay("a")
    for key, period in enumerate([60, " 60 ", timedelta(minutes=1)]):
        assert not task.apply_async((key,), lock=period).duplicate
    assert [header["lock"]["keeps"] for header in headers()] == [60] * 3


def test_a_call_with_the_holders_key_and_other_arguments_is_refused(define, headers):
    task = define(lock_ignore=["note"])
    first = task.delay("a", 1, "first click")
    assert task.delay(cents=1, key="a", note=object()).id == task.delay("a").id == first.id
    for other in (2, "1"):
        with pytest.raises(TaskLocked, match="other arguments; use a new key") as raised:
            task.delay("a", other)
        assert (type(raised.value), raised.value.key, raised.value.task_id) == (ArgumentsDiffer, "charge:a", first.id)
    with pytest.raises(ArgumentsDiffer):
        task.apply_async(("a", 2), task_id="own")
    assert isinstance(task.AsyncResult("own").result, ArgumentsDiffer)
    with pytest.raises(ArgumentsDiffer):
        task.apply_async(("a", 2), task_id=first.id)
    assert first.state == "PENDING" and len(headers()) == 1


def test_without_a_lock_key_other_arguments_are_another_call(define):
    task = define(lock_key=None)
    assert [task.delay("a", cents).duplicate for cents in (1, 2, 1)] == [False, False, True]


def test_an_argument_that_cannot_be_compared_is_refused_with_the_cure(define):
    with pytest.raises(ConfigurationError, match="Leave it out with lock_ignore"):
        define().delay("a", object())


def test_on_locked_raise_holds_for_a_call_with_its_own_id(define):
    task = define(on_locked="raise")
    task.delay("a")
    with pytest.raises(TaskLocked):
        task.apply_async(("a",), task_id="own")


@pytest.mark.parametrize("state", ["FAILURE", "REVOKED"])
def test_a_holder_whose_failure_is_stored_keeps_no_call_out(define, state):
    task = define()
    task.backend.store_result(task.delay("a").id, ValueError(), state)
    again = task.delay("a", 2)
    assert not again.duplicate and task.delay("a", 2).id == again.id


def test_a_retry_that_changes_its_period_is_still_the_accepted_call(define, headers):
    task = define()
    first = task.delay("a", 1)
    [header] = headers()
    header["lock"]["since"] = 1234  # as the first worker notes it
    task.push_request(id=first.id, args=["a", 1], kwargs={}, called_directly=False, lockable=json.dumps(header))
    task.retry(args=("a", 2), lock=60, countdown=0, throw=False)
    retry = headers()[1]["lock"]
    assert (retry["since"], retry["digest"]) == (1234, header["lock"]["digest"])


def test_check_reports_a_period_that_is_longer_than_results_last(site, define):
    site.configure(result_expires=599)
    define(name="ignored", ignore_result=True), define(name="too_long")
    [fault] = [str(finding) for finding in operations.check(site.app) if "result_expires" in str(finding)]
    assert "too_long" in fault


@pytest.mark.parametrize("has_backend", [True, False])
def test_an_eager_call_runs_once_in_its_period(site, eager, define, runs, has_backend):
    if not has_backend:
        site.configure(result_backend=None)
    task = define()
    first, again, own = task.delay("a"), task.delay("a"), task.apply_async(("a",), task_id="own")
    assert [(each.id, each.duplicate) for each in (again, own)] == [(first.id, True), ("own", True)]
    assert [each.get() for each in (first, again, own)] == ["receipt 1"] * 3 and again.successful()
    with pytest.raises(ArgumentsDiffer):
        task.delay("a", 2)
    assert runs == ["a"] and 500 < task.lock_ttl("a") <= 600
    assert task.unlock("a") and task.delay("a").get() == "receipt 2"
    assert task.apply_async(("a",), lock_bypass=True).get() == "receipt 3"


def test_an_eager_success_leaves_nothing_once_its_period_is_over(eager, define, redis_server):
    task = define(lock_period=0.2)
    task.delay("a")
    wait_for(lambda: not redis_server.our_keys())
    assert task.delay("a").get() == "receipt 2"


def test_an_eager_call_keeps_its_lock_through_retries_and_may_be_resent_from_on_failure(eager, define):
    seen, resent = [], []

    def charge(self, key):
        seen.append(self.is_locked(key))
        if len(seen) == 2:
            raise ValueError("declined")
        if not self.request.retries:
            raise self.retry(countdown=0)
        return "receipt"

    task = define(charge, bind=True, on_failure=lambda self, *_: resent.append(self.delay("a")))
    assert task.delay("a").failed()
    assert not resent[0].duplicate and resent[0].get() == task.delay("a").get() == "receipt"
    assert seen == [True] * 4


def test_a_duplicate_does_not_wait_for_a_large_result_that_was_never_stored(eager, define):
    def report(key):
        return "x" * 20_000

    task = define(report, acks_late=True)
    task.delay("a")
    with pytest.raises(LockableError, match="has succeeded under the lock 'charge:a', but has no stored result"):
        task.delay("a").get(30)


USERS_TESTS = """
import pytest
from celery import Celery
from celery_lockable import ArgumentsDiffer, LockableTask, LockLost, current_lease

app = Celery(broker="memory://")
app.conf.task_always_eager = True

@app.task(base=LockableTask, lock_until="succeeded", lock_period=86400, lock_key="charge:{key}")
def charge(key, cents):
    current_lease().check()
    return cents

@pytest.mark.parametrize("attempt", range(2))
def test_each_test_starts_clean(isolated_locks, attempt):
    assert [(each.duplicate, each.get()) for each in (charge.delay(1, 5), charge.delay(1, 5))] == [(0, 5), (1, 5)]
    with pytest.raises(ArgumentsDiffer):
        charge.delay(1, 6)

def test_a_held_lock_rejects_calls(hold_lock):
    with hold_lock(charge, 1, 5) as held:
        assert charge.delay(1, 5).id == held.task_id
        with pytest.raises(ArgumentsDiffer):
            charge.delay(1, 6)
    assert not charge.delay(1, 6).duplicate

def test_a_lost_lease_is_a_failure(fake_lease):
    fake_lease.lose()
    assert isinstance(charge.delay(1, 5).result, LockLost) and not charge.is_locked(1, 5)
"""


def test_the_fixtures_for_users_tests_work_with_it(tmp_path):
    (tmp_path / "test_charge.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "celery_lockable.testing", "test_charge.py"]
    environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "\n4 passed in" in output, output
