"""``celery -A tests.support.limited_app``: the test worker, with tasks that have run limits too."""

from tests.support.limited_tasks import add_limited_tasks
from tests.support.worker_app import _config, app

add_limited_tasks(app, _config.parent)
