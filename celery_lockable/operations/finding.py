"""One line of ``check``'s report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One thing that ``check`` found, good or bad."""

    level: str  #: "ok", "warning" or "fault"
    subject: str  #: what was checked, such as "settings", "redis", "lanes", "limits", "broker" or "serial"
    message: str
