"""Each feature's main promise, on every pool and both brokers."""

from tests.support.history import most_at_once
from tests.support.matrix import each_pool_and_broker
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


@each_pool_and_broker
def test_a_finished_lock_outlasts_its_lease_and_is_free_once_the_result_is_visible(celery_setup, pool):
    task, history = celery_setup.tasks["finished"], celery_setup.history
    celery_setup.start_worker(pool=pool)
    first = task.delay(spin=LEASE * 1.3, hold="end")  # spinning, it never yields to gevent
    history.started("k")
    stays(lambda: task.delay().id == first.id, LEASE * 1.3)
    history.release("end")
    first.get(30)
    for _ in range(20):
        result = task.delay()
        assert not result.duplicate
        result.get(30)
    fences = [run.fence for run in history.runs()]
    assert fences == sorted(set(fences)) and len(fences) == 21
    celery_setup.no_keys_left()


@each_pool_and_broker
def test_a_serial_queue_runs_in_order_one_at_a_time_across_a_warm_shutdown(celery_setup, pool):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    task, history = celery_setup.tasks["plain"], celery_setup.history
    for number in range(40):
        script = {"hold": "end"} if number == 10 else {"seconds": 0.01, "then": ["raise"] * (number % 3)}
        task.apply_async(("ledger", number), script, queue="ledger")
    celery_setup.start_workers(2, pool=pool)
    owner = celery_setup.process(history.started(10).host)
    owner.kill("SIGTERM")
    stays(lambda: len(history.runs()) == 11, LEASE * 1.3)
    history.release("end")
    history.ended(39)
    runs = history.runs()
    assert history.labels() == list(range(40))
    assert most_at_once(runs) == 1
    assert runs[11].host != owner.name and runs[11].start - runs[10].end < LEASE * 0.7  # not by the lease's end
    assert [run.fence for run in runs] == sorted({run.fence for run in runs})
    assert owner.wait() == 0


@each_pool_and_broker
def test_a_killed_owners_queue_resumes_in_order_with_the_interrupted_task(celery_setup, pool):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    task, history = celery_setup.tasks["plain_late"], celery_setup.history
    celery_setup.start_workers(2, pool=pool)
    for number in range(30):
        task.apply_async(("ledger", number), {"hold": "end" if number == 5 else None}, queue="ledger")
    celery_setup.process(history.started(5).host).kill()
    history.started(5, count=2)
    history.release("end")
    history.ended(29)
    assert history.labels() == [*range(6), *range(5, 30)]


@each_pool_and_broker
def test_lanes_keep_their_order_and_their_limit_side_by_side(celery_setup, pool):
    task, history = celery_setup.tasks["laned"], celery_setup.history
    celery_setup.start_workers(2, pool=pool, concurrency=3)
    for number in range(15):
        for key in "ab":
            task.delay(key, number, seconds=0.01)
        task.apply_async(("wide", number), {"seconds": 0.05}, concurrency_limit=2)
    history.ended(count=45)
    for key in "ab":
        assert history.labels(key=key) == list(range(15))
        assert most_at_once(history.runs(key=key)) == 1
    assert most_at_once(history.runs(key="wide")) <= 2
    assert most_at_once(history.runs()) > 1
    celery_setup.no_keys_left()


@each_pool_and_broker
def test_a_killed_workers_lock_is_freed_and_its_lane_moves_on(celery_setup, pool):
    tasks, history = celery_setup.tasks, celery_setup.history
    first = celery_setup.start_worker(pool=pool)
    tasks["finished_late"].apply_async(("k", 0), {"hold": "end"}, concurrency_key="lane")
    for number in (1, 2):
        tasks["laned"].delay("lane", number)
    history.started(0)
    first.kill()
    wait_for(lambda: not tasks["finished_late"].is_locked("k"), LEASE + 1)
    history.release("end")
    celery_setup.start_worker(pool=pool)
    history.ended(2)
    assert history.labels() == [0, 0, 1, 2]
    celery_setup.no_keys_left()
