"""A very long lane, without the time that making its calls would take."""

from contextlib import contextmanager

from celery_lockable import runtime

PADDING = 10_100


@contextmanager
def in_the_middle_of_a_long_lane(app, redis, lane):
    """For as long as this lasts, the lane's parked calls have PADDING entries before them and as many after."""
    waiting = runtime.store_for(app).keys.lane(lane).waiting
    redis.lpush(waiting, *["1:earlier"] * PADDING), redis.rpush(waiting, *[f"{10**14}:later"] * PADDING)
    yield
    redis.ltrim(waiting, PADDING, -PADDING - 1)
