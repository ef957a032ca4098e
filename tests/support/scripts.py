"""A shell script whose children are hard to stop. It lists its processes in ``KEY.pids``, and then waits for them."""

from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

SCRIPT = """
exec >> "$1.pids"
echo $$
sleep 120 & echo $!
(trap '' TERM; sleep 120 & echo $!)
(env -i setsid sleep 120 & echo $!)
sh -c 'trap "touch $0.cleaned; exit" TERM; echo $$; sleep 120 & echo $!; echo ready; wait' "$1" &
wait
"""


def install(directory):
    (directory / "script.sh").write_text(SCRIPT)


def command(key):
    return ["sh", "script.sh", key]


def _lines(directory, key):
    path = Path(directory, f"{key}.pids")
    return path.read_text().split() if path.exists() else []


def started(directory, key):
    """Wait until the script has started all its processes, and return their pids."""
    wait_for(lambda: "ready" in _lines(directory, key), what=f"the script {key!r} to start")
    return [int(line) for line in _lines(directory, key) if line.isdigit()]


def _running(directory, key):
    for line in filter(str.isdigit, _lines(directory, key)):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(int(line))
            if process.status() != psutil.STATUS_ZOMBIE and process.cwd() == str(directory):  # or its pid was reused
                yield process


def still_running(directory, key):
    return [process.pid for process in _running(directory, key)]


def kill_all(directory):
    for path in directory.glob("*.pids"):
        for process in _running(directory, path.stem):
            with suppress(psutil.NoSuchProcess):
                process.kill()
