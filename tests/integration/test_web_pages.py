"""The dashboard's pages and changes, on a real Redis with no worker."""

import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlencode

import pytest

from celery_lockable import Lock, RateLimit, ReadWriteLock, Semaphore, operations
from celery_lockable.operations import broker, change_log
from celery_lockable.web import changes, create_app, pages, readings
from tests.support import batch_tasks
from tests.support.limited_tasks import add_limited_tasks
from tests.support.pages import form_of, links, words
from tests.support.processes import RedisServer, free_port
from tests.support.waiting import wait_for

ODD_KEYS = ['<img src=x onerror="alert(1)">', "../a/b?c=d&e#f%20+", 'it\'s "{{ 7 * 7 }}"\\', " two\nlines\x00", "größe"]


@pytest.fixture(autouse=True)
def no_wait_for_workers(site, monkeypatch):
    """None will answer."""
    site.configure(worker_enable_remote_control=False, broker_transport_options={"polling_interval": 0.01})
    monkeypatch.setattr("celery_lockable.web.pages._WORKERS_TIMEOUT", 0.01)


@pytest.fixture
def client(site, monkeypatch):
    monkeypatch.setattr(pages, "LONG_CHANGE", 30)  # so that a busy machine sends no quick change to the background
    older = set(threading.enumerate())  # another test's threads may still seek its Redis
    yield create_app(site.app, allow_changes=True, is_allowed=lambda request: True).test_client()
    wait_for(lambda: not any(it.name.startswith("lockable-web") for it in set(threading.enumerate()) - older))


@pytest.fixture
def park(site):
    """The first call of a lane gets its slot, and the others wait."""
    return lambda key, count: [site.app.tasks["laned"].delay(key, "SECRET-ARGUMENT") for _ in range(count)]


@pytest.fixture
def limited(site):
    """Call it as ``limited(["rate api 1/h"], 3)``."""
    add_limited_tasks(site.app, site.directory)
    return lambda limits, count: [site.app.tasks["limited"].delay(limits, "SECRET-ARGUMENT") for _ in range(count)]


def url(path, **query):
    return f"{path}?{urlencode(query)}"


def confirm(client, address, question=None):
    """Return the words of the page that follows."""
    return words(client.post(address, data=form_of(question or client.get(address)), follow_redirects=True))


def test_each_page_says_what_it_is_for_when_there_is_nothing_to_show(client):
    overview = words(client.get("/"))
    assert "No faults found" in overview and "No lane is in use" in overview and "has no serial queues" in overview
    assert "no rate is backing off" in overview
    assert "Nothing holds or waits for this lock" in words(client.get("/limit?kind=lock&name=idle"))
    assert "No lock is held" in words(client.get("/locks"))
    assert "No failed call is kept" in words(client.get("/failed"))
    assert "No call runs or waits in this lane" in words(client.get("/lane?key=idle"))
    assert "Redis knows no call with this id" in words(client.get("/find?q=nothing", follow_redirects=True))


def test_the_first_response_has_the_trouble_first_and_then_the_longest_and_oldest_lanes(site, client, park):
    site.configure(lockable_serial_queues=["ledger"])
    site.app.tasks["plain"].apply_async(queue="ledger")
    park("oldest", 2), park("short", 1)
    for number in range(11):
        park(f"long {number}", 3 + (number == 5))
    operations.pause(site.app, lane="short")
    response = client.get("/")
    shown = words(response)
    expected = ["No worker consumes the serial queue", "is paused", "24 in 13 lanes", "ledger 1 no worker", "long 5 3"]
    places = [shown.index(each) for each in (*expected, "oldest 1 ready")]
    assert places == sorted(places)
    assert {"/queue?name=ledger", "/lane?key=short"} <= set(links(response))
    by_age = words(client.get("/?order=oldest"))
    assert by_age.index("oldest 1 ready") < by_age.index("long 5 3")


def test_a_lane_is_paged_in_order_and_a_page_beyond_its_end_is_the_last(client, park):
    ids = [call.id for call in park("a", 61)]
    first = client.get("/lane?key=a")
    assert [each for each in ids if each in first.text] == ids[:51] and "?key=a&page=2" in links(first)
    for page in ("2", " 2 ", "999"):
        shown = words(client.get(url("/lane", key="a", page=page)))
        assert [each for each in ids[1:] if each in shown] == ids[51:] and f"51 laned {ids[51]}" in shown


def test_a_serial_queue_s_backlog_is_listed_in_the_order_of_its_priorities(site, client):
    site.configure(lockable_serial_queues=["ledger"])
    send = partial(site.app.tasks["plain"].apply_async, ("SECRET-ARGUMENT",), queue="ledger")
    later = [send(priority=9).id for _ in range(4)]
    ids = [send().id for _ in range(48)] + later
    site.app.backend.client.lpush(broker.BrokerKeys(site.app).list_for("ledger", 9), "no message")
    first, second = (client.get(f"/queue?name=ledger&page={page}") for page in (1, 2))
    assert [word for word in (words(first) + words(second)).split() if word in ids] == ids
    assert "53 a message without a task id" in words(second) and "No worker consumes this queue" in words(first)
    assert "SECRET" not in first.text


def test_the_overview_lists_back_offs_and_then_the_busiest_limits(client, limited, monkeypatch):
    limited(["lock repo"], 3), limited(["semaphore queries 2", "write index"], 6)
    assert "backs off" not in words(client.get("/"))
    RateLimit("api", "1/s").back_off(600)
    monkeypatch.setattr(readings, "REFRESH", 0)
    monkeypatch.setattr("celery_lockable.web.pages.check_with", lambda *_: [])  # as if check had yet to see it
    response = wait_for(lambda: "backing off for" in words(page := client.get("/")) and page)
    expected = ["backs off for another", "api rate limit 0 backing off", "queries semaphore 6", "repo lock 3"]
    places = [words(response).index(each) for each in expected]
    assert places == sorted(places) and links(response).count("/limit?kind=rate&name=api") == 2
    assert {"/limit?kind=semaphore&name=queries", "/limit?kind=read-write&name=index"} <= set(links(response))


def test_a_limit_s_page_has_its_holders_and_pages_through_its_calls(site, client, limited):
    longer, shorter = limited(["semaphore db 1"], 49), limited(["semaphore db 1", "lock other"], 6)
    ids = [call.id for call in longer + shorter]
    with Semaphore("db", 1):
        first, second = (client.get(f"/limit?kind=semaphore&name=db&page={page}") for page in (1, 2))
    assert "Waiting calls 55" in words(first) and "/release?kind=semaphore&key=db" in links(first)
    assert [word for word in (words(first) + words(second)).split() if word in ids] == ids
    assert ids[49] in first.text and ids[50] in second.text and "SECRET" not in first.text


def test_a_paused_limit_says_so_and_still_counts_its_calls(site, client, limited):
    operations.pause(site.app, "repo", kind="lock")
    limited(["lock repo"], 2)
    assert "Waiting calls 2" in (shown := words(client.get("/limit?kind=lock&name=repo"))) and "Someone paused" in shown


def test_the_box_finds_a_call_a_lane_a_queue_a_lock_or_a_limit_despite_stray_spaces(site, client, park, limited):
    site.configure(lockable_serial_queues=["ledger"])
    waiter = park("a", 3)[2]
    site.app.tasks["job"].apply_async(lock=60, lock_key="report")
    places = {waiter.id: "/call?id=", "a": "/lane?key=", "ledger": "/queue?name=", "report": "/locks?q="}
    places |= {"api": "/limit?kind=rate&name=", "index": "/limit?kind=read-write&name="}
    limited(["rate api 1/h"], 2)
    with ReadWriteLock("index").read:
        for typed, place in places.items():
            assert client.get(url("/find", q=f" {typed}\t")).location == place + typed
    assert "It is 2nd in line in the lane" in words(client.get(url("/call", id=waiter.id)))


def test_a_debounced_call_is_explained_and_its_key_leads_to_its_lane(site, client):
    call = site.app.tasks["job"].apply_async(("SECRET-ARGUMENT",), debounce_period=600, debounce_key="doc:7")
    page = client.get(url("/call", id=call.id))
    lane = client.get(next(link for link in links(page) if link.startswith("/find?")), follow_redirects=True)
    assert "newest call of a burst" in words(page) and "Lane doc:7" in words(lane) and call.id in lane.text
    assert "SECRET" not in page.text + lane.text


def test_locks_are_searched_and_paged(site, client):
    for number in range(52):
        site.app.tasks["job"].apply_async(lock=60, lock_key=f"report:{number}")
    with Lock("deploy"):
        assert "1 holder " in (found := words(client.get("/locks?q=+depl"))) and "report" not in found
    pages = [words(client.get(f"/locks?q=report:*&page={page}")) for page in (1, 2)]
    assert [page.count("task lock") for page in pages] == [50, 2]
    assert "No held lock matches Report" in words(client.get("/locks?q=Report"))


def test_keys_stay_text_and_no_page_shows_an_argument(site, client, park):
    for key in ODD_KEYS:
        park(key, 2), operations.pause(site.app, lane=key), RateLimit(key, 1).back_off(600)
        site.app.tasks["job"].apply_async(("SECRET-ARGUMENT",), lock=60, lock_key=key, task_id=f"<img>{key.strip()}")
    seen, unseen = {}, ["/"]
    while unseen:
        response = seen[address] = client.get(address := unseen.pop(), follow_redirects=True)
        assert response.status_code == 200, address
        assert "<img src=x" not in response.text and "<img>" not in response.text and "SECRET" not in response.text
        assert all(link.startswith(("/", "#", "?")) and not link.startswith("//") for link in links(response))
        unseen += {link for link in links(response) if link[0] == "/" and "/static/" not in link} - {*seen, *unseen}
    lanes = [words(page) for address, page in seen.items() if address.startswith("/lane")]
    assert len(lanes) == len(ODD_KEYS) and all("Someone paused this lane" in page for page in lanes)
    for address in seen:
        if address.startswith(("/resume", "/release", "/end-back-off")):
            confirm(client, address)
    assert not any(operations.lane(site.app, key).paused or operations.holders(site.app, key) for key in ODD_KEYS)
    assert not operations.limits(site.app)


@pytest.mark.parametrize(
    ("address", "status", "advice"),
    [
        ("/lane", 400, "The lane's key must be a non-empty string"),
        ("/lane?key=a&page=two", 400, "The page must be a whole number"),
        ("/find?q=" + "x" * 2000, 400, "the most is 1,024"),
        ("/queue?name=nope", 404, "No serial queue is named 'nope'"),
        ("/limit?name=a", 400, "Kind must be 'lock'"),
        ("/set-limit?kind=lock&name=a", 400, "Kind must be 'rate'"),
        ("/discard", 400, "Discard needs a task id, a task or a lane"),
        ("/release?key=a&kind=door", 400, "Kind must be 'task'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_url_gets_a_clear_page(client, address, status, advice):
    response = client.get(address)
    assert response.status_code == status and advice in words(response)


def test_each_change_asks_first_and_is_logged(site, client, park, caplog):
    site.configure(lockable_serial_queues=["ledger"])
    app, calls = site.app, park("a", 5)
    app.tasks["job"].apply_async(lock=60, lock_key="report")
    RateLimit("api", "1/s").back_off(600)
    steps = [
        ("/end-back-off?rate=api", "will start again at once", lambda: not operations.limits(app)),
        (f"/cancel?id={calls[1].id}", "It will never run", lambda: calls[1].state == "REVOKED"),
        ("/pause?lane=a", "New calls will wait", lambda: operations.lane(app, "a").paused),
        ("/resume?lane=a", "will start again", lambda: not operations.lane(app, "a").paused),
        ("/pause?queue=ledger", "New calls will wait", lambda: operations.serial_queues(app)[0].paused),
        ("/resume?queue=ledger", "will start again", lambda: not operations.serial_queues(app)[0].paused),
        ("/purge?lane=a", "This revokes 3 waiting calls", lambda: calls[4].state == "REVOKED"),
        ("/release?kind=task&key=report", "is taken from each holder", lambda: not operations.holders(app, "report")),
    ]
    for address, effect, is_done in steps:
        question, verb = client.get(address), re.search(r"\w+", address)[0]
        assert effect in words(question) and not is_done()
        caplog.clear()
        shown = confirm(client, address, question)
        (line,) = [record.message for record in caplog.records if record.name == changes.logger.name]
        assert wait_for(is_done) and line.startswith(f"127.0.0.1 asked the dashboard to {verb} ")
        assert line.split(". ", 1)[1] in shown


def test_a_lane_whose_only_call_is_a_batch_that_is_not_yet_due_can_be_purged(site, client):
    batch_tasks.add_tasks(site.app)
    call = site.app.tasks["full_batch_in_order"].delay("a", [1])
    page = client.get("/lane?key=a")
    assert "/purge?lane=a" in links(page) and "A batch is gathering items" in words(page)
    assert "/purge?lane=b" not in links(client.get("/lane?key=b"))
    assert "No call runs or waits in this lane" in confirm(client, "/purge?lane=a") and call.state == "REVOKED"


def test_the_page_after_a_change_shows_it_and_another_tab_does_not_take_its_message(client, park):
    park("a", 2)
    assert "Someone paused" not in words(client.get("/lane?key=a"))
    sent = client.post("/pause?lane=a", data=form_of(client.get("/pause?lane=a")))
    assert "Paused the lane." not in words(client.get("/locks"))
    assert "Paused the lane." in (shown := words(client.get(sent.location))) and "Someone paused" in shown


def test_a_lock_that_changed_hands_after_the_question_is_not_released(site, client):
    hold, address = partial(site.app.tasks["job"].apply_async, lock=60, lock_key="k"), "/release?kind=task&key=k"
    hold()
    question = client.get(address)
    operations.release(site.app, "k")
    successor = hold()
    assert "has changed hands" in confirm(client, address, question)
    assert [holder.task_id for holder in operations.holders(site.app, "k")] == [successor.id]


def test_releasing_a_live_holder_s_lock_warns_of_an_overlap(client):
    with Lock("deploy"):
        assert "may overlap" in words(client.get("/release?kind=lock&key=deploy"))


def test_a_cancel_that_cannot_be_recorded_says_that_the_call_will_not_run(site, client, park, monkeypatch, caplog):
    calls = [park("a", 2)[1], site.app.tasks["job"].apply_async(lock=60, lock_key="report")]
    monkeypatch.setattr(type(site.app.backend), "mark_as_failure", lambda *args, **kwargs: 1 / 0)
    for call in calls:
        said = f"Task '{call.id}' is cancelled and will never run, but its result is not yet recorded"
        assert said in confirm(client, f"/cancel?id={call.id}") and said in caplog.text
    assert not operations.holders(site.app, "report") and "purge" not in words(client.get("/lane?key=a")).lower()


def test_a_full_redis_takes_changes_and_their_records_expire_and_are_capped(redis_server, client, park, monkeypatch):
    monkeypatch.setattr(change_log, "_MOST_KEPT", 2)
    for _ in range(3):
        confirm(client, "/pause?lane=b")
    redis = redis_server.redis
    park("a", 3)
    redis.config_set("maxmemory", 1)
    assert "Paused the lane." in confirm(client, "/pause?lane=a") and "maxmemory'" in words(client.get("/"))
    redis.config_set("maxmemory", 0)
    wait_for(lambda: "maxmemory'" not in words(client.get("/")))
    keys = redis.keys("*{changes}*")
    assert len(keys) == 4 and all(redis.ttl(key) > 0 for key in keys)
    assert redis.hlen("lockable:v1:{changes}:records") == redis.zcard("lockable:v1:{changes}:order") == 2


def test_a_form_that_is_sent_again_with_another_value_is_another_change(site, client, park):
    park("a", 3)
    form = form_of(client.get(address := "/set-limit?kind=lane&name=a"))
    for value in (2, 3):
        shown = words(client.post(address, data=form | {"value": value}, follow_redirects=True))
        assert f"Someone set this limit to {value}." in shown and f"Slots in use {value} of {value}" in shown
    assert "The lane 'a' was set to 3" in words(client.get("/"))


def test_a_wrong_value_changes_nothing_and_an_idle_limit_that_is_set_can_be_found(site, client):
    form = form_of(client.get(address := "/set-limit?kind=rate&name=api"))
    for fields in ({"value": "fast"}, {"value": "-1"}, {"value": ""}, {"value": "2/s", "burst": "0"}):
        response = client.post(address, data=form | fields)
        assert response.status_code == 400 and "Nothing was changed" in words(response)
    assert not operations.overrides(site.app)
    client.post(address, data=form | {"value": " 0 "})
    assert "set this limit to 0, so nothing starts" in words(client.get("/find?q=api", follow_redirects=True))


def test_a_lane_that_was_paused_by_hand_is_not_resumed_by_an_old_form_to_skip_a_call(site, client, park):
    waiter = park("a", 2)[1]
    operations.pause(site.app, lane="a")
    for action in ("skip", "rerun"):
        shown = confirm(client, f"/{action}?lane=a&id={waiter.id}", client.get("/resume?lane=a"))
        assert "Nothing was changed" in shown and "Waiting 1" in shown and "Someone paused" in shown


def test_each_figure_that_is_old_gives_its_age(client, park, limited, site, monkeypatch):
    site.configure(lockable_serial_queues=["ledger"])
    call = park("a", 2)[1]
    limited(["lock repo"], 1)
    pages = ["/lane?key=a", "/limit?kind=lock&name=repo", "/queue?name=ledger", "/locks", "/failed"]
    pages += [f"/call?id={call.id}", "/"]
    for address in pages:
        client.get(address)
    monkeypatch.setattr(readings, "REFRESH", 6000)
    monkeypatch.setattr(readings, "monotonic", lambda: time.monotonic() + 1000)
    for address in pages:
        response = client.get(address)
        assert re.search(r"as of 1\d\d\d s ago", response.text), address
    parts = re.findall(r'<section.*?</h2>|<div class="tile">.*?</dd>', response.text, re.DOTALL)
    assert len(parts) == 9 and all("as of" in part for part in parts)


def test_another_process_knows_at_once_of_a_purge_that_is_under_way(site, client, park, monkeypatch):
    monkeypatch.setattr(readings, "REFRESH", 600)
    monkeypatch.setattr("celery_lockable.web.pages.LONG_CHANGE", 0.01)
    other, has_begun, may_go_on = create_app(site.app).test_client(), threading.Event(), threading.Event()

    @site.app.task(shared=False)
    def slow_errback(request, error, traceback):
        has_begun.set(), may_go_on.wait(30)

    park("a", 1), site.app.tasks["laned"].apply_async(("a",), link_error=slow_errback.s())
    other.get("/locks")
    confirm(client, "/purge?lane=a")
    assert has_begun.wait(30)
    assert "Under way: purge" in (shown := words(other.get("/lane?key=a"))) and "yet to record" not in shown
    may_go_on.set()
    wait_for(lambda: "Under way" not in words(other.get("/lane?key=a")))


def test_ten_open_pages_cost_redis_about_as_much_as_one(site, redis_server, client, park, monkeypatch):
    monkeypatch.setattr(readings, "REFRESH", 600)  # so that the count does not depend on this machine's speed
    park("a", 3)

    def scripts_run_for(pages):
        web = create_app(site.app)
        redis_server.redis.config_resetstat()
        addresses = ["/", "/locks", "/lane?key=a", "/limit?kind=lock&name=a"]
        with ThreadPoolExecutor(pages) as threads:
            responses = threads.map(lambda address: web.test_client().get(address), addresses * pages)
            assert {response.status_code for response in responses} == {200}
        return redis_server.redis.info("commandstats")["cmdstat_evalsha"]["calls"]

    scripts_run_for(1)  # this loads the scripts, at a cost that depends on which threads ask at once
    assert scripts_run_for(10) < 1.5 * scripts_run_for(1)


def test_an_outage_of_redis_is_named_without_its_password_and_a_failed_change_is_logged(site, client, caplog):
    question, limit = client.get("/pause?lane=a"), "/limit?kind=rate&name=a"
    site.configure(lockable_redis=f"redis://:hunter2@127.0.0.1:{free_port()}/0")
    for address in ("/", "/lane?key=a", "/locks", "/call?id=1", "/find?q=1", "/queue?name=q", "/purge?lane=a", limit):
        response = client.get(address)
        assert response.status_code == 503 and "Redis is down" in words(response) and "hunter2" not in response.text
    assert "That failed" in confirm(client, "/pause?lane=a", question)
    assert "to pause the lane 'a'. That failed" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_without_the_broker_the_pages_say_so_and_still_show_what_redis_knows(site, client, park, scheme, caplog):
    caplog.set_level(logging.INFO)
    park("a", 3)
    down = f"{scheme}://user:hunter2@127.0.0.1:{free_port()}/0"
    site.configure(lockable_redis=site.config["broker_url"], broker_url=down, lockable_serial_queues=["ledger"])
    for address, known in {"/": "a 2 ready", "/lane?key=a": "Waiting 2", "/queue?name=ledger": "unknown"}.items():
        response = client.get(address)
        assert "The broker is down" in words(response) and known in words(response)
        assert "hunter2" not in response.text + caplog.text


def test_a_silent_broker_is_not_waited_for(site, tmp_path, monkeypatch):
    monkeypatch.setattr(broker, "TIMEOUT", 0.1)
    silent = RedisServer(tmp_path)
    try:
        silent.freeze()
        site.configure(lockable_redis=site.config["broker_url"], broker_url=silent.url)
        assert "The broker is unavailable: Timeout" in words(create_app(site.app).test_client().get("/locks"))
    finally:
        silent.teardown()
