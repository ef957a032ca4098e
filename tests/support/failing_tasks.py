"""Tasks whose failed calls are kept, or pause their lane. ``celery -A tests.support.failing_app`` has them too."""

from functools import partial

from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_lockable import LockableTask, RateLimit, Semaphore, operations
from celery_lockable.cli import lockable
from tests.support.history import History
from tests.support.tasks import BY_KEY, LATE
from tests.support.waiting import wait_for

APP = "tests.support.failing_app"
KEPT = {"base": LockableTask, "keep_failed": 600}
IN_A_LANE = {"base": LockableTask, "concurrency_key": "{key}"}
PAUSES = IN_A_LANE | {"concurrency_on_failure": "pause"}
TASKS = {
    "kept": KEPT,
    "kept_briefly": KEPT | {"keep_failed": 2},
    "kept_locked": BY_KEY | KEPT | {"lock_until": "finished"},
    "kept_period": BY_KEY | KEPT | {"lock_period": 600},
    "kept_limited": KEPT | {"run_limits": [Semaphore("database", 2)]},
    "kept_debounced": KEPT | {"debounce_period": 0.05, "debounce_key": "{key}"},
    "kept_hourly": KEPT | {"run_limits": [RateLimit("hourly", "1/h")]},
    "locked_and_limited": IN_A_LANE | {"lock_until": "finished", "run_limits": [Semaphore("database", 2)]},
    "never_kept": IN_A_LANE | {"keep_failed": 0},
    "hook": KEPT | IN_A_LANE,
    "hook_briefly": IN_A_LANE | {"keep_failed": 2},
    "hook_late": KEPT | IN_A_LANE | LATE | {"max_deliveries": 2},
    "hook_capped": KEPT | IN_A_LANE | {"concurrency_max_waiting": " 2 "},
    "hook_locked": KEPT | IN_A_LANE | {"lock_until": "finished"},
    "entry": PAUSES,
    "entry_kept": KEPT | PAUSES,
    "entry_late": PAUSES | LATE | {"max_deliveries": 2},
}


class UnprintableError(Exception):
    def __str__(self):
        raise AttributeError("code")


def add_failing_tasks(app, directory):
    """Each takes the arguments of ``tasks.work``, and some more."""
    history, work = History(directory), type(app.tasks["plain"]).run

    def body(self, key="k", label=None, *, back_off=(), fails_until=None, data=None, **script):
        """``back_off`` has the seconds for one after each of the first runs.

        Each run fails until ``fails_until`` is released.
        ``data`` is any argument. "unprintable" gives such an error, and "unstorable" such a result.
        """
        earlier = len(history.runs(key if label is None else label)) if back_off else 0
        result = work(self, key, label, **script)
        if earlier < len(back_off):
            raise self.back_off(back_off[earlier])
        if fails_until and not history.is_released(fails_until):
            raise ValueError(label)
        if data == "unprintable":
            raise UnprintableError
        return object() if data == "unstorable" else result

    for name, options in TASKS.items():
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(body)


def add_to_site(site):
    add_failing_tasks(site.app, site.directory)
    site.start_worker = partial(site.start_worker, app=APP)


def with_a_serial_queue(site):
    """Make the queue "serial" a serial queue, and return the options of a worker that reads it too."""
    site.configure(lockable_serial_queues=["serial"])
    site.queues.add("serial")
    return "-Q", "celery,serial"


def kept(app, count):
    """Wait until exactly so many calls are kept, and return each one's type of error by its task id."""
    found = {}

    def are_all_there():
        found.clear()
        found.update((call.task_id, call.error.partition(":")[0]) for call in operations.failed(app, limit=10_000))
        return len(found) == count

    wait_for(are_all_there, what=(f"{count} kept calls, but there are", found))
    return found


def failure_of(app, lane):
    """Wait until a failed call has paused the lane and has given up its slot, and return that failure."""

    def failure():
        info = operations.lane(app, lane)
        return not info.admitted and info.failure

    return wait_for(failure, what=f"a failure to pause the lane {lane!r}")


def results_of(app, task_ids):
    """Read the results afresh, as an AsyncResult remembers a failure."""
    wait_for(lambda: all(app.backend.get_task_meta(it, cache=False)["status"] == "SUCCESS" for it in task_ids))
    return [app.backend.get_task_meta(it, cache=False)["result"] for it in task_ids]


def signals_in(history, name):
    return [(it["sender"], it["key"], it["task_id"]) for it in history.events("signal") if it["signal"] == name]


def command(app, *arguments, answer=None, status=0):
    """Run ``celery lockable`` in this process, and return all that it printed."""
    context = CLIContext(app, no_color=True, workdir=None)
    result = CliRunner().invoke(lockable, arguments, obj=context, input=answer, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
