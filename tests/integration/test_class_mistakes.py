"""A caller hears of an option on the task's class that does nothing for its call, and legal uses go on working."""

import pytest

from celery_lockable import ConfigurationError, Lock, LockableTask, RateLimit, Semaphore


@pytest.fixture
def task_with(site):
    def task_with(**options):
        @site.app.task(base=LockableTask, name="report", shared=False, **options)
        def report(account, **more): ...

        return report

    return task_with


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("celery_lockable")]


WITH_A_CALLS_OPTION = [
    ({"lock_key": "a:{account}"}, {"lock": 10}),
    ({"on_locked": lambda task, conflict: None}, {"lock_until": "finished"}),
    ({"lock_args": ["account"]}, {"lock": 10}),
    ({"lock_until": "period"}, {"lock": 10}),
    ({"debounce_key": "a:{account}"}, {"debounce_period": 60}),
    ({"debounce_max_wait": 90}, {"debounce_period": 60}),
    ({"concurrency_limit": 2}, {"concurrency_key": "a"}),
    ({"debounce": 2}, {"debounce_period": 60}),
]


@pytest.mark.parametrize(("on_the_class", "on_the_call"), WITH_A_CALLS_OPTION, ids=lambda options: next(iter(options)))
def test_only_a_call_that_runs_unguarded_is_warned_of_and_only_once(task_with, caplog, on_the_class, on_the_call):
    task = task_with(**on_the_class)
    duplicates = [task.apply_async((7,), **on_the_call).duplicate for _ in range(2)]
    assert duplicates == [False, "concurrency_key" not in on_the_call] and not warnings(caplog)
    assert not task.delay(8).duplicate and not task.delay(8).duplicate
    (warning,) = warnings(caplog)
    assert warning.startswith(f"The task report sets {next(iter(on_the_class))}")


def test_a_call_that_asks_for_no_lock_and_a_retry_are_not_warned_of(task_with, caplog):
    task = task_with(lock_key="a:{account}")
    for options in ({"lock": None}, {"lock": 0}, {"lock_bypass": True}, {"retries": 1}):
        task.apply_async((7,), **options)
    assert not warnings(caplog)


def test_a_period_of_0_says_that_each_call_chooses(task_with, caplog, redis_server):
    task = task_with(lock_key="a:{account}", lock_period=0, debounce_key="a:{account}", debounce_period=0)
    assert not task.delay(7).duplicate and b"lockable" not in redis_server.redis.lindex("celery", 0)
    assert [task.apply_async((7,), lock=10).duplicate for _ in range(2)] == [False, True]
    assert not warnings(caplog)


@pytest.mark.parametrize("wrong", [RateLimit("api", "1/s"), [RateLimit("api", "1/s")], Semaphore("api", 2)])
def test_one_of_our_limits_as_celerys_rate_limit_is_refused(task_with, wrong):
    with pytest.raises(ConfigurationError, match=r"task report: rate_limit is Celery's .* run_limits"):
        task_with(rate_limit=wrong).delay(7)


@pytest.mark.parametrize("name", ["api:{account}", "api:{account.id}", "api:{account[id]:>5}", "api:{region}"])
@pytest.mark.parametrize("option", ["run_limits", "lock_key", "concurrency_key", "debounce_key"])
def test_a_method_that_leaves_a_placeholder_unfilled_is_refused(task_with, redis_server, option, name):
    guard = {"lock_key": {"lock_period": 10}, "debounce_key": {"debounce_period": 10}}.get(option, {})
    result = [RateLimit(name, "1/s")] if option == "run_limits" else name
    task = task_with(**guard, **{option: lambda task, account, **more: result})
    with pytest.raises(ConfigurationError, match=f"the {option} method of report returned 'api:.*f-string"):
        task.delay(7, region="eu")
    assert not redis_server.redis.keys()


def test_braces_in_a_calls_own_data_are_no_placeholder(task_with):
    task = task_with(run_limits=lambda task, account: [Lock(f"{{tag}}:{account}")])
    for account in ("{account}", "{account['id']}\n\"", {"account": 7}):
        assert not task.delay(account).duplicate
