"""Tasks that take their items in batches of five. A run's label in the history is its items, and so is its result."""

from functools import partial

from pydantic import BaseModel

from celery_lockable import LockableTask, RateLimit
from tests.support.tasks import LATE

SIZE = 5
SOON = {"base": LockableTask, "batch_arg": "items", "batch_size": SIZE, "batch_wait": 0.05}
#: No test waits this long, so such a batch runs only once it is full.
WHEN_FULL = SOON | {"batch_wait": 300}
IN_ORDER = LATE | {"concurrency_key": "{key}"}
TASKS = {
    "batch": SOON,
    "batch_in_order": SOON | IN_ORDER,
    "batch_in_a_second": SOON | {"batch_wait": 1},
    "batch_at_a_rate": SOON | {"run_limits": [RateLimit("api", "5/s")]},
    "full_batch": WHEN_FULL,
    "full_batch_late": WHEN_FULL | LATE,
    "full_batch_in_order": WHEN_FULL | IN_ORDER,
    "full_batch_kept": WHEN_FULL | {"keep_failed": 300},
}


class Shop(BaseModel):
    number: int


def add_tasks(app):
    work = type(app.tasks["plain"]).run

    def index(self, key, items, **script):
        return work(self, key, items, **script)

    for name, options in TASKS.items():
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(index)

    @app.task(name="full_batch_with_a_model", shared=False, lazy=False, pydantic=True, **WHEN_FULL)
    def with_a_model(shop: Shop, items: list[int]):
        return [shop.number, items]


def add_to_site(site):
    """Give the site these tasks. Its workers use threads, which start quickly, unless the test says otherwise."""
    add_tasks(site.app)
    site.start_worker = partial(site.start_worker, app="tests.support.batch_app", pool="threads")


def one_by_one(task, key, items=range(SIZE), script=None, **options):
    """Make a call for each item, and return their results."""
    return [task.apply_async((key, [item]), script, **options) for item in items]


def items_of(runs):
    return [item for run in runs for item in run.label]
