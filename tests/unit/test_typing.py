"""What mypy --strict makes of a user's program."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.site import ROOT

WITHOUT_STUBS = """
[mypy-celery.*,kombu.*]
ignore_missing_imports = True
follow_imports = skip
follow_imports_for_stubs = True
"""


@pytest.mark.parametrize("stubs", [False, True], ids=["plain Celery", "celery-types"])
def test_mypy_passes_a_correct_program_and_catches_each_mistake(tmp_path, stubs):
    if stubs and not find_spec("celery-stubs"):
        pytest.skip("celery-types is not installed")
    shutil.copy(ROOT / "tests/support/typed_program.py", tmp_path)
    (tmp_path / "mypy.ini").write_text("[mypy]\nstrict = True\n" + ("" if stubs else WITHOUT_STUBS))
    # On PYTHONPATH, mypy treats the package as installed: it uses its types and reports no errors inside it.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "typed_program.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
