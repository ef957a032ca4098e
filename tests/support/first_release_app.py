"""The test app, in a process that must run the first release. ``python -m`` runs one of ``upgrade_steps`` with it."""

import json
import os
import sys
from pathlib import Path

import celery_lockable
from tests.support import upgrade_steps
from tests.support.history import History
from tests.support.worker_app import app

_package = Path(celery_lockable.__file__).parent  # only the first release has calls/header.py
assert (_package / "calls/header.py").exists(), f"{_package} is not the first release"

if __name__ == "__main__":
    history = History(Path(os.environ["SITE_CONFIG"]).parent)
    history.write(answer=getattr(upgrade_steps, sys.argv[1])(app, history, *json.loads(sys.argv[2])), pid=os.getpid())
