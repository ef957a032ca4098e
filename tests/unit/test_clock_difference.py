"""A worker compares its results' times with Redis's, so it must tell a wrong clock from a slow reply."""

import pytest

from celery_lockable.scheduled_calls import chores


@pytest.mark.parametrize(
    ("redis_read", "round_trip", "ahead"),
    [(999.25, 1, 0), (990, 20, 0), (970, 0.002, 30), (1030, 0.002, -30)],
    ids=["slow reply", "outage", "ahead", "behind"],
)
def test_only_what_the_round_trip_cannot_explain_counts_as_a_wrong_clock(monkeypatch, redis_read, round_trip, ahead):
    monkeypatch.setattr(chores, "time", lambda: 1000)
    monkeypatch.setattr(chores, "monotonic", lambda: 50 + round_trip)
    assert chores.clock_ahead_of(redis_read * 1000, asked_at=50) == pytest.approx(ahead, abs=0.01)
