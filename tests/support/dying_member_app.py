"""The usual app, but a pool child dies between storing the result of a chord's member and telling the chord."""

import os
import signal

from celery.backends.redis import RedisBackend

from tests.support.worker_app import app  # noqa: F401

RedisBackend.on_chord_part_return = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
