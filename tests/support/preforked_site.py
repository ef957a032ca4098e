"""A web application that uses the package as it is imported, and so before uWSGI forks."""

import asyncio
import json
import os

from celery_lockable import Lock, RLock, aio
from tests.support.history import History
from tests.support.worker_app import app

history, hooks_that_ran = History("."), []
os.register_at_fork(after_in_child=lambda: hooks_that_ran.append(True))


async def take_in_turn(name):
    """Three tasks want one lock. That needs the thread that sends commands, and the one that wakes waiters."""

    async def take():
        async with aio.Lock(name):
            await asyncio.sleep(0.1)

    await asyncio.gather(take(), take(), take())


async def hold_until_released():
    await take_in_turn("in turn")
    async with aio.Lock("of a task"):
        history.write(holding=os.getpid())
        while not history.is_released("locks"):
            await asyncio.sleep(0.02)


masters_lock = RLock("of the master")
masters_lock.acquire()
app.tasks["period"].delay("at import")
asyncio.run(take_in_turn("at import"))


def application(environ, start_response):
    with Lock("of a thread"):
        asyncio.run(hold_until_released())
    answer = {"hooks_ran": bool(hooks_that_ran), "entered_masters_lock": masters_lock.acquire(blocking=False)}
    answer["is_duplicate"] = app.tasks["period"].delay("at import").duplicate
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
