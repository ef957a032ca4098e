import pytest
from celery import Celery
from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.test import Client

from celery_lockable import ConfigurationError, Lock, LockLost, operations, runtime, signals
from celery_lockable.prometheus import LockableCollector, count_events
from celery_lockable.serial.owners import Membership


@pytest.fixture
def registry(monkeypatch):
    for name in signals.__all__:
        monkeypatch.setattr(getattr(signals, name), "receivers", [])
    return CollectorRegistry()


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = (sample for family in families for sample in family.samples if not sample.name.endswith("_created"))
    return {(s.name.removeprefix("celery_lockable_"), *s.labels.values()): s.value for s in samples}


def test_the_gauges_show_queues_lanes_and_locks(site, registry):
    app, odd = site.app, 'a"\\\nb'
    site.configure(lockable_serial_queues=["ledger", "mail", odd])
    registry.register(LockableCollector(app, scan_locks=True))
    Membership(runtime.store_for(app), "w1").sync(["ledger"], ["ledger"], False, {"ledger": "plain[1]"}, news=False)
    operations.pause(app, "mail")
    app.send_task("plain", queue="ledger")
    for lane in "aaabb":
        app.tasks["laned"].delay(lane)
    app.tasks["finished"].delay()
    found = scrape(registry)
    gauges = ("backlog", "unowned", "paused", "running", "workers")
    assert [[found[f"serial_{gauge}", queue] for gauge in gauges] for queue in ("ledger", "mail", odd)] == [
        [1, 0, 0, 1, 1],
        [0, 0, 1, 0, 0],
        [0, 1, 0, 0, 0],
    ]
    assert [found[name,] for name in ("up", "lanes", "lane_waiting_calls", "lane_longest_calls")] == [1, 2, 3, 2]
    assert (found["lock_holders", "task"], found["lock_holders", "lock"]) == (1, 0)
    assert found["lane_oldest_wait_seconds",] > 0 and found["lock_oldest_hold_seconds", "task"] > 0


def test_labels_are_bounded_and_the_rest_are_still_counted(site, registry):
    site.configure(lockable_serial_queues="t*")
    registry.register(LockableCollector(site.app))
    count_events(registry)
    Membership(runtime.store_for(site.app), "w1").sync([f"t{n}" for n in range(130)], [], False, {}, news=False)
    for number in range(130):
        signals.call_parked.send(sender=f"task{number}", key="k", task_id="1")
    found = scrape(registry)
    for metric in ("serial_unowned", "calls_parked_total"):
        assert (sum(name[0] == metric for name in found), found[metric, "(other)"]) == (101, 30)


def test_a_scrape_walks_no_keys_unless_asked_to(site, registry, redis_server):
    site.configure(lockable_serial_queues="ledger")
    registry.register(LockableCollector(site.app))
    assert scrape(registry)["up",] == 1
    assert "cmdstat_scan" not in redis_server.redis.info("commandstats")


def test_an_outage_is_a_metric_but_bad_settings_are_an_error(site, registry, redis_server):
    redis_server.teardown()
    registry.register(LockableCollector(site.app))
    assert scrape(registry) == {("up",): 0}
    site.configure(lockable_lease="soon")
    with pytest.raises(ConfigurationError, match="lockable_lease"):
        scrape(registry)


def test_a_collector_can_be_made_before_the_app_is_configured(registry, redis_server):
    app = Celery(set_as_current=False)
    registry.register(LockableCollector(app, scan_locks="false"))
    app.conf.broker_url = redis_server.url
    found = scrape(registry)
    assert found["up",] == 1 and ("lock_holders", "lock") not in found


def test_events_are_counted(site, registry):
    count_events(registry)
    for task_id in (None, None, "awaited"):
        site.app.tasks["period"].apply_async(task_id=task_id)
        site.app.tasks["laned"].delay()
    with pytest.raises(LockLost), Lock("k"):
        operations.release(site.app, "k", kind="lock")
    signals.lane_lost.send(sender="laned", key="k")
    assert scrape(registry) == {
        ("lanes_lost_total", "laned"): 1,
        ("calls_rejected_total", "period"): 2,
        ("calls_skipped_total", "period"): 1,
        ("calls_parked_total", "laned"): 2,
        ("leases_lost_total", "lock"): 1,
    }


def test_waits_are_a_histogram(registry):
    count_events(registry)
    for waited in (0.5, 30):
        signals.run_started.send(sender="laned", task_id="1", waited=waited)
    found = scrape(registry)
    assert (found["run_wait_seconds_count", "laned"], found["run_wait_seconds_sum", "laned"]) == (2, 30.5)
    assert [value for name, value in found.items() if name[0].endswith("bucket") and "1.0" in name] == [1]


def test_a_scrape_for_one_name_gets_that_gauge(site, registry):
    site.configure(lockable_serial_queues="ledger")
    registry.register(LockableCollector(site.app, scan_locks=True))
    client, everything = Client(make_wsgi_app(registry)), {family.name for family in registry.collect()}
    assert len(everything) > 10
    for name in everything:
        families = text_string_to_metric_families(client.get("/", query_string={"name[]": name}).text)
        assert [family.name for family in families if family.samples] == [name]
