"""What a user installs works away from the checkout. Nothing here needs the network."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.matrix import repeat
from tests.support.processes import Process, find_program
from tests.support.site import ROOT

APP = """
import os, sys, time
from celery import Celery

loaded_by_the_entry_point = "celery_lockable" in sys.modules
import celery_lockable

app = Celery("app", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.lockable_serial_queues = ["ledger"]

@app.task(base=celery_lockable.LockableTask)
def where():
    return celery_lockable.__file__, loaded_by_the_entry_point

@app.task(queue="ledger")
def post():
    start = time.time()
    time.sleep(0.05)
    return start, time.time()
"""

MAIN_JOB = """
import sys, app
calls = [app.where.apply_async(lock=60) for _ in range(10)]
assert [call.duplicate for call in calls] == [False] + [True] * 9
assert calls[-1].get(60) == [sys.argv[1], True] and app.celery_lockable.__file__ == sys.argv[1]
moments = [moment for result in [app.post.delay() for _ in range(8)] for moment in result.get(60)]
assert moments == sorted(moments), moments
"""

IMPORT = """
import sys, psutil

seen = []
def watch(event, arguments):
    if event.startswith(("socket.", "_thread.start")) and event != "socket.gethostname":
        seen.append(event)
        raise RuntimeError(event)

sys.addaudithook(watch)
import celery_lockable, celery_lockable.cli, celery_lockable.objects
assert not seen, seen
assert psutil.Process().num_threads() == 1
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}  # a Git hook sets these
    env |= {"PYTHONDONTWRITEBYTECODE": "", "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    git = (find_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


def dependencies(distribution, extras=()):
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (found := metadata.distribution(needed.name))
            yield from dependencies(found, needed.extras)


def link_dependencies(target):
    """Add what pip would install with the package, and no test tool that could hide a missing dependency."""
    (package,) = metadata.distributions(path=[str(target)])
    tops = {found.locate_file(file.parts[0]) for found in dependencies(package) for file in found.files}
    for top in tops:
        if top.name not in ("..", "__pycache__"):
            (target / top.name).symlink_to(top)


@pytest.mark.parametrize("release", [wheel, repeat(git_url)])
def test_an_installed_copy_runs_the_main_job(celery_setup, tmp_path, release):
    source, target, project = tmp_path / "source", tmp_path / "installed", tmp_path / "project"
    shutil.copytree(ROOT / "celery_lockable", source / "celery_lockable")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, release(source), cwd=tmp_path)
    installed = files_of(target / "celery_lockable")
    assert installed == files_of(source / "celery_lockable")
    assert {".lua", ".typed"} < {path.suffix for path in installed}
    assert "celery_lockable.cli:lockable" in next(target.glob("*.dist-info/entry_points.txt")).read_text()
    shutil.rmtree(source)
    link_dependencies(target)

    project.mkdir()
    (project / "app.py").write_text(APP)
    # With -S, Python reads no .pth file, so an editable install cannot lead back to the checkout.
    env = {"PYTHONPATH": str(target), "REDIS_URL": celery_setup.redis.url, "PYTHONDONTWRITEBYTECODE": ""}
    command = ["-m", "celery", "-A", "app", "worker", "-c", 2, "-Q", "celery,ledger", "--without-mingle"]
    celery_setup.processes.append(Process("worker", [sys.executable, "-S", *command], project, env))
    job = Process("job", [sys.executable, "-S", "-c", MAIN_JOB, target / "celery_lockable/__init__.py"], project, env)
    celery_setup.processes.append(job)
    assert job.wait(120) == 0, job.logs()


def test_importing_the_package_opens_no_socket_and_starts_no_thread():
    run(sys.executable, "-c", IMPORT, cwd=ROOT)
