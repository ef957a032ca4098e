"""``celery -A tests.support.caller_worker``: a worker that also has the tasks of ``caller_tasks``."""

import os
from pathlib import Path

from tests.support.caller_tasks import add_tasks
from tests.support.worker_app import app

add_tasks(app, Path(os.environ["SITE_CONFIG"]).parent)
