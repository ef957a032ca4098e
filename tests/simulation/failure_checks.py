"""The promises for a call that fails for good: it is not lost, it runs again at most once, and its lane waits."""

from celery import states

from celery_lockable.model.stored_message import StoredMessage
from tests.simulation.broken import Broken


class FailureChecks:
    """A *next run* is the call that a replay or a resume lets start. A failure is named by the token of its start."""

    def __init__(self, world):
        self._world = world
        #: By next run: its failure. By failure: the next run that has started.
        self.failure_of, self._ran_again = {}, {}
        self._added = set()
        #: The calls that have failed, and must not leave their lanes without a next run there.
        self._must_pause = set()
        #: The task ids that may stay failed: an operator or a newer call has given them up.
        self._given_up = set()

    def on_command(self, command, arguments, reply):
        if (script := command.script) == "scheduler/fail":
            names = [StoredMessage.decode(command.args[1]).header().call.id, arguments.get("id")]
            self.failure_of |= dict.fromkeys(filter(None, names), arguments["start"]["token"])
        elif script == "scheduler/discard" and reply:
            self._given_up.add(arguments["task_id"])

    def on_next_run(self, record):
        name, checks = record["name"], self._world.checks
        if name in self._added and not checks.may_have_lost_writes:
            raise Broken(f"one failure of {record['task_id']} is sent again twice")
        self._added.add(name)
        self._must_pause.discard(self.failure_of[name].rpartition(".")[0])
        if "error" in record and (record["state"] != "parked" or record["lane"] not in checks.paused):
            raise Broken(f"{record['task_id']} has failed, and its lane is not paused")

    def on_return(self, name, token):
        """A call that was recorded as dead is back, as its body had not begun. That is a next run too."""
        self.failure_of[name] = token

    def on_change(self, old, new):
        record = new or old
        if record.get("replaced") or (record["state"] == "ending" and record["why"] != "died"):
            self._given_up.add(record["task_id"])
        if not new and record["name"] in self._must_pause and not self._world.checks.may_have_lost_writes:
            raise Broken(f"{record['task_id']} has failed, and its lane goes on without it")
        if not new or record.get("replaced") or record["state"] not in ("running", "ending"):
            self._must_pause.discard(record["name"])

    def on_start(self, record):
        name = record["name"]
        self._must_pause.discard(name)
        is_second = name in self.failure_of and self._ran_again.setdefault(self.failure_of[name], name) != name
        if is_second and not self._world.checks.may_have_lost_writes:
            raise Broken(f"one failure of {record['task_id']} runs again twice")

    def on_outcome(self, record, *, has_failed):
        if has_failed and self._world.calls[record["task_id"]].pauses and not record.get("replaced"):
            self._must_pause.add(record["name"])
        else:
            self._must_pause.discard(record["name"])

    def at_the_end(self, task_ids):
        """By now an operator has resumed every lane, and replayed every kept call until it has stopped failing."""
        for task_id in sorted(task_ids - self._given_up):
            call, state = self._world.calls[task_id], self._world.backend.state_of(task_id)
            if (call.is_kept or call.pauses) and state == states.FAILURE:
                raise Broken(f"{task_id} has failed, and is lost")
