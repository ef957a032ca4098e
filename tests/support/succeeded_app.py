"""``celery -A tests.support.succeeded_app``: the test worker, with the tasks of ``succeeded_tasks`` too."""

from celery.backends.redis import RedisBackend

from celery_lockable.task_locks import success
from tests.support.history import History
from tests.support.succeeded_tasks import add_tasks
from tests.support.waiting import wait_for
from tests.support.worker_app import _config, app

add_tasks(app, _config.parent)
history = History(_config.parent)


def store_badly(self, task_id, *args, store=RedisBackend.store_result, **kwargs):
    """Hold up or refuse the result of a call whose id asks for that, until the test releases "store"."""
    if task_id.startswith(("slow", "refused")) and not history.is_released("store"):
        history.write(storing=task_id)
        if task_id.startswith("refused"):
            raise ConnectionError("the result backend is away")
        wait_for(lambda: history.is_released("store"), 120)
    return store(self, task_id, *args, **kwargs)


def look_slowly(app, part, holder, look=success.result_of, **options):
    """Hold up a joined call that has found no result of "slow and watched", until the test releases "look"."""
    if not (found := look(app, part, holder, **options)) and holder.task_id == "slow and watched":
        history.write(looked=holder.task_id)
        wait_for(lambda: history.is_released("look"), 120)
    return found


RedisBackend.store_result, success.result_of = store_badly, look_slowly
