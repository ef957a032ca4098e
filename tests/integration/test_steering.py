"""Live limits, costs, head starts, places in line and demand. The tests take a worker's steps by hand.

Most rates here are so slow that nothing is earned during a test. So a burst is all there is to spend.
"""

import asyncio
import itertools
import json
import threading
import time
from datetime import timedelta
from random import Random

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

from celery_lockable import ConfigurationError, LockableTask, RateLimit, Semaphore, aio, operations, runtime
from celery_lockable.cli import lockable
from celery_lockable.locks.rates import RateLine
from celery_lockable.model.routes import broker_of
from celery_lockable.prometheus import LockableCollector
from celery_lockable.scheduler import Report, Scheduler, Step
from tests.support.provider import worst_window
from tests.support.steered_tasks import add_steered_tasks
from tests.support.waiting import stays, wait_for

HOUR = 3600


class Desk:
    """Sends calls, and does for them what a worker and an operator would. A call's label is its task id."""

    def __init__(self, site):
        self.app, self.running, self._steps = site.app, {}, itertools.count()

    def send(self, label, *limits, **options):
        return self.app.tasks["limited"].apply_async((limits,), task_id=str(label), **options)

    def send_priced(self, label, estimate, **keywords):
        return self.app.tasks["priced_by_method"].apply_async((label, estimate), keywords, task_id=str(label))

    def start(self, most=100, *, after=(), messages=()):
        """Report the calls in ``after`` as done. Then start those in ``messages`` and ``most`` more, and name them."""
        store, broker = runtime.store_for(self.app), broker_of(self.app).name
        reports = [Report(call.token, call.ticket, "done") for call in map(self.running.pop, after)]
        ids = [store.server.client.hget(f"{store.keys.scheduler}ids", label).decode() for label in messages]
        step = Step("desk", next(self._steps), broker, reports=reports, queues=[f"{broker}/celery"], slots=most)
        step.messages = [{"id": each} for each in ids]
        started = {call.task_id: call for call in store.run(Scheduler(store).step(step)).handed}
        self.running |= started
        return list(started)

    def one_by_one(self):
        """Run all that can run, one call at a time, and return the order."""
        order = []
        # The timer of even the quickest rate is due only in the next millisecond.
        while started := self.start(1, after=list(self.running)) or time.sleep(0.005) or self.start(1):
            order += started
        return order

    def command(self, *arguments, exits=0):
        context = CLIContext(self.app, no_color=True, workdir=None)
        done = CliRunner().invoke(lockable, arguments, obj=context, catch_exceptions=False)
        assert exits in (None, done.exit_code), done.output
        return done.output

    def explain(self, label):
        return operations.explain(self.app, str(label))

    @property
    def demand(self):
        return operations.demand(self.app)["celery"]


@pytest.fixture
def desk(site, redis_server):
    site.configure(lockable_lease=300)
    add_steered_tasks(site.app, site.directory)
    yield Desk(site)
    assert not redis_server.our_keys("lockable*set-aside")


def tokens(cost, rate="1/h", burst=100, redis=None):
    return RateLimit("tokens", rate, burst=burst, cost=cost, redis=redis)


def spend_all():
    """Return how many units the rate "tokens" had free."""
    return next(count for count in itertools.count() if not tokens(1).acquire(blocking=False))


def labels(*numbers):
    return [str(number) for number in range(*numbers)]


def threads_waiting(desk, kind, name):
    return operations.limit(desk.app, kind, name).waiting_threads


# Limits at run time


def test_a_rates_override_wins_for_waiting_calls_and_new_calls_until_it_is_reset(desk):
    for number in range(6):
        desk.send(number, "rate api 1/h")
    assert desk.start() == ["0"]
    operations.set_limit(desk.app, "rate", "api", "1/d", burst=3)
    assert desk.start() == ["1", "2"]
    desk.send("after a deploy", "rate api 1000/s 1000")
    assert desk.start() == [] and desk.explain(3).starts_in == pytest.approx(24 * HOUR, rel=0.05)
    assert operations.reset_limit(desk.app, "rate", "api") is True
    assert desk.start() == ["3", "4", "5", "after a deploy"]
    assert operations.reset_limit(desk.app, "rate", "api") is False and not operations.overrides(desk.app)


def test_a_rate_has_the_newest_calls_value_so_a_deploy_applies_to_the_backlog(desk):
    for number in range(3):
        desk.send(number, "rate api 1/h")
    assert desk.start() == ["0"]
    desk.send("slower", "rate api 1/d", "lock another-group")
    assert desk.explain(1).starts_in == pytest.approx(24 * HOUR, rel=0.05)
    desk.send("faster", "rate api 1/d 10")
    assert sorted(desk.start()) == ["1", "2", "faster", "slower"]


def test_the_newest_value_outlasts_a_quiet_time_in_which_redis_forgets_the_rates_debt(desk, redis_server):
    for number in range(4):
        desk.send(number, "rate api 1000/s 1000", head_start=1)
    desk.send("newest", "rate api 1/h 2", "lock another-group")
    redis_server.redis.delete(*redis_server.our_keys("lockable*{rate:api}:state"))
    assert desk.start() == ["0", "1"]


def test_a_retry_brings_no_value_to_a_rate_or_a_lane(desk):
    for number in range(3):
        desk.send(number, "rate api 1/h")
        desk.send(f"in lane {number}", concurrency_key="a", head_start=1)
    desk.send("retry", "rate api 1000/s 1000", retries=1)
    desk.send("retry in lane", concurrency_key="a", concurrency_limit=10, retries=1)
    assert sorted(desk.start()) == ["0", "in lane 0"]


@pytest.mark.parametrize(
    ("kind", "limits", "options"),
    [
        ("rate", ["rate x 1/h 3"], {}),
        ("semaphore", ["semaphore x 3"], {}),
        ("lane", [], {"concurrency_key": "x", "concurrency_limit": 3}),
    ],
)
def test_zero_stops_all_starts_even_of_calls_that_are_in_the_broker(desk, kind, limits, options):
    desk.send(0, *limits, **options)
    assert desk.explain(0).state == "queued"
    operations.set_limit(desk.app, kind, "x", 0)
    desk.send(1, *limits, **options)
    assert desk.start(messages=["0"]) == [] and desk.demand == 0
    assert "is set to 0" in desk.explain(0).reason and desk.explain(1).starts_in is None
    operations.reset_limit(desk.app, kind, "x")
    assert desk.demand == 2 and desk.start() == ["0", "1"]


@pytest.mark.parametrize(
    ("kind", "limits", "options"),
    [("semaphore", ["semaphore x 3"], {}), ("lane", [], {"concurrency_key": "x", "concurrency_limit": 3})],
)
def test_lowering_interrupts_nothing_and_raising_starts_more_at_once(desk, kind, limits, options):
    for number in range(9):
        desk.send(number, *limits, **options)
    assert desk.start() == labels(3)
    operations.set_limit(desk.app, kind, "x", 1)
    desk.send("new", *limits, **options)
    assert {desk.explain(number).state for number in range(3)} == {"running"}
    assert desk.start(after=["0", "1"]) == [] and desk.start(after=["2"]) == ["3"]
    operations.set_limit(desk.app, kind, "x", 5)
    assert desk.start() == labels(4, 8)
    operations.reset_limit(desk.app, kind, "x")
    assert desk.start(after=["3", "4"]) == [] and desk.start(after=["5"]) == ["8"]


@pytest.mark.parametrize("slots", [8, 150])
@pytest.mark.parametrize("got_slots", ["one by one", "all at once"])
def test_lowering_a_lane_takes_slots_back_from_the_youngest_calls_that_have_not_started(desk, slots, got_slots):
    if got_slots == "all at once":
        operations.set_limit(desk.app, "lane", "a", 0)
    for number in range(slots):
        desk.send(number, concurrency_key="a", concurrency_limit=slots)
    operations.reset_limit(desk.app, "lane", "a")
    operations.set_limit(desk.app, "lane", "a", 1)
    assert desk.demand == 1
    assert desk.start(messages=labels(slots)) == ["0"]
    assert desk.one_by_one() == labels(1, slots)


def test_lowering_a_lane_leaves_the_slot_to_a_call_with_a_head_start(desk):
    lane = {"concurrency_key": "a", "concurrency_limit": 3}
    desk.send(0, **lane), desk.send(1, **lane), desk.send("paying", **lane, head_start=120)
    operations.set_limit(desk.app, "lane", "a", 1)
    assert desk.one_by_one() == ["paying", "0", "1"]


def test_a_rates_override_holds_for_threads_that_wait_and_for_new_ones(desk, threads):
    operations.set_limit(desk.app, "rate", "api", 0)
    fast = RateLimit("api", "1000/s", burst=1000, redis=desk.app.conf.broker_url)
    waiter = threads.submit(fast.acquire)
    wait_for(lambda: threads_waiting(desk, "rate", "api"))
    assert not fast.acquire(timeout=0.05)
    operations.set_limit(desk.app, "rate", "api", "1/h", burst=1)
    assert waiter.result(30) and not fast.acquire(timeout=0.05)
    waiter = threads.submit(fast.acquire)
    wait_for(lambda: threads_waiting(desk, "rate", "api"))
    operations.reset_limit(desk.app, "rate", "api")
    assert waiter.result(30)


def test_a_semaphores_override_holds_for_threads_that_wait_and_for_new_ones(desk, threads):
    def semaphore():
        return Semaphore("db", 2, lease=300, redis=desk.app.conf.broker_url)

    def hold():
        with semaphore():
            inside.append(1)
            may_leave.wait(60)

    inside, may_leave = [], threading.Event()
    with semaphore() as mine:
        operations.set_limit(desk.app, "semaphore", "db", 0)
        assert mine.owned()
    holders = [threads.submit(hold) for _ in range(5)]
    wait_for(lambda: threads_waiting(desk, "semaphore", "db") == 5)
    assert semaphore().locked() and not semaphore().acquire(blocking=False)
    operations.set_limit(desk.app, "semaphore", "db", 1)
    wait_for(lambda: len(inside) == 1)
    operations.reset_limit(desk.app, "semaphore", "db")
    wait_for(lambda: len(inside) == 2)
    operations.set_limit(desk.app, "semaphore", "db", 4)
    wait_for(lambda: len(inside) == 4)
    assert threads_waiting(desk, "semaphore", "db") == 1
    may_leave.set()
    assert [holder.result(30) for holder in holders] == [None] * 5


@pytest.mark.parametrize("kind", ["rate", "semaphore"])
async def test_an_override_holds_for_asyncio(desk, kind):
    async def enter():
        async with RateLimit("x", 1000) if kind == "rate" else aio.Semaphore("x", 5, lease=300):
            pass

    operations.set_limit(desk.app, kind, "x", 0)
    waiter = asyncio.create_task(enter())
    await asyncio.to_thread(wait_for, lambda: threads_waiting(desk, kind, "x"))
    assert not waiter.done()
    operations.set_limit(desk.app, kind, "x", 1)
    await asyncio.wait_for(waiter, 30)


def test_an_override_lasts_while_nothing_uses_the_limit_and_a_reset_leaves_nothing(desk, redis_server):
    for kind in ("rate", "semaphore", "lane"):
        operations.set_limit(desk.app, kind, "x", 1)
    assert {redis_server.redis.ttl(key) for key in redis_server.our_keys()} == {-1}
    assert [it.code_value for it in operations.overrides(desk.app)] == [None] * 3
    for kind in ("rate", "semaphore", "lane"):
        assert operations.reset_limit(desk.app, kind, "x")
    assert not redis_server.our_keys()


def test_status_check_and_the_metrics_show_each_override_with_the_codes_value_and_its_age(desk):
    desk.send(0, "rate api:acme 600/min 20", "semaphore db 6", concurrency_key="team", concurrency_limit=2)
    desk.start(messages=["0"])
    said = desk.command("set-limit", " Rate ", "api:acme", " 2 / S ", "--burst", "5")
    assert (
        said == "Set the rate limit 'api:acme' to 2/s with a burst of 5. The code's value is 10/s with a burst of 20.\n"
    )
    assert "The code's value is 6." in desk.command("set-limit", "semaphore", "db", "0")
    assert json.loads(desk.command("set-limit", "lane", "team", "4", "--json"))["code_value"] == 2

    listed = {it["kind"]: it for it in json.loads(desk.command("status", "--json"))["overrides"]}
    assert {kind: (it["name"], it["value"], it["code_value"]) for kind, it in listed.items()} == {
        "rate": ("api:acme", 2, 10),
        "semaphore": ("db", 0, 6),
        "lane": ("team", 4, 2),
    }
    wait_for(lambda: 0.1 < operations.overrides(desk.app)[0].age < 60)
    rows = [line.split() for line in desk.command("status").splitlines()]
    assert ["OVERRIDE", "KIND", "VALUE", "THE", "CODE'S", "AGE"] in rows
    assert ["team", "lane", "4", "2"] in [row[:4] for row in rows]
    checked = desk.command("check", "--timeout", "0.1", exits=None)
    assert "The semaphore 'db' was set to 0" in checked and "so nothing starts" in checked
    assert "The rate limit 'api:acme' was set to 2/s" in checked and "The lane 'team' was set to 4" in checked
    assert gauge(desk.app)("overrides") == 3

    assert "has the code's value again" in desk.command("reset-limit", "SEMAPHORE", "db")
    assert "'db'" not in desk.command("check", "--timeout", "0.1", exits=None)


def test_the_command_refuses_a_name_that_nothing_uses_unless_it_is_told_that_it_is_idle(desk):
    for number in range(2):
        desk.send(number, "rate api:acme 1/h", "semaphore api:acme 1", concurrency_key="api:acme", head_start=1)
    for kind in ("rate", "semaphore", "lane"):
        said = desk.command("set-limit", kind, "api:acmi", "1", exits=1)
        assert "'api:acme'" in said and "--idle" in said
        assert "No value is set" in desk.command("reset-limit", kind, "api:acmi", exits=1)
    assert not operations.overrides(desk.app)

    name = "later}\x1b[31m{*"
    assert "not yet known" in desk.command("set-limit", "semaphore", name, "1", "--idle")
    desk.command("set-limit", "semaphore", name, "2")
    assert "[31m" in desk.command("status")  # click would strip a real escape
    assert [Semaphore(name, 9, renew=False).acquire(blocking=False) for _ in range(3)] == [True, True, False]
    assert operations.overrides(desk.app)[0].code_value == 9


def test_a_bad_value_or_kind_gets_a_clear_error_and_changes_nothing(desk, redis_server):
    for kind, value, burst, words in [
        ("rates", "2/s", None, "must be 'rate' or 'semaphore' or 'lane', not 'rates'"),
        ("lock", "2", None, "not 'lock'"),
        ("rate", "fast", None, "written as '10/s'"),
        ("rate", "2/fortnight", None, "not '2/fortnight'"),
        ("rate", "-1", None, "0 or more"),
        ("rate", "nan", None, "0 or more"),
        ("rate", "inf", None, "at most 1,000,000/s"),
        ("rate", "", None, "0 or more"),
        ("rate", "2/s", "0", "burst must be a whole number from 1"),
        ("rate", "1/d", "1000000", "over 100 years"),
        ("semaphore", "2/s", None, "the limit of a semaphore must be a whole number from 0"),
        ("semaphore", "1.5", None, "whole number"),
        ("lane", "-1", None, "the limit of a lane must be a whole number from 0"),
        ("lane", "2", "5", "only a rate has a burst"),
    ]:
        with pytest.raises(ConfigurationError) as error:
            operations.set_limit(desk.app, kind, "x", value, burst=burst)
        options = ("--idle", "--burst", burst) if burst else ("--idle",)
        assert words in str(error.value) and words in desk.command("set-limit", kind, "x", value, *options, exits=1)
    for wrong in (("rate", "", 1), ("rate", None, 1), ("lane", "x", None), ("lane", "x", True), (None, "x", 1)):
        with pytest.raises(ConfigurationError, match="must be"):
            operations.set_limit(desk.app, *wrong)
    assert "must be 'rate' or" in desk.command("reset-limit", "queue", "x", exits=1)
    assert not redis_server.redis.keys("lockable*")


# Costs


def test_a_start_uses_its_cost_in_calls_and_in_threads(desk):
    assert tokens(30).acquire(blocking=False) and tokens(" 0.5 ").acquire(blocking=False)
    for label, estimate in {"a": 40, "b": "20", "free": 0, "too much": 10}.items():
        desk.app.tasks["priced"].apply_async((label, estimate), task_id=label)
    assert desk.start(messages=["a", "b", "free", "too much"]) == ["a", "b", "free"]
    assert operations.cancel(desk.app, "too much") and spend_all() == 9


def test_a_cost_above_the_burst_starts_when_the_whole_burst_is_free_and_the_rate_owes_the_rest(desk):
    desk.send_priced("huge", 250), desk.send_priced("next", 1), desk.send_priced("huge again", 250)
    assert desk.start() == ["huge"]
    assert desk.explain("next").starts_in == pytest.approx(151 * HOUR, abs=60)
    assert desk.explain("huge again").starts_in == pytest.approx(251 * HOUR, abs=60)

    assert RateLimit("other", "1/h", burst=100, cost=250).acquire(blocking=False)
    assert RateLimit("used", "1/h", burst=100).acquire(blocking=False)
    assert not RateLimit("used", "1/h", burst=100, cost=250).acquire(blocking=False)


def test_small_calls_and_threads_do_not_pass_a_large_call(desk):
    assert tokens(50).acquire(blocking=False)
    desk.send_priced("large", 80)
    desk.send_priced("small", 1)
    desk.send("small in another group", "rate tokens 1/h 100", "lock a")
    assert desk.start() == [] and spend_all() == 0
    assert desk.explain("small").starts_in == pytest.approx(31 * HOUR, abs=60)


def test_only_one_small_call_and_no_small_thread_passes_a_large_thread(desk):
    assert tokens(50).acquire(blocking=False)
    line = RateLine(runtime.store_for(desk.app), "tokens", 1 / HOUR, 100)
    assert line.store.run(line.take("large 80", 0, patience=HOUR)).seconds == pytest.approx(30 * HOUR, abs=60)
    assert spend_all() == 0
    for number in range(5):
        desk.send_priced(number, 1)
    assert desk.start(messages=labels(5)) == ["0"]  # calls and threads take turns


@pytest.mark.parametrize("cost", [80, 500])
def test_a_large_thread_gets_its_turn_among_threads_that_would_use_the_whole_rate(desk, threads, cost):
    def keep_busy():
        while not is_over.is_set():
            tokens(2, rate=200, redis=desk.app.conf.broker_url).acquire(timeout=0.5)

    is_over = threading.Event()
    busy = [threads.submit(keep_busy) for _ in range(4)]
    try:
        wait_for(lambda: threads_waiting(desk, "rate", "tokens"))
        assert tokens(cost, rate=200).acquire(timeout=30)
    finally:
        is_over.set()
    assert [each.result(30) for each in busy] == [None] * 4


@pytest.mark.parametrize(("reports", "left"), [([10], 90), ([70], 30), ([0], 100), ([500], 0), ([10, 0], 90)])
def test_ordinary_code_corrects_a_cost_up_or_down_once(desk, caplog, reports, left):
    with tokens(40) as rate:
        for actual in reports:
            rate.report_cost(actual)
    assert spend_all() == left and ("Ignored a cost" in caplog.text) == (len(reports) > 1)


def test_a_correction_lets_waiting_calls_start(desk):
    with tokens(100) as rate:
        desk.send_priced("a", 30), desk.send_priced("b", 30), desk.send_priced("c", 30)
        assert desk.start() == []
        rate.report_cost(25)
    assert desk.start() == ["a", "b"]


def let_time_pay(redis_server, units):
    """Do to the rate "tokens" what so many hours would."""
    [state] = redis_server.our_keys("lockable*{rate:tokens}:state")
    redis_server.redis.hincrby(state, "paid", -units * HOUR * 10**6)
    time.sleep(0.002)  # a start's time is kept in ms


@pytest.mark.parametrize(("paid", "left"), [(0, 70), (10, 70), (50, 30), (80, 20), (200, 20)])
def test_a_correction_gives_back_only_units_that_time_has_not_given_back_already(desk, redis_server, paid, left):
    """Otherwise the real costs of the later starts would be over the burst."""
    with tokens(80) as slow:
        let_time_pay(redis_server, paid)
        assert tokens(min(20 + paid, 80)).acquire(blocking=False)
        slow.report_cost(10)
    assert spend_all() == left


@pytest.mark.parametrize(("at_once", "burst", "least_share"), [(5, 100, 0), (40, 1500, 0.9)])
def test_the_real_costs_keep_to_the_rate_if_no_estimate_is_too_low(desk, redis_server, at_once, burst, least_share):
    """A backlog of calls, each of which takes a random time. A burst that holds all of their estimates is well used."""
    random, hour, running, uses, call = Random(at_once), 0, [], [], None
    while hour < 1000 + 2 * burst:
        real, estimate = call = call or (real := random.randint(5, 15), real * random.choice((1, 2, 4)))
        if (rate := tokens(estimate, burst=burst)).acquire(blocking=False):
            running.append((hour + random.uniform(0, 20 * at_once), real, rate))
            uses.append((hour, real))
            call = None
            continue
        let_time_pay(redis_server, 10)
        hour += 10
        for ended in [it for it in running if it[0] <= hour]:
            running.remove(ended)
            ended[2].report_cost(ended[1])
    assert worst_window(uses, 1) <= burst
    assert sum(real for _, real in uses) >= least_share * hour


def test_threads_that_share_an_object_each_correct_their_own_start(desk, redis_server, threads):
    shared = tokens(80, redis=redis_server.url)
    with shared:
        let_time_pay(redis_server, 80)
        assert threads.submit(shared.acquire).result(30)
        shared.report_cost(0)
    assert spend_all() == 20


async def test_asyncio_tasks_that_share_an_object_each_correct_their_own_start(desk, redis_server):
    async with tokens(80, redis=redis_server.url) as shared:
        let_time_pay(redis_server, 80)
        await asyncio.create_task(shared.__aenter__())
        shared.report_cost(0)
    assert not tokens(21).acquire(blocking=False)
    await asyncio.to_thread(shared.report_cost, 5)  # a thread that made no start reports the latest
    assert spend_all() == 95


def test_a_cost_that_cannot_be_reported_in_an_outage_fails_nothing(desk, redis_server, caplog):
    with tokens(40) as rate:
        redis_server.kill()
        rate.report_cost(1)
    assert "The estimate stands" in caplog.text
    redis_server.start()


def test_an_eager_call_pays_its_cost_corrects_it_and_obeys_an_override(desk, site, threads):
    site.configure(task_always_eager=True, task_eager_propagates=True)
    priced = desk.app.tasks["priced"]
    assert priced.delay("a", 40, [10, 0], paying=True).get() == "a"
    assert priced("direct", 1000, [1000]) == "direct"
    operations.set_limit(desk.app, "rate", "tokens", 0)
    call = threads.submit(priced.delay, "b", 30)
    wait_for(lambda: threads_waiting(desk, "rate", "tokens"))
    operations.reset_limit(desk.app, "rate", "tokens")
    assert call.result(30).get() == "b" and spend_all() == 60


def test_report_cost_needs_a_name_only_where_several_rates_could_be_meant(desk, site):
    site.configure(task_always_eager=True, task_eager_propagates=True)
    limits = [RateLimit("{kind}", "1/h", burst=100, cost=40), RateLimit("cents", "1/h", burst=100, cost=2)]

    @desk.app.task(base=LockableTask, bind=True, run_limits=limits, shared=False)
    def job(self, kind, name):
        self.report_cost(1, name)

    job.delay("tokens", "tokens"), job.delay("tokens", "{kind}")
    assert spend_all() == 98
    with pytest.raises(ConfigurationError, match=r"needs name=, as .* has the rate limits 'a' and 'cents'"):
        job.delay("a", None)
    with pytest.raises(ConfigurationError, match=r"RateLimit 'cent' .* its rate limits are 'b', 'cents'"):
        job.delay("b", "cent")


def test_a_bad_cost_gets_a_clear_error_and_changes_nothing(desk, redis_server):
    priced = desk.app.tasks["priced"]
    for wrong in (-1, "many", None, float("nan"), float("inf"), True, [1], ""):
        with pytest.raises(ConfigurationError, match=r"the cost '{estimate}' of the rate limit 'tokens' must be a num"):
            priced.delay("a", wrong)
        with pytest.raises(ConfigurationError, match="the reported cost must be a number from 0"):
            tokens(1).report_cost(wrong)
        with pytest.raises(ConfigurationError, match="the reported cost must be a number from 0"):
            priced("a", 1, [wrong])
        if wrong is not None:
            with pytest.raises(ConfigurationError, match="the cost of 'tokens' must be a number from 0"):
                tokens(wrong)
    with pytest.raises(ConfigurationError, match="only run_limits fills in"):
        tokens("{estimate}").acquire()
    with pytest.raises(ConfigurationError, match="give a number"):
        desk.send_priced("a", "{estimate}")

    def body(prompt=None, **sizes):
        pass

    for cost, words in {
        "{size}": r"names 'size', but .* has no such argument",
        "{prompt[size]}": r"'{prompt\[size\]}' cannot be filled from this call's arguments",
    }.items():
        with pytest.raises(ConfigurationError, match=words):
            desk.app.task(name=cost, base=LockableTask, run_limits=[tokens(cost)], shared=False)(body).delay({})

    @desk.app.task(base=LockableTask, run_limits=[tokens("{estimat}")], shared=False)
    def misspelt(estimate):
        pass

    with pytest.raises(ConfigurationError, match=r"the cost of the rate limit 'tokens' .*'estimat'"):
        misspelt.delay(1)
    assert not redis_server.our_keys() and not redis_server.redis.llen("celery")


# Head starts

PLACES = {
    "in a lane": ([], {"concurrency_key": "a"}),
    "at a rate": (["rate api 1000000/s"], {}),
    "at a semaphore": (["semaphore db 1"], {}),
    "in a lane with a limit": (["lock a"], {"concurrency_key": "a", "concurrency_limit": 3}),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_call_ranks_as_if_it_had_come_its_head_start_earlier_and_equals_keep_their_order(desk, place):
    limits, options = PLACES[place]
    head_starts = {"last": -600, "free 1": None, "free 2": 0, "paid 1": 120, "paid 2": " 120 ", "free 3": None}
    for label, head_start in (head_starts | {"first": timedelta(minutes=10)}).items():
        desk.send(label, *limits, **options, head_start=head_start)
    assert desk.one_by_one() == ["first", "paid 1", "paid 2", "free 1", "free 2", "free 3", "last"]


def test_a_head_start_counts_among_ready_calls_and_across_groups(desk):
    for number, head_start in enumerate((1, 300, 600)):
        desk.send(f"ready {number}", concurrency_key=number, head_start=head_start)
    assert desk.one_by_one() == ["ready 2", "ready 1", "ready 0"]
    for number, head_start in enumerate((-300, 0, 300)):
        desk.send(number, "lock shared", f"lock own-{number}", head_start=head_start)
    assert desk.one_by_one() == ["2", "1", "0"]


def test_a_call_with_a_head_start_takes_the_slot_of_the_youngest_call_that_has_not_started(desk):
    operations.set_limit(desk.app, "lane", "a", 0)
    for number in range(10):
        desk.send(number, concurrency_key="a", concurrency_limit=10)
    operations.reset_limit(desk.app, "lane", "a")
    for number in range(2):
        desk.send(f"paid {number}", concurrency_key="a", concurrency_limit=10, head_start=120)
    assert desk.start() == ["paid 0", "paid 1", *labels(8)]


@pytest.mark.parametrize("place", ["in a lane", "at a rate"])
def test_nothing_starves_as_a_head_start_does_not_pass_a_call_that_has_waited_longer(desk, place):
    limits, options = PLACES[place]
    desk.send("old", *limits, **options), desk.send("older than the head start", *limits, **options)
    time.sleep(0.2)
    desk.send("paying", *limits, **options, head_start=0.1)
    assert desk.one_by_one() == ["old", "older than the head start", "paying"]


def test_the_class_may_compute_a_head_start_and_the_calls_own_wins(desk):
    priced = desk.app.tasks["priced"]
    priced.apply_async(("free", 100), task_id="free")
    priced.apply_async(("demoted", 100), {"paying": True}, task_id="demoted", head_start=0)
    priced.apply_async(("paying", 100), {"paying": True}, task_id="paying")
    assert [desk.explain(label).position for label in ("paying", "free", "demoted")] == [1, 2, 3]
    assert operations.limit(desk.app, "rate", "tokens").oldest_wait < 100


def test_a_head_start_that_is_no_duration_or_would_do_nothing_is_refused(desk, redis_server):
    for wrong in ("soon", float("nan"), True, timedelta(days=400), [1]):
        with pytest.raises(ConfigurationError, match="head_start must be seconds or a timedelta"):
            desk.send("a", concurrency_key="a", head_start=wrong)
    with pytest.raises(ConfigurationError, match="head_start does nothing without a concurrency_key or run_limits"):
        desk.app.tasks["finished"].apply_async(head_start=5)
    assert not redis_server.our_keys() and not redis_server.redis.llen("celery")


# Places in line


@pytest.mark.parametrize(
    "limits",
    [["rate api 1/min"], ["rate api 1/min", "semaphore tenant-{odd} 5"], ["rate api 1/min", "lock doc-{number}"]],
    ids=["one group", "two groups", "a group each"],
)
@pytest.mark.parametrize("is_spent", [True, False])
def test_the_24th_call_at_a_rate_is_told_so_and_when_it_starts(desk, limits, is_spent):
    if is_spent:
        RateLimit("api", "1/min").acquire()
    for number in range(1, 31):
        desk.send(number, *(text.format(number=number, odd=number % 2) for text in limits))
    assert [desk.explain(number).position for number in range(1, 31)] == list(range(1, 31))
    assert desk.explain(24).starts_in == pytest.approx((23 + is_spent) * 60, abs=30)
    said = desk.command("explain", "24")
    assert "24th in line" in said and "start in about 2" in said


def test_a_place_counts_the_calls_ahead_that_are_still_in_the_broker(desk):
    for number in range(1, 102):
        desk.send(number, "rate api 1/h 100")
    assert (desk.explain(101).position, desk.explain(101).starts_in) == (101, pytest.approx(HOUR, abs=60))


@pytest.mark.parametrize("lanes", [False, True])
def test_the_24th_call_at_a_semaphore_is_told_so_and_no_time(desk, lanes):
    with Semaphore("db", 1):
        for number in range(1, 31):
            own = {"concurrency_key": number} if lanes else {}
            desk.send(number, "semaphore db 1", "rate api 1000/s 100", f"semaphore tenant-{number % 3} 5", **own)
        assert [desk.explain(number).position for number in range(1, 31)] == list(range(1, 31))
        assert desk.explain(24).starts_in is None


def test_the_24th_call_in_a_lane_and_the_24th_that_waits_for_a_worker_are_told_so(desk):
    for number in range(31):
        desk.send(f"parked {number}", concurrency_key="a")
    assert desk.start() == ["parked 0"]
    for number in range(1, 31):
        desk.send(f"ready {number}", f"lock {number % 7}", concurrency_key=number, head_start=1)
    for state in ("parked", "ready"):
        info = desk.explain(f"{state} 24")
        assert (info.state, info.position, info.starts_in) == (state, 24, None)


@pytest.mark.slow
def test_past_a_thousand_groups_a_position_is_a_lower_bound(desk):
    RateLimit("api", "1/h").acquire()
    for number in (*range(1010), 0, 1005):
        last = desk.app.tasks["limited"].delay(["rate api 1/h", f"lock {number}"])
    assert 1010 <= operations.explain(desk.app, last.id).position <= 1012


def test_starts_in_counts_the_calls_ahead_only_at_the_rates_that_they_need(desk):
    for number in range(1, 31):
        desk.send(number, "rate api 1/min", f"rate tenant-{number % 10} 1/h")
    assert desk.explain(9).starts_in == pytest.approx(8 * 60, abs=30)
    assert desk.explain(24).starts_in == pytest.approx(2 * HOUR, abs=30)


def test_starts_in_counts_a_back_off_and_a_debounces_time(desk):
    RateLimit("api", "1/min").back_off(HOUR)
    desk.send(1, "rate api 1/min"), desk.send(2, "rate api 1/min")
    assert desk.explain(2).starts_in == pytest.approx(HOUR + 60, abs=30)
    burst = desk.app.tasks["job"].apply_async(debounce_period=600)
    assert json.loads(desk.command("explain", burst.id, "--json"))["starts_in"] == pytest.approx(600, abs=30)


# Demand


def gauge(app):
    (registry := CollectorRegistry()).register(LockableCollector(app))
    return lambda name, **labels: registry.get_sample_value(f"celery_lockable_{name}", labels)


def test_demand_counts_the_calls_that_could_start_and_not_those_that_a_limit_holds(desk):
    for number in range(20):
        desk.send(f"lane {number}", concurrency_key="a", concurrency_limit=2)
        desk.send(f"semaphore {number}", "semaphore db 3", f"lock own-{number}")
        desk.send(f"rate {number}", "rate api 1/h 4")
        desk.send(f"reader {number}", "read index", queue="other")
        desk.send_priced(f"priced {number}", 20)
    assert operations.demand(desk.app) == {"celery": 2 + 3 + 4 + 5, "other": 20}
    assert ["celery", "14"] in [line.split() for line in desk.command("status").splitlines()]
    RateLimit("api", "1/h").back_off(HOUR)
    operations.pause(desk.app, "db", kind="semaphore")
    assert desk.demand == 2 + 5
    assert len(desk.start()) == 7 and desk.demand == 0
    assert gauge(desk.app)("running", queue="celery") == 7


def test_demand_includes_a_call_that_fell_due_while_no_worker_ran(desk):
    job = desk.app.tasks["job"]
    job.apply_async(("later",), debounce_period=HOUR)
    assert desk.demand == 0
    job.apply_async(("soon",), debounce_period=0.05)
    RateLimit("api", 1).back_off(0.3)
    desk.send("after the back-off", "rate api 1/h")
    wait_for(lambda: desk.demand == 2)
    stays(lambda: desk.demand == 2, 0.1)


def test_a_timekeeper_still_wakes_at_its_time_after_the_last_timer_is_removed(desk):
    """A caller that sets a later timer relies on that, and wakes nobody."""
    store, broker = runtime.store_for(desk.app), broker_of(desk.app).name
    desk.send("a", concurrency_key="a")
    assert desk.start(messages=["a"]) == ["a"]
    desk.start(after=["a"])
    assert not store.server.client.exists(f"{store.keys.scheduler}timers")
    assert store.run(Scheduler(store).step(Step("desk", 100, broker))).timer_in


def test_the_gauge_has_an_explicit_zero_for_each_known_queue(desk, site):
    site.configure(task_routes={"laned": {"queue": "mail"}})
    read = gauge(desk.app)
    assert [read("demand", queue=queue) for queue in ("celery", "mail", "seen once")] == [0, 0, None]
    desk.send("a", "lock a", queue="seen once")
    assert read("demand", queue="seen once") == 1
    operations.cancel(desk.app, "a")
    assert read("demand", queue="seen once") == 0


@pytest.mark.slow
def test_demand_samples_many_groups_and_asks_no_more_of_redis_for_a_longer_backlog(desk, redis_server):
    def send(numbers):
        for number in numbers:
            desk.app.tasks["limited"].delay([f"semaphore tenant-{number % 120} 2"])

    def commands_for_demand():
        assert desk.demand == 240
        redis_server.redis.config_resetstat()
        assert desk.demand == 240
        return redis_server.redis.info()["total_commands_processed"]

    send(range(360))
    few = commands_for_demand()
    send(range(360))
    assert commands_for_demand() <= few + 10
