"""``celery -A tests.support.watched_app``: the test worker, which also writes down Celery's signals."""

import os
import signal

from celery import signals
from celery.backends.redis import RedisBackend

from tests.support.history import History
from tests.support.second_call_app import _config, app
from tests.support.watched_tasks import add_tasks

add_tasks(app)
history = History(_config.parent)
SHOWN = ("delivery_info", "reply_to", "correlation_id", "origin", "root_id", "expires", "timelimit", "headers")


def note(signal, sender=None, request=None, task_id=None, **_):
    request = request or sender.request
    fields = {name: repr(getattr(request, name, None)) for name in SHOWN}
    history.write(celery_signal=signal.name, id=task_id or request.id, **fields)


if history.is_released("celery's signals"):
    for name in ("received", "prerun", "success", "failure", "postrun", "revoked"):
        getattr(signals, f"task_{name}").connect(note)


def die_or_tell_chord(self, request, *args, tell=RedisBackend.on_chord_part_return, **kwargs):
    """Celery stores a result, and only then tells the chord."""
    if request.task == "dies_before_telling_its_chord" and not history.is_released("has died"):
        history.release("has died")
        os.killpg(os.getpgrp(), signal.SIGKILL)
    return tell(self, request, *args, **kwargs)


RedisBackend.on_chord_part_return = die_or_tell_chord
