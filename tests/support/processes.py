"""Real processes on free loopback ports, shaped as pytest-celery's containers."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import redis
from pytest_celery import CeleryTestContainer
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.fork_server import Forked, can_fork
from tests.support.waiting import wait_for

_port_locks = []


def free_port():
    """A port that no other test run takes, below those that the kernel gives to clients.

    It stays reserved while this process lives, so a stopped server can start on it again.
    """
    for port in itertools.islice(itertools.cycle(range(11000, 22000)), os.getpid() * 97 % 11000, 22000):
        reservation = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            _port_locks.append(reservation)
            return port
    raise RuntimeError("no free port")


def find_program(*candidates):
    """The first program that exists. Without one the test is skipped, except in CI."""
    for candidate in candidates:
        if found := candidate and shutil.which(candidate):
            return found
    return _missing(f"{candidates[-1]} is not installed")


def program_in(variable, what):
    """A program that system packages lack, so only an environment variable can name it."""
    if path := os.environ.get(variable):
        return shutil.which(path) or pytest.fail(f"{variable} is {path}, which is not a program")
    return _missing(f"this needs {what}: set {variable} to its path, or run .ci/run, which fetches it")


def _missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Process(CeleryTestContainer):
    """A process and all that it starts. Signals go to them alone."""

    def __init__(self, name, command, directory, env=None, fork_server=None):
        self._fork_server = fork_server
        self._name, self._command, self._env = name, [str(part) for part in command], env or {}
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._log = self.directory / f"{name}.log"
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            if self._fork_server and can_fork(self._command):
                self.popen = Forked(self._fork_server, self._command, self.directory, os.environ | self._env, self._log)
                return
            self.popen = subprocess.Popen(
                self._command,
                cwd=self.directory,
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    name = id = property(lambda self: self._name)
    pid = property(lambda self: self.popen.pid)
    status = property(lambda self: "running" if self.popen.poll() is None else "exited")

    def logs(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text, count=1, timeout=60):
        def logged():
            exited = self.status == "exited"
            found = self.logs().count(text) >= count
            assert found or not exited, f"{self.name} exited:\n{self.logs()}"
            return found

        wait_for(logged, timeout, what=f"{self.name} to log {text!r}")

    def ready(self):
        return self.status == "running"

    def reload(self):
        pass

    def kill(self, signal="SIGKILL"):
        """Signal the main process. After SIGKILL, wait until it is gone."""
        self.popen.send_signal(_number(signal))
        if _number(signal) == _number("SIGKILL"):
            self.wait()

    def stop_coldly(self):
        """Celery's handler deadlocks if it interrupts a write to RabbitMQ, so let the worker come to rest first."""
        with contextlib.suppress(AssertionError):
            wait_for(lambda: psutil.Process(self.pid).status() == psutil.STATUS_SLEEPING, 1)
        self.kill("SIGQUIT")

    def signal_all(self, number):
        if self.status == "running":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def freeze(self):
        self.signal_all(signal.SIGSTOP)

    def thaw(self):
        self.signal_all(signal.SIGCONT)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def restart(self, timeout=None):
        self.teardown()
        self.start()

    def teardown(self):
        """Return when its children have gone too. Until then they keep its sockets open, and can be sent a message."""
        if self.status == "running":
            descendants = psutil.Process(self.pid).children(recursive=True)
            self.signal_all(signal.SIGKILL)
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            wait_for(lambda: all(map(_has_gone, descendants)), what=f"the children of {self.name} to go")
        self.wait()


def _has_gone(process):
    """A process shows as a zombie once its first thread has ended, though others may still have its sockets."""
    try:
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True


def _number(name):
    return signal.Signals[name] if isinstance(name, str) else name


class RedisServer(Process):
    """A Redis that keeps nothing over a restart, unless ``options`` say so. ``REDIS_SERVER`` names another."""

    def __init__(self, directory, *options, program=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.redis = redis.Redis("127.0.0.1", self.port, socket_timeout=30, retry=Retry(NoBackoff(), 1))
        program = program or find_program(os.environ.get("REDIS_SERVER"), "valkey-server", "redis-server")
        command = [program, "--bind", "127.0.0.1", "--port", self.port, "--save", "", *options]
        self._starts = 0
        super().__init__(f"redis-{self.port}", command, directory)

    def start(self):
        super().start()
        self._starts += 1
        self.wait_for_log("Ready to accept connections", self._starts)

    @property
    def celeryconfig(self):
        return {"url": self.url, "host_url": self.url}

    def our_keys(self, prefix="lockable", *, but_for_cancels=False):
        """All but those that are meant to stay: the scheduler's state and workers, and marks of ``self.replace``."""
        keys = (key.decode() for key in self.redis.scan_iter(f"{prefix}*", count=1000))
        keys = (key for key in keys if not (but_for_cancels and self._marks_a_cancel(key)))
        return sorted(
            key for key in keys if not re.search(r"{scheduler}:(state$|workers:|given-up$)|:v1:replaced:", key)
        )

    def _marks_a_cancel(self, key):
        """A call that is cancelled outside a lane leaves such a key, in case the broker delivers it again."""
        is_mark = ":cancelled:" in key or (key.endswith(":done") and b"cancelled" in (self.redis.get(key) or b""))
        return is_mark and self.redis.ttl(key) > 0

    def drop_connections(self):
        for kind in ("normal", "pubsub"):
            self.redis.client_kill_filter(_type=kind, skipme=True)
