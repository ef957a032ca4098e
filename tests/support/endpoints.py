"""A local HTTP server that receives webhooks."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


@contextlib.contextmanager
def endpoints(statuses):
    """It answers each path with its entry in ``statuses``, or else with 200. It asks for an hour's back-off."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), statuses.get(self.path)
            requests.append(SimpleNamespace(path=self.path, event=event, id=self.headers["Webhook-Id"]))
            self.send_response(status or 200)
            self.send_header("Retry-After", "3600")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", requests
        server.events = lambda path: [request.event for request in requests if request.path == path]
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
