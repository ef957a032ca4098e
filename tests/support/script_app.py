"""``celery -A tests.support.script_app``: the test worker, with tasks that start other processes."""

import os
import subprocess
import time

from celery import signals

from tests.support.history import History
from tests.support.scripts import command, still_running
from tests.support.second_call_tasks import NEWEST
from tests.support.tasks import BY_KEY, LATE
from tests.support.waiting import wait_for
from tests.support.worker_app import _config, app

history = History(_config.parent)


def run_script(self, key, how="run"):
    """Note what is left of the earlier scripts with this key. Only the first call with the key starts one."""
    is_first = not [event for event in history.events("script") if event["script"] == key]
    history.write(script=key, pid=os.getpid(), found=still_running(history.directory, key))
    if not is_first:
        return
    if how == "run":
        subprocess.run(command(key), env={"PATH": os.environ["PATH"]})
    elif how == "system":  # Python handles no signal until this returns
        os.system(subprocess.list2cmdline(command(key)))
    elif how.startswith("fork"):
        if not (pid := os.fork()):
            (history.directory / f"{key}.pids").write_text(f"{os.getpid()}\nready\n")
            time.sleep(120)
            os._exit(0)
        if how == "fork_and_wait":
            os.waitpid(pid, 0)
    else:
        subprocess.Popen(command(key))
        wait_for(lambda: history.is_released(key))
        if how == "raise":
            raise ValueError(key)


for name, options in {
    "script_plain": {},
    "script_newest": NEWEST | {"concurrency_replace": "running"},
    "script_laned": NEWEST,
    "script_laned_late": NEWEST | LATE,
    "script_finished": BY_KEY | {"lock_until": "finished"},
    "script_finished_late": BY_KEY | LATE | {"lock_until": "finished"},
}.items():
    app.task(name=name, bind=True, shared=False, lazy=False, **options)(run_script)


@signals.task_postrun.connect
def linger(args, **_):
    """Keep the child busy after the body has ended."""
    if args and args[0] == "lingering":
        history.write(lingering=True)
        wait_for(lambda: history.is_released("postrun"))
