"""An LLM provider with a quota of requests and one of tokens. It counts both as each request arrives."""

import contextlib
import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Served(NamedTuple):
    at: float
    tokens: int
    prompt: str


class Quota:
    """Allows ``burst + rate * (t + allowance)`` units in any ``t`` seconds."""

    def __init__(self, rate=1, burst=math.inf, allowance=0):
        self._rate, self._most, self._debt, self._at = rate, burst + rate * allowance, 0, 0

    def has_room(self, units, now):
        self._debt, self._at = max(self._debt - self._rate * (now - self._at), 0), now
        return self._debt + units <= self._most

    def use(self, units):
        self._debt += units


def worst_window(uses, rate):
    """The most by which the units in a window of any length are over ``rate`` times that length.

    ``uses`` has the time and the units of each use. The result is the smallest burst that would have allowed them.
    """
    worst, debt, last = 0, 0, -math.inf
    for moment, units in sorted(uses):
        debt, last = max(debt - rate * (moment - last), 0) + units, moment
        worst = max(worst, debt)
    return worst


class Provider(ThreadingHTTPServer):
    """A prompt is "<name> <tokens> <seconds>": the tokens that it really uses, and how long its answer takes.

    It answers 429 to a request that is over a quota, and once to each prompt that is put in ``overloaded_for``.
    """

    request_queue_size = 256

    def __init__(self, requests, tokens):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self._requests, self._tokens = f"http://127.0.0.1:{self.server_port}", requests, tokens
        self.served, self.refused, self.overloaded_for, self._lock = [], [], set(), threading.Lock()

    def accepts(self, prompt, tokens):
        with self._lock:
            now, is_overloaded = time.time(), prompt in self.overloaded_for
            self.overloaded_for.discard(prompt)
            if is_overloaded or not (self._requests.has_room(1, now) and self._tokens.has_room(tokens, now)):
                self.refused.append(Served(now, tokens, prompt))
                return False
            self._requests.use(1)
            self._tokens.use(tokens)
            self.served.append(Served(now, tokens, prompt))
            return True


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        name, tokens, seconds = prompt.split()
        if not self.server.accepts(prompt, int(tokens)):
            self.send_response(429)
            self.send_header("Retry-After", "1")
            return self.end_headers()
        time.sleep(float(seconds))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"text": name.upper(), "usage": {"total_tokens": int(tokens)}}).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def provider(requests=None, tokens=None):
    with Provider(requests or Quota(), tokens or Quota()) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
