"""A run's history, read into calls, runs and faults."""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import NamedTuple

from tests.faults.finding import grouped
from tests.faults.workload import KINDS, PERMITS, Plan

_MANY = 1000
#: These go on while no work moves.
_BACKGROUND = {"memory", "stall", "steering", "steered", "putting_right", "put_right", "command_failed", "purging"}


class Receipt(NamedTuple):
    """Celery heard of a message. For a call that the scheduler keeps, that is only as it starts."""

    at: float
    attempt: int
    process: str


class BackOff(NamedTuple):
    """A body or ordinary code asked a rate or a lane to back off, between ``since`` and ``answered``."""

    call: "Call"
    process: str
    since: float
    answered: float


@dataclass
class Change:
    """The operator gave a limit a value, or with None reset it. If that raised, it is never ``answered``."""

    kind: str
    value: float | None
    began: float
    answered: float = inf


@dataclass
class Repair:
    """The operator replayed a failed call, or resumed the lane that it had paused."""

    began: float
    answered: float = inf
    has_worked: bool = False


@dataclass
class Correction:
    """A body reported its real cost, which was so many ``units`` above its estimate."""

    units: float
    process: str
    began: float
    answered: float = inf


@dataclass(eq=False)
class Call:
    number: int | str  # text for a filler, a crowd's call, and each step of a workflow but the first
    plan: Plan
    process: str
    began: float
    answered: float = inf
    #: "accepted", "rejected", "joined", "full", "error" or "local". None if its sender died. "not due" for a workflow's
    #: last step, until the steps before it have returned.
    answer: str | None = None
    id: str | None = None  # if rejected, the holder's
    error: str | None = None
    receipts: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    holder_id: str | None = None  # if it joined
    cancels: list = field(default_factory=list)  # when each try began
    cancel_answered: float = inf
    was_cancelled: bool = False
    revoke_began: float = inf
    revoke_answered: float = inf
    has_freed_a_lock: bool = False
    after: list = field(default_factory=list)  # the steps of its workflow that must return before a worker sends it
    next_step: "Call | None" = None
    has_succeeded: bool = False  # Celery has done all that follows this step's return
    repairs: list = field(default_factory=list)
    failure_stored: float = inf  # under a "succeeded" lock, when the result backend certainly had its planned failure

    @property
    def returns(self):
        """The runs whose body returned."""
        return [run for run in self.runs if run.outcome == "done" and self.plan.ending != "raise"]

    @property
    def settled(self):
        """When Redis or the broker had it at the latest. A call that raised may arrive at any time."""
        return inf if self.answer == "error" else self.answered

    @property
    def last_seen(self):
        moments = [self.answered, self.cancel_answered, *(each.at for each in self.receipts)]
        return max([self.began, *(at for at in moments if at < inf), *(run.seen for run in self.runs)])

    @property
    def is_guarded(self):
        """Whether the package has a part in its delivery. A task that only takes a Lock in its body is plain."""
        return bool(self.kind.until or self.kind.limit or self.kind.lane or self.kind.on_failure)

    @property
    def probes_the_queue(self):
        """A producer sent it straight to the ordinary queue, so its receipt shows how far the workers have got."""
        return self.plan.kind in ("plain", "filler") and not self.plan.workflow

    def may_start_before(self, plain_call):
        """A worker that starts other plain tasks, or calls that were made earlier, is working through its queue."""
        return not self.is_guarded or self.began < plain_call.began

    def is_in_lane(self, attempt):
        """Whether the scheduler keeps that attempt.

        It keeps any replay. The retry of a call that is only debounced or batched is a plain task.
        """
        if attempt and self.kind.on_failure:
            return True
        return self.kind.lane and not (attempt and self.kind.gathers and not self.kind.limit)

    def joins_at_a_worker(self, attempt):
        """A call with a countdown goes through the broker first, as an unchecked one may. Its retry waits in Redis."""
        return bool((self.plan.countdown or self.kind.unchecked) and not attempt)

    @property
    def kind(self):
        return KINDS[self.plan.kind]

    def __str__(self):
        return f"call {self.number} ({self.plan.key}, {'late' if self.plan.late else 'early'} ack)"


@dataclass(eq=False)
class Run:
    """One execution of a task's body or, with no ``attempt``, of a block under a Lock."""

    call: Call
    attempt: int | None
    process: str
    pid: int
    fence: int | None
    start: float
    seen: float  # when it was last known to be running
    outcome: str | None = None  # "done", "retry", "retry unsent", "failed", "gave in" or "cut"; None with no end
    succeeded: float = 0  # for a step, when Celery had sent the next one or told the chord
    batch_id: str | None = None
    items: tuple = ()  # of a batch: the number of each one's call, and its index there. ``call`` is the first of those.

    @property
    def busy_until(self):
        return max(self.seen, self.succeeded)

    @property
    def interrupted(self):
        return self.outcome in (None, "cut")

    def meets(self, start, end):
        return self.start <= end and start <= self.seen

    @property
    def repair(self):
        """The operator's last try to have its call run again, before it started."""
        return next((each for each in reversed(self.call.repairs) if each.began <= self.start), None)

    @property
    def keeps_its_place(self):
        """Whether it must start in its call's order."""
        plan = self.call.plan
        if self.call.kind.unchecked or (self.call.kind.on_failure == "keep" and self.repair):
            return False
        if plan.ending == "replace" and self.attempt:
            return False
        return not plan.countdown and (self.call.kind.lane or (plan.kind == "serial" and not self.attempt))

    @property
    def holds(self):
        """The name of each thing that it holds, and how many such holders there may be at once."""
        plan, limits = self.call.plan, {"lock": 1, "rlock": 1, "write": 1, "semaphore": PERMITS, "read": _MANY}
        if self.attempt is None:
            return {} if plan.rate else {plan.key: limits[plan.mode]}
        own = {plan.key: self.call.kind.limit} if self.call.kind.limit else {}
        return own | {name: limits[mode] for mode, name in plan.listed}

    @property
    def asked(self):
        """It cannot have been granted before this."""
        if self.call.plan.ending == "fail":  # a body that is held up finds out late which attempt it is
            return self.call.began
        if self.attempt is None or not (self.call.is_in_lane(self.attempt) or self.call.answer == "joined"):
            return self.call.began if self.attempt is None else self.received
        return max([self.call.began, *(run.start for run in self.call.runs if run.attempt < self.attempt)])

    @property
    def granted(self):
        """When it was allowed to start. A fence is Redis's clock in microseconds, and Redis shares our clock."""
        return min(max(self.fence / 1e6, self.asked), self.start) if self.fence else self.start

    @property
    def received(self):
        """Its worker's last receipt of the call before it started, of those that no later run there needs."""
        attempts = (0, 1) if self.call.plan.ending == "fail" else (self.attempt,)  # it may be put right as it waits
        unused = sorted(it.at for it in self.call.receipts if it.process == self.process and it.attempt in attempts)
        copies = (run for run in self.call.runs if run.process == self.process and run.attempt == self.attempt)
        for start in sorted((run.start for run in copies if run.start > self.start), reverse=True):
            if before := bisect_right(unused, start):
                del unused[before - 1]
        return max((at for at in unused if at <= self.start), default=self.start)

    def __str__(self):
        return f"{self.call} attempt {self.attempt} on {self.process} from {self.start:.3f} to {self.seen:.3f}"


@dataclass(eq=False)
class Fault:
    name: str
    process: str | None  # None if it struck a server, and so everyone
    pid: int | None
    at: float
    until: float = inf
    cause: str = ""  # of a crash: its entry in the log

    def meets(self, start, end):
        return self.at <= end and start <= self.until


class Record:
    def __init__(self):
        self.broker, self.broker_holds_locks, self.is_cluster = None, False, False
        self.calls, self.runs, self.faults = {}, {}, {}
        #: When the run began to stop its workers for good.
        self.closed_at = inf
        self.by_id, self.pools = {}, {}
        self.lost_leases, self.timeouts, self.hung, self.logged, self.keys_left = [], [], [], [], []
        self.revoked_ids, self.retrying_ids, self.results = set(), set(), {}
        self.old_processes, self._holders, self.lost_lanes = set(), {}, []
        #: How many calls and workflows the producers have begun.
        self.made = 0
        self.back_offs, self.failed_reentries, self.second_fleet, self.revoked_at = [], [], set(), {}
        #: By task id, when its failure was recorded.
        self.failed_at = {}
        #: What heartbeats saw, as faults named "starved".
        self.stalls = []
        #: By task id, when a call that had been recorded as failed was added again, and by which worker.
        self.rejoined = {}
        #: When each plain call began that was accepted after the newest that a worker has received.
        self.unfetched = []
        #: For Redis and each worker, the time and the bytes of each sample.
        self.memory = defaultdict(list)
        #: By the name of a limit, the operator's changes. By that of a rate, each correction under its own name.
        self.changes, self.corrections = defaultdict(list), defaultdict(dict)
        #: Of the operator: the name, the process, the start, the end and the error of each command that raised.
        self.failed_commands = []
        #: When each purge began.
        self.purges = []
        #: The task ids that the operator has begun to discard.
        self.discarded_ids = set()
        #: By shared object, how often the operator found each call's number in it. A counter's sum is under None.
        self.found = defaultdict(Counter)
        #: By task id, when a worker logged that it had failed the call, as the call's own worker seemed to be dead.
        self.given_up = {}
        #: By queue, what ``demand`` said once all work was over.
        self.demand_left = {}
        self._repairs = defaultdict(list)  # by task id
        self.last_event = 0
        self._offset = 0

    def read(self, directory):
        """Take in what has been written since the last time."""
        with (Path(directory) / "history.jsonl").open("rb") as file:
            file.seek(self._offset)
            text = file.read().rpartition(b"\n")[0]
        for line in text.splitlines():
            self._offset += len(line) + 1
            self.add(**json.loads(line[line.rindex(b'{"at"') :]))  # SIGKILL can cut the write before it short
        return self

    def runs_by_key(self, is_wanted):
        """The runs of tasks, in the order of their starts."""
        runs = (run for run in self.runs.values() if run.attempt is not None and is_wanted(run))
        return grouped(sorted(runs, key=lambda run: run.start), lambda run: run.call.plan.key)

    def holders(self):
        """The runs under each lock, semaphore, lane and queue, in the order of their starts."""
        holders = defaultdict(list)
        for run in sorted(self.runs.values(), key=lambda run: run.start):
            for name in run.holds:
                holders[name].append(run)
        return holders

    def runs_by_rate(self):
        """The runs of tasks and of ordinary code, in the order in which they were allowed to start."""
        runs = sorted((run for run in self.runs.values() if run.call.plan.rate), key=lambda run: run.granted)
        return grouped(runs, lambda run: run.call.plan.rate_name)

    def add(self, event, at, **fields):
        if event not in _BACKGROUND:
            self.last_event = max(self.last_event, at)
        getattr(self, f"_{event}")(at, **fields)

    def _setup(self, at, broker, holds_locks, is_cluster=False):
        self.broker, self.broker_holds_locks, self.is_cluster = broker, holds_locks, is_cluster

    def _old(self, at, process):
        self.old_processes.add(process)

    def _memory(self, at, used):
        for process, size in used.items():
            self.memory[process].append((at, size))

    def _worker(self, at, process, pool, second_fleet=False):
        self.pools[process] = pool
        if second_fleet:
            self.second_fleet.add(process)

    def _call(self, at, call, plan, process, id=None, after=()):
        self.made += isinstance(call, int)
        self.calls[call] = new = Call(call, Plan(**plan), process, at, id=id, after=[self.calls[n] for n in after])
        for step in new.after:
            step.next_step, new.answer = new, "not due"

    def _succeeded(self, at, call, pid=None):
        for run in [run for run in self.calls[call].runs if run.pid == pid][-1:]:
            run.succeeded = at
        self.calls[call].has_succeeded, step = True, self.calls[call].next_step
        if step and step.answer is None and all(each.has_succeeded for each in step.after):
            step.answer, step.answered, self.by_id[step.id] = "accepted", at, step

    def _backed_off(self, at, call, since, process):
        self.back_offs.append(BackOff(self.calls[call], process, since, at))

    def _reporting(self, at, call, report, process):
        plan = self.calls[call].plan
        self.corrections[plan.rate_name][report] = Correction(plan.actual - plan.cost, process, at)

    def _reported(self, at, call, report):
        self.corrections[self.calls[call].plan.rate_name][report].answered = at

    def _steering(self, at, kind, name, value):
        self.changes[name].append(Change(kind, value, at))

    def _steered(self, at, name):
        self.changes[name][-1].answered = at

    def _putting_right(self, at, id):
        self._repairs[id].append(Repair(at))

    def _put_right(self, at, id, has_worked):
        vars(self._repairs[id][-1]).update(answered=at, has_worked=has_worked)

    def _command_failed(self, at, command, since, process, error):
        self.failed_commands.append((command, process, since, at, error))

    def _discarding(self, at, id):
        self.discarded_ids.add(id)

    def _found(self, at, name, times):
        self.found[name] |= Counter(dict(times))  # the operator may read an object twice

    def _revoking(self, at, call):
        self.calls[call].revoke_began = at

    def _revoked(self, at, call):
        self.calls[call].revoke_answered = at

    def _freed(self, at, call, was_held):
        self.calls[call].has_freed_a_lock = was_held

    def _given_up(self, at, id):
        self.given_up[id] = at

    def _purging(self, at):
        self.purges.append(at)

    def _demand_left(self, at, demand):
        self.demand_left = demand

    def _failure_stored(self, at, call):
        self.calls[call].failure_stored = min(self.calls[call].failure_stored, at)

    def _note_id(self, call, task_id):
        """A batch is known by its first call. The operator may meet an id before anyone has written down its call."""
        if not (call.kind.batched and task_id in self.by_id and not call.receipts):
            self.by_id[task_id] = call
        if call.kind.on_failure:
            call.repairs = self._repairs[task_id]

    def _reentered(self, at, call, is_same_hold):
        if not is_same_hold:
            self.failed_reentries.append(self.calls[call])

    def _answer(self, at, call, **answer):
        vars(self.calls[call]).update(answer, answered=at)
        if answer["answer"] in ("accepted", "joined"):
            self._note_id(self.calls[call], answer["id"])
        if answer["answer"] == "accepted" and self.calls[call].plan.kind == "plain" and not self.calls[call].receipts:
            self.unfetched.append(self.calls[call].began)
        if answer["answer"] == "joined":
            self.calls[call].holder_id = self._holders.pop(answer["id"], None)

    def _rejoined(self, at, id, process):
        self.rejoined[id] = at, process

    def _lane_lost(self, at, key):
        self.lost_lanes.append((at, key))

    def _joined(self, at, id, holder):
        self._holders[id] = holder

    def _cancel(self, at, call):
        self.calls[call].cancels.append(at)

    def _cancelled(self, at, call, won):
        self.calls[call].cancel_answered, self.calls[call].was_cancelled = at, won

    def _received(self, at, call, attempt, id, process):
        self.calls[call].id = id
        self.calls[call].receipts.append(Receipt(at, attempt, process))
        self._note_id(self.calls[call], id)
        if self.calls[call].plan.kind == "plain" and not self.calls[call].after:
            self.unfetched = [began for began in self.unfetched if began > self.calls[call].began]

    def _start(self, at, run, call, attempt, fence, process, pid, id=None, items=()):
        batch = {"batch_id": id, "items": tuple(map(tuple, items))}
        self.runs[run] = Run(self.calls[call], attempt, process, pid, fence, at, at, **batch)
        if attempt is not None:
            self.calls[call].runs.append(self.runs[run])

    def _tick(self, at, run):
        self.runs[run].seen = at

    def _end(self, at, run, outcome):
        self.runs[run].seen, self.runs[run].outcome = at, outcome
        step = self.runs[run].call.next_step
        if step and step.answer == "not due" and all(each.returns for each in step.after):
            step.answer, step.began, step.process = None, at, self.runs[run].process

    def _timeout(self, at, key):
        self.timeouts.append((at, key))

    def _lease_lost(self, at, key, process):
        self.lost_leases.append((at, key.split(", "), process))  # one lease covers all of a worker's serial queues

    def _fault(self, at, fault, name, process=None, pid=None, cause=""):
        self.faults[fault] = Fault(name, process, pid, at, cause=cause)

    def _mended(self, at, fault):
        self.faults[fault].until = at

    def _stall(self, at, process, since, until, pid=None):
        self.stalls.append(Fault("starved", process, pid, since, until))

    def _hung(self, at, process, stacks, aborted=False):
        self.hung.append((process, stacks, aborted))

    def _logged(self, at, process, entry):
        self.logged.append((process, entry))

    def _closing(self, at):
        self.closed_at = at

    def _aftermath(self, at, keys=(), failed_at=(), revoked_ids=(), revoked_at=(), retrying_ids=(), results=()):
        self.keys_left, self.results, self.retrying_ids = keys, dict(results), set(retrying_ids)
        self.revoked_ids, self.revoked_at, self.failed_at = set(revoked_ids), dict(revoked_at), dict(failed_at)
