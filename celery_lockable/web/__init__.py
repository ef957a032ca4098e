"""The dashboard, as a WSGI application. It needs the extra ``web``."""

from celery_lockable.web.application import create_app

__all__ = ["create_app"]
