"""A Hugging Face hub on loopback, whose models are the folders OWNER/NAME under a root."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "1" * 40


def _digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]*/?[^/]*)(.*)", path).groups()
        folder = self.server.root / name
        files = {file.relative_to(folder).as_posix(): file for file in folder.glob("**/*.*")}
        headers = {"X-Repo-Commit": COMMIT}
        if not files:
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if rest.startswith("/resolve/"):
            if not (file := files.get(rest.split("/", 3)[3])):
                return self._answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            return self._answer(200, file.read_bytes(), headers | {"ETag": f'"{_digest(file)}"'})
        about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": one} for one in files]}
        tree = [
            {"type": "file", "path": path, "size": file.stat().st_size, "oid": _digest(file)}
            for path, file in files.items()
        ]
        return self._answer(200, json.dumps(tree if "/tree/" in rest else about).encode(), {})

    do_HEAD = do_GET

    def _answer(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def hub_service(root, home):
    """Yields the server. Its `variables` send a new process to it, with a cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests = root, []
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
