"""The header reader takes whatever a caller can write, and refuses the rest with a reason."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_lockable import values
from celery_lockable.model.header import VERSION, CallPart, Header, LanePart, LockPart, MalformedHeader, NewerHeader
from celery_lockable.model.second_calls import Debounce, Joined, Replace

LOCK = {"key": "k", "mode": "finished", "period": 3600.0, "ticket": "abc", "admitted": False}
LANE = {"key": "k", "limit": 1}
CALL = {"id": "abc", "ticket": "1-2", "broker": "def", "is_copy": True, "is_rejected": True, "token": "abc.3"}
PARTS = {"lock": LOCK, "lane": LANE, "call": CALL}


def text(**changes):
    return json.dumps({"v": 3, "task": "job", "id": "1", "retries": 0} | PARTS | changes)


def read(header):
    return Header.decode(header, "job", "1")


names = st.text(min_size=1)
keys = names | st.just("\N{BROCCOLI}" * values.MAX_KEY_LENGTH)
tokens = st.from_regex(r"[0-9a-f]{24}(-ignored)?", fullmatch=True)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()))
anything = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)


@st.composite
def headers(draw):
    task, task_id = draw(names | st.just("t" * 2000)), draw(names | st.just("order:42") | st.integers())
    lock = st.builds(
        LockPart,
        keys | st.just(f"{task}:{'0' * 32}") | st.just(task),
        st.sampled_from(["period", "started", "finished"]),
        st.floats(0, values.MAX_SECONDS, exclude_min=True),
        tokens | st.just(f"{task_id}.0.0"),
        st.booleans(),
    )
    lane = st.builds(LanePart, keys, st.integers(1, values.MAX_COUNT))
    call = st.builds(CallPart, tokens, st.none() | tokens, tokens, st.booleans(), st.booleans(), st.none() | tokens)
    options = st.dictionaries(st.sampled_from(["lock", "lock_key"]), st.text() | st.floats(allow_nan=False))
    parts = {"lock": lock, "lane": lane, "options": options, "call": call, "order": st.integers(1, 2**53 - 1)}
    retries, back_offs = draw(st.integers(0, 99)), draw(st.integers(0, 99))
    given = {name: draw(st.none() | part) for name, part in parts.items()}
    return Header(task, task_id, retries, back_offs=back_offs, **given)


@given(headers(), st.integers(0, 3), st.integers(0, 3))
def test_whatever_a_caller_or_a_worker_writes_is_read_back(header, retries, rejections):
    for written in (header, header.for_attempt(retries, rejections)):
        assert Header.decode(written.encode(), header.task, header.id) == written


@given(st.sampled_from(["top", *PARTS]), st.data(), anything)
def test_any_value_in_any_field_is_refused_or_safe_to_use(part, data, value):
    fields = PARTS.get(part, ["v", "retries", "options", "limits", "order", "back_offs", *PARTS])
    change = {data.draw(st.sampled_from(list(fields))): value}
    try:
        header = read(text(**change) if part == "top" else text(**{part: PARTS[part] | change}))
    except (MalformedHeader, NewerHeader) as error:
        assert "job[1]" in str(error) and len(str(error).encode()) < 1000
    else:
        assert values.seconds(header.lock.period, "period") > 0 and values.count(header.lane.limit, "limit")
        assert all(values.key(key, "key") == key for key in (header.lock.key, header.lane.key))
        assert b":" not in f"{header.lock.ticket}{header.call.id}{header.call.ticket}{header.call.token}".encode()
        assert 0 <= (header.order or 0) < 2**53 and header.back_offs >= 0
        assert read(header.encode()).encode() == header.encode()


MALFORMED = {
    "lock.period must be a number of seconds": text(lock=LOCK | {"period": float("nan")}),
    "lock.key must be a non-empty string, not None": text(lock=LOCK | {"key": None}),
    "lock.mode must be": text(lock=LOCK | {"mode": "forever"}),
    "lock.ticket must be a non-empty string without a colon": text(lock=LOCK | {"ticket": "a:b"}),
    "lane.key is 1,025 characters long": text(lane=LANE | {"key": "k" * 1025}),
    "lane.limit must be a whole number": text(lane=LANE | {"limit": 0}),
    "call.id must be a non-empty string without a colon, not None": text(call={}),
    "call.ticket must be a non-empty string without a colon": text(call=CALL | {"ticket": "a:b"}),
    "back_offs must be a whole number": text(back_offs=-1),
    "a limit's kind must be a string": text(limits=[{}]),
    "it must be JSON text, not 'yes'": "yes",
    "it must be JSON text, not {": {"v": 1},
    "it must be a JSON object": "[]",
    "it must name its task and id": '{"v":1}',
    "v must be a version number": text(v="1"),
    "it is 2,000,000 characters long": " " * 2_000_000,
    "it is nested too deeply": "[" * 900_000,
    "nested too deeply": text(later=json.loads("[" * 100 + "]" * 100)),
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_a_malformed_header_is_refused_with_its_reason(reason):
    with pytest.raises(MalformedHeader) as refusal:
        read(MALFORMED[reason])
    assert reason in str(refusal.value)


def test_no_header_and_another_calls_header_are_none():
    assert read(None) is read(text(id="2")) is read(text(task="other", lock=None)) is read(text(id="2", v=99)) is None


def test_a_later_version_or_a_required_limit_needs_a_later_worker():
    later = text(v=VERSION + 1, lock={"new": 1})
    for header in ('{"v":99}', later, text(limits=[{"kind": "quota", "optional": "true"}])):
        with pytest.raises(NewerHeader, match="upgrade this worker"):
            read(header)


def test_optional_additions_are_ignored_and_passed_on_where_the_first_release_allows_them():
    added = {"trace": {"span": 7}, "limits": [{"kind": "hint", "optional": True}]}
    header = read(text(lock=LOCK | {"new": 1}, lane=LANE | {"new": 1}, call=CALL | {"new": 1}, **added))
    assert json.loads(header.encode()) == json.loads(text(**added))
    assert header.for_attempt(1).unknown == added


def test_a_call_that_an_old_worker_would_run_wrongly_says_version_3_and_reads_back_whole():
    own = read(text())
    for version, fields in [
        (1, {"lock": own.lock}),
        (1, {"lock": own.lock, "joins": True}),  # an old worker skips such a duplicate, as it always has
        (3, {"lane": own.lane}),
        (3, {"lock": own.lock, "call": own.call}),
        (3, {"debounce": Debounce("doc", 2.0, 30.0)}),
        (3, {"lane": own.lane, "replaces": Replace("running", "group", "parent"), "order": 1_700_000_000_000_001}),
        (3, {"call": CallPart("call"), "joined": Joined("0", "job", "task 0", 12.5), "then": own}),
    ]:
        header = Header("job", "1", 0, **fields)
        assert json.loads(header.encode())["v"] == version and read(header.encode()) == header


def test_each_new_attempt_is_a_new_call_to_the_scheduler_and_replaces_nothing():
    first = read(text(back_offs=2, replaces={"mode": "running"}, debounce={"key": "k", "period": 1, "max_wait": 9}))
    later = [first.for_attempt(retries, rejections) for retries, rejections in [(1, 0), (2, 0), (0, 1), (1, 1)]]
    assert first.for_attempt(0) == first and len({header.call.id for header in (first, *later)}) == 5
    for header in later:
        assert header.call == CallPart(header.call.id) and header.lane == first.lane
        assert (header.back_offs, header.replaces, header.debounce) == (0, None, None)


@given(st.sampled_from(["debounce", "replaces", "joined", "then"]), anything)
def test_a_malformed_second_call_is_refused_with_a_reason(field, value):
    with pytest.raises((MalformedHeader, NewerHeader)):
        read(text(**{field: value}))
