"""Which broker and which queue a call belongs to, and how urgent it is there. Nothing here connects to a broker."""

import pytest
from celery import Celery
from kombu import Exchange, Queue, binding
from kombu.transport.native_delayed_delivery import MAX_LEVEL, calculate_routing_key, level_name

from celery_lockable.model.routes import band_of, broker_of, certain_queue, without_delay

AMQP, REDIS = "amqp://127.0.0.1", "redis://127.0.0.1"
DIRECT, TOPIC = Exchange("jobs"), Exchange("jobs", "topic")


def app_with(*queues, broker=AMQP, **options):
    app = Celery(broker=broker, set_as_current=False)
    app.conf.update(task_queues=queues or None, broker_transport_options=options)
    return app


def name_of(url, **options):
    return broker_of(app_with(broker=url, **options)).name


@pytest.mark.parametrize(
    "urls",
    [
        (AMQP, "amqp://ann:hunter2@127.0.0.1:5672//", "pyamqp://bob:other@127.0.0.1/"),
        (f"{REDIS}/0", "redis://:hunter2@127.0.0.1:6379/0", REDIS),
    ],
)
def test_a_broker_has_one_name_whatever_the_login_and_whether_or_not_defaults_are_written_out(urls):
    assert len({name_of(url) for url in urls}) == 1


def test_brokers_that_share_no_queue_have_different_names():
    urls = [AMQP, f"{AMQP}/other", f"{AMQP}:5673", "amqp://127.0.0.2", f"{REDIS}/0", f"{REDIS}/1", "memory://"]
    names = [*map(name_of, urls), name_of(f"{REDIS}/0", global_keyprefix="other")]
    assert len(set(names)) == len(names)


def test_the_name_follows_a_change_of_the_apps_broker():
    broker_of(app := app_with())
    app.conf.broker_url = "memory://"
    assert broker_of(app).name == name_of("memory://")


def test_the_default_exchange_leads_to_the_queue_of_that_name_though_the_app_does_not_declare_it():
    assert certain_queue(app_with(), "", "elsewhere") == "elsewhere"


@pytest.mark.parametrize(
    "queues",
    [
        [Queue("q", DIRECT, "key"), Queue("other", DIRECT, "other")],
        [Queue("q", [binding(DIRECT, "other"), binding(DIRECT, "key")])],
        [Queue("q", TOPIC, "key"), Queue("other", Exchange("events", "topic"), "#")],
    ],
)
def test_a_declared_route_to_one_queue_is_certain(queues):
    assert certain_queue(app_with(*queues), "jobs", "key") == "q"


@pytest.mark.parametrize(
    "queues",
    [
        [Queue("q", DIRECT, "other")],
        [Queue("q", DIRECT, "key"), Queue("other", DIRECT, "key")],
        [Queue("q", TOPIC, "key"), Queue("other", TOPIC, "*")],
        [Queue("q", Exchange("jobs", "fanout"), "key")],
        [Queue("q", Exchange("jobs", "headers"), "key")],
    ],
)
def test_a_route_that_may_reach_no_queue_or_several_is_left_to_the_broker(queues):
    assert certain_queue(app_with(*queues), "jobs", "key") is None


def test_a_route_loses_the_delay_that_rabbitmq_has_already_waited_out():
    app, delayed = app_with(Queue("q", TOPIC, "0.key")), level_name(MAX_LEVEL)
    assert without_delay(app, delayed, calculate_routing_key(300, "0.key")) == ("jobs", "0.key")
    assert without_delay(app, delayed, calculate_routing_key(300, "unknown")) == (delayed, "0." * 28 + "unknown")
    assert without_delay(app, "jobs", "0.key") == ("jobs", "0.key")


def by_urgency(app, queue, priorities):
    """The priorities in groups of equal urgency, the most urgent group first."""
    bands = [band_of(app, queue, priority) for priority in priorities]
    return [[it for it, band in zip(priorities, bands, strict=True) if band == each] for each in sorted(set(bands))]


def test_on_redis_a_low_priority_goes_first_in_the_brokers_steps():
    priorities = [None, 0, 2, 3, "5", 8, 9, 255]
    assert by_urgency(app_with(broker=REDIS), "q", priorities) == [[None, 0, 2], [3, "5"], [8], [9, 255]]
    assert by_urgency(app_with(broker=REDIS, priority_steps=[0, 1, 2]), "q", [0, 1, 2, 9]) == [[0], [1], [2, 9]]


def test_on_rabbitmq_a_high_priority_goes_first_as_far_as_the_queue_has_priorities():
    app = app_with(
        Queue("plain"),
        Queue("by option", max_priority=5),
        Queue("by argument", queue_arguments={"x-max-priority": 5}),
        Queue("quorum", queue_arguments={"x-queue-type": "quorum"}),
    )
    priorities = [None, 0, 4, 5, 9]
    for queue in ("by option", "by argument"):
        assert by_urgency(app, queue, priorities) == [[5, 9], [4], [None, 0]]
    assert by_urgency(app, "quorum", priorities) == [[5, 9], [None, 0, 4]]
    for queue in ("plain", "undeclared", None):
        assert by_urgency(app, queue, priorities) == [priorities]
    assert "undeclared" not in app.amqp.queues  # or its workers would begin to consume it


def test_on_rabbitmq_the_apps_default_for_the_highest_priority_counts():
    app = app_with()
    app.conf.task_queue_max_priority = 5
    assert by_urgency(app, "celery", [0, 4, 9]) == [[9], [4], [0]]


@pytest.mark.parametrize("broker", [AMQP, REDIS])
def test_a_priority_that_makes_no_sense_counts_as_none(broker):
    priorities = [None, "high", -1, b"\xff", [], float("nan")]
    assert by_urgency(app_with(Queue("q", max_priority=9), broker=broker), "q", priorities) == [priorities]
