"""The tasks that test workers run. All share one body, which the call's own arguments script."""

import os
import signal
import time
import uuid

from celery import Celery, group
from celery.exceptions import Ignore, Reject

from celery_lockable import Lock, LockableTask, LockLost, current_lease, signals
from tests.support.history import History

LATE = {"acks_late": True, "reject_on_worker_lost": True}
BY_KEY = {"base": LockableTask, "lock_args": ("key",), "lock_period": 0}

TASKS = {
    "plain": {},
    "plain_late": LATE,
    "plain_limited": {"rate_limit": "5/s"},
    "job": BY_KEY,
    "job_late": BY_KEY | LATE,
    "period": BY_KEY | {"lock_period": 30},
    "finished": BY_KEY | {"lock_until": "finished"},
    "finished_late": BY_KEY | LATE | {"lock_until": "finished"},
    "autoretrying": BY_KEY | {"lock_until": "finished", "autoretry_for": (ValueError,), "default_retry_delay": 0.2},
    "laned": BY_KEY | {"concurrency_key": "{key}"},
    "laned_late": BY_KEY | LATE | {"concurrency_key": "{key}"},
    "limited_late": BY_KEY | LATE | {"concurrency_key": "{key}", "max_deliveries": " 2 "},
    "coalesced": BY_KEY | LATE | {"lock_until": "started", "concurrency_key": "{key}"},
}


def make_app(config, directory):
    app = Celery("tests", set_as_current=False)
    app.conf.update(config)
    history = History(directory)

    def work(self, key="k", label=None, *, seconds=0, hold=None, spin=0, then=(), stubborn=False, inside=None):
        """``then`` lists how each run of this label ends: one of ``finish``'s words. Later runs return.

        With ``inside``, the body holds a Lock of that name.
        """
        if inside:
            with Lock(inside):
                return work(self, key, label, seconds=seconds, hold=hold, then=then)
        label, run, lease = key if label is None else label, uuid.uuid4().hex, current_lease()
        earlier = len(history.runs(label)) if then else 0
        request, fence = self.request, lease and lease.fence
        who = {"id": request.id, "retries": request.retries, "host": request.hostname, "pid": os.getpid()}
        history.write(run=run, started={"label": label, "key": key, "fence": fence, **who})
        try:
            if stubborn:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if seconds:
                time.sleep(seconds)
            busy_until = time.monotonic() + spin
            while time.monotonic() < busy_until:
                pass
            while hold and not history.is_released(hold):
                time.sleep(0.02)
            return finish(self, then[earlier] if earlier < len(then) else "return", key, label, lease)
        finally:
            history.write(run=run)

    for name, options in TASKS.items():
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(work)

    @app.task(name="echo", bind=True, shared=False, lazy=False, base=LockableTask)
    def echo(self, *args, **kwargs):
        history.write(echo=[args, kwargs], id=self.request.id, headers=self.request.headers)
        return list(args)

    @app.task(name="errback", shared=False, lazy=False)
    def errback(request, error, traceback):
        history.write(errback=request.id, error=type(error).__name__)

    @app.task(name="broken_errback", shared=False, lazy=False)
    def broken_errback(request, error, traceback):
        history.write(errback=request.id)
        raise ConnectionRefusedError("the mail server is down")

    return app


def finish(task, how, key, label, lease):
    match how:
        case "raise":
            raise ValueError(label)
        case "retry":
            raise task.retry(countdown=0.5, max_retries=2)
        case "retry_tomorrow":
            raise task.retry(countdown=86400)
        case "retry_now":
            try:
                raise task.retry(countdown=0, max_retries=2)
            finally:
                time.sleep(0.3)  # the retry is in the broker while this attempt still runs
        case "ignore":
            raise Ignore
        case "reject":
            raise Reject(requeue=False)
        case "requeue":
            raise Reject(requeue=True)
        case "replace":
            return task.replace(task.s(key, f"{label} replaced"))
        case "replace_by_a_chain":
            return task.replace(task.si(key, f"{label} between") | task.si(key, f"{label} replaced"))
        case "replace_by_a_group":
            return task.replace(group(task.si(key, f"{label} replaced")))
        case "again":
            task.delay(key, label, then=task.request.kwargs["then"])
        case "run_out_of_memory":
            raise MemoryError
        case "exit":
            raise SystemExit(3)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "check_or_raise":
            lease.check()
        case "check":
            try:
                lease.check()
            except LockLost:
                return "lost"
    return label


def record_signals(directory):
    history = History(directory)

    def record(signal, sender, **details):
        history.write(signal=signal.name, sender=sender, **{k: v for k, v in details.items() if k != "conflict"})

    for name in signals.__all__:
        if not name.startswith("run_") or history.is_released("run signals"):
            getattr(signals, name).connect(record, weak=False)
