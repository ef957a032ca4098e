"""Runs many seeds, and prints the end of the trace of those that fail."""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from tests.simulation.plan import ADDITIONS, FAULTS, FEATURES
from tests.simulation.stand_ins import Simulation, seeds_with
from tests.simulation.virtual_redis import VirtualRedis
from tests.support.processes import RedisServer

NAMES = {*FEATURES, *ADDITIONS, *FAULTS, "task locks"}


def run(seeds, lines, shows_all):
    """Return how many failed. Only the first of them gets a trace."""
    failures = 0
    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(Path(directory))
        try:
            with Simulation(VirtualRedis(server.port)).opened() as simulation:
                for seed in seeds:
                    failure = simulation.run(seed)
                    if shows_all or (failure and not failures):
                        print(simulation.world.describe(None if shows_all else lines))
                    if failure:
                        failures += 1
                        print(f"seed {seed} FAILED {sorted(simulation.world.plan.faults)}: {failure}", flush=True)
        finally:
            server.teardown()
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use, each with its own Redis")
    parser.add_argument("--lines", type=int, default=40, help="how much of a failure's trace to print")
    parser.add_argument("--trace", action="store_true", help="print the whole trace of every seed")
    parser.add_argument(
        "--with", dest="features", action="append", default=[], choices=sorted(NAMES), help="a feature or a fault"
    )
    options = parser.parse_args()
    seeds = list(islice(seeds_with(options.features, options.first), options.seeds))
    work = partial(run, lines=options.lines, shows_all=options.trace)
    if options.jobs == 1:
        failures = work(seeds)
    else:
        with ProcessPoolExecutor(options.jobs) as pool:
            failures = sum(pool.map(work, [seeds[job :: options.jobs] for job in range(options.jobs)]))
    print(f"{len(seeds) - failures} seeds passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
