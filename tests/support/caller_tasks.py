"""The test tasks, and some more whose declarations are what the tests of the caller's side are about."""

from pydantic import BaseModel

from celery_lockable import LockableTask, current_lease
from tests.support.history import History


class Request(BaseModel):
    id: int


def add_tasks(app, directory):
    history, common = History(directory), {"shared": False, "lazy": False}

    @app.task(name="declared_serial", queue="ledger", **common)
    def declared_serial(label):
        history.write(ran=label)

    @app.task(name="lacks_base", lock_until="finished", **common)
    def lacks_base():
        return "ran"

    @app.task(name="calls_directly", **common)
    def calls_directly(key):
        return app.tasks["laned"](key)

    @app.task(name="index", base=LockableTask, pydantic=True, concurrency_key="doc:{req.id}", **common)
    def index(req: Request):
        return [req.id, current_lease() is not None]

    @app.task(name="as_request", **common)
    def as_request(number):
        return {"id": number}

    @app.task(name="big", **common)
    def big(size):
        return "x" * size

    def fetch(self, host, label, hold=None, retry=None):
        """``retry`` is what the first attempt passes to ``self.retry``."""
        if retry and not self.request.retries:
            size = retry.pop("size", 0)
            raise self.retry(**{"countdown": 0, "args": (host, label + "x" * size)} | retry)
        return app.tasks["plain"].run(host, label, hold=hold)

    common |= {"base": LockableTask, "bind": True}
    app.task(name="fetch", **common)(fetch)
    app.task(name="fetch_laned", concurrency_key="host:{host}", **common)(fetch)
    app.task(name="fetch_locked", lock_until="finished", lock_key="host:{host}", **common)(fetch)
    app.task(name="fetch_once", lock_until="finished", **common)(fetch)
    app.task(name="fetch_plain", bind=True, shared=False, lazy=False)(fetch)
