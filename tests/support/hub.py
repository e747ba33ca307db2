"""A mock of the Hugging Face hub on loopback, for the hub's own client to fetch from."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.live import ENVIRONMENT

COMMIT = "a" * 40
_ROUTE = re.compile(r"(?:/api/models)?/(?P<repository>[^/]+/[^/]+)/(?P<verb>\w+)/\w+/?(?P<file>.*)")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())
        self.server.fetched.append(self.route["file"])

    def do_HEAD(self):
        self.route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        files = self.server.repositories[self.route["repository"]]
        if self.route["verb"] == "resolve":
            body = files[self.route["file"]]
        elif self.route["verb"] == "tree":
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": self.route["repository"], "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


class Hub(ThreadingHTTPServer):
    """`repositories` has each one's files by name. `fetched` lists those sent, with "" for a listing."""

    def __init__(self, repositories, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = repositories
        self.fetched = []
        self.settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def run(self, script, **settings):
        """What a script prints. It gets a process of its own, as the client reads its settings on import."""
        environment = ENVIRONMENT | self.settings | settings
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()


@contextmanager
def open_hub(repositories, cache):
    with Hub(repositories, cache) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
