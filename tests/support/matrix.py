"""Marks that run an acceptance test on several pools and brokers."""

import pytest

from tests.support.site import POOLS

BROKERS = ("redis", "rabbitmq")

each_broker = pytest.mark.parametrize("broker", BROKERS)
each_pool = pytest.mark.parametrize("pool", POOLS)
each_pool_and_broker = pytest.mark.parametrize(("pool", "broker"), [(p, b) for b in BROKERS for p in POOLS])
