from datetime import timedelta
from types import SimpleNamespace

import pytest
from celery import Celery
from django.conf import LazySettings

from celery_lockable import ConfigurationError
from celery_lockable.settings import Settings, read_settings

CLEAN = {
    "lockable_redis": "redis://h.invalid",
    "lockable_key_prefix": "shop",
    "lockable_lease": timedelta(seconds=10),
    "lockable_serial_queues": ["ledger", "tenant-*"],
    "lockable_serial_lock_timeout": 0.5,
    "lockable_lane_max_length": 100,
    "lockable_on_redis_error": "publish",
    "lockable_wait_for_replica": False,
    "lockable_enabled": False,
}
STRINGS = dict(
    zip(
        CLEAN,
        ["redis://h.invalid", " shop: ", "10", "ledger, tenant-*", "0.5", "100", "Publish", "No", "false"],
        strict=True,
    )
)
EXPECTED = Settings(
    redis="redis://h.invalid",
    key_prefix="shop",
    lease=10,
    serial_queues=("ledger", "tenant-*"),
    serial_lock_timeout=0.5,
    lane_max_length=100,
    on_redis_error="publish",
    wait_for_replica=False,
    enabled=False,
)


def celeryconfig(config):
    app = Celery(set_as_current=False)
    app.config_from_object(SimpleNamespace(broker_url="memory://", **config))
    return app


def django_settings(config):
    settings = LazySettings()
    settings.configure(CELERY_BROKER_URL="memory://", **{f"CELERY_{name.upper()}": config[name] for name in config})
    app = Celery(set_as_current=False)
    app.config_from_object(settings, namespace="CELERY")
    return app


def old_style(config):
    app = Celery(set_as_current=False)
    app.config_from_object({"BROKER_URL": "memory://"} | {f"CELERY_{name.upper()}": config[name] for name in config})
    return app


def updated(config):
    app = Celery(set_as_current=False)
    app.conf.update(config)
    return app


def keywords(config):
    return Celery(set_as_current=False, **config)


each_place = pytest.mark.parametrize("place", [celeryconfig, django_settings, old_style, updated, keywords])


@each_place
def test_settings_read_alike_wherever_and_however_they_are_written(place):
    assert read_settings(place(CLEAN).conf) == read_settings(place(STRINGS).conf) == EXPECTED


@each_place
@pytest.mark.parametrize("unset", [None, "", " "])
def test_an_unset_variable_leaves_the_default(place, unset):
    assert read_settings(place(dict.fromkeys(CLEAN, unset)).conf) == Settings()


@pytest.mark.parametrize("place", [celeryconfig, django_settings])
def test_a_later_change_wins_over_the_file(place):
    app = place(CLEAN)
    app.conf.lockable_lease = 5
    assert read_settings(app.conf).lease == 5


@each_place
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("lockable_serial_queue", "lockable_serial_queues"),
        ("lockable_redis_url", "lockable_redis"),
        ("lockabel_serial_queues", "lockable_serial_queues"),
        ("locakble_lease", "lockable_lease"),
    ],
)
def test_a_misspelt_setting_is_named_with_the_one_that_was_meant(place, written, meant):
    with pytest.raises(ConfigurationError, match=rf"(?i){written} is not a setting.*did you mean {meant}\?") as caught:
        read_settings(place({written: "redis://:hunter2@h.invalid"}).conf)
    assert "hunter2" not in str(caught.value)


def test_other_libraries_settings_are_left_alone():
    others = ["lock_redis", "lock_timeout", "locking_enabled", "lockout_enabled", "login_url"]
    assert read_settings(celeryconfig(dict.fromkeys(others, 1)).conf) == Settings()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lease", "30s"),
        ("lease", 0),
        ("key_prefix", ":"),
        ("key_prefix", "a{}"),
        ("serial_queues", True),
        ("serial_lock_timeout", -1),
        ("lane_max_length", "lots"),
        ("on_redis_error", "ignore"),
        ("enabled", "maybe"),
    ],
)
def test_a_wrong_value_names_the_setting_as_it_was_written(name, value):
    with pytest.raises(ConfigurationError, match=f"^lockable_{name} must"):
        read_settings(celeryconfig({f"lockable_{name}": value}).conf)
    with pytest.raises(ConfigurationError, match=f"^CELERY_LOCKABLE_{name.upper()} must"):
        read_settings(django_settings({f"lockable_{name}": value}).conf)


def test_a_serial_queue_is_matched_by_its_name_or_a_glob():
    settings = Settings(serial_queues=("tenant-*", "q[1]"))
    queues = ["tenant-7", "q[1]", "Tenant-7", "tenant", "celery"]
    assert [queue for queue in queues if settings.is_serial(queue)] == queues[:2]
