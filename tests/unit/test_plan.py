from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from celery_lockable.serial.owners import Member
from celery_lockable.serial.plan import PoolGauge, assign

QUEUES = tuple("abcdefghij")


@st.composite
def rosters(draw, wants=st.sets(st.sampled_from(QUEUES)), full=st.booleans()):  # noqa: B008
    tokens = [f"w{number}" for number in range(draw(st.integers(1, 4)))]
    owners = draw(st.dictionaries(st.sampled_from(QUEUES), st.sampled_from(tokens)))
    return {
        token: Member(token, tuple(draw(wants)), tuple(q for q in owners if owners[q] == token), draw(full))
        for token in tokens
    }


def settle(members, stalled=()):
    for _ in range(10):
        plan = assign(members, (), stalled)
        after = {t: replace(m, owns=tuple(sorted(q for q in plan if plan[q] == t))) for t, m in members.items()}
        if after == members:
            return plan
        members = after
    raise AssertionError("queues keep moving")


@given(rosters(), st.sets(st.sampled_from(QUEUES)))
def test_every_wanted_queue_that_is_not_paused_goes_to_a_worker_that_wants_it(members, paused):
    plan = assign(members, paused)
    assert plan.keys() == {queue for member in members.values() for queue in member.wants} - paused
    assert all(queue in members[token].wants for queue, token in plan.items())
    assert plan == assign(dict(reversed(members.items())), paused)


@given(rosters(), st.sets(st.sampled_from(QUEUES)))
def test_queues_stop_moving(members, stalled):
    assert settle(members, stalled).keys() == assign(members, ()).keys()


@given(st.booleans().flatmap(lambda full: rosters(wants=st.just(QUEUES), full=st.just(full))))
def test_like_workers_end_with_even_shares_whether_all_are_idle_or_all_are_full(members):
    shares = Counter(settle(members, stalled=QUEUES).values())
    assert max(shares.values()) - min(shares[token] for token in members) <= 1


def test_only_a_stalled_queue_leaves_a_full_worker_and_only_for_one_with_room():
    members = {"busy": Member("busy", ("a", "b"), ("a", "b"), True), "idle": Member("idle", tuple("abc"), ("c",))}
    assert assign(members, (), {"b"}) == {"a": "busy", "b": "idle", "c": "idle"}
    members["idle"] = replace(members["idle"], full=True)
    assert assign(members, (), {"b"}) == {"a": "busy", "b": "busy", "c": "idle"}


def test_one_look_at_a_pool_does_not_change_what_its_worker_says_however_late_it_comes():
    gauge, said = PoolGauge(), []
    for second, look in enumerate("F.FF.F..F."):
        gauge.note(look == "F", second)
        said.append("F" if gauge.is_full else ".")
    assert "".join(said) == "...FFFF..."
