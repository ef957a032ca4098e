"""An operator's release takes a lock only from the holders that the operator was shown."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_lockable import Lock, ReadWriteLock, RLock, Semaphore, operations, runtime
from celery_lockable.cli import changing, lockable
from celery_lockable.operations.change_log import recent_changes
from celery_lockable.task_locks.claims import Claim, ClaimState, TaskLock
from celery_lockable.web import create_app
from tests.support.pages import form_of, words
from tests.support.waiting import wait_for

LOCKS = {
    "Lock": ("lock", lambda: Lock("k", renew=False)),
    "RLock": ("lock", lambda: RLock("k", renew=False)),
    "Semaphore": ("semaphore", lambda: Semaphore("k", 1, renew=False)),
    "read": ("read-write", lambda: ReadWriteLock("k", renew=False).read),
    "write": ("read-write", lambda: ReadWriteLock("k", renew=False).write),
}


class Hold:
    """The key "k", held by this process. ``pass_on`` gives it to a holder with the same host, pid and task id."""

    def __init__(self, app, name, first_thread, second_thread):
        self._app, self._threads = app, [first_thread, second_thread]
        self.kind, self._make = LOCKS.get(name, ("task", None))
        self._name = name
        self._take()

    def _take(self):
        if self._make:
            thread, lock = self._threads.pop(), self._make()
            assert thread.submit(lock.acquire, timeout=0).result()
            self._release = lambda: thread.submit(lock.release).result()
        elif self._name == "task":
            job = self._app.tasks["job"]
            assert not job.apply_async(lock=60, lock_key="k", task_id="same").duplicate
            self._release = partial(self._run, self._task_lock().unlock())
        else:  # a worker gives one ticket to all calls that plain Celery sent with one id
            claim = Claim("same.0.0", "same", "job", "period")
            assert not self._run(self._task_lock().admit(claim, ClaimState.PERIOD, 60, "request"))
            wait_for(lambda: self.holders()[0].age > 0)
            self._release = partial(self._run, self._task_lock().unlock())

    def _task_lock(self):
        return TaskLock(runtime.store_for(self._app), "k")

    def _run(self, command):
        return runtime.store_for(self._app).run(command)

    def pass_on(self):
        self._release()
        self._take()

    def holders(self):
        return operations.holders(self._app, "k", kind=self.kind)


@pytest.fixture(params=[*LOCKS, "task", "reused ticket"])
def hold(request, site, monkeypatch):
    monkeypatch.setattr("celery_lockable.web.pages.ask_for_slow_parts", lambda: None)
    new_thread = partial(ThreadPoolExecutor, 1, initializer=site.app.set_current)
    with new_thread() as first, new_thread() as second:
        yield Hold(site.app, request.param, first, second)


def by_command(app, kind, monkeypatch, while_asked):
    monkeypatch.setattr(changing, "confirm", lambda question: while_asked())
    context = CLIContext(app, no_color=True, workdir=None)
    return CliRunner().invoke(lockable, ["release", "k", "--kind", kind], obj=context, catch_exceptions=False).output


def by_dashboard(app, kind, monkeypatch, while_asked):
    client = create_app(app, allow_changes=True, password="p").test_client()
    address, auth = f"/release?kind={kind}&key=k", ("ann", "p")
    form = form_of(client.get(address, auth=auth))
    while_asked()
    outcome = client.post(address, data=form, auth=auth).location
    wait_for(lambda: all(change.state != "running" for change in recent_changes(app)))
    return words(client.get(outcome, auth=auth))


@pytest.mark.parametrize("release", [by_command, by_dashboard])
def test_a_lock_that_passes_on_while_the_operator_is_asked_is_not_released(site, hold, release, monkeypatch):
    assert "changed hands" in release(site.app, hold.kind, monkeypatch, hold.pass_on)
    assert hold.holders()
    assert "Released the" in release(site.app, hold.kind, monkeypatch, lambda: None)
    assert not hold.holders()


@pytest.mark.parametrize("release", [by_command, by_dashboard])
def test_a_lock_that_passes_on_at_the_last_moment_is_not_released(site, hold, release, monkeypatch):
    real_release = operations.release

    def pass_on_and_release(*args, **kwargs):
        hold.pass_on()
        return real_release(*args, **kwargs)

    monkeypatch.setattr(operations, "release", pass_on_and_release)
    assert "changed hands" in release(site.app, hold.kind, monkeypatch, lambda: None)
    assert hold.holders()
