"""Tasks with a mistake on their class. Each is named after the option that is wrong."""

from kombu.utils.imports import symbol_by_name

from celery_lockable import LockableTask, RateLimit

WARNINGS = {
    "lock_key": "a:{account}",
    "debounce_key": "a:{account}",
    "on_locked": "raise",
    "concurrency_limit": 2,
    "max_deliveries": 3,
    "run_limits": lambda task, account: [RateLimit("api:{account}", "1/s")],
}
FAULTS = {"debounce": 2}


def body(account):
    return account


def add_mistaken_tasks(app):
    for option, value in (WARNINGS | FAULTS).items():
        app.task(name=option, base=LockableTask, shared=False, lazy=False, **{option: value})(body)


def add_task_with_our_rate_limit(app, base):
    app.task(name="throttled", base=symbol_by_name(base), shared=False, lazy=False, rate_limit=RateLimit("a", 1))(body)
