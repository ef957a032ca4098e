"""The manual's ways to mount the dashboard under a path prefix, each in a real server."""

import contextlib
import re

import pytest
import requests

from celery_lockable import operations
from tests.support.pages import form_of, http_session, links, words
from tests.support.processes import free_port
from tests.support.site import APP, ROOT
from tests.support.waiting import wait_for

DJANGO_SITE = """
import django
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1", "shop.example.com"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "users.sqlite3"}},
    INSTALLED_APPS=[f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    ROOT_URLCONF="urls",
    SECRET_KEY="for this test",
)
django.setup()
call_command("migrate", verbosity=0)

from django.contrib.auth.models import User
from django.test import Client

for name in ("ann", "customer"):
    client = Client()
    client.force_login(User.objects.create(username=name, is_staff=name == "ann"))
    print(f"{name}'s session: {client.cookies['sessionid'].value}")
wsgi, asgi = get_wsgi_application(), get_asgi_application()
"""

FLASK_SITE = """
from flask import Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from ops import dashboard

site = Flask(__name__)
site.wsgi_app = DispatcherMiddleware(site.wsgi_app, {"/lockable": dashboard})
"""

FLASK_LOGINS = """
from staff_site import site

for name, role in (("ann", "staff"), ("customer", "customer")):
    cookie = site.session_interface.get_signing_serializer(site).dumps({"name": name, "role": role})
    print(f"{name}'s session: {cookie}")
"""

WSGI, ASGI = ("waitress", "--host=127.0.0.1"), ("uvicorn", "--host=127.0.0.1", "--lifespan=off")


def write_the_manual_s_sites(site, **more):
    snippets = re.findall(r"```python\n# (\S+)\.py\n(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.DOTALL)
    for name, code in [*snippets, ("tasks", f"from {APP} import app"), *more.items()]:
        (site.directory / f"{name}.py").write_text(code)


@pytest.mark.parametrize(
    ("program", "target"),
    [
        (WSGI, "flask_site:site"),
        (WSGI, "flask_logins:site"),
        (ASGI, "fastapi_site:site"),
        (WSGI, "django_site:wsgi"),
        (ASGI, "django_site:asgi"),
    ],
    ids=["flask", "flask-login", "fastapi", "django-wsgi", "django-asgi"],
)
def test_a_mounted_dashboard_keeps_to_its_prefix_and_lets_in_only_staff(site, monkeypatch, program, target):
    write_the_manual_s_sites(site, django_site=DJANGO_SITE, flask_site=FLASK_SITE, flask_logins=FLASK_LOGINS)
    monkeypatch.setenv("OPS_PASSWORD", "hunter2")
    monkeypatch.setenv("SECRET_KEY", "for this test")
    port, key = free_port(), "größe/1 + 1"
    server, root = site.spawn("site", "-m", *program, f"--port={port}", target), f"http://127.0.0.1:{port}"
    calls = [site.app.tasks["laned"].delay(key) for _ in range(2)]

    with http_session() as client:

        def get(path, **options):
            with contextlib.suppress(requests.ConnectionError):
                return client.get(root + path, allow_redirects=False, **options)
            assert server.ready(), server.logs()

        wait_for(lambda: get("/") is not None, what="the site")
        sessions = dict(re.findall(r"(\w+)'s session: (\S+)", server.logs()))
        if target.startswith("flask_logins"):
            for cookies in ({}, {"session": sessions["customer"]}):
                assert get("/lockable/", cookies=cookies).status_code == 403
            client.cookies["session"] = sessions["ann"]
        elif target.startswith("django"):
            for cookies in ({}, {"sessionid": sessions["customer"]}):
                assert get("/lockable/", cookies=cookies).headers["Location"] == "/admin/login/?next=/lockable/"
            client.cookies["sessionid"] = sessions["ann"]
        else:
            assert get("/lockable/").status_code == 401
            client.auth = ("ann", "hunter2")
        statuses = [get("/lockable/locks", headers={"Host": host}).status_code for host in ("shop.example.com", "a.b")]
        assert statuses == [200, 400]

        lane = get(get("/lockable/find", params={"q": key}).headers["Location"])
        assert calls[1].id in words(lane) and all(link.startswith(("/lockable/", "#")) for link in links(lane))
        assert get("/lockable/static/refresh.js").headers["Content-Type"].startswith("text/javascript")
        pause = next(link for link in links(lane) if "/pause" in link)
        question = get(pause)
        assert client.post(root + pause).status_code == 400
        outcome = client.post(root + pause, data=form_of(question)).url
        wait_for(lambda: "Paused the lane." in words(client.get(outcome)))
    assert operations.lane(site.app, key).paused
    server.wait_for_log(f"'ann' at 127.0.0.1 asked the dashboard to pause the lane {key!r}")
