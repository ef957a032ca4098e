"""Start Python processes by forking one that has already imported Celery. That is most of the cost of a worker's start.

Only other people's libraries are loaded beforehand. Each process imports celery_lockable and its app by itself, has its
own session, and exits as any Python does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import types

#: Not ``celery.bin.celery``, which would import celery_lockable through its entry point.
PRELOADED = """
    billiard.sharedctypes celery.app.amqp celery.app.control celery.app.log celery.app.task celery.apps.worker
    celery.backends.redis celery.bin.amqp celery.bin.worker celery.concurrency.prefork celery.events.receiver
    celery.utils.debug celery.worker.consumer celery.worker.strategy cffi.cparser encodings.idna kombu.transport.pyamqp
    kombu.transport.redis
""".split()  # noqa: SIM905


def can_fork(command):
    """gevent must patch the standard library before Celery is imported."""
    return command[1] in ("-m", "-c") and not any("gevent" in part for part in command)


class ForkServer:
    """The tests' end. It sends one request to a line, and each is answered with one line."""

    def __init__(self, env):
        env = os.environ | env | {"PYTHONPATH": ""}
        self._popen = subprocess.Popen(
            [sys.executable, __file__], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._mutex = threading.Lock()

    def ask(self, **request):
        with self._mutex:
            self._popen.stdin.write(json.dumps(request).encode() + b"\n")
            self._popen.stdin.flush()
            return json.loads(self._popen.stdout.readline())

    def teardown(self):
        self._popen.kill()
        self._popen.communicate()


class Forked:
    """What the tests use of ``subprocess.Popen``, for ``python -m MODULE ...`` or ``python -c CODE ...``."""

    def __init__(self, server, args, cwd, env, log):
        self.args, self.returncode, self._server, self._mutex = args, None, server, threading.Lock()
        self.pid = server.ask(arguments=args[1:], cwd=str(cwd), env=env, log=str(log))

    def poll(self):
        with self._mutex:
            if self.returncode is None:
                self.returncode = self._server.ask(poll=self.pid)
            return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def serve():
    """Answer requests. This returns only in a new process, with the request that made it."""
    with open(0, "rb", closefd=False) as requests:
        for request in map(json.loads, requests):
            if "poll" in request:
                ended, status = os.waitpid(request["poll"], os.WNOHANG)
                answer(os.waitstatus_to_exitcode(status) if ended else None)
            elif not os.fork():
                os.setsid()
                answer(os.getpid())
                return request
    sys.exit()


def answer(value):
    os.write(1, json.dumps(value).encode() + b"\n")


def become(arguments, cwd, env, log):
    """Do what the ``python`` command would."""
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for source, target in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), target)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore it
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [cwd, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    option, program, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(program, vars(main))


if __name__ == "__main__":
    del sys.path[0]  # this folder
    for name in PRELOADED:
        with contextlib.suppress(ImportError):  # cffi is optional
            importlib.import_module(name)
    assert "celery_lockable" not in sys.modules
    gc.freeze()  # or each process would copy every page in its first collection
    become(**serve())
