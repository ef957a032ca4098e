"""Tasks with run limits. ``celery -A tests.support.limited_app`` has them beside the usual test tasks."""

import time
import urllib.error
import urllib.request

from celery_lockable import Lock, LockableError, LockableTask, RateLimit, ReadWriteLock, RLock, Semaphore
from tests.support.history import History
from tests.support.tasks import LATE

APP = "tests.support.limited_app"


def limit(text):
    """From "lock a", "rlock a", "read a", "write a", "semaphore a 3", "rate a 20/s" or "rate a 20/s 5"."""
    kind, name, *more = text.split()
    if kind == "rate":
        return RateLimit(name, more[0], burst=more[1] if more[1:] else 1)
    if kind in ("read", "write"):
        return getattr(ReadWriteLock(name), kind)
    return {"lock": Lock, "rlock": RLock, "semaphore": Semaphore}[kind](name, *more)


def add_limited_tasks(app, directory):
    """Each is called as ``task.delay(["lock a"], key, label, ...)``, with the arguments of ``tasks.work``."""
    history, work = History(directory), type(app.tasks["plain"]).run

    def listed(self, limits, *args, **kwargs):
        return [limit(text) for text in limits]

    def limited(self, limits, key="k", label=None, *, url=None, back_off=(), takes=None, **script):
        """``back_off`` has the arguments for one after each of the first runs. ``takes`` is a limit for the body."""
        earlier = len(history.runs(key if label is None else label)) if back_off else 0
        try:
            if url:
                urllib.request.urlopen(url, timeout=20).close()
        except urllib.error.HTTPError as error:
            try:
                raise self.back_off(error.headers["Retry-After"]) from None
            finally:
                history.write(backed_off=self.request.id)
        result = work(self, key, label, **script)
        if earlier < len(back_off):
            raise self.back_off(*back_off[earlier])
        if takes:
            try:
                with limit(takes) as lock:
                    return lock.fence
            except LockableError as error:
                return str(error)
        return result

    @app.task(name="backlog", bind=True, shared=False, lazy=False, ignore_result=True)
    def backlog(self, seconds):
        """It goes to the back of its queue for ever."""
        time.sleep(seconds)
        self.delay(seconds)

    for name, options in {
        "limited": {},
        "limited_acks_late": LATE,
        "limited_by_team": LATE | {"concurrency_key": "team:{key}", "concurrency_limit": 2},
        "limited_in_order": LATE | {"concurrency_key": "{key}"},
        "limited_once": {"lock_until": "finished", "lock_args": "key", "autoretry_for": (Exception,), "max_retries": 0},
    }.items():
        app.task(name=name, bind=True, shared=False, lazy=False, base=LockableTask, run_limits=listed, **options)(
            limited
        )
