import pickle
import time
from ast import literal_eval
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
import redis
from celery import Celery
from kombu import serialization

from celery_lockable import ConfigurationError, LockableError, RedisUnavailable, set_redis
from celery_lockable.objects import Counter, Hash, List, Set, SortedSet, Value, WorkQueue
from tests.support.waiting import wait_for


@pytest.fixture
def race(forks):
    return lambda function: forks.race(4, function)


def flat(lists):
    return sorted(item for items in lists for item in items)


def test_a_counter_counts_from_its_start(server):
    counter = Counter("c", start=10)
    assert (counter.value, counter.exists()) == (10, False)
    assert [counter.increment(), counter.increment(" 5 "), counter.decrement(), counter.decrement(15)] == [
        11,
        16,
        15,
        0,
    ]
    assert int(counter) == 0
    counter.reset(3)
    assert counter.value == 3
    counter.reset()
    assert (counter.value, server.our_keys()) == (10, [])


def test_a_counter_is_exact_beyond_what_a_float_holds(server):
    counter = Counter("c", start=1)
    assert [counter.increment(10**15) for _ in range(20)][-1] == 20 * 10**15 + 1


def test_a_counters_block_keeps_its_step_unless_it_fails_or_undoes_it(server):
    counter = Counter("c")
    with counter.incrementing(5) as value:
        assert value == counter.value == pickle.loads(pickle.dumps(value)) == 5
    with pytest.raises(ZeroDivisionError), counter.decrementing(2) as value:
        assert value == 3
        raise ZeroDivisionError
    assert counter.value == 5
    with pytest.raises(ZeroDivisionError), counter.incrementing() as value:
        value.undo()
        assert counter.value == 5
        raise ZeroDivisionError
    assert counter.value == 5


def test_undoing_does_not_bring_an_expired_counter_back(server):
    counter = Counter("c", expire=0.05)
    with counter.incrementing() as value:
        wait_for(lambda: not counter.exists())
        value.undo()
    assert (counter.value, server.our_keys()) == (0, [])


def test_racing_increments_get_every_value_once(server, race):
    assert flat(race(lambda _: [Counter("c", start=7).increment() for _ in range(100)])) == list(range(8, 408))


def test_racing_processes_never_pass_a_limit(server, race):
    results = race(lambda _: [Counter("c").increment_unless_over(51, by=2) or -1 for _ in range(30)])
    assert [value for value in flat(results) if value > 0] == list(range(2, 51, 2))
    assert [Counter("c").increment_unless_over(51) for _ in range(2)] == [51, None]


@pytest.mark.parametrize(
    "write", [lambda: Counter("c").increment(), lambda: List("l").append(1), lambda: WorkQueue("q").push(1)]
)
def test_a_write_whose_reply_is_lost_is_an_error_and_is_not_repeated(server, monkeypatch, write):
    set_redis(redis.Redis("127.0.0.1", server.port))  # a client that would retry
    write()
    read, losses = redis.Connection.read_response, [redis.ConnectionError("lost")]

    def lose_one(connection, *args, **kwargs):
        reply = read(connection, *args, **kwargs)
        if losses:
            raise losses.pop()
        return reply

    monkeypatch.setattr(redis.Connection, "read_response", lose_one)
    with pytest.raises(RedisUnavailable):
        write()
    assert Counter("c").value + len(List("l")) + len(WorkQueue("q")) == 2


def test_writes_outlive_dropped_connections_and_a_flushed_script_cache(server):
    Counter("c").increment()
    server.drop_connections()
    server.redis.script_flush()
    assert Counter("c").increment() == 2


def test_a_stopped_redis_is_our_error(server):
    server.kill()
    for call in (Counter("c").increment, lambda: list(Set("s")), lambda: Set("s") & Set("t")):
        with pytest.raises(RedisUnavailable):
            call()


TYPED = [None, True, 1, 1.5, "1", "", b"\xff", Decimal("0.10"), uuid4(), date.today(), datetime.now(timezone.utc)]


def test_values_come_back_with_their_types(server):
    def typed(items):
        return sorted(map(repr, items))

    nested = [*TYPED, {"a": [Decimal(1)]}]
    Value("v").value = nested
    List("l").extend(nested)
    Hash("h").update(enumerate(nested))
    assert typed(Value("v").value) == typed(List("l")) == typed(Hash("h").values()) == typed(nested)
    members = [*TYPED[2:], (1, ("a",))]
    Set("s").update(members)
    SortedSet("z").update(dict.fromkeys(members, 1))
    Hash("h").replace(dict.fromkeys(members, 1))
    assert typed(Set("s")) == typed(SortedSet("z")) == typed(Hash("h")) == typed(members)


def test_a_value_is_its_default_until_something_is_stored(server):
    value = Value("v", default=[])
    value.value.append("not shared")
    assert value.value == []
    value.value = None
    assert value.value is None
    value.clear()
    assert value.value == []


@pytest.mark.parametrize("compression", [True, "bzip2", " ZLIB"])
def test_a_compressed_value_is_smaller_and_the_same(server, compression):
    value = Value("v", compression=compression)
    value.value = "x" * 10_000
    assert value.value == "x" * 10_000
    assert server.redis.strlen(value.key) < 200
    with pytest.raises(LockableError, match="compression"):
        _ = Value("v").value


def test_pickle_is_used_only_when_asked_for(server):
    Value("v", serializer="pickle").value = {1, range(3)}
    assert Value("v", serializer=" Pickle").value == {1, range(3)}
    with pytest.raises(LockableError, match="not json"):
        _ = Value("v").value
    with pytest.raises(ConfigurationError, match="json serializer cannot store"):
        Value("v").value = range(3)


def test_any_of_kombus_serializers_works_by_name(server):
    serialization.register("literal", repr, lambda data: literal_eval(data.decode()), "text/x-literal")
    try:
        items = List("l", serializer="literal")
        items.append({1: {2, 3}})
        assert items == [{1: {2, 3}}]
    finally:
        serialization.unregister("literal")


def test_equal_pickled_members_are_one_member(server):
    members, word = Set("s", serializer="pickle"), "ab"
    members.add((word, word))
    assert (word, "".join(["a", "b"])) in members


WRITES = {
    Counter: lambda counter: counter.increment(),
    Value: lambda value: setattr(value, "value", 1),
    List: lambda items: items.replace([1, 2]),
    Set: lambda members: members.store_union({1}, {2}),
    Hash: lambda mapping: mapping.increment("a", 0.5),
    SortedSet: lambda scores: scores.increment("a"),
    WorkQueue: lambda queue: queue.push(1),
}


def test_each_type_takes_a_duration_or_a_moment(server):
    def in_an_hour():
        return datetime.now(timezone.utc) + timedelta(hours=1)

    for kind, write in WRITES.items():
        for name, expire in enumerate([3600, "3600", timedelta(hours=1), in_an_hour(), in_an_hour]):
            write(shared := kind(name, expire=expire))
            assert 3500 < shared.ttl() <= 3600.001
            write(kind(name))
            assert 3500 < shared.ttl() <= 3600.001, "a handle with no expiry must leave it alone"
        write(lasting := kind("lasting"))
        assert (lasting.exists(), lasting.ttl()) == (True, None)


def test_each_write_restarts_a_duration_and_a_read_does_not(server):
    members = Set("s", expire=100)
    members.add(1)
    server.redis.expire(members.key, 50)
    assert members | {2} == {1, 2}
    assert members.ttl() <= 50
    members.add(2)
    assert members.ttl() > 50


def test_nothing_is_left_once_objects_have_expired(server):
    for kind, write in WRITES.items():
        write(kind("x", expire=0.2))
    wait_for(lambda: not server.our_keys())


def test_no_reader_sees_a_write_without_its_trim_and_expiry(server, race):
    items = List("l", maxlength=5, expire=100)
    items.extend(range(5))

    def work(number):
        seen = set()
        for _ in range(100):
            items.extend(range(3)) if number % 2 else items.replace(range(9))
            length, ttl = server.redis.pipeline().llen(items.key).pttl(items.key).execute()
            seen.add((length, ttl > 0))
        return seen

    assert race(work) == [{(5, True)}] * 4


def test_racing_edits_of_a_list_lose_nothing(server, race):
    items = List("l")
    items.extend([-1, -2, -3])

    def work(number):
        taken = []
        for item in range(number * 50, number * 50 + 50):
            items.insert(2, item)
            items.reverse()
            taken.append(items.pop(1))
        return taken

    assert flat([*race(work), items]) == list(range(-3, 200))


def test_racing_pops_get_each_item_once(server, race):
    Set("s").update(range(80))
    Hash("h").update(dict.fromkeys(range(80), 0))
    SortedSet("z").update(dict.fromkeys(range(80), 0))
    for pop in (Set("s").pop, lambda: Hash("h").popitem()[0], lambda: SortedSet("z").popitem()[0]):
        assert flat(race(lambda _, pop=pop: [pop() for _ in range(20)])) == list(range(80))


def test_racing_increments_of_a_hash_add_up_exactly(server, race):
    totals = Hash("h")

    def work(number):
        winner = totals.setdefault("winner", number)
        for _ in range(40):
            totals.increment("count")
            totals.increment("money", Decimal("0.01"))
            Hash("p", serializer="pickle").increment("count")
            SortedSet("z").increment("score", 0.5)
        return winner

    (winner,) = set(race(work))
    assert totals == {"count": 160, "money": Decimal("1.60"), "winner": winner}
    assert (Hash("p", serializer="pickle")["count"], SortedSet("z")["score"]) == (160, 80)


def test_racing_in_place_operators_of_a_set_lose_nothing(server, race):
    def work(number):
        members = Set("s")
        for member in range(number * 30, number * 30 + 30):
            members ^= {member}
            members &= set(range(100))

    race(work)
    assert Set("s") == set(range(100))


def test_sets_combine_across_serializers_and_databases(server):
    here, pickled, elsewhere = Set("a"), Set("b", serializer="pickle"), Set("a", redis=server.url[:-1] + "1")
    for members, content in ((here, {1, 2}), (pickled, {2, 3}), (elsewhere, {2, 4})):
        members.update(content)
    assert here.union(pickled, elsewhere) == {1, 2, 3, 4}
    assert pickled.store_intersection(here, pickled, elsewhere) == 1
    assert pickled == {2}


def test_large_collections_are_written_whole_and_read_in_pages(server):
    numbers = list(range(9000))
    List("l").extend(numbers)
    List("l")[1:1] = numbers
    del List("l")[1:9001]
    Set("s").store_symmetric_difference(numbers, [])
    Hash("h").update(zip(numbers, numbers, strict=True))
    SortedSet("z").update(zip(numbers, numbers, strict=True))
    server.redis.config_resetstat()
    assert list(List("l")) == sorted(Set("s")) == sorted(Hash("h").values()) == list(SortedSet("z")) == numbers
    assert list(reversed(List("l"))) == list(reversed(SortedSet("z"))) == numbers[::-1]
    calls = {name[8:]: stats["calls"] for name, stats in server.redis.info("commandstats").items()}
    assert all(5 <= calls[command] <= 25 for command in ("lrange", "sscan", "hscan", "zrange", "zrevrange"))
    assert not calls.keys() & {"smembers", "hgetall", "hget", "lindex"}


def test_objects_made_before_celery_is_configured_take_the_apps_redis_and_prefix(redis_server):
    counter = Counter("c")
    Celery(broker=redis_server.url).conf.update(lockable_key_prefix="shop", lockable_enabled=False)
    counter.increment()
    assert redis_server.redis.get("shop:v1:counter:c") == b"1"


def test_the_stored_format_stays_as_it_is(server):
    for kind, write in WRITES.items():
        write(kind("x"))
    kinds = ["counter:x", "hash:x", "list:x", "set:x", "sorted-set:x", "value:x", "{work-queue:x}:items"]
    assert server.our_keys() == [f"lockable:v1:{kind}" for kind in kinds]
    assert server.redis.hgetall("lockable:v1:hash:x") == {b'"a"': b"0.5"}


def test_a_write_that_fails_changes_nothing(server):
    items, scores, totals = List("l"), SortedSet("z"), Hash("h")
    items.append(1)
    scores["a"], totals["a"] = 1, "text"
    for call in (
        lambda: items.replace([2, time]),
        lambda: items.extend("abc"),
        lambda: scores.replace({"b": 2, "c": float("nan")}),
        lambda: totals.increment("a"),
    ):
        with pytest.raises(ConfigurationError):
            call()
    assert (items, scores, totals) == ([1], {"a": 1}, {"a": "text"})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Counter(""), "name of a Counter"),
        (lambda: Counter("c", start=0.5), "start"),
        (lambda: Counter("c").increment("many"), "by"),
        (lambda: Counter("c").increment(10**30), "by"),
        (lambda: Counter("c", expire=0), "expire"),
        (lambda: Counter("c", expire=datetime.now()), "no time zone"),
        (lambda: Value("v", serializer="xml"), "serializer must be .*'json'"),
        (lambda: Value("v", compression="rar"), "compression"),
        (lambda: List("l", maxlength=0), "maxlength"),
        (lambda: Hash("h").get_many("ab"), "several items"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ConfigurationError, match=cause):
        call()


def test_a_step_written_as_a_string_suits_the_stored_number(server):
    totals = Hash("h")
    totals.update(money=Decimal("0.20"), weight=0.5)
    sums = [totals.increment(key, " 0.10") for key in ("money", "weight", "new")]
    assert list(map(repr, sums)) == ["Decimal('0.30')", "0.6", "0.1"]


def test_a_dict_that_could_not_be_read_back_is_refused(server):
    with pytest.raises(ConfigurationError, match="__type__ and __value__"):
        List("l").append([{"__type__": "order", "__value__": 1}])
    List("l").append({"__type__": "order"})
    assert List("l") == [{"__type__": "order"}]
