"""``celery -A tests.support.failing_app``: the test worker, with the tasks of ``failing_tasks`` too."""

from tests.support.failing_tasks import add_failing_tasks
from tests.support.limited_app import _config, app

add_failing_tasks(app, _config.parent)
if app.conf.get("is_faulty"):  # a wrong option that shows only with a call
    type(app.tasks["hook"]).concurrency_limit = lambda *args, **kwargs: "many"
