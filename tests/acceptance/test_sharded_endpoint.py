"""A hosted Redis may be sharded behind one address. A Cluster of one node, reached by ``redis://``, acts the same."""

import pytest

from celery_lockable import ConfigurationError, Lock, operations
from tests.support import topologies
from tests.support.processes import RedisServer


@pytest.fixture
def sharded(tmp_path):
    with topologies.running(RedisServer(tmp_path / "sharded", *topologies.cluster_options())) as server:
        topologies.form_cluster([server])
        yield server


def faults(app):
    return [finding.message for finding in operations.check(app, timeout=0.1) if finding.level == "fault"]


def test_without_a_hash_tag_the_error_and_check_say_to_add_one(second, sharded):
    second.configure(lockable_redis=sharded.url)
    with pytest.raises(ConfigurationError, match=r"hash tag.*lockable_key_prefix"):
        second.tasks["finished"].delay("k")
    (fault,) = faults(second.app)
    assert "hash tag" in fault and "lockable_key_prefix" in fault


@pytest.mark.parametrize("broker_prefix", [None, "{broker}"])
def test_with_a_hash_tag_each_feature_works(second, sharded, broker_prefix):
    second.configure(lockable_redis=sharded.url, lockable_key_prefix="{locks}", lockable_serial_queues="ledger")
    if broker_prefix:
        second.configure(broker_url=sharded.url, broker_transport_options={"global_keyprefix": broker_prefix})
    app, tasks = second.app, second.tasks
    names = ["period", "finished", "coalesced", "laned", "debounced", "newest_running", "joining"]
    results = [tasks[name].apply_async((f"{name} {number}",), ignore_result=False) for name in names for number in "12"]
    results.append(tasks["plain"].apply_async(("serial",), queue="ledger"))
    unwatched = [tasks["finished"].apply_async((number,), ignore_result=True) for number in range(3)]
    lane = [tasks["laned"].delay("lane", f"lane {number}") for number in range(3)]
    assert tasks["finished"].delay("finished 1").duplicate and operations.cancel(app, lane[1].id)
    second.start_worker()
    assert [result.get(30) for result in results] == [f"{name} {n}" for name in names for n in "12"] + ["serial"]
    assert lane[2].get(30) == "lane 2" and second.history.ended(len(unwatched) - 1)
    with Lock("k") as lock:
        assert lock.owned()
    assert not faults(app)


def test_check_names_a_feature_whose_script_redis_refuses_and_leaves_no_key(second):
    before = set(second.redis.redis.keys("lockable*"))
    assert not faults(second.app) and set(second.redis.redis.keys("lockable*")) == before
    topologies.add_user(second.redis, "no-counts", "~* &* +@all -hincrby")
    second.configure(lockable_redis=second.redis.url.replace("//", f"//no-counts:{topologies.PASSWORD}@"))
    assert any("concurrency keys" in fault for fault in faults(second.app))
