"""Lets an event loop read one waiter's wake list itself, which is quicker than going through the listener's thread.

That takes a connection, so only one waiter in a process does it at a time. The rest use asyncio_waiters.py.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic

from celery_lockable.store.asyncio_sender import settle
from celery_lockable.store.blocking import LATEST_REPLY, timeout_word
from celery_lockable.store.per_process import PerProcess
from celery_lockable.store.server import Server

#: When each server's lone waiter will be gone. It is a time and not a flag, as the waiter's loop may be closed.
_taken_until: PerProcess[dict[Server, float]] = PerProcess(dict)


def watch_in_loop(
    server: Server, wake_list: str, seconds: float, woken: asyncio.Future[object], on_failure: Callable[[], None]
) -> bool:
    """Settle ``woken`` with the list's message, or with None. Return False if the listener must do that instead."""
    now, taken_until = monotonic(), _taken_until.get()
    if now < taken_until.get(server, 0):
        return False
    sent = server.send_words_ahead(("BLPOP", wake_list, timeout_word(seconds)))
    if sent is None:
        return False

    def stop_watching() -> None:
        loop.remove_reader(sent.descriptor)
        timer.cancel()
        taken_until.pop(server, None)

    def read() -> None:
        if woken.remove_done_callback(hang_up):  # else the wait has just ended, and `hang_up` is about to run
            stop_watching()
            reply = sent.reply(wait=False)
            if isinstance(reply, Exception):
                on_failure()
            settle(woken, reply[1] if isinstance(reply, list) else None)

    def hang_up(_: object) -> None:
        stop_watching()
        sent.hang_up()

    loop = woken.get_loop()
    taken_until[server] = now + seconds + LATEST_REPLY
    timer = loop.call_later(seconds + LATEST_REPLY, settle, woken, None)
    loop.add_reader(sent.descriptor, read)
    woken.add_done_callback(hang_up)
    return True
