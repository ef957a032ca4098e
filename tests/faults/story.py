"""For the checker's tests."""

from tests.faults.checker import check
from tests.faults.record import Record
from tests.faults.workload import Plan


class Story:
    """Writes a history by hand. A call's id is its number, unless it is given its ``holder``'s."""

    def __init__(self, broker="redis"):
        self.record = Record()
        self.add = self.record.add
        self.add("setup", 0, broker=broker, holds_locks=broker == "redis")

    def call(self, kind, at, answer="accepted", holder=None, key=None, **fields):
        number = len(self.record.calls)
        self.add("call", at, call=number, plan=vars(Plan(kind, key or f"{kind}-0", **fields)), process="p1")
        if answer:
            self.add("answer", at + 0.01, call=number, answer=answer, id=number if holder is None else holder)
        return number

    def last_step(self, kind, *after, **fields):
        """Of the workflow that the calls ``after`` began."""
        number, first = len(self.record.calls), self.record.calls[after[0]]
        plan = Plan(kind, f"{kind}-9", workflow=first.plan.workflow, **fields)
        self.add("call", first.began, call=number, plan=vars(plan), process="p1", id=number, after=after)
        return number

    def receive(self, call, at, on="w1", attempt=0):
        task_id = self.record.calls[call].id
        self.add("received", at, call=call, attempt=attempt, id=call if task_id is None else task_id, process=on)

    def run(self, call, start, end, outcome="done", on="w1", attempt=0, fence=None, received=None, **batch):
        run = len(self.record.runs)
        if attempt is not None:
            self.receive(call, received or start, on, attempt)
        self.add("start", start, run=run, call=call, attempt=attempt, fence=fence, process=on, pid=7, **batch)
        self.add("end", end, run=run, outcome=outcome)

    def run_batch(self, calls, start, end, items=None, **more):
        """Under the id of the first call, and unless ``items`` says otherwise with the whole list of each."""
        items = items or [(call, index) for call in calls for index in range(self.record.calls[call].plan.items)]
        self.run(calls[0], start, end, id=self.record.calls[calls[0]].id, items=items, **more)

    def set_limit(self, kind, name, value, at, *, raises=False):
        self.add("steering", at, kind=kind, name=name, value=value)
        if not raises:
            self.add("steered", at + 0.01, name=name)

    def put_right(self, call, at):
        """The operator replays the call, or resumes its lane."""
        self.add("putting_right", at, id=call)
        self.add("put_right", at + 0.01, id=call, has_worked=True)

    def fault(self, name, at, seconds=0.01, on=None, **details):
        number = len(self.record.faults)
        self.add("fault", at, fault=number, name=name, process=on, **details)
        self.add("mended", at + seconds, fault=number)

    def stall(self, at, seconds, on=None, pid=None):
        self.add("stall", at + seconds, process=on, since=at, until=at + seconds, pid=pid)

    def violations(self):
        return [finding.kind for finding in check(self.record) if finding.is_violation]
