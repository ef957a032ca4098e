"""A worker checks the private parts of Celery that it relies on, and one more limit needs no change to its core."""

from importlib import metadata

import pytest

from tests.support.waiting import wait_for

WORKER = """
from tests.support.worker_app import app
{change}
"""

RENAMED = {
    ("billiard", "_is_alive"): "from billiard.process import BaseProcess; del BaseProcess._is_alive",
    ("kombu", "Consumer._basic_consume"): "import kombu; del kombu.Consumer._basic_consume",
    ("celery", "_already_cancelled"): "from celery.worker.request import Request; del Request._already_cancelled",
}

CURFEW = """
from pathlib import Path
from celery_lockable.limits.protocol import Limit
from celery_lockable.model.verdicts import GRANTED, Wait
from celery_lockable.worker import dispatcher


class Curfew(Limit):
    arrival_order = start_order = 50

    async def reserve(self, start):
        Path("asked").touch()
        return GRANTED if Path("morning").exists() else Wait(0.5, "the morning")

    async def release(self, ending):
        Path(ending.name).touch()


def with_curfew(self, *args, build=dispatcher.Dispatcher.__init__, **others):
    build(self, *args, **others)
    self._kinds.append(lambda received: [Curfew()])


dispatcher.Dispatcher.__init__ = with_curfew
"""


def start_changed_worker(site, change, **options):
    (site.directory / "changed.py").write_text(WORKER.format(change=change))
    return site.start_worker(app="changed", **options)


@pytest.mark.parametrize(("package", "attribute"), RENAMED)
def test_a_worker_refuses_to_start_without_a_private_part(celery_setup, package, attribute):
    celery_setup.tasks["finished"].delay()
    worker = start_changed_worker(celery_setup, RENAMED[package, attribute], wait=False)
    assert worker.wait() != 0
    assert f"{package} {metadata.version(package)}: " in worker.logs() and f"attribute {attribute!r}" in worker.logs()
    assert not celery_setup.history.runs()


def test_a_new_kind_of_limit_holds_a_call_outside_the_pool_and_the_others_are_undone(celery_setup):
    task, folder = celery_setup.tasks["coalesced"], celery_setup.directory
    start_changed_worker(celery_setup, CURFEW, concurrency=1)
    result = task.delay("k")
    wait_for((folder / "asked").exists)
    assert celery_setup.tasks["plain"].delay("plain").get(30) == "plain"
    wait_for(lambda: task.is_locked("k"))  # a "started" lock is freed as it is reserved, and the undo takes it again
    (folder / "morning").touch()
    assert result.get(30) == "k" and celery_setup.history.labels() == ["plain", "k"]
    wait_for((folder / "DONE").exists)
    celery_setup.no_keys_left()
