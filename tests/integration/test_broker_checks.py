"""What ``check`` reads from the app's own tasks and queues. No RabbitMQ is needed for that."""

import pytest
from kombu import Queue

from celery_lockable import LockableTask, operations
from celery_lockable.operations import broker
from celery_lockable.web import create_app
from tests.support.processes import free_port
from tests.support.rabbit import QUORUM

DEAD_LETTERS = {"x-dead-letter-exchange": "dead"}


def risks(site, queue, **config):
    """The findings about the settings of the queue "jobs"."""
    url = f"amqp://127.0.0.1:{free_port()}"
    site.configure(lockable_redis=site.config["broker_url"], broker_url=url, task_queues=[queue], **config)
    found = operations.check(site.app, timeout=0.01)
    return [(f.level, f.message) for f in found if f.subject == "broker" and "queue 'jobs'" in f.message]


@pytest.mark.parametrize(
    ("options", "level", "cause"),
    [
        ({"queue_arguments": QUORUM}, "warning", "delivery limit (20 by default"),
        ({"queue_arguments": QUORUM | {"x-delivery-limit": 3}}, "warning", "delivery limit (3)"),
        ({"message_ttl": 60}, "warning", "x-message-ttl"),
        ({"queue_arguments": {"x-max-length": 9}}, "warning", "drops its oldest calls"),
        ({"max_length_bytes": 9, "queue_arguments": {"x-overflow": "reject-publish"}}, "warning", "confirm_publish"),
        ({"durable": False}, "warning", "not durable"),
        ({"auto_delete": True}, "fault", "auto_delete"),
    ],
)
def test_check_names_a_queue_setting_that_drops_calls(site, options, level, cause):
    ((found, message),) = risks(site, Queue("jobs", **options), lockable_serial_queues="jobs")
    assert found == level and cause in message


@pytest.mark.parametrize(
    "arguments",
    [
        QUORUM | DEAD_LETTERS | {"x-message-ttl": 1000},
        QUORUM | {"x-delivery-limit": -1},
        {"x-max-length": 9, "x-overflow": "reject-publish"},
    ],
)
def test_check_accepts_a_queue_that_drops_nothing_in_silence(site, arguments):
    config = {"lockable_serial_queues": "jobs", "broker_transport_options": {"confirm_publish": True}}
    assert risks(site, Queue("jobs", queue_arguments=arguments), **config) == []


def test_check_ignores_the_settings_of_a_queue_without_guarded_tasks(site):
    assert risks(site, Queue("jobs", message_ttl=1)) == []


@pytest.mark.parametrize(("arguments", "too_long"), [({}, 3600), ({"x-consumer-timeout": 60_000}, None)])
def test_check_names_a_task_that_may_outlast_the_consumer_timeout(site, arguments, too_long):
    def body(): ...

    for name, limit in {"long": too_long, "short": 30}.items():
        options = {"lock_until": "finished", "acks_late": True, "time_limit": limit}
        site.app.task(name=name, base=LockableTask, shared=False, **options)(body)
    routes = {"long": "jobs", "short": "jobs"}
    ((level, message),) = risks(site, Queue("jobs", queue_arguments=arguments), task_routes=routes)
    assert level == "warning" and "acks_late task long" in message


def test_a_task_that_only_looks_guarded_is_a_fault(site):
    @site.app.task(name="forgot", lock_until="finished", shared=False)
    def forgot(): ...

    (fault,) = [finding for finding in operations.check(site.app, timeout=0.01) if finding.level == "fault"]
    assert fault.subject == "settings" and "forgot sets lock_until but is not a LockableTask" in fault.message


def test_a_wrong_password_is_not_taken_for_an_outage_of_the_broker(site, redis_server):
    redis_server.redis.acl_setuser("app", enabled=True, passwords=["+right"])
    url = redis_server.url.replace("//", "//app:hunter2@")
    site.configure(lockable_redis=redis_server.url, broker_url=url, lockable_serial_queues=["jobs"])
    finding, *_ = [it for it in operations.check(site.app, timeout=0.01) if it.subject == "broker"]
    assert finding.level == "fault" and finding.message.startswith("The broker refused the login")
    page = create_app(site.app).test_client().get("/locks").text
    assert "refused the login" in page and "is down" not in page and "hunter2" not in page + finding.message


def test_a_mistake_in_our_code_is_not_taken_for_an_outage_of_the_broker(site, monkeypatch):
    site.configure(lockable_serial_queues=["jobs"])
    monkeypatch.setattr(broker, "BrokerKeys", None)
    with pytest.raises(TypeError):
        operations.serial_queues(site.app)


def test_an_option_that_the_brokers_client_does_not_know_is_a_fault_and_no_crash(site, redis_server):
    site.configure(lockable_redis=redis_server.url, broker_use_ssl={"ca_certs": "as for RabbitMQ"})
    site.configure(lockable_serial_queues=["jobs"])
    faults = [it.message for it in operations.check(site.app, timeout=0.01) if it.level == "fault"]
    assert any("ca_certs" in message for message in faults)
    assert create_app(site.app).test_client().get("/locks").status_code == 200
