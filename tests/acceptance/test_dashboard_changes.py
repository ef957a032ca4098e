"""Each change that is made in a real browser reports what really happened, from any process that serves the page."""

import re

import pytest
from playwright.sync_api import expect

from celery_lockable import Semaphore, operations
from tests.support.browser import nginx, open_page, press, serve, tab_to, wait_until_listening
from tests.support.dashboard_tasks import APP, add_dashboard_tasks
from tests.support.processes import RedisServer, free_port
from tests.support.site import ROOT
from tests.support.topologies import running
from tests.support.waiting import wait_for

MOUNTED = f"""
from flask import Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from celery_lockable.web import create_app
from {APP} import app

dashboard = create_app(app, allow_changes=True, password="hunter2", public_url=%r)
site = Flask(__name__)
site.wsgi_app = DispatcherMiddleware(site.wsgi_app, {{"/lockable": dashboard}})
"""


@pytest.fixture
def page():
    """It has the password, and accepts the certificate that the test has made."""
    with open_page(http_credentials={"username": "ann", "password": "hunter2"}, ignore_https_errors=True) as page:
        yield page


@pytest.fixture
def setup(celery_setup):
    add_dashboard_tasks(celery_setup.app, celery_setup.directory)
    return celery_setup


def park(setup, lane, labels):
    """Fill a lane with calls whose errbacks hold up a purge until their label is released."""
    laned, errback = setup.tasks["laned"], setup.tasks["held_errback"].s()
    laned.delay(lane)
    return [laned.apply_async((lane, label), link_error=errback).id for label in labels]


def errbacks(setup):
    return sorted(event["errback"] for event in setup.history.events("errback"))


def outcome(page):
    return page.locator("#changes .notice").first


def test_a_double_click_gets_the_first_click_s_outcome_and_a_second_dashboard_spoils_no_form(setup, page):
    (server, url), (_, other_url) = serve(setup, app=APP), serve(setup, app=APP)
    calls, posts = park(setup, "a", ["cancel", "purge", "purge"]), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    steps = {"cancel": (f"id={calls[0]}", "Cancelled the call."), "purge": ("lane=a", "Revoked 2 waiting calls.")}
    for change, (query, words) in steps.items():
        page.goto(f"{url}{change}?{query}")
        page.context.new_page().goto(f"{other_url}{change}?{query}")  # it sets a cookie on the same host
        posts.clear()
        page.locator("button.danger").evaluate("button => { button.click(); setTimeout(() => button.click(), 300) }")
        expect(outcome(page)).to_contain_text(f"Under way: {change}")
        setup.history.release(change)
        expect(outcome(page)).to_contain_text(words)
        assert len(posts) == 2 and server.logs().count(words) == 1 and "Nothing was changed" not in server.logs()
    assert errbacks(setup) == sorted(calls)


def test_a_purge_shows_its_progress_and_then_its_failure_or_its_interruption(setup, page, tmp_path):
    with running(RedisServer(tmp_path / "results")) as results:
        impatient = {"retry_policy": {"max_retries": 0}}
        setup.configure(result_backend=results.url, result_backend_transport_options=impatient)
        server, url = serve(setup, app=APP, port=(port := free_port()))
        calls = park(setup, "a", ["free"] * 5 + ["held"] + ["free"] * 4)
        park(setup, "b", ["free", "free", "never"])
        setup.history.release("free")

        page.goto(f"{url}purge?lane=b"), page.get_by_role("button", name="Purge").click()
        expect(outcome(page)).to_contain_text("2 calls so far")
        server.kill()
        server, _ = serve(setup, app=APP, port=port)
        page.goto(url)
        expect(outcome(page)).to_contain_text(
            re.compile("Interrupted: purge the lane 'b'.*at least 2 calls", re.DOTALL)
        )

        page.goto(f"{url}purge?lane=a"), page.get_by_role("button", name="Purge").click()
        expect(outcome(page)).to_contain_text("5 calls so far")
        wait_for(lambda: calls[5] in errbacks(setup))  # the result of the sixth is stored
        results.kill()
        setup.history.release("held")
        expect(outcome(page)).to_contain_text("stopped after 6 calls; purge it again to finish. ConnectionError")
        page.goto(f"{url}lane?key=a")
        expect(outcome(page)).to_have_class(re.compile("fault"))
        server.wait_for_log("to purge the lane 'a'. That failed")

        results.start()
        page.get_by_role("link", name="Purge").click(), page.get_by_role("button", name="Purge").click()
        expect(outcome(page)).to_contain_text("Revoked 4 waiting calls.")
        assert "That failed" not in page.locator("#changes").inner_text()
        assert [it for it in errbacks(setup) if it in calls] == sorted(calls)

        _, unwanted = (setup.tasks["laned"].delay("c") for _ in range(2))
        results.kill()
        page.goto(f"{url}cancel?id={unwanted.id}"), page.get_by_role("button", name="Cancel").click()
        expect(outcome(page)).to_contain_text("is cancelled and will never run, but its result is not yet recorded")
        server.wait_for_log(f"to cancel task '{unwanted.id}'. That failed")
        page.goto(f"{url}lane?key=c")
        assert "purge" not in page.locator("#live").inner_text() and not operations.lane(setup.app, "c").waiting


@pytest.mark.parametrize("way", ["command", "mounted"])
def test_two_processes_behind_nginx_are_one_dashboard(setup, page, monkeypatch, way):
    """nginx has TLS, another port, its default Host and a prefix. It takes the prefix off only for the command."""
    port, ports = free_port(), [free_port(), free_port()]
    url = f"https://127.0.0.1:{port}/lockable/"
    location = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.DOTALL)[1]
    if way == "command":
        monkeypatch.setenv("LOCKABLE_WEB_PASSWORD", "hunter2")
        servers = [serve(setup, "--public-url", url, app=APP, port=each)[0] for each in ports]
    else:
        (setup.directory / "mounted.py").write_text(MOUNTED % url)
        waitress = ("-m", "waitress", "--no-clear-untrusted-proxy-headers")
        servers = [setup.spawn(str(each), *waitress, f"--listen=127.0.0.1:{each}", "mounted:site") for each in ports]
    location = location.replace("127.0.0.1:5566/", "dashboards/" if way == "command" else "dashboards")
    calls = park(setup, "a", ["free"] * 3 + ["held"] + ["free"] * 3)
    setup.history.release("free")
    for server, each in zip(servers, ports, strict=True):
        wait_until_listening(server, each)

    with nginx(setup.directory, port, location, ports) as proxy:

        def from_each_process():
            """nginx asks them by turns. The browser's own refreshes may take a turn too."""
            return [page.request.get(f"{url}lane?key=a").text() for _ in range(4)]

        page.goto(f"{url}find?q=a")
        assert page.evaluate("getComputedStyle(document.querySelector('header')).display") == "flex"
        assert not any("Someone paused" in text for text in from_each_process())
        page.get_by_role("link", name="Pause").click(), page.get_by_role("button", name="Pause").click()
        expect(outcome(page)).to_contain_text("Paused the lane.")
        assert all("Someone paused" in text for text in from_each_process())

        page.get_by_role("link", name="Purge").click()
        expect(page.get_by_role("button", name="Purge")).to_be_visible()  # a click does not wait for the page to load
        form = page.evaluate("Object.fromEntries(new FormData(document.querySelector('form[method=post]')))")
        page.get_by_role("button", name="Purge").click()
        expect(outcome(page)).to_contain_text("3 calls so far")
        assert all("Under way: purge" in text and "yet to record" not in text for text in from_each_process())
        setup.history.release("held")
        expect(outcome(page)).to_contain_text("Revoked 7 waiting calls.")
        for _ in range(2):
            again = page.request.post(f"{url}purge?lane=a", form=form, headers={"Referer": url})
            assert "Revoked 7 waiting calls." in again.text()
        assert errbacks(setup) == sorted(calls) and page.url.startswith(f"{url}lane?")
        answers = (proxy.directory / "access.log").read_text()
    assert all(f"127.0.0.1:{each} GET 200" in answers for each in ports) and not re.search(r" (400|404|50.)\n", answers)
    line = "'ann' at 127.0.0.1 (through 127.0.0.1) asked the dashboard to purge the lane 'a'. Revoked 7"
    assert "".join(server.logs() for server in servers).count(line) == 1


def test_failures_and_limits_are_dealt_with_by_keyboard_at_a_phone_s_width(setup, page):
    app, tasks, history = setup.app, setup.tasks, setup.history
    setup.configure(lockable_lease=30)
    setup.start_worker(pool="threads", concurrency=4, app=APP, wait=False)
    _, url = serve(setup, app=APP)
    hooks = [tasks["hook"].delay(team, f"SECRET {team} {n}", then=["raise"]) for team in ("x", "y") for n in (1, 2)]
    entry = tasks["book"].delay("x", "SECRET entry", then=["raise", "raise"])
    tasks["book"].delay("x", "next entry")
    wait_for(lambda: len(operations.failed(app)) == 4 and operations.lane(app, "books:x").failure)
    page.set_viewport_size({"width": 360, "height": 700})

    def go(*names):
        for name in names:
            press(page, name)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360 and "SECRET" not in page.content()

    page.goto(url)
    go("/lane?key=books")
    expect(page.locator("#live")).to_contain_text(f"paused this lane. book {entry.id} has failed with ValueError.")
    go("/rerun", "Run the call again")
    expect(outcome(page)).to_contain_text("The failed call runs again.")
    history.ended("SECRET entry", count=2)
    wait_for(lambda: operations.lane(app, "books:x").failure)
    expect(page.get_by_role("link", name="Skip it")).to_be_visible()
    assert not history.runs("next entry")
    go("/skip", "Skip the call")
    history.ended("next entry")
    assert entry.state == "FAILURE" and len(history.runs("SECRET entry")) == 2

    go("/failed")
    expect(page.locator("#groups tbody tr")).to_have_text([re.compile(rf"hook:{it}\s+ValueError\s+2") for it in "xy"])
    go("lane=hook:x", "/replay?", "Replay")
    expect(outcome(page)).to_contain_text("Replayed 2 failed calls.")
    history.ended("SECRET x 2", count=2)
    go("/failed", f"/discard?id={hooks[2].id}", "Discard")
    expect(page.locator("#failed .id")).to_have_text([hooks[3].id])

    waiters = [tasks["limited"].delay(["semaphore db 2"], f"query {n}", hold="queries") for n in range(3)]
    wait_for(
        lambda: sorted(operations.explain(app, it.id).state for it in waiters) == ["blocked", "running", "running"]
    )
    page.goto(f"{url}limit?kind=semaphore&name=db")
    expect(page.locator(".tile").first).to_contain_text("Permits in use 2 of 2", use_inner_text=True)
    go("/set-limit")
    expect(page.get_by_label("How many")).to_be_focused()
    page.keyboard.type("three"), go("Set the limit")
    expect(page.get_by_role("alert")).to_contain_text("must be a whole number")
    expect(page.get_by_label("How many")).to_be_focused()
    page.keyboard.press("ControlOrMeta+A"), page.keyboard.type(" 3 "), go("Set the limit")
    expect(page.locator("#live")).to_contain_text(re.compile("set this limit to 3.*The code's value is 2", re.DOTALL))
    expect(page.locator("#holders .id")).to_have_count(3)
    tab_to(page, "holder="), page.keyboard.press("Enter")
    expect(page.locator(".dialog .id")).to_have_count(1)
    released = page.locator(".dialog .id").inner_text()
    go("Release this holder")
    expect(outcome(page)).to_contain_text("Released that holder's place.")
    kept = {it.task_id for it in operations.holders(app, "db", kind="semaphore")}
    assert kept == {it.id for it in waiters} - {released}
    page.goto(f"{url}limit?kind=semaphore&name=db")
    go("/reset-limit", "Reset the limit")
    expect(outcome(page)).to_contain_text("The limit has the code's value again.")
    assert not operations.overrides(app) and not Semaphore("db", 2).acquire(blocking=False)
