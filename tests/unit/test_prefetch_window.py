"""Renewing the prefetch window on RabbitMQ 4, at a moment when the connection has broken."""

import ssl
from unittest.mock import MagicMock

import kombu
import pytest
from amqp.exceptions import RecoverableConnectionError

from celery_lockable.compat.consumer import Consumer


def consumer_whose_subscription_raises(error):
    queue, connection = MagicMock(**{"consume.side_effect": error}), kombu.Connection("amqp://")
    celerys = MagicMock(connection_errors=connection.connection_errors, channel_errors=connection.channel_errors)
    celerys.task_consumer.queues = [queue]
    return Consumer(celerys), queue


@pytest.mark.parametrize("error", [ssl.SSLEOFError(), RecoverableConnectionError("connection already closed")])
def test_a_broken_connection_is_left_to_celery(error):
    consumer, queue = consumer_whose_subscription_raises(error)
    consumer.renew_window()
    queue.consume.assert_called_once()


def test_any_other_error_is_raised():
    consumer, _ = consumer_whose_subscription_raises(KeyError())
    with pytest.raises(KeyError):
        consumer.renew_window()
