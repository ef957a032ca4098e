"""Who may use the dashboard, and what its command refuses."""

import re
import socket
import sys
from functools import partial
from itertools import product

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner
from flask import abort, redirect

from celery_lockable import ConfigurationError, operations
from celery_lockable.cli import lockable
from celery_lockable.web import create_app
from tests.support.pages import form_of, http_session, links, words
from tests.support.site import APP, ROOT
from tests.support.waiting import wait_for

CHANGES = ["/cancel?id=1", "/purge?lane=a", "/pause?lane=a", "/resume?lane=a", "/release?kind=task&key=a"]
CHANGES += ["/end-back-off?rate=a", "/set-limit?kind=rate&name=a", "/reset-limit?kind=rate&name=a"]
CHANGES += ["/replay?id=1", "/discard?id=1", "/rerun?lane=a&id=1", "/skip?lane=a&id=1"]


def test_by_default_no_change_is_offered_or_made_even_with_a_valid_form(site):
    for _ in range(2):
        site.app.tasks["laned"].apply_async(("a",), lock=60, lock_key=f"a{_}")
    make = partial(create_app, site.app, is_allowed=lambda request: True, secret_key="one")
    other, client = (make(allowed).test_client() for allowed in (True, " False "))
    form = form_of(other.get("/pause?lane=a"))
    client.set_cookie("lockable_web", other.get_cookie("lockable_web").value)
    for address in CHANGES:
        assert (client.get(address).status_code, client.post(address, data=form).status_code) == (403, 403)
    for address in ("/lane?key=a", "/locks"):
        assert any(link.startswith(("/pause", "/release")) for link in links(other.get(address)))
        assert not any(
            link.startswith(tuple(it.split("?")[0] for it in CHANGES)) for link in links(client.get(address))
        )
    assert not operations.lane(site.app, "a").paused


def test_a_change_needs_the_form_that_this_browser_was_given(site):
    web = create_app(site.app, allow_changes=True, is_allowed=lambda request: True)
    client, stranger = web.test_client(), web.test_client()
    own, foreign = (form_of(each.get("/pause?lane=a")) for each in (client, stranger))
    for address in CHANGES:
        for form in ({}, foreign):
            response = client.post(address, data=form)
            assert response.status_code == 400 and "Nothing was changed" in words(response)
    assert not operations.lane(site.app, "a").paused
    client.post("/pause?lane=a", data=own)
    wait_for(lambda: operations.lane(site.app, "a").paused)


def test_only_loopback_and_the_named_hosts_are_answered(site):
    client = create_app(site.app, hosts=" Ops.Example.com , .corp.example:80", password="p").test_client()

    def status(host):
        return client.get("/static/icon.svg", headers={"Host": host}, buffered=True).status_code

    own = ["localhost:5566", "127.0.0.1", "ops.example.com:8443", "a.corp.example"]
    assert [status(host) for host in own] == [401] * len(own)
    foreign = ["example.com", "localhost.example.com", "[fd00::8]"]
    assert [status(host) for host in foreign] == [400] * len(foreign)
    assert "--allow-host" in client.get("/", headers={"Host": "example.com"}).text


@pytest.mark.parametrize(
    "wrong", [{"hosts": "https://ops.example.com"}, {"password": " "}, {"allow_changes": "maybe"}, {"is_allowed": True}]
)
def test_an_argument_that_would_not_do_what_it_seems_to_is_refused(site, wrong):
    with pytest.raises(ConfigurationError, match=next(iter(wrong)).removesuffix("s")):
        create_app(site.app, **{"password": "p"} | wrong)


@pytest.mark.parametrize("changes", [{}, {"allow_changes": True}])
@pytest.mark.parametrize("hosts", ["shop.example.com", ["localhost", ".example.com"], "*"])
def test_a_dashboard_with_a_public_name_needs_a_login(site, hosts, changes):
    with pytest.raises(ConfigurationError, match=r"password.*is_allowed"):
        create_app(site.app, hosts=hosts, **changes)


def test_changes_need_a_login_even_on_localhost(site):
    with pytest.raises(ConfigurationError, match=r"password.*is_allowed"):
        create_app(site.app, allow_changes=True)


def test_without_a_login_only_this_machine_may_read(site):
    client = create_app(site.app, hosts="LocalHost:8000").test_client()

    def status(address, **headers):
        return client.get("/locks", environ_base={"REMOTE_ADDR": address}, headers=headers).status_code

    assert [status(address) for address in ("127.0.0.1", "::1", "::ffff:127.0.0.1")] == [200] * 3
    assert [status(address) for address in ("192.0.2.7", "")] == [403] * 2


def test_the_site_s_own_login_covers_every_page_and_form(site):
    web = create_app(site.app, True, is_allowed=lambda request: request.cookies.get("user") == "ann")
    client = web.test_client()
    client.set_cookie("user", "ann")
    form = form_of(client.get("/pause?lane=a"))
    client.set_cookie("user", "customer")
    for address in ("/", "/locks", "/static/icon.svg", *CHANGES):
        response = client.get(address)
        assert response.status_code == 403 and site.app.main not in response.text
    assert {client.post(address, data=form).status_code for address in CHANGES} == {403}
    assert not operations.lane(site.app, "a").paused
    client.set_cookie("user", "ann")
    client.post("/pause?lane=a", data=form)
    wait_for(lambda: operations.lane(site.app, "a").paused)


def test_with_a_password_and_a_function_both_must_agree(site):
    client = create_app(site.app, password="p", is_allowed=lambda request: "ok" in request.args).test_client()
    tries = [("/locks?ok", ("ann", "p")), ("/locks?ok", None), ("/locks", ("ann", "p"))]
    assert [client.get(address, auth=auth).status_code for address, auth in tries] == [200, 401, 403]


def test_a_login_function_can_send_the_user_to_the_site_s_login_page(site):
    client = create_app(site.app, is_allowed=lambda request: abort(redirect("/login"))).test_client()
    assert client.get("/locks").location == "/login"


def test_no_error_page_shows_the_app_s_name_before_the_login(site):
    site.app.main = "payments"
    by_password = create_app(site.app, password="p").test_client()
    by_function = create_app(site.app, is_allowed=lambda request: abort(403)).test_client()
    for client, status in ((by_password, 401), (by_function, 403)):
        assert client.get("/unknown").status_code == status
        for method, address in product(("GET", "PUT", "OPTIONS"), ("/", "/unknown")):
            assert "payments" not in client.open(address, method=method).text
    assert by_password.options("/").status_code == 405
    assert "payments" in (known := by_password.get("/unknown", auth=("ann", "p"))).text and known.status_code == 404


def test_a_mounted_dashboard_does_not_advise_an_option_of_the_command(site):
    client = create_app(site.app).test_client()
    for address in ("/locks", "/pause?lane=a"):
        assert "allow_changes=True" in (shown := words(client.get(address))) and "--allow-changes" not in shown


@pytest.mark.parametrize("sent_as", ["", "/ops/lockable"], ids=["prefix taken off", "prefix left on"])
def test_behind_a_proxy_links_forms_and_the_log_follow_the_public_url(site, caplog, sent_as):
    web = create_app(site.app, True, password="p", public_url=" HTTPS://Ops.Example.com:443/ops/lockable/ ")
    client = web.test_client(use_cookies=False)
    proxy = {"auth": ("ann", "p"), "base_url": "http://upstream"}
    question = client.get(f"{sent_as}/pause?lane=a", **proxy)
    cookie = question.headers["Set-Cookie"]
    assert "Secure" in cookie and all(link.startswith(("/ops/lockable/", "#")) for link in links(question))

    def send(referrer):
        headers = {"Cookie": cookie.split(";")[0], "Referer": referrer, "X-Forwarded-For": "made up, 192.0.2.7"}
        return client.post(f"{sent_as}/pause?lane=a", data=form_of(question), headers=headers, **proxy)

    assert "--public-url" in words(send("https://other.example.com/"))
    assert send("https://ops.example.com/ops/").location.startswith("/ops/lockable/lane?key=a")
    wait_for(lambda: "'ann' at 192.0.2.7 (through 127.0.0.1) asked the dashboard to pause" in caplog.text)


@pytest.mark.parametrize(
    "url", ["", "ops.example.com", "ftp://a", "https://a:x", "https://u:hunter2@a", "http://a?b", 1]
)
def test_a_public_url_that_is_no_plain_address_is_refused(site, url):
    with pytest.raises(ConfigurationError, match="the public URL must be like") as refused:
        create_app(site.app, password="p", public_url=url)
    assert "hunter2" not in str(refused.value)


def test_a_dashboard_behind_a_proxy_needs_a_login(site, refusal, redis_server):
    with pytest.raises(ConfigurationError, match="public_url needs a login"):
        create_app(site.app, public_url="http://localhost:8000/")
    assert "Set LOCKABLE_WEB_PASSWORD" in refusal("--public-url", "http://localhost/", "--port", str(redis_server.port))


async def refuses_later(request):
    return False


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("is_allowed", [refuses_later, lambda request: redirect("/login"), lambda request: "False"])
def test_a_login_function_that_returns_neither_yes_nor_no_lets_nobody_in(site, is_allowed):
    response = create_app(site.app, is_allowed=is_allowed).test_client().get("/locks")
    assert response.status_code == 500 and "is_allowed must return True or False" in response.text


def test_the_command_asks_for_its_password_and_logs_who_made_a_change(site, monkeypatch):
    monkeypatch.setenv("LOCKABLE_WEB_PASSWORD", "größe hunter2\n")
    options = ("--host", " LocalHost", "--port", "0", "--allow-changes", "--allow-host", "ops.example.com")
    server = site.spawn("web", "-m", "celery", "-A", APP, "lockable", "web", *options)
    server.wait_for_log("changes allowed")
    with http_session() as client:
        root = re.search(r"http://\S+", server.logs())[0]
        locks, pause = f"{root}locks", f"{root}pause?lane=a"
        assert [client.get(locks, auth=auth).status_code for auth in (None, ("ann", "hunter2"))] == [401, 401]
        client.auth = ("ann", "größe hunter2".encode())
        assert client.get(locks, headers={"Host": "ops.example.com"}).status_code == 200
        question = client.get(pause)
        assert "frame-ancestors 'none'" in question.headers["Content-Security-Policy"]
        client.post(pause, data=form_of(question))
    server.wait_for_log("'ann' at 127.0.0.1 asked the dashboard to pause the lane 'a'. Paused the lane.")
    server.kill("SIGINT")
    assert server.wait() == 0 and "hunter2" not in server.logs()


@pytest.fixture
def refusal(site, monkeypatch):
    def refusal(*options):
        context = CLIContext(site.app, no_color=False, workdir=None)
        result = CliRunner().invoke(lockable, ["web", *options], obj=context, catch_exceptions=False)
        assert result.exit_code == 1
        return result.output

    monkeypatch.setenv("LOCKABLE_WEB_PASSWORD", " ")
    return refusal


def test_the_command_refuses_an_address_beyond_loopback_without_a_password(refusal, redis_server):
    for host in ("0.0.0.0", ""):  # the port is taken, so a broken guard could not listen either
        assert "Set LOCKABLE_WEB_PASSWORD" in refusal("--host", host, "--port", str(redis_server.port))


def test_the_command_refuses_a_public_name_without_a_password(refusal, redis_server):
    assert "Set LOCKABLE_WEB_PASSWORD" in refusal("--allow-host", "ops.example.com", "--port", str(redis_server.port))


def test_the_command_names_a_port_that_is_taken_and_a_wrong_setting(site, refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"Cannot listen on 127.0.0.1, port {port}" in refusal("--port", port)
        site.configure(lockable_lease="soon")
        assert "lockable_lease" in refusal("--port", port)


def test_without_the_extra_the_command_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "waitress", None)
    assert 'pip install ".[web]"' in refusal()


def test_the_tests_run_with_the_same_packages_as_the_extra_names():
    extra, group = re.findall(r"(?m)^web = (\[.*\])", (ROOT / "pyproject.toml").read_text())
    assert extra == group
