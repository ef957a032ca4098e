"""Every excuse that the checker can give, and why it cannot be removed. docs/fault-run.md has the same list."""

from enum import Enum


class Excuse(Enum):
    """``is_celerys_own`` if a control run or test_plain_celery.py has shown it. No other excuses a plain task."""

    def __init__(self, text, why, is_celerys_own=False):
        self.text, self.why, self.is_celerys_own = text, why, is_celerys_own

    HELD_UP = (
        "held up past its lease",
        "Nobody can tell a frozen, hung or cut-off process from a dead one, whose calls and locks must go to others.",
    )
    PERIOD_CUT_SHORT = (
        "its caller could not lengthen its period",
        "A caller first locks for one lease, or its death would shut out duplicates of a call that it never sent.",
    )
    STEP_JOINED_LATE = (
        "a step sent in an outage joined its lane late",
        "While Redis is away, only the broker can hold a workflow's next step.",
    )
    NO_ROOM_TO_KEEP = (
        "a full Redis did not keep a failed call",
        "Redis's last tenth is left for the accepted calls to finish.",
    )
    GONE_BEFORE_KEEPING = (
        "its worker went between the ack and keeping it",
        "Outside the scheduler, Celery acknowledges a failed `acks_late` call first. "
        "A held ack would stop plain tasks in an outage.",
    )
    NOTE_LEFT = (
        "a fault left a note that expires",
        "A count of deliveries must outlast a death. On a Cluster, a task lock and its note cannot go in one step.",
    )
    PASSED_AN_OLD_CALL = (
        "a new call passed one that 0.1 had just stored",
        "Old callers store calls elsewhere, and workers take up to a second to move them.",
    )
    CELERY_CRASHED = (
        "Celery crashed as a server failed",
        "The traceback has only Celery's and kombu's code.",
    )
    COLD_SHUTDOWN_FAILED = (
        "Celery's cold shutdown hung or raised",
        "It runs in a signal handler, and a hung worker keeps the locks of the tasks in its pool.",
    )

    OUTAGE = (
        "a command failed in an outage",
        "A call, a back-off or an operator's command cannot wait for ever for its server.",
        True,
    )
    CALLER_KILLED = (
        "its caller was killed as it sent it",
        "Nobody was told that the call was accepted.",
        True,
    )
    DIED_AFTER_THE_ACK = (
        "an early-ack task died with its worker",
        "Such a task asks to run at most once.",
        True,
    )
    DIED_BEFORE_THE_ACK = (
        "its worker died before it reported the end",
        "Nobody knows how far the task got, so it runs again.",
        True,
    )
    REPLY_LOST = (
        "an ack or a reply was lost with the broker",
        "The broker or the sender must then send the message again.",
        True,
    )
    PAST_THE_VISIBILITY_TIMEOUT = (
        "held past the visibility timeout",
        "A Redis broker then delivers the message again.",
        True,
    )
    RESULT_REFUSED = (
        "a full backend refused a plain task's result",
        "Celery then runs an `acks_late` task again.",
        True,
    )
    REPEAT_SENT_MORE = (
        "each run of a repeat sent a retry or next step",
        "Celery gives each run's message the same id, and runs them all.",
        True,
    )
    FETCH_WINDOW = (
        "lost as kombu fetched it",
        "On Redis, kombu pops a message and only then notes it.",
        True,
    )
    CELERY_COULD_NOT_SEND = (
        "Celery could not send a retry or next step",
        "It gives up if the broker is down, or for a chord the result backend.",
        True,
    )
    STEP_DIED_AT_ITS_END = (
        "the step before it died as it ended",
        "Celery sends the next step after the body, and a chord's body only once.",
        True,
    )
    ACKED_WHEN_CUT = (
        "a cold shutdown acked a task that it had cut",
        "Celery does that under gevent and solo.",
        True,
    )
