"""Runs a range of seeds, and prints the end of the trace of those that fail. A long run can be made in such parts."""

import argparse
import gc
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

from tests.simulation.plan import ADDITIONS, FAULTS, FEATURES
from tests.simulation.stand_ins import Simulation, seeds_with
from tests.simulation.virtual_redis import VirtualRedis
from tests.support.commit import current_commit

NAMES = {*FEATURES, *ADDITIONS, *FAULTS, "task locks"}
#: No seed needs nearly so many seconds of this process's time.
_LONGEST_SEED = 15


def _give_up(*_):
    raise TimeoutError(f"the seed has taken {_LONGEST_SEED} s of processor time")


def run(seeds, lines, shows_all):
    """Return the seeds that failed. Only the first of them gets a trace."""
    failed = []
    with VirtualRedis() as redis, Simulation(redis).opened() as simulation:
        gc.freeze()  # the collector need not look at all that was imported
        gc.set_threshold(20_000)
        signal.signal(signal.SIGPROF, _give_up)
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, _LONGEST_SEED)
            try:
                failure = simulation.run(seed)
            except RuntimeError as error:
                failure = "".join(traceback.format_exception(error.__cause__ or error))
            if shows_all or (failure and not failed):
                print(simulation.world.describe(None if shows_all else lines))
            if failure:
                failed.append(seed)
                print(f"seed {seed} FAILED {sorted(simulation.world.plan.faults)}: {failure}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
    return failed


def _processor_seconds():
    """Of this process, and of the jobs and servers that have ended."""
    return sum(os.times()[:4])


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
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    seeds = list(islice(seeds_with(options.features, options.first), options.seeds))
    commit, began = current_commit(), _processor_seconds()
    work = partial(run, lines=options.lines, shows_all=options.trace)
    if options.jobs == 1:
        failed = work(seeds)
    else:
        with ProcessPoolExecutor(options.jobs) as pool:
            shares = pool.map(work, [seeds[job :: options.jobs] for job in range(options.jobs)])
            failed = [seed for share in shares for seed in share]
    print(
        f"Seeds {seeds[0]} to {seeds[-1]}, at {commit}: {len(seeds) - len(failed)} passed, {len(failed)} failed. "
        f"Each took {(_processor_seconds() - began) / len(seeds):.3f} s of processor time."
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
