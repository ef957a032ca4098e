"""The scheduler's scripts make their keys from the ones that they declare. A sharded Redis needs them on one shard."""

import pytest
from redis.crc import key_slot

from celery_lockable import ConfigurationError, Lock, RateLimit, operations
from tests.support import topologies
from tests.support.limited_tasks import APP, add_limited_tasks
from tests.support.monitor import keys_of_scripts
from tests.support.processes import RedisServer
from tests.support.waiting import wait_for


@pytest.fixture
def node(site, tmp_path):
    """A Cluster of one node. Behind a plain ``redis://`` it acts as a hosted Redis that is sharded."""
    add_limited_tasks(site.app, site.directory)
    with topologies.running(RedisServer(tmp_path / "node", *topologies.cluster_options())) as server:
        topologies.form_cluster([server])
        yield server


@pytest.mark.parametrize(
    ("scheme", "prefix"), [("redis+cluster", "lockable"), ("redis", "{lockable}")], ids=["Cluster", "one address"]
)
def test_every_key_that_a_script_touches_is_in_the_slot_of_those_that_it_declares(site, node, scheme, prefix):
    """Redis itself would let a script reach any slot that happens to be on the same node."""
    site.configure(lockable_redis=f"{scheme}://127.0.0.1:{node.port}", lockable_key_prefix=prefix)
    tasks, odd = site.app.tasks, "}{odd}"
    limits = [f"lock {odd}", "semaphore s 2", "read r", f"rate {odd} 100/s"]
    with keys_of_scripts(node) as scripts:
        with Lock(odd), RateLimit(odd, 100):
            results = [tasks["limited_in_order"].delay(limits, odd, 0, back_off=[[0.01]])]
            results += [tasks["limited_once"].delay(limits, "once", takes="lock inner")]
            results += [tasks["laned"].delay(odd, "retried", then=["retry"], hold="end")]
            results += [tasks["job"].apply_async(("burst",), debounce_period=0.01, debounce_key=odd)]
            newest = {"concurrency_key": "newest", "concurrency_replace": "running"}
            tasks["job"].apply_async(("replaced",), **newest)
            results += [tasks["job"].apply_async(("newest",), countdown=0.01, **newest)]
            results += [tasks["finished"].apply_async(task_id=task_id, on_locked="join") for task_id in "ab"]
            assert operations.cancel(site.app, tasks["laned"].delay(odd).id)
            site.start_worker(pool="threads", app=APP)
            results[3].get(30)
        site.history.release("end")
        wait_for(lambda: all(result.successful() for result in results))
    touched = {key for _, keys in scripts for key in keys}
    assert all(any(part in key for key in touched) for part in (":timers", f"{{lock:{odd}}}:leases", "{rate:"))
    for declared, keys in scripts:
        assert len({key_slot(key.encode()) for key in (*declared, *keys)}) == 1, (declared, keys)


def test_without_a_hash_tag_a_sharded_redis_behind_one_address_stores_no_call_and_the_error_says_why(site, node):
    site.configure(lockable_redis=node.url)
    tasks = site.app.tasks
    for call in (tasks["laned"].s(), tasks["limited"].s(["lock a"]), tasks["job"].s().set(debounce_period=1)):
        with pytest.raises(ConfigurationError, match=r"sharded.*hash tag.*lockable_key_prefix"):
            call.apply_async()
    assert not node.redis.keys()
