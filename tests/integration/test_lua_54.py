"""The scripts under Lua 5.4, which some servers use in place of Redis's 5.1. Its ``%d`` refuses a fraction."""

import os
import subprocess
import sys

from tests.support.site import ROOT


def test_rates_locks_lanes_and_objects_work_under_lua_54():
    """It needs a process of its own, as two versions of Lua in one process crash it."""
    command = [sys.executable, "-m", "tests.support.lua_54_program"]
    env = os.environ | {"FAKEREDIS_LUA_VERSION": "5.4"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Lua 5.4\n"), done.stderr
