"""Run the demo, draw what happened, and exit with 1 if a promise was broken."""

import argparse
import string
import sys
import time
from contextlib import closing

from examples.demo.record import EDITS, RATE, REQUESTS, Record, read_runs
from examples.demo.report import report
from examples.demo.stage import Stage
from examples.demo.traffic import show_dashboard

ENTRIES = list(string.ascii_uppercase[:20])
LETTERS = list(string.ascii_lowercase[:8])


def play(stage):
    say(f"Started a throwaway Redis at {stage.start_redis()}. Starting two workers of three processes each.")
    stage.start_workers("worker1", "worker2")
    from examples.demo.tasks import call_api, mail, post, refresh, reindex  # the app needs Redis's address

    say("Calling refresh.apply_async((42,), lock=10) 100 times.")
    calls = []
    for _ in range(100):
        calls.append(time.time())
        refresh.apply_async((42,), lock=10)

    say(f"Sending {len(EDITS)} edits to a debounced task, and {len(REQUESTS)} calls to an API limited to {RATE}/s.")
    for edit, request in zip(EDITS, REQUESTS, strict=True):
        reindex.delay(edit)
        call_api.delay(request)
    stage.wait_for("those calls", lambda: EDITS[-1] in finished("reindex") and finished("api") == set(REQUESTS))

    say(f"Sending {len(ENTRIES)} entries to the serial queue 'ledger', and mail to an ordinary queue.")
    for entry in ENTRIES:
        post.delay(entry)
    for letter in LETTERS[:4]:
        mail.delay(letter)
    stage.wait_for("the first mail", lambda: len(finished("mail")) == 4 and finished("refresh"))

    seen = max(len(read_runs("ledger")), 7)
    running = stage.wait_for("another entry to start", lambda: read_runs("ledger")[seen:])[-1]
    stage.pause(0.15)
    stage.kill(running.worker)
    killed_at = time.time()
    say(f"Killed {running.worker}, the ledger's owner, with SIGKILL during entry {running.label}. Sending more mail.")
    stage.pause(0.5)  # until Redis has seen its connections close, it could still be handed a message
    for letter in LETTERS[4:]:
        mail.delay(letter)
    stage.wait_for("the work to end", lambda: ENTRIES[-1] in finished("ledger") and finished("mail") >= set(LETTERS))
    return Record(calls, ENTRIES, LETTERS, running.worker, killed_at, read_runs())


def finished(job):
    return {run.label for run in read_runs(job) if run.end}


def say(text):
    print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/demo")
    parser.add_argument("--web", action="store_true", help="show the dashboard with live traffic, until Ctrl-C")
    parser.add_argument("--port", type=int, default=5566, help="the dashboard's port; 0 takes any free one")
    arguments = parser.parse_args()
    with closing(Stage()) as stage:
        if arguments.web:
            show_dashboard(stage, arguments.port)  # it ends only by exiting
        record = play(stage)
    sys.exit(report(record))
