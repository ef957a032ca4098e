"""Tasks with costs and head starts. ``celery -A tests.support.steered_app`` has them beside ``limited_tasks``."""

from celery_lockable import LockableTask, RateLimit
from tests.support.limited_tasks import add_limited_tasks

APP = "tests.support.steered_app"


def add_steered_tasks(app, directory):
    """Each is called as ``task.delay(label, estimate, used)``, with the further arguments of ``tasks.work``."""
    add_limited_tasks(app, directory)
    work = type(app.tasks["plain"]).run

    def priced(self, label, estimate, used=(), *, paying=False, rate="1/h", burst=100, **script):
        """It reports each cost in ``used``."""
        for cost in used:
            self.report_cost(cost)
        return work(self, label, **script)

    def own_rate(self, label, estimate, used=(), *, rate="1/h", burst=100, **_):
        return [RateLimit("tokens", rate, burst=burst, cost=estimate)]

    def for_paying(self, *_, paying=False, **__):
        return 120 if paying else None

    shared = {"bind": True, "shared": False, "lazy": False, "base": LockableTask, "head_start": for_paying}
    listed = [RateLimit("requests", "1000/s", burst=1000), RateLimit("tokens", "1/h", burst=100, cost="{estimate}")]
    app.task(name="priced", run_limits=listed, **shared)(priced)
    app.task(name="priced_by_method", run_limits=own_rate, keep_failed=600, **shared)(priced)
