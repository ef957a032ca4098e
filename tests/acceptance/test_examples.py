"""The applications in examples/ and the code in the how-tos, run as a user would run them."""

import gzip
import hashlib
import json
import os
import re
import shutil
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.endpoints import endpoints
from tests.support.processes import Process
from tests.support.provider import Quota, provider
from tests.support.site import ROOT
from tests.support.victim import excess, victim
from tests.support.waiting import stays, wait_for


class Project:
    """A folder with an application in it, and the test's Redis."""

    def __init__(self, setup):
        self.path, self.redis, self._setup = setup.directory, setup.redis.redis, setup

    def copy(self, example):
        left_by_a_user = shutil.ignore_patterns("*.sqlite3", "celerybeat-*", "inbox", "archive", "index-*", "*.txt")
        shutil.copytree(ROOT / "examples" / example, self.path, dirs_exist_ok=True, ignore=left_by_a_user)

    def start(self, *arguments):
        env = {"REDIS_URL": self._setup.redis.url, "PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": "1"}
        processes, command = self._setup.processes, [sys.executable, *arguments]
        processes.append(Process(f"p{len(processes)}", command, self.path, env, self._setup.fork_server))
        return processes[-1]

    def python(self, *arguments):
        """Run it to its end, and return what it printed."""
        process = self.start(*arguments)
        assert process.wait() == 0, process.logs()
        return process.logs()

    def celery(self, app, *arguments):
        return self.start("-m", "celery", "-A", app, *arguments, "-l", "INFO")

    def workers(self, app, *options, count=1):
        options = ("-c", 2, "--without-mingle", "--without-gossip", *options)
        workers = [self.celery(app, "worker", "-n", f"w{len(self._setup.processes)}", *options) for _ in range(count)]
        for worker in workers:
            worker.wait_for_log(" ready.")
        return workers


@pytest.fixture
def project(celery_setup):
    return Project(celery_setup)


def snippets(page):
    """A page's Python blocks, by the file that each names in its first line."""
    return dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))


def test_the_ledger_posts_in_order_without_importing_the_package(project):
    project.copy("ledger")
    workers = project.workers("ledger", "-Q", "ledger", count=2)
    # Each withdrawal is covered only by the deposit just before it. The last two are a repeat and an overdraft.
    entries = [(f"e{n}", "alice", -(n - 1) if n % 2 else n) for n in range(2, 62)]
    entries += [entries[0], ("overdraft", "alice", -1)]
    send = f"import ledger, sys\nfor e in {entries}: ledger.post.delay(*e)\nassert 'celery_lockable' not in sys.modules"
    project.python("-c", send)
    wait_for(lambda: sum(worker.logs().count("succeeded") for worker in workers) == len(entries))
    with closing(sqlite3.connect(project.path / "ledger.sqlite3")) as db:
        rows = db.execute("SELECT id, accepted, balance FROM entries ORDER BY rowid").fetchall()
    assert rows == [*((f"e{n}", 1, 0 if n % 2 else n) for n in range(2, 62)), ("overdraft", 0, 0)]


def test_a_tenant_whose_index_is_failing_keeps_its_order_and_delays_nobody(project):
    project.copy("tenant_index")
    fault = project.path / "index-acme.draft"
    fault.mkdir()
    [worker] = project.workers("indexing")
    send = """
from indexing import remove, update
for tenant in "acme", "bolt":
    for n in range(10):
        update.delay(tenant, f"doc{n}", "First draft")
        remove.delay(tenant, f"doc{n}") if n % 2 else update.delay(tenant, f"doc{n}", f"Text {n}")
"""
    project.python("-c", send)
    worker.wait_for_log("succeeded", 20)
    worker.wait_for_log("Retry in")
    expected = {f"doc{n}": [str(n), "text"] for n in range(0, 10, 2)}
    assert json.loads((project.path / "index-bolt.json").read_text()) == expected
    assert not (project.path / "index-acme.json").exists()
    fault.rmdir()
    worker.wait_for_log("succeeded", 40)
    assert json.loads((project.path / "index-acme.json").read_text()) == expected


def test_the_bulk_index_writes_the_newest_texts_in_full_batches_and_outlives_a_killed_worker(project):
    project.copy("bulk_index")
    with (project.path / "search.py").open("a") as code:
        code.write("app.conf.lockable_lease = 2\n")  # so that the killed worker is soon given up
    send = "for n in range(250): search.index.delay('products', [{'id': n % 120, 'text': n}])"
    project.python("-c", f"import search\n{send}")
    with closing(sqlite3.connect(project.path / "search.sqlite3")) as db:
        db.execute("BEGIN EXCLUSIVE")  # the first batch waits for the database
        [killed] = project.workers("search")
        killed.wait_for_log("received")
        killed.teardown()
        db.rollback()
        [worker] = project.workers("search")
        worker.wait_for_log("succeeded", 3)
        texts = dict(db.execute("SELECT id, text FROM documents"))
    assert re.findall(r"indexed (\d+) products", worker.logs()) == ["100", "100", "50"]
    assert texts == {n % 120: n for n in range(250)}


def test_the_api_client_keeps_each_accounts_rate_and_obeys_a_429(project, monkeypatch):
    project.copy("api_client")
    with victim(most=7) as api:  # it allows less than it says
        monkeypatch.setenv("API_URL", api.url)
        [worker] = project.workers("crm")
        send = "for n in range(10): push.delay('acme', n), push.delay('bolt', n)"
        project.python("-c", f"from crm import *\nassert push_now('acme', {{}}) == 200\n{send}")
        worker.wait_for_log("succeeded", 20)
    assert {path: len(times) for path, times in api.accepted.items()} == {"/acme": 11, "/bolt": 10}
    assert max(excess(times, 10, allowance=0.4) for times in api.accepted.values()) <= 0
    assert worker.logs().count("Backing off for 1s") == len(api.refused) < 10


def test_the_gateway_keeps_both_quotas_obeys_a_429_and_serves_a_paying_tenant_first(project, monkeypatch):
    project.copy("llm_gateway")
    # The large prompts are over the burst of tokens, and the small ones over that of requests. Uncorrected, the
    # estimates would take over two minutes.
    prompts = [f"large{n} 900 0" for n in range(35)] + [f"small{n} 1 0" for n in range(85)]
    send = f"""
from gateway import ask
results = [ask("free", prompt, 3600 if "large" in prompt else 1500) for prompt in {prompts}]
results.append(ask("acme", "paying 10 0"))
print("sent")
assert [result.get(60) for result in results][-2:] == ["SMALL84", "PAYING"]
"""
    with provider(Quota(9, 60, allowance=1), Quota(1500, 30000, allowance=1)) as api:
        api.overloaded_for.add(prompts[-1])
        monkeypatch.setenv("API_URL", api.url)
        user = project.start("-c", send)
        user.wait_for_log("sent")
        [worker] = project.workers("gateway", "-P", "threads")
        assert user.wait() == 0, user.logs()
    served = [it.prompt for it in api.served]
    assert sorted(served) == sorted([*prompts, "paying 10 0"]) and served.index("paying 10 0") < 20
    assert [it.prompt for it in api.refused] == prompts[-1:] and api.served[-1].at > api.refused[0].at + 0.99
    assert "Ignored" not in worker.logs()


def test_webhooks_keep_their_order_wait_for_an_endpoint_and_are_replayed_or_purged_by_tenant(project, monkeypatch):
    def lockable(*arguments):
        return project.python("-m", "celery", "-A", "hooks", "lockable", *arguments)

    project.copy("webhooks")
    send = """
from hooks import publish
for n in range(5):
    assert all(publish(tenant, "orders", n) for tenant in ("acme", "acme2", "bolt", "down", "gone"))
assert publish("acme", "users", 0)
"""
    statuses = {"/acme/orders": 401, "/acme/users": 401, "/acme2/orders": 401, "/down/orders": 503, "/gone/orders": 429}
    with endpoints(statuses) as server:
        monkeypatch.setenv("HOOKS_URL", server.url)
        project.workers("hooks", count=2)
        project.python("-c", send)
        wait_for(lambda: len(server.requests) == 18 and "11 failed calls kept" in lockable("failed"))
        assert server.events("/bolt/orders") == [0, 1, 2, 3, 4]
        assert server.events("/down/orders") == server.events("/gone/orders") == [0]

        project.python("-c", "import hooks; assert sum(hooks.publish('gone', 'orders', 5) for _ in range(999)) == 996")
        assert "Revoked 1,001 waiting calls" in lockable("purge", "--lane", "hook:gone:*", "--yes")
        statuses.clear()
        assert "Replayed 6 failed calls" in lockable("replay", "--lane", "hook:acme:*", "--yes")
        lockable("resume", "--lane", "hook:down:orders")
        wait_for(lambda: len(server.requests) == 29 and not project.redis.exists("lockable:v1:{scheduler}:calls"))
    assert server.events("/acme/orders") == [0, 1, 2, 3, 4] * 2 and server.events("/down/orders") == [0, 0, 1, 2, 3, 4]
    assert len({request.id for request in server.requests if request.path == "/acme/orders"}) == 5
    assert server.events("/gone/orders") == [0] and "5 failed calls kept" in lockable("failed")


def test_six_queries_run_at_once_and_two_for_each_team(project):
    project.copy("team_queries")
    [worker] = project.workers("reports", "-P", "threads", "-c", 12)
    send = """
from reports import query
results = [query.delay(team, f"SELECT {n} FROM t") for team in "abcd" for n in range(4)]
assert [result.get(60) for result in results] == [[[n]] for n in range(4)] * 4
"""
    running = "from reports import app; from celery_lockable import operations as o; print('teams', sorted("
    running += "o.explain(app, it.task_id).key for it in o.list_locks(app, 'queries')))"
    with closing(sqlite3.connect(project.path / "warehouse.sqlite3", isolation_level=None)) as db:
        db.executescript("CREATE TABLE t AS SELECT 1; BEGIN EXCLUSIVE")  # every query now waits
        user = project.start("-c", send)
        wait_for(lambda: project.redis.hlen("lockable:v1:{scheduler}:calls") == 16)
        wait_for(lambda: project.redis.zcard("lockable:v1:{semaphore:queries}:leases") == 6)
        teams = re.findall(r"team:(\w)", project.python("-c", running))
        assert len(teams) == 6 and max(map(teams.count, teams)) == 2
    assert user.wait() == 0, user.logs()
    assert "Retry" not in worker.logs()


def test_the_scanner_sends_one_message_for_a_file_however_often_it_sees_it(project):
    project.copy("scanner")
    inbox, names = project.path / "inbox", ["a.csv", "b.csv", "c.csv"]
    inbox.mkdir()
    for name in names:
        (inbox / name).write_text(name)
    [scanner] = project.workers("scanner", "--beat")
    scanner.wait_for_log("'sent 0'", 2)
    assert project.redis.llen("archive") == 3
    project.workers("archiver")
    wait_for(lambda: not list(inbox.iterdir()))
    assert [gzip.decompress((project.path / f"archive/{name}.gz").read_bytes()).decode() for name in names] == names

    (project.path / "new").write_text("again")
    (project.path / "new").rename(inbox / "a.csv")
    wait_for(lambda: not list(inbox.iterdir()))
    assert gzip.decompress((project.path / "archive/a.csv.gz").read_bytes()) == b"again"


def test_django_rebuilds_once_after_a_commit_and_takes_no_lock_for_a_rollback(project, celery_setup):
    project.copy("django_shop")
    change = """
from django.core.management import call_command
from django.db import transaction
from shop.models import Product
from shop.tasks import rebuild_prices

call_command("migrate", run_syncdb=True)
with transaction.atomic():
    Product.objects.create(store="rome", name="tea", cents=1)
    rebuild_prices.apply_async_on_commit(("rome",), lock=10)
    transaction.set_rollback(True)
assert not rebuild_prices.is_locked("rome")
with transaction.atomic():
    for n in range(20):
        Product.objects.create(store="oslo", name=f"tea{n}", cents=n)
    assert not rebuild_prices.is_locked("oslo")
assert rebuild_prices.is_locked("oslo")
"""
    project.python("manage.py", "shell", "-c", change)
    assert project.redis.llen("celery") == 1
    assert celery_setup.redis.our_keys("shop-locks") and not celery_setup.redis.our_keys()
    [worker] = project.workers("shop")
    worker.wait_for_log("succeeded")
    read = "from django.core.cache import cache; print(cache.get_many(['prices:oslo', 'prices:rome']))"
    assert str({"prices:oslo": {f"tea{n}": n for n in range(20)}}) in project.python("manage.py", "shell", "-c", read)
    assert worker.logs().count("succeeded") == 1


def test_django_charges_an_order_once_and_again_only_after_a_failure(project, monkeypatch):
    project.copy("django_shop")
    pay = """
import pytest
from django.core.management import call_command
from django.db import transaction
from celery_lockable import ArgumentsDiffer
from shop.models import Order

call_command("migrate", run_syncdb=True)
order = Order.objects.create(cents=450)
with transaction.atomic():
    order.pay()
    transaction.set_rollback(True)
assert isinstance(order.pay().get(60, propagate=False), Exception)
with transaction.atomic():
    clicks = [order.pay() for _ in range(3)]
assert [click.get(60) for click in clicks] == ["receipt 2"] * 3
assert order.pay().get(60) == "receipt 2"
order.cents = 900
with pytest.raises(ArgumentsDiffer):
    order.pay()
"""
    charges = []

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            charges.append((self.headers["Idempotency-Key"], self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(503 if len(charges) == 1 else 200)
            self.end_headers()
            self.wfile.write(f"receipt {len(charges)}".encode())

    with HTTPServer(("127.0.0.1", 0), Provider) as provider:
        threading.Thread(target=provider.serve_forever, args=(0.05,), daemon=True).start()
        try:
            monkeypatch.setenv("PAYMENTS_URL", f"http://127.0.0.1:{provider.server_port}")
            project.workers("shop")
            project.python("manage.py", "shell", "-c", pay)
        finally:
            provider.shutdown()
    assert charges == [("order-1", b"cents=450")] * 2


def test_many_pushes_make_few_drains_and_no_id_is_missed_when_a_worker_is_killed(project):
    project.copy("checksums")
    names = [f"file{n}" for n in range(200)]
    for name in names[1:]:
        (project.path / name).write_text(name)
    first = project.path / names[0]
    os.mkfifo(first)  # reading it blocks, which holds the first drain in the middle of an id
    [doomed] = project.workers("checksums")
    project.python("-c", f"import checksums\nfor name in {names}: checksums.file_changed(name)")

    def opened_by_the_drain():
        with suppress(OSError):
            return os.open(first, os.O_WRONLY | os.O_NONBLOCK)

    pipe = wait_for(opened_by_the_drain)
    doomed.teardown()
    os.close(pipe)
    first.unlink()
    first.write_text(names[0])
    [heir] = project.workers("checksums")

    def handled():
        return [int(count) for count in re.findall(r"succeeded in \S+ (\d+)", heir.logs())]

    [key] = wait_for(lambda: project.redis.keys("lockable:*hash*checksums*"))
    wait_for(lambda: project.redis.hlen(key) == len(names) and handled())
    stored = json.loads(project.python("-c", "import checksums, json; print(json.dumps(dict(checksums.checksums)))"))
    assert stored == {name: hashlib.sha256(name.encode()).hexdigest() for name in names}
    assert len(handled()) <= 2


def test_a_fastapi_endpoint_and_a_task_share_a_lock_and_the_loop_goes_on(project):
    project.copy("fastapi_notes")
    edit = """
import asyncio, httpx, notes
from celery_lockable import Lock, aio

async def main():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(notes.api), base_url="http://notes") as client:
        def add(notebook, line):
            return asyncio.create_task(client.post(f"/notebooks/{notebook}", params={"line": line}))

        with Lock("notebook:1"):  # as the task does
            waiting = [add(1, f"{n:02}") for n in reversed(range(20))]
            assert (await add(2, "other")).status_code == 200 and not any(each.done() for each in waiting)
        assert [(await each).json()["already_queued"] for each in waiting].count(False) == 1
        async with aio.Lock("notebook:1"):
            print("holding")
            while not notes.Path("go").exists():
                await asyncio.sleep(0.02)

asyncio.run(main())
"""
    user, notebook = project.start("-c", edit), project.path / "notebook-1.txt"
    user.wait_for_log("holding")
    [worker] = project.workers("notes")
    wait_for(lambda: project.redis.zcard("lockable:v1:{lock:notebook:1}:line"))
    assert notebook.read_text().split() != sorted(notebook.read_text().split())
    (project.path / "go").touch()
    worker.wait_for_log("succeeded", 2)
    assert notebook.read_text().split() == [f"{n:02}" for n in range(20)]
    assert user.wait() == 0, user.logs()


@pytest.mark.parametrize("bases", [None, "FlaskTask, LockableTask", "LockableTask, FlaskTask"])
def test_a_flask_task_has_its_context_and_its_lock(project, bases):
    code = snippets("frameworks.md")["web.py"]
    if bases:
        code = code.replace("class FlaskTask(LockableTask)", "from celery import Task\nclass FlaskTask(Task)")
        code = code.replace("celery_app = ", f"class Mixed({bases}): pass\ncelery_app = ")
        code = code.replace("task_cls=FlaskTask", "task_cls=Mixed")
    (project.path / "web.py").write_text(code)
    click = """
from web import export, flask_app
first, second = (flask_app.test_client().post("/accounts/7/export").json for _ in range(2))
assert second == {"task_id": first["task_id"], "already_started": True} and not first["already_started"]
print("clicked")
assert export.AsyncResult(first["task_id"]).get(60) == "web exported account 7"
assert not flask_app.test_client().post("/accounts/7/export").json["already_started"]
"""
    user = project.start("-c", click)
    user.wait_for_log("clicked")
    project.workers("web:celery_app")
    assert user.wait() == 0, user.logs()


@pytest.mark.parametrize("beat_app", ["jobs", "clock"])
def test_beat_never_overlaps_a_slow_task_with_or_without_its_code(project, beat_app):
    files = snippets("beat.md")
    if beat_app == "clock":  # then the schedule's options are all that asks for a lock
        files["jobs.py"] = files["jobs.py"].replace(', lock_until="finished"', "")
    for name, code in files.items():
        (project.path / name).write_text(code)
    beat = project.celery(beat_app, "beat")
    beat.wait_for_log("Sending due task", 3)
    if beat_app == "jobs":
        stays(lambda: project.redis.llen("celery") == 1, 0.6)
    [worker] = project.workers("jobs")
    worker.wait_for_log("sync ended", 2)
    assert re.findall("sync (began|ended)", worker.logs())[:4] == ["began", "ended"] * 2
    assert "Traceback" not in worker.logs() + beat.logs()
