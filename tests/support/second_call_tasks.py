"""Tasks that debounce, replace or join a second call. The first release refuses these options, so they stand apart."""

from functools import partial

from tests.support.tasks import BY_KEY, LATE

NEWEST = BY_KEY | {"concurrency_key": "{key}"}
TASKS = {
    "debounced": BY_KEY | LATE | {"debounce_period": 1, "debounce_key": "{key}"},
    "newest_waiting": NEWEST | {"concurrency_replace": "waiting"},
    "newest_running": NEWEST | {"concurrency_replace": "running"},
    "newest_running_late": NEWEST | LATE | {"concurrency_replace": "running", "autoretry_for": (Exception,)},
    "slow_to_store": NEWEST | {"concurrency_replace": "running"},
    "joining": BY_KEY | {"lock_until": "finished", "on_locked": "join"},
    "joining_late": BY_KEY | LATE | {"lock_until": "finished", "on_locked": "join"},
    "joining_started": BY_KEY | {"lock_until": "started", "on_locked": "join"},
}


def add_tasks(app):
    for name, options in TASKS.items():
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(type(app.tasks["plain"]).run)

    @app.task(name="calls_itself", bind=True, shared=False, lazy=False, **TASKS["joining"])
    def calls_itself(self, key, how):
        """It sends a duplicate of itself, directly or through another task, and waits for that."""
        if how == "replace":
            return self.replace(app.tasks["plain"].si("between") | self.si(key, "return"))
        again = self.si(key, "return").set(task_id="the duplicate")
        if how != "return":
            (again if how == "directly" else app.tasks["plain"].si("between") | again).delay()
            return repr(app.AsyncResult("the duplicate").get(20, propagate=False, disable_sync_subtasks=False))
        return "ran"

    @app.task(name="replaced_by_plain", bind=True, shared=False, lazy=False, **BY_KEY, lock_until="finished")
    def replaced_by_plain(self, key):
        return self.replace(app.tasks["plain"].si(key, hold="end"))


def add_to_site(site):
    add_tasks(site.app)
    site.start_worker = partial(site.start_worker, app="tests.support.second_call_app")
