"""``celery -A tests.support.worker_app``: the test tasks, with the configuration that a Site wrote."""

import os
import pickle
from pathlib import Path

from tests.support.tasks import make_app, record_signals

_config = Path(os.environ["SITE_CONFIG"])
app = make_app(pickle.loads(_config.read_bytes()), _config.parent)
app.set_default()
record_signals(_config.parent)
