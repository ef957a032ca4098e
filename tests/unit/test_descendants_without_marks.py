"""Finding a body's processes as on macOS, where they cannot be marked. This process stands in for the pool's child."""

import os
import subprocess
import time

import psutil

from celery_lockable.worker import descendants
from tests.support import scripts


def test_the_tree_that_was_noted_is_stopped_though_its_root_has_died_and_older_processes_are_spared(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(descendants, "_HAS_MARKS", False)
    monkeypatch.setattr(descendants, "GRACE_SECONDS", 0.1)
    command = ["sh", "-c", "trap '' TERM; exec >> $0.pids; echo $$; sleep 120 & echo $!; echo ready; wait"]
    older = subprocess.Popen([*command, "older"], cwd=tmp_path)
    time.sleep(0.03)  # Linux counts a process's age in hundredths of a second
    newer = subprocess.Popen([*command, "newer"], cwd=tmp_path)
    try:
        spared, _ = scripts.started(tmp_path, "older"), scripts.started(tmp_path, "newer")
        of_the_body = descendants.Descendants(descendants.new_mark())
        of_the_body.note(os.getpid(), psutil.Process(newer.pid).create_time())
        newer.kill()
        newer.wait()
        of_the_body.stop()
        assert scripts.still_running(tmp_path, "newer") == []
        assert scripts.still_running(tmp_path, "older") == spared
    finally:
        scripts.kill_all(tmp_path)
        older.wait()
        newer.wait()
