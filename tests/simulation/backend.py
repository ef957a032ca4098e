"""A result backend, with one state for each task id."""

import json

from celery import states

from tests.simulation.blocking import is_blocking, wait_for
from tests.simulation.processes import Pause


class Backend:
    def __init__(self, world):
        self._world, self.results = world, {}

    def _take_time(self):
        """A coroutine has waited already, as it awaits each blocking call."""
        if is_blocking():
            wait_for(Pause(self._world.latency()))

    def store(self, task_id, state, result=None):
        """As in Celery, nothing overwrites a success."""
        if self.state_of(task_id) != states.SUCCESS:
            self.results[task_id] = {"status": state, "result": result, "date_done": self._world.clock.now}

    def state_of(self, task_id):
        return self.results.get(task_id, {}).get("status", states.PENDING)

    def get_task_meta(self, task_id, cache=True):
        self._take_time()
        return self.results.get(task_id, {"status": states.PENDING})

    def mark_as_failure(self, task_id, error, *, request, state, store_result, **_):
        self._take_time()
        if store_result:
            self.store(task_id, state, error)
        self._world.checks.record_failure(request, error)

    def forget(self, task_id):
        self._take_time()
        self._world.checks.forget_result(task_id, self.state_of(task_id))
        self.results.pop(task_id, None)

    encode, decode = staticmethod(json.dumps), staticmethod(json.loads)

    def encode_result(self, value, state=None):
        return value

    prepare_exception = exception_to_python = encode_result
