import argparse
from importlib import import_module

from benchmarks.figures import HEADING

PARTS = ("calls", "throughput", "locks", "recovery", "scale")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the figures as a Markdown table.")
parser.add_argument("--only", choices=PARTS, action="append", help="run this part alone; may be repeated")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--chart", metavar="FILE", help="also draw a chart, as .svg or .png")
arguments = parser.parse_args()

print(HEADING)
rows = []
for part in arguments.only or PARTS:
    for row in import_module(f"benchmarks.{part}").rows(arguments.rounds):
        rows.append(row)
        print(row, flush=True)
if arguments.chart:
    import_module("benchmarks.chart").draw(rows, arguments.chart)
