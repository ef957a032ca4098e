"""``celery -A tests.support.second_call_app``: the test worker, with the tasks of ``second_call_tasks`` too."""

from celery.backends.redis import RedisBackend

from tests.support.history import History
from tests.support.limited_app import _config, app
from tests.support.second_call_tasks import add_tasks
from tests.support.waiting import wait_for

add_tasks(app)


def tell_chord_slowly(self, request, *args, tell=RedisBackend.on_chord_part_return, **kwargs):
    """Celery stores a result, and only then tells the chord."""
    if request.task == "slow_to_store":
        (history := History(_config.parent)).write(storing=request.id)
        wait_for(lambda: history.is_released("store"))
    return tell(self, request, *args, **kwargs)


RedisBackend.on_chord_part_return = tell_chord_slowly
