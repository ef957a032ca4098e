"""Prefork's reader of results, on a real pipe."""

import os
import pickle
import struct
from types import SimpleNamespace

from celery.concurrency.asynpool import ResultHandler

from celery_lockable.compat.pool import resume_partial_reads


def test_a_half_read_result_survives_a_reset_of_the_loop(request):
    pipe, child = os.pipe()
    request.addfinalizer(lambda: (os.close(pipe), os.close(child)))
    os.set_blocking(pipe, False)
    results, handler = [], ResultHandler.__new__(ResultHandler)
    handler.fileno_to_outq, handler.on_state_change = {pipe: object()}, results.append
    resume_partial_reads(handler)
    body = pickle.dumps("result")
    message = struct.pack(">i", len(body)) + body
    hub = SimpleNamespace(add_reader=lambda *_: None, remove_reader=lambda *_: None)
    for part in (message[:-2], message[-2:], message):
        handler.register_with_event_loop(hub)  # as after each reconnection
        os.write(child, part)
        handler.handle_event(pipe)
    assert results == ["result"] * 2
