"""``celery -A tests.support.batch_app``: the test worker, with the tasks of ``batch_tasks`` too."""

from tests.support.batch_tasks import add_tasks
from tests.support.worker_app import app

add_tasks(app)
