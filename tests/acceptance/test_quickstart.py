"""The quickstart's code, as it stands in the docs and the README."""

import re

import pytest

from tests.support.site import ROOT


@pytest.mark.parametrize("page", ["docs/index.md", "README.md"])
def test_the_quickstart_runs(celery_setup, page):
    text = (ROOT / page).read_text().replace("redis://localhost:6379/0", celery_setup.redis.url)
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for name, code in zip(("celeryconfig.py", "tasks.py", "calls.py"), blocks, strict=True):
        (celery_setup.directory / name).write_text(code)
    celery_setup.start_worker(app="tasks")
    caller = celery_setup.spawn("caller", "calls.py")
    assert caller.wait() == 0, caller.logs()


def test_the_examples_of_second_calls_run(celery_setup):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/second-calls.md").read_text(), re.DOTALL)
    tasks, calls = zip(*(block.rsplit("\n\n\n", 1) for block in blocks), strict=True)
    start = "from celery_lockable import LockableTask\nfrom tests.support.worker_app import app"
    (celery_setup.directory / "tasks.py").write_text("\n".join([start, *tasks]))
    celery_setup.start_worker(app="tasks")
    caller = celery_setup.spawn("caller", "-c", "\n".join(["from tasks import *", *calls]))
    assert caller.wait() == 0, caller.logs()
