import pytest
from redis.crc import key_slot

from celery_lockable.store.cluster import for_cluster


@pytest.mark.parametrize("name", ["plain", "{tag}:a", "a}b", "a{b", "{}empty", "ключ"])
def test_the_extra_key_for_a_cluster_shares_the_slot_and_the_prefix_of_any_name(name):
    _, (key, extra) = for_cluster("objects/object_write", [f"lockable:v1:list:{name}"])
    assert extra != key and extra.startswith(key)
    assert key_slot(extra.encode()) == key_slot(key.encode())
