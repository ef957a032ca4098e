"""A Redis of the simulation's own, and the least client that can talk to it. redis-py takes several times as long."""

import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from redis.exceptions import ResponseError

from tests.support.processes import RedisServer

#: Redis spends no time on measuring itself.
_OPTIONS = ("--latency-tracking", "no", "--slowlog-log-slower-than", "-1", "--busy-reply-threshold", "0")


class RedisSocket(ExitStack):
    """Closing it stops the server."""

    def __init__(self):
        super().__init__()
        directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        path = str(directory / "redis.sock")
        self.callback(RedisServer(directory, "--unixsocket", path, *_OPTIONS).teardown)
        self._socket = self.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.connect(path)
        self._replies = self.enter_context(open(self._socket.fileno(), "rb", closefd=False))  # noqa: SIM115

    def ask(self, *words):
        parts = [b"*%d\r\n" % len(words)]
        for word in words:
            data = word if type(word) is bytes else str(word).encode()
            parts.append(b"$%d\r\n%b\r\n" % (len(data), data))
        self._socket.sendall(b"".join(parts))
        return self._read()

    def _read(self):
        line = self._replies.readline()
        kind, rest = line[:1], line[1:-2]
        if kind == b":":
            return int(rest)
        if rest == b"-1":
            return None
        if kind == b"$":
            return self._replies.read(int(rest) + 2)[:-2]
        if kind == b"*":
            return [self._read() for _ in range(int(rest))]
        if kind == b"+":
            return rest
        raise ResponseError(rest.decode() or "Redis has closed the connection")
