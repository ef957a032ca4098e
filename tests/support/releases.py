"""The first release, from this clone's history."""

import io
import os
import subprocess
import zipfile

import pytest

from tests.support.site import ROOT

FIRST_RELEASE = "2f3b5e8"


def unpack_first_release(folder):
    """Put that release's package in the folder, and return the folder."""
    command = ["git", "archive", "--format=zip", FIRST_RELEASE, "celery_lockable"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        reason = f"this needs git, and a clone that has the commit {FIRST_RELEASE}: try git fetch --unshallow"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder
