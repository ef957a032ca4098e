"""The dashboard's pages and changes work on RabbitMQ, and with a Sentinel or a Cluster, beside a real worker."""

import threading

import pytest

from celery_lockable import Lock, RateLimit, operations
from celery_lockable.web import create_app
from tests.support import topologies
from tests.support.dashboard_tasks import APP, add_dashboard_tasks
from tests.support.pages import form_of, links, words
from tests.support.site import Site
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def wait_for_each_change(monkeypatch):
    monkeypatch.setattr("celery_lockable.web.pages.LONG_CHANGE", 30)


def exercise(site):
    app, tasks, history = site.app, site.app.tasks, site.history
    app.set_current()
    add_dashboard_tasks(app, site.directory)
    site.configure(lockable_lease=60, lockable_serial_queues=["ledger"])
    site.queues.add("ledger")
    site.start_worker("-Q", "celery,ledger", pool="threads", concurrency=4, app=APP)
    older = set(threading.enumerate())  # another test's threads may still seek its Redis
    client = create_app(app, allow_changes=True, is_allowed=lambda request: True).test_client()

    def change(address, **fields):
        """Send the form twice, and return the words of the page that follows."""
        form = form_of(client.get(address)) | fields
        first, second = (client.post(address, data=form) for _ in range(2))
        assert first.location == second.location
        return words(client.get(second.location))

    hooks = [tasks["hook"].delay("x", f"SECRET hook {number}", then=["raise"]) for number in range(2)]
    entries = {key: tasks["book"].delay(key, f"SECRET {key}", then=["raise"]) for key in "xy"}
    tasks["book"].delay("y", "after y")
    parked = [tasks["laned"].delay("a", f"SECRET {number}", hold="lane") for number in range(4)]
    tasks["job"].apply_async(("SECRET",), debounce_period=600, debounce_key="doc:7")
    RateLimit("api", "1/h").back_off(600)
    tasks["limited"].delay(["rate api 1/h"], "fetch 1"), tasks["limited"].delay(["rate api 1/h"], "fetch 2")
    tasks["limited_in_order"].delay([], "endpoint", back_off=[[600]])
    Lock("repo", renew=False).acquire()
    history.started("SECRET 0")
    wait_for(lambda: len(operations.failed(app)) == 2 and operations.lanes(app).paused_by_failure == 2)
    wait_for(lambda: operations.limit(app, "rate", "api").waiting == 2)
    wait_for(lambda: operations.lane(app, "endpoint").back_off_until)

    expected = ["2 faults", "a 3 running", "books:x 1 failed", "api rate limit 2 backing off", "doc:7 1 debounced"]
    expected += ["endpoint 0 backing off", "celery 0 1"]
    wait_for(lambda: all(map(words(client.get("/")).count, expected)), what=expected)
    seen, unseen = {}, ["/"]
    while unseen:
        response = seen[address] = client.get(address := unseen.pop(), follow_redirects=True)
        assert response.status_code == 200 and "The broker is down" not in response.text, address
        assert "SECRET" not in response.text and topologies.PASSWORD not in response.text, address
        unseen += {link for link in links(response) if link[0] == "/" and "/static/" not in link} - {*seen, *unseen}

    assert "Cancelled the call." in change(f"/cancel?id={parked[1].id}")
    assert "Paused the lane." in change("/pause?lane=a") and "Resumed the lane." in change("/resume?lane=a")
    assert "Revoked 2 waiting calls." in change("/purge?lane=a")
    assert "Paused the serial queue." in change("/pause?queue=ledger")
    tasks["plain"].apply_async(("posted",), queue="ledger")
    assert "Resumed the serial queue." in change("/resume?queue=ledger")
    assert "Released the lock." in change("/release?kind=lock&key=repo")
    assert "Set the limit to 0." in change("/set-limit?kind=rate&name=api", value="0")
    assert "Ended the back-off." in change("/end-back-off?rate=api")
    assert "to 50/s with a burst of 5" in change("/set-limit?kind=rate&name=api", value="50 / S", burst="5")
    history.ended("fetch 1"), history.ended("fetch 2")
    assert "has the code's value again" in change("/reset-limit?kind=rate&name=api")
    assert "/end-back-off?lane=endpoint" in seen and "Ended the back-off." in change("/end-back-off?lane=endpoint")
    assert "Replayed 1 failed call." in change(f"/replay?id={hooks[0].id}")
    assert "Discarded 1 failed call." in change("/discard?task=*")
    assert "runs again" in change(f"/rerun?lane=books:x&id={entries['x'].id}")
    assert "was skipped" in change(f"/skip?lane=books:y&id={entries['y'].id}")
    for label, count in {"posted": 1, "endpoint": 2, "SECRET hook 0": 2, "SECRET x": 2, "after y": 1}.items():
        history.ended(label, count=count)
    assert history.labels(key="a") == ["SECRET 0"] and history.labels(key="y") == ["SECRET y", "after y"]
    wait_for(lambda: not any(it.name.startswith("lockable-web") for it in set(threading.enumerate()) - older))


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_on_rabbitmq(celery_setup, broker):
    exercise(celery_setup)


def test_with_a_sentinel(tmp_path):
    with topologies.sentinels(tmp_path) as group:
        site = Site(tmp_path, broker_url=group.url, broker_transport_options=group.options)
        with topologies.running(site):
            exercise(site)


def test_with_a_cluster(tmp_path, redis_server):
    with topologies.cluster(tmp_path) as cluster:
        site = Site(tmp_path, broker_url=redis_server.url, lockable_redis=cluster.url)
        with topologies.running(site):
            exercise(site)
