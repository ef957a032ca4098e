"""Each collection against Python's own: the same operations give the same results, errors and contents."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_lockable.objects import Hash, List, Set, SortedSet
from tests.support.processes import RedisServer

numbers = st.integers(-3, 3)
members = numbers | st.sampled_from(["", "1", "é", None, b"\xff", (1, "a")])
items = numbers | st.sampled_from(["", "1", 1.0, None, [1], {"a": 1}])
indices = st.integers(-9, 9) | st.sampled_from([10**30, -(10**30)])
ends = st.none() | indices
slices = st.builds(slice, ends, ends, st.none() | st.integers(-3, 3))
scores = st.integers(-3, 3).map(lambda number: number / 10) | st.just(1e300)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server.url
    server.teardown()


def calls(**methods):
    """Lists of (method name, arguments)."""
    choices = [st.tuples(st.just(name), st.tuples(*arguments)) for name, arguments in methods.items()]
    return st.lists(st.one_of(choices), min_size=1, max_size=8)


def outcome(target, name, arguments):
    try:
        result = getattr(target, name)(*arguments)
    except (LookupError, ValueError) as error:
        return type(error)
    return "itself" if result is target else list(result) if name == "__reversed__" else result


@settings(max_examples=200)
@given(
    st.lists(items, max_size=8),
    st.none() | st.integers(1, 6),
    calls(
        __getitem__=[st.integers(-9, 9) | slices],
        __setitem__=[st.integers(-9, 9), items],
        __delitem__=[st.integers(-9, 9) | slices],
        __contains__=[items],
        __iadd__=[st.lists(items, max_size=3)],
        __reversed__=[],
        append=[items],
        insert=[st.integers(-9, 9), items],
        pop=[st.integers(-9, 9)],
        remove=[items],
        index=[items, indices, indices],
        count=[items],
        reverse=[],
        clear=[],
    ),
)
def test_a_list_behaves_as_pythons(url, start, maxlength, calls):
    ours, theirs = List("l", maxlength=maxlength, redis=url), start[-(maxlength or 99) :]
    ours.replace(start)
    for name, arguments in calls:
        assert outcome(ours, name, arguments) == outcome(theirs, name, arguments)
        del theirs[: -(maxlength or 99)]
        assert (repr(list(ours)), len(ours)) == (repr(theirs), len(theirs))


@settings(max_examples=400)
@given(st.integers(0, 7), slices, st.none() | st.integers(0, 4))
def test_a_lists_slices_behave_as_pythons(url, length, part, count):
    ours, theirs = List("l", redis=url), list(range(length))
    ours.replace(theirs)
    assert outcome(ours, "__getitem__", [part]) == outcome(theirs, "__getitem__", [part])
    fitting = len(theirs[part]) if part.step != 0 else 0
    new = [f"new {number}" for number in range(fitting if count is None else count)]
    for name, arguments in (("__setitem__", [part, new]), ("__delitem__", [part])):
        assert outcome(ours, name, arguments) == outcome(theirs, name, arguments)
        assert ours == theirs


sets = st.sets(members, max_size=6)


@given(sets, calls(add=[members], discard=[members], remove=[members], __contains__=[members], update=[sets], clear=[]))
def test_a_set_behaves_as_pythons(url, start, calls):
    ours, theirs = Set("s", redis=url), set(start)
    ours.replace(start)
    for name, arguments in calls:
        assert outcome(ours, name, arguments) == outcome(theirs, name, arguments)
        assert (set(ours), len(ours)) == (theirs, len(theirs))


@settings(max_examples=40)
@given(sets, sets, sets, st.booleans())
def test_set_algebra_agrees_with_pythons(url, a, b, c, in_redis):
    def stored(name, content):
        shared = Set(name, redis=url)
        shared.replace(content)
        return shared

    first, result = stored("a", a), stored("result", {"old"})
    second, third = (stored("b", b), stored("c", c)) if in_redis else (b, [*c, *c])
    for name, rest in (("union", 2), ("intersection", 2), ("difference", 2), ("symmetric_difference", 1)):
        expected = getattr(a, name)(*(b, c)[:rest])
        assert getattr(first, name)(*(second, third)[:rest]) == expected
        assert getattr(result, f"store_{name}")(first, *(second, third)[:rest]) == len(expected)
        assert set(result) == expected
    assert first.isdisjoint(second) == a.isdisjoint(b)
    for name in ("or_", "and_", "sub", "xor", "le", "lt", "ge", "gt", "eq"):
        apply = getattr(operator, name)
        assert (apply(first, second), apply(second, first)) == (apply(a, b), apply(b, a))
    for apply in (operator.ior, operator.iand, operator.isub, operator.ixor):
        result.replace(a)
        assert apply(result, second) is result
        assert set(result) == apply(set(a), b)


def mapping_calls(values, **more):
    return calls(
        __getitem__=[members],
        __setitem__=[members, values],
        __delitem__=[members],
        __contains__=[members],
        get=[members],
        pop=[members],
        setdefault=[members, values],
        update=[st.dictionaries(members, values, max_size=3)],
        clear=[],
        **more,
    )


class Model(dict):
    def increment(self, key, by):
        self[key] = self.get(key, 0) + by
        return self[key]

    def get_many(self, keys):
        return {key: self[key] for key in keys if key in self}


amounts = numbers | scores | st.just(2**63 - 2)


@given(
    st.dictionaries(members, amounts),
    mapping_calls(amounts, increment=[members, amounts], get_many=[st.lists(members, max_size=4)]),
)
def test_a_hash_behaves_as_pythons_dict(url, start, calls):
    ours, theirs = Hash("h", redis=url), Model(start)
    ours.replace(start)
    for name, arguments in calls:
        assert outcome(ours, name, arguments) == outcome(theirs, name, arguments)
        assert (dict(ours.items()), len(ours)) == (theirs, len(theirs))


@given(st.dictionaries(members, scores), mapping_calls(scores, increment=[members, scores]), ends, ends, scores, scores)
def test_a_sorted_set_behaves_as_a_dict_sorted_by_value(url, start, calls, first, stop, low, high):
    ours, theirs = SortedSet("z", redis=url), Model(start)
    ours.replace(start)
    for name, arguments in calls:
        assert outcome(ours, name, arguments) == outcome(theirs, name, arguments)
    assert (ours, len(ours), list(ours.values())) == (theirs, len(theirs), sorted(theirs.values()))
    first, stop = (None if end is None else max(-99, min(end, 99)) for end in (first, stop))
    for reverse in (False, True):
        order = list(ours.items())[:: -1 if reverse else 1]
        within = [(member, score) for member, score in order if low <= score <= high]
        assert ours.range_by_rank(first, stop, reverse=reverse) == order[first:stop]
        assert ours.range_by_score(low, high, reverse=reverse) == within
        assert ours.range_by_score(reverse=reverse, limit=2) == order[:2]
        assert [ours.rank(member, reverse=reverse) for member, _ in order] == list(range(len(order)))
    assert outcome(ours, "rank", ["absent"]) is KeyError
    assert outcome(ours, "popitem", []) == (order[0] if order else KeyError)
