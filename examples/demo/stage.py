"""A throwaway Redis and workers, of which nothing is left afterwards."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class Stage:
    def __init__(self):
        self._processes, self._signal = {}, None
        # A signal is only noted here, and acted on in `wait_for`. An exception that could come at any moment might
        # fall between starting a process and remembering it, or cut the clean-up short.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: setattr(self, "_signal", number))
        # The user's own CELERY_BROKER_URL would win over the demo's, and point it at a real broker.
        for name in [name for name in os.environ if name.startswith(("CELERY_", "DJANGO_", "LOCKABLE_"))]:
            del os.environ[name]
        self._directory = Path(tempfile.mkdtemp(prefix="lockable-demo-"))
        (self._directory / "record").touch()
        os.environ["DEMO_RECORD"] = str(self._directory / "record")

    def start_redis(self):
        names = [os.environ["REDIS_SERVER"]] if os.environ.get("REDIS_SERVER") else ["redis-server", "valkey-server"]
        program = next(filter(None, map(shutil.which, names)), None)
        if program is None:
            sys.exit(f"The demo needs a Redis server, and {names[0]} was not found.")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        self._start("redis", program, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", self._directory)
        self.wait_for("Redis to start", lambda: "Ready to accept connections" in self._log("redis"))
        os.environ["DEMO_REDIS_URL"] = url = f"redis://127.0.0.1:{port}/0"
        return url

    def start_workers(self, *names, app="examples.demo.tasks", processes=3):
        for name in names:
            command = f"-m celery -A {app} worker -n {name}@demo -c {processes} -Q celery,ledger -l INFO"
            self._start(name, sys.executable, *command.split(), "--prefetch-multiplier=1", "--without-mingle")
        self.wait_for("the workers to start", lambda: all(" ready." in self._log(name) for name in names))

    def start_dashboard(self, app, port):
        """Return its URL."""
        self._start("web", sys.executable, *f"-m celery -A {app} lockable web --port {port} --allow-changes".split())
        return self.wait_for("the dashboard to start", lambda: re.search(r"http://\S+", self._log("web")))[0]

    def kill(self, name):
        """SIGKILL the process and its children, as if their machine had lost power."""
        process = self._processes.pop(name)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def wait_for(self, what, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while True:
            if self._signal:
                print("\nInterrupted.", file=sys.stderr)
                sys.exit(128 + self._signal)
            if result := condition():
                return result
            for name, process in self._processes.items():
                if process.poll() is not None:
                    sys.exit(f"{self._log(name)}\n{name} exited while the demo waited for {what}. Its log is above.")
            if time.monotonic() > deadline:
                sys.exit(f"Gave up after waiting {seconds} s for {what}.")
            time.sleep(0.02)

    def pause(self, seconds):
        until = time.monotonic() + seconds
        self.wait_for("a pause to end", lambda: time.monotonic() >= until)

    def close(self):
        for name in reversed(list(self._processes)):
            self.kill(name)
        shutil.rmtree(self._directory)

    def _start(self, name, *command):
        with (self._directory / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[2],
                env=os.environ | {"TMPDIR": str(self._directory)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _log(self, name):
        return (self._directory / f"{name}.log").read_text(errors="replace")
