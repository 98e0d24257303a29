"""Servers on loopback, for the length of a test."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextmanager
def serving(answer):
    """`answer(method, path)` gives the status, headers and body. Yields the server's URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.command, self.path)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def actstore_serving(store, *flags, token=""):
    """A real `actstore serve` process. Yields its URL."""
    command = [sys.executable, "-m", "actstore", "serve", str(store), "--port", "0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as stream:
        server = subprocess.Popen(command, stderr=stream, env={**os.environ, "ACTSTORE_TOKEN": token})
        try:
            while not (url := re.search(r"http://\S+:[0-9]+ ", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield url[0].strip()
        finally:
            server.kill()
            server.wait()


def fetch(url, headers=(), body=None):
    """The status and body, whatever the status."""
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, dict(headers)), timeout=60) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
