"""The count of a call's deaths in Redis."""

import json

import pytest

from celery_lockable import runtime
from celery_lockable.limits import delivery_counts
from celery_lockable.limits.delivery_counts import May, count_of
from tests.support.waiting import wait_for


@pytest.fixture
def store(site, monkeypatch):
    monkeypatch.setattr(delivery_counts, "LONGEST_PAUSE", 0)
    return runtime.store_for(site.app)


def new_delivery(store):
    return count_of(store, {"task": "job", "id": "1"})


def begin(store, delivery):
    return wait_for(lambda: (may := store.run(delivery.begin(None, assumed=1)).may) is not May.WAIT and may)


def deaths_until_refused(store):
    return next(n for n in range(99) if begin(store, new_delivery(store)) is May.REFUSE)


@pytest.mark.parametrize("is_late", [False, True], ids=["in order", "after the next start"])
def test_a_requeue_is_no_death_whenever_redis_hears_of_it(store, is_late):
    first, second = new_delivery(store), new_delivery(store)
    if not is_late:
        store.run(first.survived(was_counted=False))
    begin(store, second)
    for _ in range(2):  # a script may run twice
        store.run(first.survived(was_counted=False))
        store.run(second.survived(was_counted=True))
    assert deaths_until_refused(store) == 20


def test_a_start_that_is_undone_is_no_death(store):
    begin(store, new_delivery(store))
    for _ in range(25):
        begin(store, delivery := new_delivery(store))
        store.run(delivery.undo())
    assert deaths_until_refused(store) == 18


def test_a_count_of_version_0_2_keeps_its_starts_and_has_no_deaths(store, redis_server):
    old = {"attempt": "0.0", "starts": 50, "assumed": 1, "last": 1700000000000, "token": "old"}
    redis_server.redis.set(store.keys.starts("1"), json.dumps(old))
    assert store.run(new_delivery(store).begin(50, assumed=0))[:2] == (May.REFUSE, 50)
    assert deaths_until_refused(store) == 20
