"""Make ``result.revoke()`` free the call's lock or burst before it returns.

Celery only broadcasts a revoke. Until a worker had heard it, a new call would be given the revoked call's id.
"""

from __future__ import annotations

import logging
from contextlib import suppress

from celery_lockable import runtime
from celery_lockable.calls.cancel import cancel_for_revoke
from celery_lockable.calls.whereabouts import known_ids
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)


def cancel_first(app: App, task_ids: list[str], *, terminate: bool) -> None:
    """Cancel the calls in Redis. Never raise: the revoke must still reach the workers, which then cancel them."""
    try:
        with suppress(ConfigurationError):  # the app has no Redis, and so no guarded calls
            if runtime.settings_for(app).enabled:
                store = runtime.store_for(app)
                for task_id in known_ids(store, task_ids):
                    cancel_for_revoke(app, store, task_id, terminate=terminate)
    except Exception as error:
        logger.warning("A revoked call keeps its lock until a worker hears the revoke: %s", describe(error))
