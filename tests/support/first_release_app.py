"""The test app, in a process that must run an earlier release. ``python -m`` runs one of ``upgrade_steps`` with it."""

import json
import os
import sys
from pathlib import Path

import celery_lockable
from tests.support import upgrade_steps
from tests.support.history import History
from tests.support.worker_app import app

_package = Path(celery_lockable.__file__).parent
assert not (_package / "store/scheduler.py").exists(), f"{_package} is not an earlier release"
if hasattr(celery_lockable, "RateLimit"):  # the first release has no run limits, debounce or joining
    import tests.support.second_call_app  # noqa: F401

if __name__ == "__main__":
    history = History(Path(os.environ["SITE_CONFIG"]).parent)
    history.write(answer=getattr(upgrade_steps, sys.argv[1])(app, history, *json.loads(sys.argv[2])), pid=os.getpid())
