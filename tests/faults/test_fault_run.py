"""Short fault runs, through the command. Each strikes every kind of fault once."""

import re
import tempfile
from argparse import Namespace

import pytest

from tests.faults.__main__ import main, parse
from tests.faults.cluster import Cluster
from tests.faults.faults import Faults, deck_for
from tests.support.matrix import each_broker

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(autouse=True)
def logs_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@each_broker
def test_no_promise_is_broken_under_faults(broker, capsys):
    deck = deck_for(broker)
    status = main(f"--seed 1 --calls 2000 --rate 70 --faults {len(deck)} --setup {broker}".split())
    output = capsys.readouterr().out
    assert status == 0, output
    endings = ("backed off", "chains completed", "chords completed", "replayed", "resumed", "added to a batch")
    missing = [each for each in ("2,000 calls", *deck, *endings) if each not in output]
    assert not missing, output


def test_with_the_locks_off_the_checker_reports_violations(capsys):
    status = main("--seed 1 --calls 1000 --rate 250 --faults 0 --setup redis --locks-off".split())  # noqa: SIM905
    output = capsys.readouterr().out
    assert status == 1
    for kind in ("overlap", "over the rate", "out of order", "duplicate", "unwanted"):
        assert re.search(rf"^{kind} +[1-9]", output, re.MULTILINE), output


@pytest.mark.repeat
def test_a_control_run_has_plain_tasks_and_workflows_in_processes_without_the_package(capsys):
    status = main("--control --seed 1 --calls 150 --faults 0 --setup redis".split())  # noqa: SIM905
    output = capsys.readouterr().out
    assert status == 0, output
    assert re.search(r"^[\d,]+ runs: [\d,]+ plain$", output, re.MULTILINE) and "chords completed" in output, output


@pytest.mark.repeat
def test_a_fault_strikes_the_successor_of_a_worker_that_has_crashed(tmp_path):
    with Cluster(tmp_path, Namespace(**vars(parse(["--calls", "1"])) | {"seed": 1, "setup": "redis"})) as cluster:
        cluster.start()
        (crashed := cluster.workers["prefork"]).teardown()
        Faults(cluster).strike("kill child", 0)
        struck = [(fault.name, fault.process) for fault in cluster.record().faults.values()]
        assert struck == [("crash", crashed.name), ("kill child", cluster.workers["prefork"].name)]
