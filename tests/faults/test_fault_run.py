"""Short fault runs, through the command. Each strikes every kind of fault once."""

import re
import tempfile

import pytest

from tests.faults.__main__ import main
from tests.faults.faults import DECK
from tests.support.matrix import each_broker

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(autouse=True)
def logs_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@each_broker
def test_no_promise_is_broken_under_faults(broker, capsys):
    status = main(f"--seed 1 --calls 2400 --rate 80 --faults {len(DECK)} --broker {broker}".split())
    output = capsys.readouterr().out
    assert status == 0, output
    assert "2,400 calls" in output and all(name in output for name in DECK), output


def test_with_the_locks_off_the_checker_reports_violations(capsys):
    status = main("--seed 1 --calls 1000 --rate 250 --faults 0 --broker redis --locks-off".split())  # noqa: SIM905
    output = capsys.readouterr().out
    assert status == 1
    for kind in ("overlap", "out of order", "duplicate"):
        assert re.search(rf"^{kind} +[1-9]", output, re.MULTILINE), output
