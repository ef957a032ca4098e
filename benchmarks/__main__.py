import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

from benchmarks import figures

GROUPS = {
    "scheduler": [
        *(f"scheduler.{part}" for part in ("backlog", "no_ops", "distant", "rabbitmq", "semaphore", "debounce")),
        "million",
        "memory",
    ],
    "costs": [
        "calls",
        "calls.with_results",
        "calls.with_two_servers",
        "distant",
        "throughput",
        "plain_tasks",
        "recovery",
    ],
    "replica": ["replica.rows"],
    "run_limits": [
        f"run_limits.{it}" for it in ("rates", "rates_with_keys", "other_ways", "full_use", "names", "light")
    ],
    "steering": ["steering.changed_limits", "steering.tokens", "steering.looking"],
    "second_calls": ["second_calls.debounced", "second_calls.long_burst", "second_calls.joined"],
    "batches": ["batches.adding", "batches.draining", "batches.lateness"],
    "failures": ["failures.rows"],
    "locks": ["locks.rows", "locks.with_asyncio"],
    "dashboard": ["dashboard.first_view", "dashboard.refreshing", "dashboard.with_ten_pages"],
    "scale": ["scale.rows"],
}
PARTS = [part for parts in GROUPS.values() for part in parts]


def measure(part, rounds):
    module, _, function = part.partition(".")
    return list(getattr(import_module(f"benchmarks.{module}"), function or "rows")(rounds))


parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the figures as a Markdown table.")
parser.add_argument("--only", choices=[*GROUPS, *PARTS], action="append", help="a group or a part; may be repeated")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--size", type=float, default=1, help="scale the large counts, as by 0.02 to see that a part works")
arguments = parser.parse_args()
figures.size = arguments.size

print(figures.HEADING, flush=True)
for part in [part for name in arguments.only or GROUPS for part in GROUPS.get(name, [name])]:
    # A process for each part, as the peers keep their first Redis client for ever.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        measured = process.submit(measure, part, arguments.rounds).result()
    print(*measured, sep="\n", flush=True)
