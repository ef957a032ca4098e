"""``celery -A tests.support.steered_app``: the test worker, with tasks that have costs and head starts too."""

from tests.support.steered_tasks import add_steered_tasks
from tests.support.worker_app import _config, app

add_steered_tasks(app, _config.parent)
