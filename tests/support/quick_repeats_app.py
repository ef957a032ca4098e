"""``celery -A tests.support.quick_repeats_app``: the test worker, with the pauses between a call's repeats cut short.

Twenty deaths would otherwise take over four minutes. The longest pause is still spent in Redis, as it normally is.
"""

from celery_lockable.limits import delivery_counts
from tests.support.worker_app import app

delivery_counts.FIRST_PAUSE, delivery_counts.LONGEST_PAUSE, delivery_counts._LONG_PAUSE = 0.001, 0.3, 0.15

__all__ = ["app"]
