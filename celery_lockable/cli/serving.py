"""The command that serves the dashboard: ``web``."""

from __future__ import annotations

import logging
import os
import socket
from importlib.util import find_spec

import click
from celery.bin.base import CLIContext

from celery_lockable import runtime
from celery_lockable.errors import LockableError

PASSWORD_VARIABLE = "LOCKABLE_WEB_PASSWORD"
_EXTRA = ("flask", "flask_httpauth", "flask_wtf", "waitress")


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=5566, type=click.IntRange(0, 65535), show_default=True, help="0 takes any free port.")
@click.option("--allow-changes", is_flag=True, help="Offer to cancel, purge, pause, replay, set limits and more.")
@click.option("--allow-host", "names", metavar="NAME", multiple=True, help="A name that browsers use to reach it.")
@click.option("--public-url", metavar="URL", help="Behind a proxy: the address that browsers use.")
@click.pass_obj
def web(
    cli: CLIContext, host: str, port: int, allow_changes: bool, names: tuple[str, ...], public_url: str | None
) -> None:
    """Serve the dashboard.

    If LOCKABLE_WEB_PASSWORD is set, every page asks for that password. It must be set with --public-url, and if
    --host or --allow-host names anything but loopback.
    """
    if not all(map(find_spec, _EXTRA)):
        raise click.ClickException('The dashboard needs the extra "web". In a clone, run: pip install ".[web]"')
    import waitress

    from celery_lockable.web import access, create_app

    host, password = host.strip().strip("[]").lower(), os.environ.get(PASSWORD_VARIABLE, "").strip() or None
    public = [name for name in (host, *map(str.strip, names)) if not access.is_loopback(name)]
    if public and not password:
        raise click.ClickException(
            f"Other machines could reach {public[0]!r}, so the dashboard needs a password. Set {PASSWORD_VARIABLE}."
        )
    if public_url is not None and not password:
        raise click.ClickException(f"Behind a proxy, the dashboard needs a password. Set {PASSWORD_VARIABLE}.")
    is_ipv6 = ":" in host  # browsers must then use a name, as Flask can trust no IPv6 address
    names = names if is_ipv6 else (*names, host)
    runtime.forget(cli.app)  # importing the app may have read its settings before they were all set
    try:
        runtime.store_for(cli.app)  # a wrong setting should stop the command, and not show on every page
        is_allowed = None if password else access.is_from_this_machine
        pages = create_app(
            cli.app, allow_changes, hosts=names, password=password, is_allowed=is_allowed, public_url=public_url
        )
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except LockableError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}, port {port}: {error.strerror}") from None
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    pages.config["TO_ALLOW_CHANGES"] = "start it with --allow-changes"
    # Waitress would drop X-Forwarded-For. The dashboard reads it only for the log, and only with a public URL.
    server = waitress.create_server(pages, sockets=[listener], threads=16, clear_untrusted_proxy_headers=False)
    url = f"http://{'localhost' if is_ipv6 else host}:{listener.getsockname()[1]}/"
    if public_url is not None:
        url = f"{pages.config['PUBLIC_URL']} through a proxy to {url}"
    click.echo(f"The dashboard is at {url} ({'changes allowed' if allow_changes else 'read-only'}). Ctrl-C stops it.")
    server.run()
