"""The command. It exits with 1 if there is a violation."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.faults.checker import check
from tests.faults.report import report
from tests.faults.run import run

BROKERS = ("redis", "rabbitmq")


def at_least(least):
    def whole_number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.faults", description="Run real workers under faults.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--calls", type=at_least(1), default=100_000, help="in all, shared between the brokers")
    parser.add_argument("--faults", type=at_least(0), default=200, help="in all, shared between the brokers")
    parser.add_argument("--broker", type=str.lower, choices=[*BROKERS, "both"], default="both")
    parser.add_argument("--rate", type=at_least(1), default=300, help="calls a second, at most")
    parser.add_argument("--locks-off", action="store_true", help="guard nothing, to see the checker fail")
    parser.add_argument("--keep", action="store_true", help="keep the history and the logs of a clean run too")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    brokers = BROKERS if options.broker == "both" else [options.broker]
    directory, failed = Path(tempfile.mkdtemp(prefix="fault-run-")), False
    print(f"History and logs: {directory}", flush=True)
    for index, broker in enumerate(brokers):
        shares = {name: (getattr(options, name) + index) // len(brokers) for name in ("calls", "faults")}
        began = time.monotonic()
        record = run(directory / broker, broker, argparse.Namespace(**vars(options) | shares))
        findings = check(record)
        print(f"\n{broker}, seed {options.seed}, {time.monotonic() - began:.0f} s")
        print(report(record, findings), flush=True)
        failed |= any(finding.is_violation for finding in findings)
    if not (failed or options.keep):
        shutil.rmtree(directory)
    return int(failed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    sys.exit(main())
