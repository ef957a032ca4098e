"""``celery lockable``, invoked in this process."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import click
import pytest
from celery import signals
from celery.bin.base import CLIContext
from celery.bin.celery import celery
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from celery_lockable import Lock, LockableTask, operations, runtime, text
from celery_lockable.cli import changing, common, lockable, looking
from celery_lockable.limits.delivery_counts import count_of
from tests.support.limited_tasks import add_limited_tasks
from tests.support.processes import free_port

COMMANDS = [["list"], ["status"], ["release", "k"], ["purge", "k"], ["pause", "q"], ["resume", "q"], ["check"]]
COMMANDS += [["explain", "id"], ["cancel", "id"], ["waiting", "k"]]


@pytest.fixture
def run(site):
    def run(*arguments, answer=None, status=0):
        context = CLIContext(site.app, no_color=False, workdir=None)
        result = CliRunner().invoke(lockable, arguments, obj=context, input=answer, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def hold(site):
    return lambda key: site.app.tasks["job"].apply_async(lock=7200, lock_key=key)


def test_the_command_is_installed_and_importing_it_loads_no_machinery():
    assert celery.commands["lockable"] is lockable
    code = """if True:
        import sys
        sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and print(event))
        import celery_lockable.cli
        print([name for name in sys.modules if name.endswith(("lockable.operations", "worker.dispatcher", "pytest"))])
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_list_shows_each_field_as_a_table_or_json(run, hold):
    assert (run("list").stdout, run("list", "--json").stdout) == ("No lock is held.\n", "[]\n")
    result = hold("report:1")
    hold("other")
    (row,) = json.loads(run("list", "report*", "--json").stdout)
    assert list(row) == [
        "kind",
        "key",
        "task_name",
        "task_id",
        "state",
        "host",
        "age",
        "ttl",
        "alive",
        "hold",
        "attempt",
    ]
    _, line = run("list", "report").stdout.splitlines()
    assert line.split()[:6] == ["report:1", "task", "job", result.id, "period", row["host"]]
    assert line.split()[7] in ("1h59m", "2h00m")


@pytest.mark.parametrize("key", ["a\nb", "\x1b[2J", "\0", "\u202eabc", " a ", '"a"', "\x9b"])
def test_an_odd_key_is_shown_harmlessly_and_released_as_shown(run, hold, key):
    hold(key)
    _, line = run("list").stdout.splitlines()
    assert line.isprintable() and line.startswith(json.dumps(key))
    assert run("list", json.dumps(key)).stdout.count("\n") == 2
    assert run("release", json.dumps(key), answer="y").output.replace("\n", "").isprintable()
    assert run("list").stdout == "No lock is held.\n"


@given(st.text() | st.text().map(json.dumps))
def test_any_text_reads_back_as_it_is_shown(key):
    assert text.shown(key).isprintable() and text.typed(text.shown(key)) == key


def test_release_asks_first(run, hold):
    hold("k")
    for answer in ("n", "\n", None):
        assert "Release the task lock 'k'?" in run("release", "k", answer=answer, status=1).output
    output = run("release", "k", "--yes", "--json").output  # with no warning, as no process has it
    assert json.loads(output)["released"]
    assert "Nobody holds the task lock 'k'" in run("release", "k", "--yes", status=1).output


@pytest.mark.parametrize(("answer", "cause"), [("n", "answer was no"), (None, "--yes")])
def test_a_question_without_a_yes_is_an_error_in_json(run, hold, answer, cause):
    hold("k")
    last = run("release", "k", "--json", answer=answer, status=1).stdout.splitlines()[-1]  # the runner echoes input
    assert cause in json.loads(last)["error"]
    assert json.loads(run("release", "k", "--json", "--force").stdout)["released"]


def test_release_spares_a_holder_that_came_while_it_asked(site, run, hold, monkeypatch):
    hold("k")
    monkeypatch.setattr(changing, "confirm", lambda question: (operations.release(site.app, "k"), hold("k")))
    assert "changed hands" in run("release", "k", status=1).output
    assert hold("k").duplicate


def test_release_needs_the_kind_of_a_lock_and_warns_of_a_live_holder(run):
    lock = Lock("k", renew=False)
    lock.acquire()
    assert "add --kind lock" in run("release", "k", "-y", status=1).output
    assert "--kind must be" in run("release", "k", "--kind", "lane", status=1).output
    assert "is alive" in run("release", "k", "--kind", "LOCK", "-y").output
    assert not lock.locked()


def test_purge_asks_first(site, run):
    results = [site.app.tasks["laned"].delay("a") for _ in range(3)]
    assert "Revoke 2 waiting calls of the lane 'a'?" in run("purge", "a", answer="n", status=1).output
    assert "Did you mean" not in run("purge", "A", "--yes").output and "'A'" in run("purge", "A", status=1).output
    assert json.loads(run("purge", "a", "--yes", "--json").stdout) == {"lane": "a", "purged": 2}
    assert [result.state for result in results] == ["PENDING", "REVOKED", "REVOKED"]


def test_purge_revokes_a_batch_of_that_key_that_is_not_yet_due(site, run):
    options = {"batch_arg": "items", "batch_wait": 3600, "concurrency_key": "{key}"}

    @site.app.task(base=LockableTask, shared=False, **options)
    def index(key, items): ...

    batch, _, other = index.delay("a", [1]), index.delay("a", [2]), index.delay("b", [3])
    assert "Revoke 1 waiting call of the lane 'a'?" in run("purge", "a", answer="y").output
    assert (batch.state, operations.explain(site.app, other).state) == ("REVOKED", "batched")
    assert index.delay("a", [4]).id != batch.id


def test_a_purge_stopped_by_ctrl_c_is_shown_and_finished_by_the_next(site, run, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    *_, last = (site.app.tasks["laned"].delay("a") for _ in range(3))
    with monkeypatch.context() as patch:
        patch.setattr(site.app.backend, "store_result", interrupt)
        assert "again to finish" in run("purge", "a", "-y", status=1).output
    assert "A purge of a has yet to record 2 calls" in run("status").stdout
    assert "Revoked 2 waiting calls" in run("purge", "a", answer="y").output
    assert last.state == "REVOKED"


def test_status_says_why_nothing_runs(site, run):
    site.configure(lockable_serial_queues="ledger, mail")
    site.app.send_task("plain", queue="ledger")
    first, _ = (site.app.tasks["laned"].delay("a") for _ in range(2))
    assert json.loads(run("pause", "mail", "--json").stdout) == {"queue": "mail", "paused": True, "changed": True}
    lines = [" ".join(line.split()) for line in run("status").stdout.splitlines()]
    assert lines[1:3] == ["ledger no worker no owner 0 1 -", "mail paused no owner 0 0 -"]
    assert lines[5].startswith("a 1 ") and f"1/1 laned[{first.id}]" in lines[5]
    assert lines[7].startswith("1 lane in use; 1 call waiting, the oldest for ")
    assert [run("resume", "mail").stdout for _ in range(2)] == ["Resumed 'mail'.\n", "'mail' was not paused.\n"]


def test_status_and_check_show_the_calls_that_a_worker_cannot_run(site, run):
    assert "QUARANTINED" not in run("status").stdout
    store = runtime.store_for(site.app)
    for number in range(12):
        record = {"task": "job", "id": f"{number:02}", "host": "one:41", "reason": "it is too new"}
        store.server.run("lease/put", store.keys.quarantine, number, json.dumps(record), 30_000)
    status = " ".join(run("status").stdout.split())
    assert "job[09] one:41 it is too new 12 calls in quarantine. Upgrade or restart the worker." in status
    assert len(json.loads(run("status", "--json").stdout)["quarantined"]) == 12
    assert "one:41 cannot run job[00] and 11 more: it is too new. Upgrade" in run("check", status=1).stdout


def test_watch_outlasts_an_outage_and_ends_on_ctrl_c(run, redis_server, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    class Clock:
        steps = iter([redis_server.teardown, redis_server.start, interrupt])

        def sleep(self, seconds):
            next(self.steps)()

    monkeypatch.setattr(looking, "time", Clock())
    lines = [line for line in run("status", "--watch", "--json").stdout.splitlines() if line.startswith("{")]
    assert [next(iter(json.loads(line))) for line in lines] == ["serial_queues", "error", "serial_queues"]


def test_check_fails_on_a_fault_but_not_on_a_warning(run, redis_server):
    assert "warning  A crash of Redis" in run("check").stdout
    redis_server.redis.config_set("maxmemory-policy", "allkeys-lru")
    report = json.loads(run("check", "--json", status=1).stdout)
    assert not report["ok"] and [f["subject"] for f in report["findings"] if f["level"] == "fault"] == ["eviction"]


@pytest.mark.parametrize(
    ("config", "cause", "status"),
    [
        ({"lockable_lease": "soon"}, "lockable_lease must be", 1),
        ({"lockable_serial_queue": "q"}, "did you mean lockable_serial_queues", 1),
        ({"broker_url": "memory://", "result_backend": "rpc://"}, "found no Redis", 1),
        ({"broker_url": "redis://:hunter2/@127.0.0.1:{port}"}, "broker_url", 1),
        ({"lockable_redis": "redis://:hunter2@127.0.0.1:{port}"}, "Redis is unavailable", 69),
    ],
)
def test_each_command_names_the_cause_without_a_traceback(site, run, config, cause, status):
    site.configure(**{name: value.format(port=free_port()) for name, value in config.items()})
    for command in COMMANDS:
        for options in ([], ["--json"]):
            output = run(*command, *options, status=1 if command == ["check"] else status).output
            assert cause in output and "hunter2" not in output


@pytest.mark.parametrize("arguments", [["status", "-w", "--interval", "0"], ["check", "-t", "x"], ["purge", ""]])
def test_a_bad_argument_is_named(run, arguments):
    assert " must be " in run(*arguments, status=1).output


def test_the_apps_preload_options_are_taken(site, run, monkeypatch):
    option, seen = click.Option(["--tier"]), []
    site.app.user_options["preload"].add(option)
    monkeypatch.setattr(lockable, "params", [option])  # as the `celery` command adds it

    def receiver(options, **_):
        seen.append(options)

    signals.user_preload_options.connect(receiver)
    run("--tier", "gold", "list")
    assert seen == [{"tier": "gold"}]


def test_one_call_is_listed_explained_and_cancelled(site, run):
    first, second, third = (site.app.tasks["laned"].delay("account:7", number) for number in range(3))
    locked = site.app.tasks["finished"].delay("report")
    table = run("waiting", "account:7").output
    assert first.id not in table and table.index(second.id) < table.index(third.id) and "2 waiting calls" in table
    assert f"2nd in line in the lane 'account:7', behind laned[{first.id}]" in run("explain", f" {third.id} ").output
    assert "1st in line" in run("list", second.id).output and "finished:" in run("list", locked.id).output
    assert json.loads(run("cancel", second.id, "--json").output) == {"task_id": second.id, "cancelled": True}
    assert json.loads(run("explain", third.id, "--json").output)["position"] == 1
    assert [call["task_id"] for call in json.loads(run("waiting", "account:7", "-j").output)] == [third.id]


def test_an_unknown_id_or_a_misspelt_lane_is_an_error(site, run):
    site.app.tasks["laned"].delay("account:7")
    for command in ("explain", "cancel"):
        assert "knows no call with the id 'nope'" in (output := run(command, "nope", status=1).output)
        assert "serial queue's backlog: see `status`" in output
    for command in (["waiting"], ["purge"], ["pause", "--lane"], ["resume", "--lane"]):
        assert "Did you mean 'account:7'?" in run(*command, "acount:7", status=1).output
    run("pause", status=2), run("pause", "q", "--lane", "k", status=2)


def test_an_idle_lane_can_be_paused_and_status_shows_it(run):
    run("pause", "--lane", "later", "--idle")
    assert "paused" in run("status").output.split("later")[1].splitlines()[0]
    assert "Resumed" in run("resume", "--lane", "later").output and "later" not in run("status").output


def test_a_long_command_shows_progress_only_on_a_terminal(monkeypatch, capsys):
    for is_terminal in (False, True):
        monkeypatch.setattr(common, "monotonic", itertools.count().__next__)
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        with common.progress("Revoked", 100_000) as show:
            show(1234)
        assert ("Revoked: 1,234 of 100,000" in capsys.readouterr().err) == is_terminal


def test_purge_and_list_report_their_progress(site, run, hold, monkeypatch):
    monkeypatch.setattr(common, "monotonic", itertools.count().__next__)
    monkeypatch.setattr(common, "sys", SimpleNamespace(stderr=SimpleNamespace(isatty=lambda: True)))
    for _ in range(3):
        site.app.tasks["laned"].delay("a")
    hold("k")
    assert "Revoked: 2 of 2" in run("purge", "a", "--yes").output and "Found: 1" in run("list").output


def test_status_and_check_show_a_repeating_call_and_a_paused_lane(site, run):
    store = runtime.store_for(site.app)
    store.run(count_of(store, {"task": "job", "id": "again"}).begin(None, assumed=5))
    run("pause", "--lane", "later", "--idle")
    assert run("status").output.split("REPEATING")[1].split()[:3] == ["DELIVERIES", "job[again]", "5"]
    warnings = {it.subject: it.message for it in operations.check(site.app, timeout=0.1) if it.level == "warning"}
    assert "job[again]" in warnings["deliveries"] and "'later' is paused" in warnings["lanes"]


def test_a_burst_is_purged_by_its_key_and_not_by_its_former_lane(site, run):
    burst = site.app.tasks["job"].apply_async(debounce_period=600, debounce_key="doc:7")
    for command in (["purge", "--yes"], ["pause", "--idle", "--lane"], ["resume", "--lane"], ["waiting"]):
        assert "plain debounce key, 'doc:7'" in run(*command, "(debounce) doc:7", status=1).output
    assert "Revoked 1 waiting call" in run("purge", "doc:7", answer="y").output and burst.state == "REVOKED"


def test_a_run_limit_is_listed_paused_and_purged_by_its_name_and_kind(site, run):
    add_limited_tasks(site.app, site.directory)
    calls = [site.app.tasks["limited"].delay(["semaphore db 1"]) for _ in range(2)]
    for command in ("waiting", "purge", "pause", "resume"):
        assert "No call waits for the lock 'db'" in run(command, "db", "--kind", "lock", status=1).output
    limit = ("db", "--kind", "semaphore")
    assert json.loads(run("pause", *limit, "--json").stdout) == {"semaphore": "db", "paused": True, "changed": True}
    assert calls[1].id in (table := run("waiting", *limit).stdout) and "2 waiting calls and is paused" in table
    assert (
        "semaphore, paused" in run("status").stdout and "'db' is paused" in run("check", "-t", "0.01", status=1).stdout
    )
    assert "Revoke 2 waiting calls of the semaphore 'db'?" in run("purge", *limit, answer="y").output
    assert [call.state for call in calls] == ["REVOKED"] * 2 and "Resumed" in run("resume", *limit).stdout
