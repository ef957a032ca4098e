"""A loopback TCP relay to one of our own servers, for dropping or cutting one process's connections."""

import contextlib
import socket
import threading
import time

from tests.support.processes import free_port


class Proxy:
    def __init__(self, server):
        self.port, self._target = free_port(), server.port
        self.url = server.url.replace(f":{server.port}/", f":{self.port}/")
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets, self._flowing = [], threading.Event()
        #: Seconds that each piece of data is held back.
        self.delay = 0
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_connections(self):
        sockets, self._sockets = self._sockets, []
        _close(*sockets)

    def cut(self):
        """Nothing passes, and nobody is told."""
        self._flowing.clear()

    def is_cut(self):
        return not self._flowing.is_set()

    def cut_after(self, request):
        """The server gets the next request that contains these bytes, and its reply is cut off."""
        self._last_request = request

    def refuse(self):
        """Every connection is closed, and so is each new one."""
        self._refusing = True
        self.drop_connections()

    def mend(self):
        self._refusing, self._last_request = False, None
        self._flowing.set()

    def teardown(self):
        _close(self._listener)
        self.drop_connections()
        self.mend()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self._refusing:
                    _close(near)
                    continue
                try:
                    far = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    _close(near)
                    continue
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    threading.Thread(target=self._relay, args=(source, sink), daemon=True).start()

    def _relay(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(65536)) and self._flowing.wait():
                if self._last_request and self._last_request in data:
                    self.cut()
                time.sleep(self.delay)
                sink.sendall(data)
        self._flowing.wait()
        _close(source, sink)


def _close(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
