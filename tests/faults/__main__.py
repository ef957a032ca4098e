"""The command. It runs one part for each seed and set-up, and exits with 1 if any part has a violation."""

import argparse
import itertools
import json
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.faults.checker import check
from tests.faults.faults import DECK, deck_for
from tests.faults.report import added, count, report, summary
from tests.faults.run import run
from tests.faults.setups import SETUPS
from tests.support.commit import current_commit


def at_least(least):
    def whole_number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.faults", description="Run real workers under faults.")
    add = parser.add_argument
    add("--seed", type=int, nargs="+", default=[1])
    add("--setup", type=str.lower, nargs="+", choices=SETUPS, default=["redis", "rabbitmq"])
    add("--calls", type=at_least(1), default=20_000, help="in each part")
    add("--faults", type=at_least(0), default=40, help="in each part")
    add("--only", nargs="+", choices=DECK, default=list(DECK), metavar="FAULT", help="strike only these faults")
    add("--rate", type=at_least(1), default=300, help="calls a second, at most")
    add("--reports", type=Path, help="save each part's report in this folder, and skip the parts that it has")
    add("--locks-off", action="store_true", help="guard nothing, to see the checker fail")
    add("--control", action="store_true", help="send only plain tasks, in processes that cannot import the package")
    add("--keep", action="store_true", help="keep the history and the logs of a clean part too")
    options = parser.parse_args(arguments)
    if without := [setup for setup in options.setup if not deck_for(setup, options.only)]:
        parser.error(f"the set-up {without[0]} has none of those faults")
    if options.control and "upgrade" in options.setup:
        parser.error("a control run has no package to upgrade")
    return options


def run_part(options):
    """``options`` has one seed and one set-up."""
    directory, began = Path(tempfile.mkdtemp(prefix="fault-run-")), time.monotonic()
    commit = current_commit()
    print(f"\n{options.setup}, seed {options.seed}, at {commit}. History and logs: {directory}", flush=True)
    record = run(directory, options)
    part = summary(record, check(record)) | {"commit": commit, "seconds": round(time.monotonic() - began)}
    print(f"It took {part['seconds']} s.\n{report(part)}", flush=True)
    if not (count(part, "violations") or options.keep):
        shutil.rmtree(directory)
    return part


def main(arguments=None):
    options, parts = parse(arguments), {}
    if options.reports:
        options.reports.mkdir(parents=True, exist_ok=True)
        parts = {path.stem: json.loads(path.read_text()) for path in options.reports.glob("*.json")}
    for seed, setup in itertools.product(options.seed, options.setup):
        if (name := f"{setup}-{seed}{'-control' * options.control}") not in parts:
            parts[name] = run_part(argparse.Namespace(**vars(options) | {"seed": seed, "setup": setup}))
            if options.reports:
                (options.reports / f"{name}.json").write_text(json.dumps(parts[name]))
    total = added(parts.values())
    if len(parts) > 1:
        commits = ", ".join(sorted({part["commit"] for part in parts.values()}))
        print(f"\nIn all {len(parts)} parts ({', '.join(sorted(parts))}), at {commits}\n{report(total)}")
    return int(count(total, "violations") > 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    sys.exit(main())
