"""The worker's pool, and billiard's record of one job in it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from inspect import GEN_SUSPENDED, getgeneratorstate
from time import monotonic, time
from typing import Any

from billiard.common import TERM_SIGNAL
from billiard.pool import RUN
from celery.concurrency.solo import TaskPool as SoloPool

from celery_lockable.compat.requests import count_active, is_plain

logger = logging.getLogger(__name__)

#: The seconds until the second look for a child that is dying. Later pauses double.
_FIRST_PAUSE = 0.01


class Pool:
    """Wraps the worker's pool, of whichever kind: prefork, threads, gevent or solo."""

    def __init__(self, consumer: Any) -> None:
        self._pool, self._worker = consumer.pool, consumer.controller
        self.name: str = type(self._pool).__module__.rpartition(".")[2]
        self.is_prefork = bool(self._pool.uses_semaphore)
        self.is_green = bool(self._pool.is_green)
        self.is_solo = isinstance(self._pool, SoloPool)
        #: Whether Celery takes a slot from a semaphore before it gives a request to the pool.
        self.has_slots = self.is_prefork and self._worker.semaphore is not None

    @property
    def size(self) -> int:
        has_children = self.has_slots and self._pool._pool is not None  # a worker that crashes drops them first
        most = (self._worker.autoscaler or self._worker).max_concurrency  # `control autoscale` changes only the first
        return int(most or (self._pool.num_processes if has_children else self._pool.limit))

    @property
    def reports_on_the_loop(self) -> bool:
        """Whether prefork calls its callbacks from Celery's event loop. Without one, it has a thread for them."""
        return self._worker.hub is not None

    @property
    def default_time_limits(self) -> tuple[float | None, float | None]:
        """The worker's hard and soft time limits, in that order."""
        return self._worker.time_limit, self._worker.soft_time_limit

    def is_full(self) -> bool:
        return count_active() >= self.size

    def is_blocking_the_loop(self) -> bool:
        """Whether a running task may be the reason why the worker's loop is silent."""
        return (self.is_solo or self.is_green) and count_active() > 0

    def give_slot_back(self) -> None:
        """Release the slot that prefork took for a request. That starts the next waiting request at once."""
        if self.has_slots:
            self._worker.semaphore.release()

    def take_free_slot(self) -> bool:
        return bool(self._worker.semaphore.value > 0 and self._worker.semaphore.acquire(lambda: None))

    def count_queuing(self) -> int:
        """How many requests wait for a slot."""
        return len(self._worker.semaphore._waiting)

    def keeps_a_plain_task_waiting(self) -> bool:
        """Whether any of the requests that wait for a slot is plain."""
        return any(is_plain(request) for _, (request,), _ in self._worker.semaphore._waiting)

    def run_in_child(self, target: Callable[..., object], args: tuple[object, ...], **options: object) -> Job | None:
        """Submit ``target`` to the prefork pool and return its job, or None if the pool is closed."""
        result = self._pool.apply_async(target, args=args, **options)
        return None if result is None else Job(result, self._pool)

    def run_in_process(self, target: Callable[[], object], **options: object) -> None:
        if self.is_green:  # a full gevent pool blocks whoever submits to it
            self._pool.spawn_n(lambda: self._pool.apply_async(target, **options))
        else:
            self._pool.apply_async(target, **options)

    def without_blocking(self, submit: Callable[[object], object], request: Any) -> None:
        """Call ``submit(request)``, under gevent in a new greenlet, as a full gevent pool blocks whoever submits.

        The solo pool runs the task right here, and so may raise.
        """
        try:
            self._pool.spawn_n(submit, request) if self.is_green else submit(request)
        except Exception:
            logger.exception("Celery could not record the failure of task %r", request.id)
            request.reject(requeue=True)  # unless it is acknowledged. The error would have made Celery reconnect.

    def terminate(self, pid: int) -> None:
        """Stop the task that a prefork child or a greenlet is running. The other pools cannot."""
        with suppress(NotImplementedError):
            self._pool.terminate_job(pid, TERM_SIGNAL)

    def reap(self) -> None:
        """Look for dead children. Prefork's own search can come a moment too soon, and the next is 5 s later."""
        if self.has_slots:
            self._pool.maintain_pool()

    def patch(self) -> None:
        """Make the changes to prefork that guarded tasks need."""
        if self.is_prefork:
            self._announce_signals()
        if self.has_slots:
            self._reap_in_turn()
            self._reap_before_flushing()
            if self.reports_on_the_loop:
                self._read_before_resending()
                self._watch_no_dead_child()
                self._look_until_it_has_exited()

    def _announce_signals(self) -> None:
        """Call a job's listener before its child is signalled for a revocation, a newer call or a cold shutdown."""
        jobs, send = self._pool._pool._cache, self._pool.terminate_job

        def announce_and_send(pid: int, signal: int | None = None) -> None:
            for result in list(jobs.values()):
                if result._worker_pid == pid and hasattr(result, "lockable_before_signal"):
                    result.lockable_before_signal(signal in (None, TERM_SIGNAL))
            send(pid, signal)

        self._pool.terminate_job = announce_and_send

    def _reap_in_turn(self) -> None:
        """Let only one search for dead children run at a time, and let a cold shutdown cut it short.

        billiard walks its list of children by index, so it removes the wrong child, or raises, if the list changes
        meanwhile. Two things can change it. A dead child's last result calls us back, and we may then :meth:`reap`.
        And a cold shutdown's signal handler closes the pool, and removes the children itself.
        """
        pool, search, requests = self._pool._pool, self._pool._pool._maintain_pool, 0

        def search_in_turn() -> None:
            nonlocal requests
            requests += 1
            if requests > 1:  # the search that is under way will be repeated
                return
            try:
                while requests and pool._state == RUN:
                    search()
                    requests -= 1
            except LookupError:
                if pool._state == RUN:
                    raise
            finally:
                requests = 0

        pool._maintain_pool = search_in_turn

    def _reap_before_flushing(self) -> None:
        """Make the pool look for dead children before each flush, and remember which of the others are busy.

        A flush forgets jobs before it looks, and so leaves a dead child's job in its pipe. The next child would then
        run that job unknown to anyone, or crash on half of it. It also takes a child for idle that has only just got a
        job. A call could then wait behind that job for as long as it runs, and hold its limits meanwhile.
        """
        if not (flush := self._pool.flush):
            return
        pool = self._pool._pool

        def reap_and_flush() -> None:
            with suppress(Exception):  # the flush does this too, and reports what goes wrong
                self._pool.maintain_pool()
                for job in pool.outbound_buffer:
                    job._write_to = None  # it was taken back from a dead child, and is in no pipe
            written_to = [job._write_to for job in pool._cache.values() if job._write_to]
            busy = [child for child in written_to if child.inqW_fd in pool._busy_workers]
            flush()
            pool._busy_workers.update(child.inqW_fd for child in busy if child._is_alive())

        self._pool.flush = reap_and_flush

    def _read_before_resending(self) -> None:
        """Make the pool read a dead child's last reports before it sends that child's job to another.

        If a child dies while the pool is replacing another, its report that it began a job is still unread. Celery
        would give that job to a new child, and so run it twice as one delivery.
        """
        pool, on_down = self._pool._pool, self._pool._pool.on_job_process_down

        def read_first(job: Any, pid: int) -> None:
            if not job._accepted and job._write_to and not job._write_to._is_alive():
                pool.process_flush_queues(job._write_to)
            on_down(job, pid)

        pool.on_job_process_down = read_first

    def _watch_no_dead_child(self) -> None:
        """Let the pool register with the event loop again while it still lists a child that it has seen exit.

        Celery raises for such a child, before it has registered any pipe, so no task's end would be read. A pool that
        is shutting down lists its dead children for good.
        """
        pool, watch = self._pool._pool, self._pool._pool._track_child_process

        def watch_unless_dead(child: Any, hub: object) -> None:
            if getattr(child, "_sentinel_poll", "not yet watched") is not None:
                watch(child, hub)

        pool._track_child_process = watch_unless_dead

    def _look_until_it_has_exited(self) -> None:
        """Make the pool look again for a child whose pipes have closed, but whose exit it could not yet collect.

        Celery looks once, and then not for 5 s. Until then the child's call keeps its limits, and it can be given more.
        """
        pool, unwatch = self._pool._pool, self._pool._pool._untrack_child_process

        def look(child: Any, hub: Any, pause: float) -> None:
            if child in pool._pool:
                hub.call_later(pause, look, child, hub, 2 * pause)
                pool.maintain_pool()

        def unwatch_and_look(child: Any, hub: Any) -> None:
            unwatch(child, hub)
            hub.call_later(_FIRST_PAUSE, look, child, hub, _FIRST_PAUSE)

        pool._untrack_child_process = unwatch_and_look

    def resume_partial_reads(self) -> None:
        if self.has_slots and self.reports_on_the_loop:
            resume_partial_reads(self._pool._pool._result_handler)

    def register_with(self, hub: object) -> None:
        self._pool.register_with_event_loop(hub)


def resume_partial_reads(handler: Any) -> None:
    """Make prefork finish reading a child's result that was half read when the broker's connection broke.

    Celery would start afresh, take the rest for a new message and wait for ever. That child's task would then never
    give up its leases.
    """
    start_reading = handler._recv_message
    last_reads: dict[int, tuple[object, Generator[None, None, None]]] = {}

    def read(add_reader: object, pipe: int, callback: object) -> Iterator[None]:
        child, last = handler.fileno_to_outq.get(pipe), last_reads.get(pipe)
        if not (last and last[0] is child and getgeneratorstate(last[1]) == GEN_SUSPENDED):
            last = last_reads[pipe] = (child, start_reading(add_reader, pipe, callback))
        for _ in last[1]:  # `yield from` would close it along with this generator
            yield

    handler._recv_message = read


class Job:
    """A job that prefork has taken. It waits to be written to a child, and that child then accepts it."""

    def __init__(self, result: Any, pool: Any) -> None:
        #: billiard's ``ApplyResult``. Celery's request keeps it to terminate the job with.
        self.result, self._pool = result, pool

    @property
    def is_accepted(self) -> bool:
        return bool(self.result._worker_pid)

    @property
    def pid(self) -> int:
        """The process id of the child that accepted the job."""
        return int(self.result._worker_pid)

    @property
    def started_at(self) -> float:
        """The Unix time at which a child accepted the job."""
        return time() - monotonic() + float(self.result._time_accepted)

    def before_signal(self, listener: Callable[[bool], None]) -> None:
        """Set the listener for a signal to the job's child. It is told whether the signal asks the child to exit."""
        self.result.lockable_before_signal = listener

    @property
    def has_outcome(self) -> bool:
        return bool(self.result.ready())

    def is_in_a_live_child(self) -> bool:
        pid = self.result._worker_pid or getattr(self.result._write_to, "pid", None)
        children = getattr(self._pool._pool, "_pool", ())  # a terminated pool has none
        return any(child.pid == pid and child._is_alive() for child in list(children))

    def survive_flush(self) -> bool:
        """Put the job back in the pool's records if a flush removed it. Return False if it will never run.

        When the consumer closes, prefork forgets jobs, even some that a child has, and those would never report. A
        forgotten job that was written to no child will never run.
        """
        result = self.result
        if result.ready() or result._job in result._cache:
            return True
        if result._write_to is None:
            return False
        result._cache[result._job] = result
        return True

    @property
    def is_orphaned(self) -> bool:
        """Whether the job was written to a child that died before accepting it."""
        return not (self.is_accepted or self.has_outcome or self.result._write_to is None or self.is_in_a_live_child())

    @property
    def is_still_in_the_pipe(self) -> bool:
        """Whether the job is unread in a dead child's pipe. If so, that child's replacement will run it."""
        with suppress(OSError):  # the pool has closed the pipe
            return bool(self.result._write_to.inq._reader.poll(0))
        return False

    def abandon(self) -> None:
        """Make the pool forget the job. Marking it as accepted keeps the pool from writing it to a child."""
        self.result._accepted = True
        self.result._cache.pop(self.result._job, None)
