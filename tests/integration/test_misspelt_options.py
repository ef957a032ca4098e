"""A misspelt option of a call is logged, and the call is still sent."""

import inspect
import json

import pytest
from amqp import Message
from celery import Celery
from kombu import Producer

from celery_lockable import LockableTask, send_task
from celery_lockable.calls.unread_options import warn_of_typos


def nothing():
    pass


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("celery_lockable")]


@pytest.mark.parametrize("way", ["apply_async", "eager", "send_task", "app.send_task"])
def test_a_misspelt_option_is_logged_once_for_each_task_and_name(site, caplog, way):
    site.app.conf.task_always_eager = way == "eager"
    for name in (f"{way}.a", f"{way}.b"):
        task = site.app.task(base=LockableTask, name=name, shared=False)(nothing)
        for options in ({"lokc": 10}, {"lokc": 10}, {"LOCK": 10}):
            if way == "send_task":
                send_task(site.app, name, **options)
            elif way == "app.send_task":
                site.app.send_task(name, **options)
            else:
                task.apply_async(**options)
    assert warnings(caplog) == [
        f"A call of {way}.{task} has the option {option!r}, which celery_lockable does not know; did you mean 'lock'?"
        for task in "ab"
        for option in ("lokc", "LOCK")
    ]


def test_a_users_own_properties_still_travel(site, redis_server, caplog):
    task = site.app.task(base=LockableTask, name="properties", shared=False)(nothing)
    task.apply_async(lock=10, tenant="acme", locked="yes")
    properties = json.loads(redis_server.redis.lindex("celery", 0))["properties"]
    assert (properties["tenant"], properties["locked"]) == ("acme", "yes")
    assert len(warnings(caplog)) == 1


def test_no_option_of_celery_or_of_amqp_is_taken_for_a_misspelling(caplog):
    functions = (Celery.send_task, LockableTask.apply_async, LockableTask.apply, Producer.publish)
    warn_of_typos("celerys own", [name for function in functions for name in inspect.signature(function).parameters])
    warn_of_typos("celerys own", dict(Message.PROPERTIES))
    assert warnings(caplog) == []


def test_a_near_miss_of_max_deliveries_only_warns(site, caplog):
    task = site.app.task(base=LockableTask, name="near miss", shared=False, max_deliverys=3)(nothing)
    assert not task.apply_async(lock=10).duplicate
    assert warnings(caplog) == ["The task near miss has the attribute 'max_deliverys'; did you mean max_deliveries?"]
