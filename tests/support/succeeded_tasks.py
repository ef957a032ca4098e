"""Tasks with ``lock_until="succeeded"``. Two calls are duplicates if they agree in ``key`` and ``cents``."""

from functools import partial

from celery_lockable import LockableTask, RateLimit, Semaphore
from tests.support.history import History
from tests.support.tasks import LATE

ONCE = {
    "lock_until": "succeeded",
    "lock_period": 600,
    "lock_key": "charge:{key}",
    "lock_ignore": ("label", "returns", "resends", "script"),
}
TASKS = {
    "charge": {},
    "charge_late": LATE,
    "charge_quietly": {"ignore_result": True},
    "charge_laned": {"concurrency_key": "{key}"},
    "charge_limited": {"run_limits": [Semaphore("provider", 2), RateLimit("provider", "1000/s", burst=100)]},
    "charge_for": {"lock_period": None},
}
LARGE = "x" * 20_000


def add_tasks(app, directory):
    history, work = History(directory), type(app.tasks["plain"]).run

    def resend(name, key):
        again = app.tasks[name].delay(key, label=f"{key} again")
        history.write(resent=key, duplicate=again.duplicate)

    class Resending(LockableTask):
        def on_failure(self, error, task_id, args, kwargs, info):
            if kwargs.get("resends"):
                resend(self.name, args[0])

    def charge(self, key, cents=1, *, label=None, returns=None, resends=False, **script):
        """``script`` is for the body that all test tasks share."""
        label = work(self, key, label, **script)
        return {"large": [label, LARGE], "an object": object()}.get(returns, label)

    for name, options in TASKS.items():
        app.task(name=name, base=Resending, bind=True, shared=False, lazy=False, **ONCE | options)(charge)

    @app.task(name="resend", shared=False, lazy=False)
    def resend_from_an_errback(request, error, traceback):
        resend(request.task, request.args[0])


def add_to_site(site):
    add_tasks(site.app, site.directory)
    site.start_worker = partial(site.start_worker, app="tests.support.succeeded_app")
