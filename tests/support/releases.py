"""The earlier releases, from this clone's history."""

import io
import os
import subprocess
import zipfile

import pytest

from tests.support.site import ROOT

FIRST_RELEASE, SECOND_RELEASE = "2f3b5e8", "82291d7"


def unpack_first_release(folder):
    return unpack(FIRST_RELEASE, folder)


def unpack(commit, folder):
    """Put that commit's package in the folder, and return the folder."""
    command = ["git", "archive", "--format=zip", commit, "celery_lockable"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        reason = f"this needs git, and a clone that has the commit {commit}: try git fetch --unshallow"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder
