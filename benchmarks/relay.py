"""A relay to one of our own servers on loopback, which delays every byte as a real network would."""

import multiprocessing
import select
import socket
import time
from collections import deque
from contextlib import suppress

SILENT, REFUSING = float("inf"), -1


class Relay:
    """``delay`` is in seconds each way, or SILENT or REFUSING. It runs in a process of its own."""

    def __init__(self, server, delay):
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = server.url.replace(f":{server.port}/", f":{listener.getsockname()[1]}/")
        context = multiprocessing.get_context("fork")
        self.delay = context.Value("d", delay, lock=False)
        self._process = context.Process(target=_relay, args=(listener, server.port, self.delay), daemon=True)
        self._process.start()
        listener.close()

    def teardown(self):
        self._process.kill()
        self._process.join()


def _relay(listener, port, delay):
    """It uses ``select``, as ``poll`` and ``epoll`` round a timeout up to a whole millisecond."""
    peers, in_flight = {}, deque()
    while True:
        while in_flight and in_flight[0][0] + delay.value <= time.monotonic():
            _, sink, data = in_flight.popleft()
            with suppress(OSError):
                sink.sendall(data) if data and delay.value != REFUSING else sink.shutdown(socket.SHUT_RDWR)
        wait = min(in_flight[0][0] + delay.value - time.monotonic(), 0.01) if in_flight else 1
        for source in select.select([listener, *peers], [], [], max(wait, 0))[0]:
            if source is listener:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                peers |= {near: far, far: near}
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                continue
            data = b""
            with suppress(OSError):
                data = source.recv(1 << 16)
            in_flight.append((time.monotonic(), peers[source] if data else peers.pop(source), data))
