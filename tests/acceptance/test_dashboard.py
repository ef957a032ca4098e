"""The dashboard in a real browser, served by its command, beside real workers."""

import re
import signal
import sys

import psutil
import pytest
from playwright.sync_api import expect

from celery_lockable import Lock, RateLimit, operations
from celery_lockable.web import create_app
from tests.support import limited_tasks
from tests.support.browser import open_page, serve, tab_to
from tests.support.pages import words
from tests.support.processes import Process
from tests.support.site import ROOT
from tests.support.waiting import wait_for

KEY = "<b>account</b> 7/" + "x" * 120


@pytest.fixture
def page():
    with open_page() as page:
        yield page


def test_someone_on_call_finds_what_is_stuck_and_cancels_a_call_with_the_keyboard_alone(celery_setup, page):
    history, laned = celery_setup.history, celery_setup.tasks["laned"]
    celery_setup.configure(lockable_lease=30)
    celery_setup.start_worker(pool="threads", wait=False)
    server, url = serve(celery_setup)
    calls = [laned.delay(KEY, label, hold=label) for label in ("first", "second", "unwanted", "last")]
    history.started("first")

    page.goto(url)
    assert calls[0].id in page.locator("#lanes").inner_text()  # at once, and not after a refresh
    tab_to(page, "/lane?"), page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(KEY)
    expect(page.locator("#slots")).to_contain_text("running")

    tab_to(page, f"/cancel?id={calls[2].id}")
    history.release("first")
    expect(page.locator("#slots")).to_contain_text(calls[1].id)
    expect(page.locator(".chart").first).to_have_attribute("aria-label", "Between 2 and 3 since this page was opened")
    page.keyboard.press("Enter")  # the row has moved up, and the focus has gone with it
    expect(page.locator(".dialog")).to_contain_text(calls[2].id)
    tab_to(page, "Cancel the call"), page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Cancelled the call. It will never run.")
    server.wait_for_log(f"asked the dashboard to cancel task '{calls[2].id}'")

    page.get_by_role("searchbox").fill(f" {calls[3].id} "), page.keyboard.press("Enter")
    expect(page.locator("#call")).to_contain_text("It is 1st in line")
    page.set_viewport_size({"width": 360, "height": 700})
    for address in (page.url, url, f"{url}find?q={KEY}"):
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
    history.release("second"), history.release("last")
    history.ended("last")
    assert history.labels() == ["first", "second", "last"]


def test_someone_on_call_ends_a_back_off_and_releases_the_lock_that_calls_wait_for(celery_setup, page):
    app, history = celery_setup.app, celery_setup.history
    celery_setup.configure(lockable_lease=60)  # so that only the release itself can wake the calls in time
    limited_tasks.add_limited_tasks(app, celery_setup.directory)
    celery_setup.start_worker(pool="threads", app=limited_tasks.APP, wait=False)
    _, url = serve(celery_setup)
    RateLimit("api", "100/s").back_off(600)
    fetch = app.tasks["limited"].delay(["rate api 100/s"], "fetch")
    Lock("repo", renew=False).acquire()
    pushes = []
    for number in range(3):
        pushes.append(app.tasks["limited_in_order"].delay(["lock repo"], f"push {number}").id)
        wait_for(lambda: operations.explain(app, pushes[-1]).state == "blocked")
    assert [it.task_id for it in operations.waiting(app, "repo", kind="lock", offset=1, limit=1)] == [pushes[1]]

    page.goto(url)
    page.locator("#trouble").get_by_role("link", name="api").click()
    expect(page.locator("#waiting")).to_contain_text(fetch.id)
    page.get_by_role("link", name="End the back-off").click(), page.get_by_role("button", name="End the").click()
    history.ended("fetch")

    page.goto(f"{url}call?id={pushes[0]}")
    page.locator(".reason").get_by_role("link", name="repo").click()
    expect(page.locator("#waiting .id")).to_have_text(pushes)
    page.get_by_role("link", name="Release").click()
    assert history.labels() == ["fetch"]
    page.get_by_role("button", name="Release the lock").click()
    wait_for(lambda: len(history.labels()) == 4, 15)
    assert history.labels()[1:] == ["push 0", "push 1", "push 2"]


def test_the_demo_shows_the_dashboard_with_live_traffic_and_leaves_nothing_behind(tmp_path, page):
    command = [sys.executable, "-m", "examples.demo", "--web", "--port", "0"]
    demo = Process("demo", command, tmp_path, {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""})
    try:
        demo.wait_for_log("Ctrl-C ends the demo")
        started = psutil.Process(demo.pid).children()
        page.goto(re.search(r"Open (\S+)", demo.logs())[1])
        expect(page.locator("#trouble")).to_contain_text("No worker consumes the serial queue 'payouts'")
        expect(page.locator("#lanes")).to_contain_text("shop.charge")
        expect(page.locator("#queues")).to_contain_text("shop.post")
        expect(page.locator("#limits")).to_contain_text("warehouse")
        expect(page.locator("#lanes")).to_contain_text("books:globex")
        expect(page.locator("#bursts")).to_contain_text("draft:")
        expect(page.locator("#demand")).to_contain_text("celery")
        page.get_by_role("link", name="Failed", exact=True).click()
        expect(page.locator("#groups")).to_contain_text("ConnectionRefusedError")
        demo.kill(signal.SIGINT)
        assert demo.wait() == 130 and not any(process.is_running() for process in started)
    finally:
        demo.teardown()


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_on_rabbitmq_a_serial_queue_s_backlog_is_counted_and_left_alone(celery_setup, broker):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    celery_setup.queues.add("ledger")
    for _ in range(3):
        celery_setup.tasks["plain"].apply_async(queue="ledger")

    def queue_page():
        return words(create_app(celery_setup.app).test_client().get("/queue?name=ledger"))

    wait_for(lambda: "The broker has 3 calls" in queue_page())
    assert "The broker has 3 calls" in (again := queue_page()) and "The broker is down" not in again
