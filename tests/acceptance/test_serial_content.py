"""A serial queue accepts and refuses the same content as a plain queue."""

import subprocess
import time

import pytest

from tests.support.matrix import each_transport
from tests.support.waiting import wait_for

QUEUES = ("celery", "ledger")

SIGNING_APP = """
from tests.support.worker_app import app

app.conf.update(task_serializer="auth", accept_content=["auth"], result_accept_content=["json"])
app.conf.update(security_key="key.pem", security_certificate="own.crt", security_cert_store="*.crt")
app.setup_security(allowed_serializers=["json"])
"""

SIGNING_CALLER = """
from signing import app

for queue in ("celery", "ledger"):
    for protocol in (1, 2):
        app.amqp.create_task_message = app.amqp.task_protocols[protocol]
        send = app.tasks["plain"].apply_async
        send((queue, f"unsigned {protocol}"), queue=queue, serializer="json")
        send((queue, f"signed {protocol}"), queue=queue, serializer="auth")
"""


@pytest.fixture
def send(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    celery_setup.queues.add("ledger")

    def send(queue, label, protocol, task="plain", **options):
        amqp = celery_setup.app.amqp
        amqp.create_task_message = amqp.task_protocols[protocol]
        celery_setup.app.send_task(task, (queue, label), queue=queue, **options)

    return send


@each_transport
def test_only_accepted_content_runs_and_a_pickled_countdown_holds_nothing_up(celery_setup, send):
    history = celery_setup.history
    celery_setup.start_worker(accept_content=["pickle"])
    for queue in QUEUES:
        for protocol in (1, 2):
            send(queue, "json", protocol, serializer="json")
            send(queue, "json with a lock", protocol, task="finished", serializer="json")
            send(queue, "tomorrow", protocol, serializer="pickle", countdown=86400)
            send(queue, f"now {protocol}", protocol, serializer="pickle", compression="zlib")
    due = time.time() + 1
    for queue in QUEUES:
        send(queue, "soon", 1, serializer="pickle", countdown=1)
    for label in ("now 1", "now 2", "soon"):
        history.ended(label, count=len(QUEUES), timeout=30)
    for queue in QUEUES:
        assert sorted(history.labels(key=queue)) == ["now 1", "now 2", "soon"]
    assert all(run.start >= due for run in history.runs("soon"))


@each_transport
def test_where_messages_must_be_signed_an_unsigned_one_does_not_run(celery_setup, send):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -keyout key.pem -out own.crt"
    subprocess.run(command.split(), cwd=celery_setup.directory, check=True, capture_output=True)
    (celery_setup.directory / "signing.py").write_text(SIGNING_APP)
    worker, history = celery_setup.start_worker(app="signing"), celery_setup.history
    caller = celery_setup.spawn("caller", "-c", SIGNING_CALLER)
    assert caller.wait() == 0, caller.logs()
    for label in ("signed 1", "signed 2"):
        history.ended(label, count=len(QUEUES), timeout=30)
    for queue in QUEUES:
        assert sorted(history.labels(key=queue)) == ["signed 1", "signed 2"]
    wait_for(lambda: "Refusing to deserialize untrusted content of type json" in worker.logs())
