"""The dashboard as a Django URLconf, for staff users."""

from __future__ import annotations

from urllib.parse import quote

from django.conf import settings
from django.contrib.admin.views.decorators import staff_member_required
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, re_path
from django.utils.crypto import salted_hmac
from django.views.decorators.csrf import csrf_exempt
from werkzeug.test import EnvironBuilder
from werkzeug.wrappers import Response

from celery_lockable.compat.types import App
from celery_lockable.web.application import create_app

__all__ = ["dashboard_urls"]

_HEADERS = ("Cookie", "Referer", "If-None-Match", "X-Forwarded-For")


def dashboard_urls(
    app: App, allow_changes: bool = False, *, login_url: str = "admin:login", public_url: str | None = None
) -> list[URLPattern]:
    """Return the dashboard's URLs. Use them as ``path("lockable/", include(dashboard_urls(app)))``.

    Django's ``ALLOWED_HOSTS`` applies. Behind a proxy, ``public_url`` is the dashboard's address in a browser.
    """
    secret_key = salted_hmac(__name__, "forms", settings.SECRET_KEY, algorithm="sha256").digest()
    # Django checks the host and the user before a request gets this far.
    web = create_app(
        app, allow_changes, hosts="*", is_allowed=lambda request: True, secret_key=secret_key, public_url=public_url
    )

    def view(request: HttpRequest, page: str, **outer_arguments: object) -> HttpResponse:
        answer = Response.from_app(web, _environ(request, page), buffered=True)
        return HttpResponse(answer.get_data(), status=answer.status_code, headers=dict(answer.headers))

    # The dashboard checks its own CSRF token, which Django's middleware would not know.
    staff_only = staff_member_required(view, login_url=login_url)
    return [re_path(r"^(?P<page>.*)$", csrf_exempt(staff_only), name="celery_lockable")]


def _environ(request: HttpRequest, page: str) -> dict[str, object]:
    """Make a WSGI environment from Django's request, which under ASGI has none."""
    builder = EnvironBuilder(
        path=quote(f"/{page}"),
        base_url=f"{request.scheme}://{request.get_host()}{quote(request.path.removesuffix(page))}",
        query_string=request.META.get("QUERY_STRING", ""),
        method=request.method,
        headers=[(name, request.headers[name]) for name in _HEADERS if name in request.headers],
        data=request.POST.dict() or None,
        environ_base={"REMOTE_USER": request.user.get_username(), "REMOTE_ADDR": request.META.get("REMOTE_ADDR")},
    )
    return builder.get_environ()
