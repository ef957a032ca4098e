"""In a real browser, every figure is true and fresh, or the page says how old it is."""

import re
import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from benchmarks.filling import add_copies
from celery_lockable import RateLimit, operations
from celery_lockable.web import create_app
from tests.integration.test_web_mounts import DJANGO_SITE, write_the_manual_s_sites
from tests.support.browser import open_page, serve, wait_until_listening
from tests.support.dashboard_tasks import APP, add_dashboard_tasks
from tests.support.processes import free_port
from tests.support.waiting import wait_for


@pytest.fixture
def page():
    with open_page() as page:
        yield page


def seconds_in(text):
    """Read a duration such as "4.2s" or "1m05s"."""
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?([\d.]+)s", text.strip()).groups()
    return 60 * int(minutes or 0) + float(seconds)


def fact(page, name):
    return page.locator(f".facts dt:text-is('{name}') + dd")


def test_a_page_says_why_it_is_not_updated_and_recovers_whole_from_an_outage(celery_setup, page):
    server, url = serve(celery_setup)
    front = celery_setup.tasks["laned"].delay("a")
    page.goto(url)
    stale, line = page.locator("#stale"), page.locator(".chart[data-name='Waiting in lanes'] .line")
    page.locator("#lanes .id").select_text()
    expect(stale).to_contain_text(re.compile(r"paused while text is selected.* is \d+ s old"))

    celery_setup.redis.kill()
    expect(stale).to_contain_text("This page cannot be read now")
    assert page.evaluate("getSelection().toString()") == front.id
    page.locator(".brand").click()
    expect(page.locator("#live")).to_contain_text("Redis is down")
    expect(page).to_have_title(re.compile("^Unavailable"))
    opened_in_outage = page.context.new_page()
    opened_in_outage.goto(f"{url}locks")
    expect(opened_in_outage.locator("#live")).to_contain_text("Redis is down")

    celery_setup.redis.start()
    expect(page.locator("#lanes")).to_contain_text("No lane is in use")
    assert page.title().startswith("Overview") and "unavailable" not in page.locator("#live").inner_text()
    assert line.get_attribute("d").count("M") >= 2  # the chart has a gap
    search = opened_in_outage.get_by_label("Part of a key")
    search.fill("half typ")
    celery_setup.tasks["job"].apply_async(lock=60, lock_key="report")
    expect(opened_in_outage.locator("#locks")).to_contain_text("report")
    expect(search).to_have_value("half typ")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    page.set_viewport_size({"width": 360, "height": 400})
    page.get_by_label("Keep this page up to date").uncheck()
    expect(stale).to_contain_text("Updates are switched off")
    page.get_by_label("Keep this page up to date").check()
    server.kill()
    expect(stale).to_contain_text("The dashboard does not answer")
    assert page.evaluate("scrollY") > 400
    expect(stale).to_be_in_viewport(ratio=1)


def test_signing_out_of_django_is_not_taken_for_an_outage(celery_setup, page):
    write_the_manual_s_sites(celery_setup, django_site=DJANGO_SITE)
    port = free_port()
    server = celery_setup.spawn("site", "-m", "waitress", f"--listen=127.0.0.1:{port}", "django_site:wsgi")
    wait_until_listening(server, port)
    url, session = f"http://127.0.0.1:{port}/lockable/locks", re.search(r"ann's session: (\S+)", server.logs())[1]
    page.context.add_cookies([{"name": "sessionid", "value": session, "url": url}])
    assert "private" in page.goto(url).headers["cache-control"]  # or Django 4.2's site cache would keep it
    page.context.clear_cookies()
    expect(page.locator("#stale")).to_contain_text("You are signed out. Reload this page to sign in.")


def test_the_pages_find_any_call_and_give_its_attempt_its_age_and_its_true_place(celery_setup, page):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    add_dashboard_tasks(app, celery_setup.directory)
    celery_setup.configure(lockable_lease=30, lockable_serial_queues=["ledger"])
    celery_setup.start_worker("-Q", "celery", pool="threads", concurrency=5, app=APP, wait=False)
    _, url = serve(celery_setup, app=APP)
    locked, laned = tasks["stumbling_locked"].delay("locked"), tasks["stumbling_laned"].delay("laned")
    deploy, ended = tasks["deploy"].delay("deploy"), tasks["plain"].delay("ended")
    holder = tasks["limited"].delay(["semaphore db 2"], "holder", hold="holder")
    in_backlog = [tasks["plain"].apply_async(queue="ledger") for _ in range(3)][2]
    history.started("locked 0"), history.started("laned 0"), history.started("deploy"), history.started("holder")
    began = time.monotonic()
    RateLimit("api", "1/h").acquire()
    at_rate = []
    for number in range(24):  # each is in a group of its own
        at_rate.append(tasks["limited"].delay(["rate api 1/h", f"lock customer{number}"]).id)
        wait_for(lambda: operations.explain(app, at_rate[-1]).state == "blocked")
    wait_for(ended.ready)

    def search(text):
        page.get_by_role("searchbox").first.fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        return page.locator("#live")

    page.goto(f"{url}limit?kind=rate&name=api")
    expect(page.locator("#waiting tbody .place")).to_have_text([str(place) for place in range(1, 25)])
    expect(page.locator("#waiting .id")).to_have_text(at_rate)
    expect(search(at_rate[-1])).to_contain_text("It is 24th in line")
    expect(fact(page, "Starts in")).to_contain_text("23h")

    expect(search(f"plain[{ended.id}]")).to_contain_text("the result backend has it as SUCCESS")
    expect(search(in_backlog.id)).to_contain_text("in the backlog of the serial queue 'ledger'")
    expect(fact(page, "Place in line")).to_have_text("3")
    for call in (holder, deploy):
        expect(search(f" any[{call.id}] ")).to_contain_text("It is running on")
        assert not page.get_by_role("link", name="Cancel").count()
    page.goto(f"{url}locks?q=deploy")
    expect(page.locator("#locks .call")).to_have_text(f"deploy {deploy.id}")

    first_attempt = time.monotonic() - began
    for name in ("locked 0", "laned 0", "locked 1", "laned 1"):
        history.release(name)
    history.started("locked 2"), history.started("laned 2")
    for call in (locked, laned):
        page.goto(f"{url}cancel?id={call.id}")  # it leads to the call's page, as the call has started
        expect(fact(page, "Attempt")).to_have_text("3")
        has_run = seconds_in(fact(page, "Has run for").inner_text())  # first, as a refresh makes both larger
        called = seconds_in(fact(page, "Called").inner_text().removesuffix("ago"))
        assert has_run < called - first_attempt + 0.1
        assert not page.get_by_role("link", name="Cancel").count()
    page.goto(f"{url}locks?q=locked")
    expect(page.locator("#locks")).to_contain_text("attempt 3")
    assert seconds_in(page.locator("[data-label='Held for']").inner_text()) >= first_attempt
    page.goto(f"{url}lane?key=laned")
    expect(page.locator("#live")).to_contain_text("This is attempt 3")
    assert seconds_in(page.locator("[data-label='In its slot for']").inner_text()) >= first_attempt


def test_after_cancels_deep_in_a_long_lane_each_call_is_on_one_page(celery_setup):
    app, laned = celery_setup.app, celery_setup.tasks["laned"]
    site = SimpleNamespace(app=app, redis=celery_setup.redis.redis)
    _, first = laned.delay("long"), laned.delay("long")
    add_copies(site, first, 10_099)
    middle = [laned.delay("long").id for _ in range(100)]
    add_copies(site, first, 10_000)
    assert all(operations.cancel(app, task_id) for task_id in middle[20:80])
    client, listed = create_app(app).test_client(), []
    for number in (*range(201, 206), 402, 403):
        waiting = client.get(f"/lane?key=long&page={number}").text.partition('id="waiting"')[2]
        listed += re.findall(r'class="place">([\d,]+)\s.*?class="id">(.*?)<', waiting, re.DOTALL)
    places, ids = [int(place.replace(",", "")) for place, _ in listed], [task_id for _, task_id in listed]
    assert places == [*range(10_001, 10_251), *range(20_051, 20_141)] and len(set(ids)) == len(ids)
    assert ids[100:140] == middle[:20] + middle[80:]
