import contextlib
import gc

import pytest
from celery import Celery, _state
from hypothesis import settings

import celery_lockable
from celery_lockable.task_locks import task_lock_sending
from tests.support.fork_server import ForkServer
from tests.support.processes import RedisServer
from tests.support.site import ENVIRONMENT, Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

#: These files start unusual servers, earlier releases or whole programs, or wait out many deaths.
SLOW = """
    autoscale batch_topologies batches dashboard dashboard_changes dashboard_freshness dashboard_servers deadly_calls
    demo django_results examples failure_topologies fault_run flower hung_loop kept_calls live_limits new_children
    opentelemetry packaging paused_lanes sentry serial_scale sharded_endpoint spawn sqs steering_topologies succeeded
    succeeded_topologies testing topologies two_beats typing upgrade
""".split()  # noqa: SIM905


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Start the longest tests first. RabbitMQ is slow to start, so its tests go to only two of pytest's processes."""
    items.sort(key=lambda item: item.path.name != "test_fault_run.py")
    for number, item in enumerate(items):
        if item.path.stem.removeprefix("test_") in SLOW:
            item.add_marker(pytest.mark.slow)
        broker = getattr(item, "callspec", None) and item.callspec.params.get("broker")
        if broker not in (None, "redis") and item.path.parent.name == "acceptance":
            item.add_marker(
                pytest.mark.xdist_group(f"{'system' if broker == 'rabbitmq' else 'newest'}-{number % 4 // 2}")
            )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Leases are not renewed during a garbage collection. Each is short if it need only look at its test's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    Site.fork_server = ForkServer(ENVIRONMENT)
    yield
    Site.fork_server.teardown()


@pytest.fixture
def enter():
    """``enter(manager)`` enters a context manager, and leaves it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def redis_server(tmp_path):
    """A Redis of this test's own, which it may stop, freeze or restart."""
    server = RedisServer(tmp_path)
    yield server
    server.teardown()


@pytest.fixture(autouse=True)
def no_leaked_defaults():
    """No test inherits another's current app, default Redis or recent rejections, which are known by port."""
    yield
    task_lock_sending._rejected_until.clear()
    celery_lockable.set_redis(None)
    _state._tls.current_app = None
    _state._apps.clear()
    _state.set_default_app(Celery("default", set_as_current=False))


@pytest.fixture(scope="session")
def docker_client():
    raise RuntimeError("these tests start real processes and never use Docker")
