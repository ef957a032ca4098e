"""uWSGI forks in C, so Python's fork hooks do not run in its children."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from celery_lockable import Lock, operations
from tests.support.processes import Process, find_program, free_port
from tests.support.site import ENVIRONMENT, LEASE, ROOT
from tests.support.waiting import stays, wait_for


def test_a_child_of_uwsgi_holds_and_renews_its_own_locks(celery_setup):
    site = celery_setup.worker_cluster.site
    program, port = find_program(str(Path(sys.executable).with_name("uwsgi"))), free_port()
    (config := site.directory / "uwsgi.pickle").write_bytes(pickle.dumps(site.config))
    command = [program, "--master", "--processes", 2, "--http-socket", f"127.0.0.1:{port}", "--need-app"]
    command += ["--virtualenv", sys.prefix, "--module", "tests.support.preforked_site"]
    env = ENVIRONMENT | {"SITE_CONFIG": str(config), "PYTHONPATH": str(ROOT)}
    site.processes.append(server := Process("uwsgi", command, site.directory, env))
    server.wait_for_log("spawned uWSGI worker 2")

    with ThreadPoolExecutor(1) as thread:
        response = thread.submit(requests.get, f"http://127.0.0.1:{port}", timeout=45)
        try:
            child = wait_for(lambda: site.history.events("holding"))[0]["holding"]
            names = ("of a thread", "of a task", "of the master")
            stays(lambda: all(Lock(name).locked() for name in names), 1.5 * LEASE)
            holders = [operations.holders(site.app, name, kind="lock")[0].host for name in names]
        finally:
            site.history.release("locks")
    assert [int(holder.rpartition(":")[2]) for holder in holders] == [child, child, server.pid]
    assert response.result().json() == {"hooks_ran": False, "entered_masters_lock": False, "is_duplicate": True}
