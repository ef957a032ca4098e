"""A thread that writes down each time that it was held up. It shows a stall without the package's word for it."""

import _thread
import os
import sys
import time

_BEAT = 0.05
#: A longer time between two beats is a stall.
_STALL = 0.3


def start_heartbeat(history, process, *, is_child=False, probe=lambda: None, is_over=lambda: False):
    """``process`` is None for a stall that holds up everyone. Each beat calls ``probe``, whose delays count too."""
    pause, pid = _native("allocate_lock")(), os.getpid() if is_child else None
    pause.acquire()

    def beat():
        last = time.time()
        while not is_over():
            pause.acquire(timeout=_BEAT)
            probe()
            if (now := time.time()) - last > _STALL:
                history.write(event="stall", process=process, pid=pid, since=last, until=now)
            last = now

    _native("start_new_thread")(beat, ())


def _native(name):
    """Leases are renewed by a real thread under gevent too, so a busy greenlet is no stall."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)
