"""How a worker shares its free pool slots between the broker's messages and the calls that wait in Redis."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from celery_lockable.worker.turns import QueuedRequest, Turns


@dataclass(eq=False)
class Message:
    """The message of a scheduled call."""

    band: int = 0
    is_held: bool = True


@dataclass(eq=False)
class Call:
    is_taken: bool = True
    needs_its_pool_slot: bool = True


def request(name, band=0):
    return QueuedRequest(name, band)


def turns_with(slots, *queued):
    turns = Turns(lambda: slots, is_plain=lambda name: name != "guarded")
    turns.queue.extend(queued)
    return turns


def names(share):
    return [each.raw for each in share.requests]


@pytest.fixture
def pass_time(monkeypatch):
    passed = []
    monkeypatch.setattr("celery_lockable.worker.turns.monotonic", lambda: sum(passed))
    return passed.append


def test_a_kind_that_has_no_rival_gets_every_slot():
    share = turns_with(3, *map(request, "abcd")).share_out(None, None, can_ask=True)
    assert (names(share), share.calls) == (["a", "b", "c"], 0)
    assert turns_with(3).share_out(0, None, can_ask=True).calls == 3


def test_a_slot_is_not_free_while_a_task_has_it_or_a_step_has_asked_for_it():
    turns = turns_with(4, request("a"))
    turns.share_out(None, None, can_ask=True)
    turns.calls.add(call := Call())
    turns.asked = 1
    assert turns.count_free() == 1
    call.needs_its_pool_slot = False
    turns.leave("a"), turns.leave("a"), turns.leave("a request that never had a slot")
    assert turns.count_free() == 3


def test_a_pool_that_has_shrunk_starts_nothing():
    turns = turns_with(1, request("a"))
    turns.calls |= {Call(), Call()}
    share = turns.share_out(0, None, can_ask=True)
    assert (share.requests, share.calls) == ([], 0)


def test_the_more_urgent_kind_goes_first_even_if_it_has_more_tasks_running():
    turns = turns_with(3, request("a", band=6))
    turns.calls.add(Call())
    share = turns.share_out(3, None, can_ask=True)
    assert (names(share), share.calls) == ([], 2)
    assert share.least_urgent == 6  # Redis must not fill those slots with calls that are less urgent than the request
    share = turns_with(3, *map(request, "abc")).share_out(3, None, can_ask=True)
    assert (names(share), share.calls) == (["a", "b", "c"], 0)


def test_a_scheduled_calls_message_keeps_its_place_among_plain_requests():
    turns = turns_with(2, message := Message(), request("a"), request("b"))
    share = turns.share_out(None, None, can_ask=False)
    assert (share.messages, share.requests) == ([], [])
    share = turns.share_out(None, None, can_ask=True)
    assert (share.messages, names(share)) == ([message], ["a"])


def test_the_calls_share_of_the_pool_is_kept_until_redis_can_be_asked():
    turns = turns_with(4, *map(request, "abcd"))
    share = turns.share_out(0, None, can_ask=False)
    assert (names(share), share.calls) == (["a", "b"], 0)
    share = turns.share_out(0, None, can_ask=True)
    assert (names(share), share.calls) == ([], 2)


def test_while_redis_is_silent_every_plain_request_passes():
    turns = turns_with(1, request("a"), message := Message(), request("b"))
    share = turns.let_requests_pass()
    assert (names(share), share.messages, len(turns.queue)) == (["a", "b"], [message], 0)


def held_up(turns, *, can_ask=False, ready_band=None):
    return turns.share_out(ready_band, None, can_ask=can_ask, is_held_up=True)


def test_while_redis_is_slow_plain_requests_pass_guarded_work_for_half_of_the_pool():
    turns = turns_with(4, Message(), request("guarded"), *map(request, "abcd"))
    turns.asked = 4
    assert names(turns.share_out(None, None, can_ask=False)) == []
    assert names(held_up(turns)) == ["a", "b"] and names(held_up(turns)) == []
    turns.leave("a")
    assert names(held_up(turns)) == ["c"]
    turns.asked = 0
    share = held_up(turns, can_ask=True)
    assert (len(share.messages), names(share)) == (1, ["guarded"])


def test_while_redis_is_slow_a_pool_of_one_takes_turns_and_lends_nothing():
    turns, given = turns_with(1, Message(), Message(), *map(request, "abc")), []
    while turns.queue:
        share = held_up(turns, can_ask=True)
        given += names(share) + ["message"] * len(share.messages)
        turns.asked = len(share.messages)
        assert names(held_up(turns)) == []
        turns.asked = 0
        turns.leave(given[-1])
    assert given == ["a", "message", "b", "message", "c"]


def test_plain_requests_that_pass_leave_a_message_its_turn_beside_the_calls_from_redis():
    turns, given = turns_with(2, Message(), request("a")), []
    for _ in range(2):
        share = held_up(turns, can_ask=True, ready_band=0)
        given += names(share) + ["call"] * share.calls + ["message"] * len(share.messages)
    assert given == ["a", "call", "message"]


def test_a_slow_redis_lets_no_plain_request_pass_more_urgent_work():
    assert names(held_up(turns_with(4, Message(band=3), request("a", band=6), request("b", band=3)))) == ["b"]
    turns = turns_with(4, request("a", band=6))
    assert names(held_up(turns, ready_band=3)) == []


def test_a_message_that_has_gone_back_to_the_broker_gets_no_slot():
    turns = turns_with(1, Message(is_held=False), message := Message())
    assert [each is message for each in turns.share_out(None, None, can_ask=True).messages] == [True]


@pytest.mark.parametrize(("plain_run", "rate_wait", "kept"), [(1, 0.1, 1), (0.01, 0.1, 0), (60, 1, 0)])
def test_one_slot_is_kept_for_a_rate_only_if_its_wait_is_short_and_a_plain_task_would_outlast_it(
    pass_time, plain_run, rate_wait, kept
):
    turns = turns_with(4)
    for number in range(10):
        turns.queue.append(request(number))
        turns.share_out(None, None, can_ask=True)
        pass_time(plain_run)
        turns.leave(number)
    turns.queue.extend(map(request, "abcd"))
    assert len(turns.share_out(None, rate_wait, can_ask=True).requests) == 4 - kept


class BusyWorker:
    """Both backlogs are endless. Time goes in ticks, and one step to Redis is on its way at a time."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.size, self.round_trip = chance.randint(1, 8), chance.randint(1, 2)
        self.longest = {kind: chance.choice([20, 60, 200]) for kind in ("request", "call")}
        self.turns = turns_with(self.size, *map(request, range(5000)))
        self.ends_at, self.answer_at = {}, None
        self.given, self.requests, self.slot_ticks = [], [], Counter()

    def tick(self, now, *, is_held_up):
        turns = self.turns
        for task in [task for task, end in self.ends_at.items() if end == now]:
            del self.ends_at[task]
            turns.leave(task), turns.calls.discard(task)
        if now == self.answer_at:
            for call in [Call() for _ in range(turns.asked)]:
                turns.calls.add(call)
                self._start(call, "call", now)
            turns.asked, self.answer_at = 0, None
        can_ask = self.answer_at is None
        share = turns.share_out(0, None, can_ask=can_ask, is_held_up=is_held_up)
        if share.calls:
            assert can_ask
            turns.asked, self.answer_at = share.calls, now + self.round_trip
        for each in share.requests:
            self._start(each.raw, "request", now)
        self.requests += names(share)
        self.given += ["call"] * share.calls + ["request"] * len(share.requests)
        self.slot_ticks.update(request=len(turns.requests), call=len(turns.calls) + turns.asked)
        assert len(self.ends_at) + turns.asked <= self.size
        assert not (can_ask and turns.count_free())

    def _start(self, task, kind, now):
        self.ends_at[task] = now + self.chance.randint(5, self.longest[kind])


@pytest.mark.parametrize("is_held_up", [False, True])
def test_neither_backlog_keeps_the_other_waiting_however_long_its_tasks_are(is_held_up):
    ticks = 1000
    for seed in range(40):
        worker = BusyWorker(seed)
        for now in range(ticks):
            worker.tick(now, is_held_up=is_held_up)
        assert worker.requests == list(range(len(worker.requests))), seed
        if worker.size == 1 and is_held_up:  # a plain request passes, and then the first in the queue has its turn
            assert {*worker.given[1::3]} == {"call"} and worker.given.count("request") > len(worker.given) / 2, seed
        elif worker.size == 1:
            assert {*worker.given[::2]} == {"call"} and {*worker.given[1::2]} == {"request"}, seed
        for kind in ("request", "call"):
            assert worker.slot_ticks[kind] >= 0.9 * ticks * (worker.size // 2), (seed, kind)
