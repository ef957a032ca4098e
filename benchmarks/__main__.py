import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

from benchmarks.figures import HEADING

PARTS = ("recovery", "scale", "calls", "calls.with_results", "calls.with_two_servers")
PARTS += ("throughput", "distant", "plain_tasks", "long_lane", "dashboard", "locks", "locks.with_asyncio")
PARTS += ("dashboard.refreshing", "dashboard.with_ten_pages")
PARTS += ("second_calls", "second_calls.long_burst", "second_calls.joined")
PARTS += tuple(f"run_limits.{part}" for part in ("rates", "rates_with_keys", "other_ways", "full_use", "stacked"))
PARTS += ("run_limits.names", "run_limits.light")


def measure(part, rounds):
    module, _, function = part.partition(".")
    return list(getattr(import_module(f"benchmarks.{module}"), function or "rows")(rounds))


parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the figures as a Markdown table.")
parser.add_argument("--only", choices=PARTS, action="append", help="run this part alone; may be repeated")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--chart", metavar="FILE", help="also draw a chart, as .svg or .png")
arguments = parser.parse_args()

print(HEADING, flush=True)
rows = []
for part in arguments.only or PARTS:
    # A process for each part, as the peers keep their first Redis client for ever.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        measured = process.submit(measure, part, arguments.rounds).result()
    print(*measured, sep="\n", flush=True)
    rows += measured
if arguments.chart:
    import_module("benchmarks.chart").draw(rows, arguments.chart)
