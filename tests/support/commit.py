"""Names the commit that a long run is made at."""

import shutil
import subprocess

from tests.support.site import ROOT


def current_commit():
    """It ends in ``-dirty`` if a file differs from that commit."""
    command = ["git", "describe", "--always", "--dirty"]
    found = (
        shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    )
    return (found or "an unknown commit").strip()
