"""A call that a worker takes from Redis behaves as one that it receives from the broker."""

import contextlib
import socket
import subprocess
from datetime import timedelta

import pytest
from celery.exceptions import TaskRevokedError
from kombu.exceptions import ContentDisallowed

from tests.support.matrix import each_transport
from tests.support.waiting import wait_for
from tests.support.watched_tasks import store, watched

SIGNING_APP = """
from tests.support.worker_app import app

app.conf.update(task_serializer="auth", accept_content=["auth"], result_accept_content=["json"])
app.conf.update(security_key="key.pem", security_certificate="own.crt", security_cert_store="*.crt")
app.setup_security(allowed_serializers=["json"])
"""

SIGNING_CALLER = """
from signing import app

for label, serializer in [("first", "auth"), ("unsigned", "json"), ("last", "auth")]:
    app.tasks["laned"].apply_async(("lane", label), serializer=serializer)
"""


@pytest.fixture
def site(celery_setup):
    return watched(celery_setup)


@contextlib.contextmanager
def task_events(app):
    """Yield a function that gives the types of one task's events so far."""

    def types_of(task_id):
        with contextlib.suppress(socket.timeout):
            while True:
                connection.drain_events(timeout=0.1)
        return [event["type"] for event in events if event.get("uuid") == task_id]

    events = []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, {"*": events.append})
        consumer = connection.Consumer([receiver.queue], callbacks=[receiver._receive], accept=receiver.accept)
        with consumer:
            with contextlib.suppress(socket.timeout):
                connection.drain_events(timeout=0.1)  # on Redis, this is what subscribes
            yield types_of


@each_transport
def test_signals_events_inspect_and_revokes_see_no_difference(site):
    def signals_of(result):
        return [event for event in history.events("celery_signal") if event["id"] == result.id]

    def as_seen_by_the_task(result):
        request = next(event for event in signals_of(result) if event["celery_signal"] == "task_prerun")
        shown = {name: value for name, value in request.items() if name not in ("at", "headers")}
        return repr(shown).replace(result.id, "its id"), "'mine': 1" in request["headers"]

    app, task, history = site.app, site.tasks["job"], site.history
    history.release("celery's signals")
    worker = site.start_worker("-E", pool="prefork")
    site.wait_until_listening(worker)
    options = {"time_limit": 300, "headers": {"mine": 1}, "expires": app.now() + timedelta(hours=1), "priority": 3}
    with task_events(app) as events_of:
        for ending in ("return", "raise", "terminate"):
            call = task.si(ending, hold=ending, then=[ending] * 2).set(**options)
            pair = received, taken = call.clone().apply_async(), store(call.clone(), "lane")
            history.started(ending, 2)
            wait_for(lambda pair=pair: active_ids(app, worker) == {result.id for result in pair})
            if ending == "terminate":
                app.control.revoke([received.id, taken.id], terminate=True)
            else:
                history.release(ending)
            wait_for(lambda pair=pair: all(result.ready() and len(events_of(result.id)) >= 3 for result in pair))
            assert taken.state == received.state and events_of(taken.id) == events_of(received.id)
            assert as_seen_by_the_task(taken) == as_seen_by_the_task(received)
            names = [[event["celery_signal"] for event in signals_of(result)] for result in pair]
            wait_for(lambda pair=pair: len(signals_of(pair[0])) == len(signals_of(pair[1])), what=names)

    app.control.revoke("revoked before it was sent", reply=True, limit=1, timeout=30)
    with pytest.raises(TaskRevokedError):
        store(task.si("revoked").set(task_id="revoked before it was sent"), "lane").get(30)
    assert store(task.si("last"), "lane").get(30) == "last" and not history.runs("revoked")


def active_ids(app, worker):
    reply = app.control.inspect([worker.name], timeout=10).active() or {}
    return {request["id"] for request in reply.get(worker.name, ())}


def test_a_call_in_a_format_that_the_worker_does_not_accept_is_not_read_and_frees_its_lane_and_lock(site):
    task, worker = site.tasks["finished"], site.start_worker()
    refused = store(task.si("k", "pickled").set(serializer="pickle"), "lane")
    assert store(site.tasks["job"].si("behind"), "lane").get(30) == "behind"
    assert site.history.labels() == ["behind"] and not refused.successful()
    assert ContentDisallowed.__name__ in worker.logs()
    site.no_keys_left()


def test_where_messages_must_be_signed_only_a_signed_call_is_run(site):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -keyout key.pem -out own.crt"
    subprocess.run(command.split(), cwd=site.directory, check=True, capture_output=True)
    (site.directory / "signing.py").write_text(SIGNING_APP)
    caller = site.spawn("caller", "-c", SIGNING_CALLER)
    assert caller.wait() == 0, caller.logs()
    site.start_worker(app="signing")
    site.history.ended("last")
    assert site.history.labels() == ["first", "last"]
    site.no_keys_left()
