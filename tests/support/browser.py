"""A real Chromium, and the servers that put the dashboard before it."""

import contextlib
import os
import re
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import Process, find_program
from tests.support.site import APP
from tests.support.topologies import make_certificates, running
from tests.support.waiting import wait_for

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

FOCUSED = "(it => it?.getAttribute('href') ?? it?.innerText ?? '')(document.querySelector(':focus'))"

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    log_format short '$upstream_addr $request_method $status';
    access_log access.log short;
    upstream dashboards {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {files.cert};
        ssl_certificate_key {files.key};
        {location}
    }}
}}
"""


@contextlib.contextmanager
def open_page(**options):
    """Afterwards, no script may have failed, and nothing may have been asked of another host."""
    program = find_program(os.environ.get("CHROMIUM"), "google-chrome", "chromium-browser", "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        tabs, errors, urls = browser.new_context(**options), [], []
        tabs.on("weberror", lambda error: errors.append(error.error))
        tabs.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        tabs.on("request", lambda request: urls.append(request.url))
        expect.set_options(timeout=30_000)
        yield tabs.new_page()
        browser.close()
    assert not errors and urls and all(re.match(r"https?://127\.0\.0\.1:", url) for url in urls)


def serve(site, *options, app=APP, port=0):
    """Start ``celery lockable web``. Return its process and its own address."""
    command = ("-m", "celery", "-A", app, "lockable", "web", "--port", port, "--allow-changes", *options)
    server = site.spawn(f"web{len(site.processes)}", *command)
    server.wait_for_log("The dashboard is at")
    return server, re.search(r"http://\S+", server.logs())[0]


def tab_to(page, name):
    """Press Tab until the focus is on a link whose address has ``name``, or on a button with that text."""
    for _ in range(60):
        page.keyboard.press("Tab")
        if name in page.evaluate(FOCUSED):
            return
    pytest.fail(f"the Tab key never reached {name!r}")


def press(page, name):
    """Follow a link or send a form with the keyboard alone, and wait for the next page."""
    tab_to(page, name)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def wait_until_listening(process, port):
    def is_listening():
        assert process.ready(), process.logs()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(is_listening, 60, what=process.name)


@contextlib.contextmanager
def nginx(directory, port, location, upstream_ports):
    """An nginx with TLS. Its ``location`` may pass requests to ``dashboards``, which has the ports by turns."""
    program, directory = find_program("/usr/sbin/nginx", "nginx"), Path(directory) / "nginx"
    directory.mkdir()
    servers = " ".join(f"server 127.0.0.1:{each};" for each in upstream_ports)
    files = make_certificates(directory)
    (directory / "nginx.conf").write_text(NGINX.format(servers=servers, port=port, files=files, location=location))
    with running(Process("nginx", [program, "-p", directory, "-c", "nginx.conf"], directory)) as process:
        wait_until_listening(process, port)
        yield process
