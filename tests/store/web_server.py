"""A web server on loopback for a folder of suites. It also answers as a proxy, and as the Hub."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.published.server import Handler as ServiceHandler


class Site:
    """`faults[start]` lists functions of a Handler. Each answers one request for a file whose name
    starts so, as those of `tests.published.server` do."""

    def __init__(self, folder):
        self.folder, self.faults, self.requests = folder, {}, []
        self.stopping, self.url = threading.Event(), None

    def fail(self, start, *faults, always=False):
        self.faults[start] = list(faults) * (1000 if always else 1)

    def asked(self, start=""):
        return [request for request in self.requests if request.file.startswith(start)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    answer = ServiceHandler.answer

    def do_GET(self):
        # The Hub's /datasets/OWNER/NAME/resolve/REVISION/ is the folder NAME.
        path = re.sub("^/datasets/[^/]+(/[^/]+)/resolve/[^/]+", r"\1", urlsplit(self.path).path)
        self.source = self.services.folder / unquote(path).lstrip("/")
        self.file = self.source.name
        self.services.requests.append(Request(self))
        faults = [
            left for start, left in self.services.faults.items() if self.file.startswith(start)
        ]
        with suppress(ConnectionError):
            if faults and faults[0]:
                self.close_connection = True
                faults[0].pop(0)(self)
            else:
                self.serve()

    def serve(self, deliver=None):
        if not self.source.is_file():
            return self.answer(404)
        content = self.source.read_bytes()
        if not self.headers["Range"]:
            return self.answer(200, content, deliver)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        first, last = int(first), min(int(last or len(content)), len(content) - 1)
        span = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        return self.answer(206, content[first : last + 1], deliver, **span)

    def log_message(self, *_):
        pass


class Request:
    def __init__(self, handler):
        self.path, self.file, self.headers = handler.path, handler.file, handler.headers
        self.time = time.monotonic()


@contextmanager
def serving(folder):
    site = Site(folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), type("H", (Handler,), {"services": site})) as server:
        server.handle_error = lambda *_: None  # a reader that gives up resets its connection
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield site
        finally:
            site.stopping.set()
            server.shutdown()
