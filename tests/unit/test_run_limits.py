"""How rates and ``run_limits`` are read, carried in a header, and planned for by a worker."""

import json
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import pytest
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st

from celery_lockable import ConfigurationError, Lock, LockableTask, RateLimit, ReadWriteLock, RLock, Semaphore, aio
from celery_lockable.calls import listed_limits
from celery_lockable.calls.class_checks import check_task, task_warnings
from celery_lockable.calls.options import CallOptions
from celery_lockable.model.header import HEADER, CallPart, Header, LanePart, MalformedHeader
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.settings import Settings
from celery_lockable.worker import admission
from celery_lockable.worker.admission import Fail


def task_with(**options):
    @Celery("app", set_as_current=False).task(name="job", base=LockableTask, shared=False, **options)
    def job(account, repo=None): ...

    return job


def limits_of(listed, *args, **kwargs):
    check_task(task := task_with(run_limits=listed))
    return CallOptions("job", task, args, kwargs, {}).run_limits()


@pytest.mark.parametrize(
    ("per_second", "forms"),
    [
        (10, ["10/s", "10 / S", " 10/sec\n", "600/min", "600/m", "36000/Hour", "10 per second", "100/10s", 10, "10"]),
        (2.5, [2.5, "2.5", "2.5/s", Decimal("2.5"), "5 per 2 seconds", "150/minute"]),
        (1 / 3600, ["1/hour", "1/h", "24/d", "1/60m"]),
    ],
)
def test_a_rate_is_read_as_people_type_it(per_second, forms):
    assert [RateLimit("api", form).rate for form in forms] == pytest.approx([per_second] * len(forms))


OUT_OF_RANGE = [0, "0/s", -1, "-1/s", "10/0s", float("nan"), "inf/s", 10**400, 1e-300]
UNCLEAR = ["10/", "/s", "10/ms", "1/month", "1,000/h", "10/s/s", "10s", "", None, True, ["10/s"]]


@pytest.mark.parametrize("rate", OUT_OF_RANGE + UNCLEAR, ids=lambda rate: repr(rate)[:12])
def test_a_rate_that_is_zero_negative_or_ambiguous_is_refused(rate):
    with pytest.raises(ConfigurationError, match="rate"):
        RateLimit("api", rate)


def test_names_are_filled_in_once_and_any_order_gives_the_same_limits():
    listed = [RateLimit("api:{account}", 5), Lock("repo:{repo[id]}"), Semaphore("{{all}}", 6), Lock("repo:7")]
    found = limits_of(listed, "{repo}", repo={"id": 7})
    assert [limit.id for limit in found] == ["lock:repo:7", "semaphore:{all}", "rate:api:{repo}"]
    assert limits_of(listed[::-1], account="{repo}", repo={"id": 7}) == found


def test_a_methods_names_are_taken_as_they_are():
    assert limits_of(lambda task, account: (Lock(name) for name in account), ["{x}"]) == (RunLimit("lock", "{x}"),)
    assert limits_of(lambda task, account: None, 1) == ()


@pytest.mark.parametrize("listed", [Lock("a"), (Lock("a"),), [aio.Lock("a")]])
def test_the_list_may_be_written_in_other_ways(listed):
    assert limits_of(listed, 1) == (RunLimit("lock", "a"),)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([Lock("a", timeout=5)], "cannot have timeout"),
        ([RateLimit("a", 1, timeout=0)], "cannot have timeout"),
        ([Semaphore("a", 2, renew=False)], "cannot have renew"),
        ([RateLimit("a", 1, redis="redis://:hunter2@127.0.0.1")], "cannot have redis"),
        ([ReadWriteLock("a", timeout=1).read], "cannot have timeout"),
        ([ReadWriteLock("a")], ".read or .write"),
        ("10/s", "not '10/s'"),
        ([Lock], "must list"),
        ([Lock("{acount}")], "acount"),
        ([RateLimit("a", "1/s"), RateLimit("a", "5/h")], "its own name"),
        ([ReadWriteLock("a").read, ReadWriteLock("a").write], "its own name"),
        ([Lock(f"{n}") for n in range(17)], "more than 16"),
        (lambda task, account: iter(lambda: Lock("a"), None), "more than 16"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cause(listed, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        limits_of(listed, 1)
    assert "run_limits" in str(raised.value) and "hunter2" not in str(raised.value)


def test_a_near_miss_only_warns_and_a_call_cannot_list_limits():
    check_task(task := task_with(run_limit=[Lock("a")]))
    assert "'run_limit'; did you mean run_limits?" in task_warnings(task.app)[0]
    with pytest.raises(ConfigurationError, match="option of the task's class"):
        task.apply_async((1,), run_limits=[Lock("a")])


names = st.text(min_size=1) | st.just("\N{BROCCOLI}" * 1024)
listable = st.one_of(
    st.builds(Lock, names, lease=st.none() | st.floats(0.1, 1e6)),
    st.builds(RLock, names),
    st.builds(Semaphore, names, st.integers(1, 10**6)),
    st.builds(lambda name, side: getattr(ReadWriteLock(name), side), names, st.sampled_from(["read", "write"])),
    st.builds(RateLimit, names, st.floats(1e-5, 1e6), burst=st.integers(1, 1000)),
)


@given(st.lists(listable, min_size=1, max_size=16, unique_by=lambda limit: limit.name))
def test_a_header_with_limits_comes_back_as_it_was_and_is_closed_to_the_first_release(listed):
    header = Header("job", "1", 0, limits=listed_limits.read(listed))
    assert Header.decode(header.encode(), "job", "1") == header
    assert json.loads(header.encode())["v"] == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"limits": [{"kind": "rate", "name": "a", "limit": 1}]},
        {"limits": [{"kind": "semaphore", "name": "a", "limit": 0}]},
        {"limits": [{"kind": "lock", "name": None, "limit": 1}]},
        {"limits": [{"kind": "lock", "name": "a", "limit": 1, "lease": -1}]},
        {"limits": [{"kind": "lock", "name": f"{n}", "limit": 1} for n in range(17)]},
    ],
)
def test_limits_that_no_caller_could_have_written_are_malformed(fields):
    with pytest.raises(MalformedHeader):
        Header.decode(json.dumps({"v": 3, "task": "job", "id": "1", "retries": 0} | fields), "job", "1")


def plan_for(header=None, args=(7,)):
    task = task_with(run_limits=[Lock("a:{account}")])
    headers = {"task": "job", "id": "1", HEADER: header and header.encode()}
    message = SimpleNamespace(headers=headers, properties={}, delivery_info={}, payload=(args, {}, {}))
    return admission.plan_for(task.app, Settings(), message)


def test_a_worker_adds_the_limits_that_a_sender_did_not_know():
    limits = (RunLimit("lock", "a:7"),)
    assert plan_for().header == Header("job", "1", 0, limits=limits)
    sent = Header("job", "1", 0, lane=LanePart("own", 1), call=CallPart("call", "123"))
    assert plan_for(sent).header == replace(sent, limits=limits)
    assert isinstance(plan_for(args=()), Fail)
