"""A very long lane, without the time that making its calls would take."""

from contextlib import contextmanager

from celery_lockable import runtime

PADDING = 10_100


@contextmanager
def in_the_middle_of_a_long_lane(app, redis, lane):
    """For as long as this lasts, the lane's parked calls have PADDING entries before them and as many after."""
    parked = f"{runtime.store_for(app).keys.scheduler}parked:{lane}"
    padding = {f"{side} {n}": place for side, place in (("earlier", 1), ("later", 9e15)) for n in range(PADDING)}
    redis.zadd(parked, padding)
    yield
    redis.zrem(parked, *padding)
