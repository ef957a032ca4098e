"""The application of a worker or a dashboard that has the tasks of ``dashboard_tasks``."""

from tests.support.dashboard_tasks import add_dashboard_tasks
from tests.support.worker_app import _config, app

add_dashboard_tasks(app, _config.parent)
