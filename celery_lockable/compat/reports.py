"""Keeping the password in ``lockable_redis`` out of Celery's reports."""

from __future__ import annotations

from collections.abc import Mapping

from celery.app import utils

NEEDS: list[tuple[str, str]] = [("celery.app.utils", "filter_hidden_settings")]


def hide_in_reports() -> None:
    """Make ``conf.humanize()``, ``celery report`` and ``inspect conf`` hide ``lockable_redis``.

    Celery hides the passwords of its own URL settings only. Ours is hidden whole, because a URL, a dict and even a
    client's ``repr`` can each show a password.
    """
    censor = utils.filter_hidden_settings

    def censor_ours_too(conf: Mapping[object, object]) -> dict[object, object]:
        ours = [key for key, value in conf.items() if str(key).strip().lower().endswith("lockable_redis") and value]
        return {**censor(conf), **dict.fromkeys(ours, "********")}

    utils.filter_hidden_settings = censor_ours_too
