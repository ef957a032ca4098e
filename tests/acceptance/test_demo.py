"""The demo runs, leaves nothing behind, and would say so if a promise broke."""

import contextlib
import re
import signal
import sys

import psutil
import pytest

from examples.demo.record import Record, Run
from examples.demo.report import report
from tests.support.processes import Process, free_port
from tests.support.site import ROOT
from tests.support.waiting import wait_for


@pytest.fixture
def demo(tmp_path):
    """The demo, once its workers are up. Afterwards, nothing of it may be left."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {"PYTHONPATH": str(ROOT), "TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "", "COLUMNS": "80"}
    env["CELERY_BROKER_URL"] = f"redis://127.0.0.1:{free_port()}/0"  # a user's own, which the demo must not use
    process = Process("demo", [sys.executable, "-m", "examples.demo"], tmp_path, env)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(process.teardown)
        process.wait_for_log("Sending 20 entries")
        started = psutil.Process(process.pid).children(recursive=True)
        assert len(started) >= 9 and list(scratch.iterdir())  # Redis, and two workers with three children each
        yield process
        wait_for(lambda: not any(map(is_alive, started)), 10, what="the demo's processes to end")
        assert not list(scratch.iterdir())


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_the_demo_draws_what_ran_and_its_conclusions_hold(demo):
    assert demo.wait(120) == 0, demo.logs()
    output = demo.logs()
    assert len(re.findall("^ok ", output, re.MULTILINE)) == 7
    assert "100 calls of refresh became 1 run" in output
    assert re.search(r"^ledger +worker\d .*\* SIGKILL$", output, re.MULTILINE)
    assert re.search(r"^ledger +worker\d .*T=*$", output, re.MULTILINE)


def test_the_demo_cleans_up_after_an_impatient_ctrl_c(demo):
    demo.signal_all(signal.SIGINT)
    demo.wait_for_log("Interrupted")
    demo.signal_all(signal.SIGINT)
    assert demo.wait() in (130, -signal.SIGINT)  # the second may come as Python exits
    assert "Traceback" not in demo.logs()


GOOD = {
    "refresh": Run("refresh", "#", "w1", 1, 2),
    "edit": Run("reindex", "6", "w1", 1, 2),
    **{f"api {n}": Run("api", str(n), "w1", n / 2, n / 2 + 0.1) for n in range(1, 7)},
    "A": Run("ledger", "A", "w1", 1, 2),
    "killed": Run("ledger", "B", "w1", 2),
    "B": Run("ledger", "B", "w2", 5, 6),
    "C": Run("ledger", "C", "w2", 6, 7),
    "a": Run("mail", "a", "w2", 1, 2),
    "b": Run("mail", "b", "w2", 1.5, 2.5),
}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({}, None),
        ({"extra": Run("refresh", "#", "w2", 1, 2)}, "became 2 run"),
        ({"edit": Run("reindex", "5", "w1", 1, 2)}, "of edit 5"),
        ({f"api {n}": Run("api", str(n), "w1", 1, 2) for n in (5, 6)}, "over 1.5 s"),
        ({"C": Run("ledger", "C", "w2", 5.5, 7)}, "1 overlaps"),
        ({"C": Run("ledger", "C", "w2", 4, 5)}, "as ACB"),
        ({"B": None}, "2 of 3 entries"),
        ({"b": None}, "1 of 2 mails"),
        ({"b": Run("mail", "b", "w2", 2, 3)}, "up to 1 at once"),
        ({"B": None, "C": None}, "No worker took"),
    ],
)
def test_the_demo_fails_on_a_record_that_breaks_a_promise(capsys, change, complaint):
    runs = sorted(filter(None, (GOOD | change).values()), key=lambda run: run.start)
    status = report(Record([0.5, 0.6], list("ABC"), list("ab"), victim="w1", killed_at=3, runs=runs))
    failures = "".join(re.findall("FAILED.*", capsys.readouterr().out))
    assert (status == 1 and complaint in failures) if complaint else (status, failures) == (0, "")
