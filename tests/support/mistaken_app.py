"""``celery -A tests.support.mistaken_app``: the test worker, with tasks that have mistakes on their class."""

from tests.support.mistaken_tasks import add_mistaken_tasks, add_task_with_our_rate_limit
from tests.support.worker_app import app

add_mistaken_tasks(app)
if base := app.conf.get("base_with_rate_limit"):
    add_task_with_our_rate_limit(app, base)
