"""One line of ``check``'s report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    level: str  #: "ok", "warning" or "fault"
    subject: str  #: "settings", "redis", "eviction", "persistence", "quarantine", "lanes", "broker" or "serial"
    message: str
