"""Marks that run an acceptance test on several pools and brokers.

A case that only repeats another, on one more pool or broker, is a ``repeat``. A bare ``scripts/test`` leaves those to
``.ci/run``.
"""

import pytest

from tests.support.site import POOLS

BROKERS = ("redis", "rabbitmq")


def repeat(*values):
    return pytest.param(*values, marks=pytest.mark.repeat)


each_broker = pytest.mark.parametrize("broker", ["redis", repeat("rabbitmq")])
#: For a test of code that differs between the brokers, such as a serial queue's readers. Neither case is a repeat.
each_transport = pytest.mark.parametrize("broker", BROKERS)
each_pool = pytest.mark.parametrize("pool", ["prefork", "threads", repeat("gevent"), repeat("solo")])
each_pool_and_broker = pytest.mark.parametrize(
    ("pool", "broker"),
    [*((pool, "redis") for pool in POOLS), ("prefork", "rabbitmq"), *(repeat(pool, "rabbitmq") for pool in POOLS[1:])],
)
