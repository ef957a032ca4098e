"""When the dashboard reads again, and when a page waits for that. The clock is the test's own."""

import queue

import pytest

from celery_lockable import RedisUnavailable
from celery_lockable.web import readings
from celery_lockable.web.readings import NoAnswerYet, Readings
from tests.support.waiting import wait_for


class Source:
    """Something to read. Each reading lasts until the test gives it an answer."""

    def __init__(self):
        self.now, self.readings, self.answers = 0, Readings(), queue.Queue()

    def get(self, name="lanes"):
        return self.readings.get(name, self._read, rest=10)

    def answer(self, reading, answer, after=0):
        self.now += after
        self.answers.put(answer)
        wait_for(lambda: reading.ended is not None)
        return reading

    def _read(self):
        if isinstance(answer := self.answers.get(timeout=30), Exception):
            raise answer
        return answer


@pytest.fixture
def source(monkeypatch):
    source = Source()
    monkeypatch.setattr(readings, "monotonic", lambda: source.now)
    return source


def test_pages_share_a_reading_while_it_is_taken_and_for_two_seconds_more(source):
    first = source.get()
    assert source.get() is first
    source.answer(first, "old")
    source.now += 1.9
    assert source.get() is first
    source.now += 0.2
    assert source.answer(source.get(), "new").value() == "new"


def test_a_slow_reading_is_used_for_longer_and_is_renewed_while_pages_show_it(source):
    first = source.answer(source.get(), "old", after=3)
    source.now += 31
    assert source.get() is first
    source.answers.put("new")
    wait_for(lambda: source.get().value() == "new")


def test_a_page_that_is_opened_much_later_waits_for_a_new_reading(source):
    source.answer(source.get(), "old", after=3)
    source.now += 3600
    assert source.answer(source.get(), "new").value() == "new"


def test_a_failure_is_shared_but_is_tried_again_soon(source):
    source.answer(source.get(), RedisUnavailable("silent"), after=3)
    with pytest.raises(RedisUnavailable):
        source.get().value()
    source.now += 2.1
    source.answers.put("back")
    wait_for(lambda: not source.get().outcome.exception())


def test_a_reading_that_hangs_holds_up_no_page_for_long_and_is_replaced_in_the_end(source):
    hung = source.get()
    source.now += 9
    with pytest.raises(NoAnswerYet):
        source.get().value()
    source.now += 300
    assert source.get() is not hung
    source.answers.put(None), source.answers.put(None)


def test_nothing_that_was_read_before_a_change_is_shown_after_it(source):
    source.answer(source.get(), "before", after=3)
    source.readings.forget()
    assert source.answer(source.get(), "after").value() == "after"


def test_only_the_readings_that_were_last_asked_for_are_kept(source):
    def get(name):
        return source.readings.get(name, list, rest=10)

    watched, left = get("watched"), get("left")
    for number in range(300):
        get(number)
        assert get("watched") is watched
    assert get("left") is not left
