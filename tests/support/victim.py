"""An HTTP API with a rate limit, which judges a caller by the times at which its requests arrive."""

import bisect
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer


def excess(times, rate, burst=1, allowance=0.05):
    """By how many starts the worst window, of any length, is over ``burst + rate * (length + allowance)``."""
    worst, lowest = -burst, float("inf")
    for count, moment in enumerate(sorted(times)):
        ahead = count - rate * moment
        lowest = min(lowest, ahead)
        worst = max(worst, ahead - lowest + 1 - burst - rate * allowance)
    return worst


@contextlib.contextmanager
def victim(most, window=1.0, retry_after=1):
    """It answers 429 to a request that makes more than ``most`` in ``window`` seconds, on that request's path."""
    accepted, refused = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            now, times = time.time(), accepted.setdefault(self.path, [])
            is_over = len(times) - bisect.bisect(times, now - window) >= most
            (refused if is_over else times).append(now)
            self.send_response(429 if is_over else 200)
            self.send_header("Retry-After", str(retry_after))
            self.end_headers()

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    class Server(HTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.accepted, server.refused = f"http://127.0.0.1:{server.server_port}", accepted, refused
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
