"""``celery -A tests.support.second_call_app``: the test worker, with the tasks of ``second_call_tasks`` too."""

from tests.support.limited_app import app
from tests.support.second_call_tasks import add_tasks

add_tasks(app)
