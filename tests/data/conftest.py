import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache in place of the user's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: folder)
    return folder


@pytest.fixture
def server():
    """A loopback mirror of `files`, whose `fault` can be "truncate", "stall" or "huge"."""
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            mirror.requests += 1
            body = mirror.files.get(self.path.lstrip("/"))
            if mirror.fault == "stall":
                finished.wait()
            elif body is None:
                self.send_error(404)
            else:
                self.send_response(200)
                self.send_header("Content-Length", 2**42 if mirror.fault == "huge" else len(body))
                self.end_headers()
                self.wfile.write(body[:-5] if mirror.fault == "truncate" else body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mirror:
        mirror.files, mirror.fault, mirror.requests = {}, None, 0
        mirror.url = f"http://127.0.0.1:{mirror.server_port}/"
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        yield mirror
        finished.set()
        mirror.shutdown()
