"""An HTTP server on loopback that fails on request."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "busy" or name not in self.server.files:
            self.send_error(503 if fault else 404)
            return
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write({"cut": content[:100], "corrupt": content[::-1]}.get(fault, content))

    def log_message(self, *arguments):
        pass


def serve_files(monkeypatch):
    """A fixture. Fill `files` by name, and `faults` with "busy", "cut" or "corrupt"."""
    monkeypatch.setattr("glassrun._data.download._PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
