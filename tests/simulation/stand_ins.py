"""Runs the world that a seed picks, with stand-ins for the package's clock, tokens, store and result backend."""

import logging
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from celery import Celery

from celery_lockable import LockableTask, runtime, threads
from celery_lockable.model import routes
from celery_lockable.scheduled_calls import chores, scheduled_sending
from celery_lockable.store import renewer
from tests.simulation import clients
from tests.simulation.blocking import wait_for
from tests.simulation.broken import Broken
from tests.simulation.plan import TASKS
from tests.simulation.processes import Pause
from tests.simulation.task_locks.charges import ChargeWorld
from tests.simulation.world import World

_BROKER = routes.Broker("broker", "redis", (0, 3, 6, 9))


def world_for(seed):
    return ChargeWorld if seed % 5 == 4 else World


def seeds_with(features, first=0):
    """Yield the seeds whose plans have all of these features and faults."""
    for seed in count(first):
        plan = features and world_for(seed).make_plan(Random(seed))
        if not features or plan.features | plan.faults >= set(features):
            yield seed


def _request_of(app, chore, real=chores._request_of):
    """Tell the checks which of a task id's calls an ending is recorded for."""
    request = real(app, chore)
    request.call_name = chore.id
    return request


def _do_nothing():
    """The worker makes up what a task does."""


class Simulation:
    """While it is open, the package takes its time, its tokens and its results from the world that runs."""

    def __init__(self, redis):
        self._redis, self.world = redis, None
        self._app = Celery("simulation", broker="memory://", set_as_current=False)
        for options, name in TASKS.items():
            names = ("acks_late", "keep_failed", "concurrency_on_failure", "concurrency_max_waiting")
            given = dict(zip(names, options, strict=True))
            self._app.task(name=name, base=LockableTask, shared=False, lazy=False, **given)(_do_nothing)

    def run(self, seed):
        """Return what went wrong, or None."""
        self.world = world_for(seed)(seed, self._redis, self._app)
        try:
            self.world.run()
        except Broken as error:
            return str(error)
        except Exception as error:
            raise RuntimeError(self.world.describe(40)) from error
        finally:
            for code in self.world.blocking_code:
                code.abandon()
            scheduled_sending._seen.clear()

    @contextmanager
    def opened(self):
        requests = SimpleNamespace(
            in_the_pool=lambda: list(self.world.running.requests),
            is_plain=lambda request: True,
            is_in_the_pool=lambda request: request in self.world.running.requests,
            on_finish=lambda request, then: self.world.running.requests.setdefault(request, []).append(then),
            forget=lambda request: self.world.running.requests.pop(request, None),
        )
        stand_ins = {
            "monotonic": lambda: self.world.clock.now,
            "time": lambda: self.world.clock.now,
            "new_token": lambda: self.world.new_token(),
            "sleep": lambda seconds: wait_for(Pause(seconds)),
            "backend_for": lambda app, request: self.world.backend,
            "unix_time": lambda date_done: date_done,
            "ResultsLock": clients.OperatorsLock,
            "broker_of": lambda app: _BROKER,
            "guarded_tasks": lambda app: {},
            "_request_of": _request_of,
            "requests": requests,
            "Subscriber": lambda store, loop, channel, hear: SimpleNamespace(start=partial(loop.listen, channel, hear)),
        }
        time_module = SimpleNamespace(**vars(time) | stand_ins)
        with ExitStack() as stack:
            ours = [module for name, module in sys.modules.items() if name.startswith("celery_lockable.")]
            for module in set(ours) - {threads, renewer}:  # an earlier test may have left a real thread running
                for name in stand_ins.keys() & vars(module).keys():
                    stand_in = time_module if getattr(module, name) is time else stand_ins[name]
                    stack.enter_context(patch.object(module, name, stand_in))
            stack.enter_context(patch.object(runtime, "store_for", lambda *_: self.world.running.store))
            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
            yield self
