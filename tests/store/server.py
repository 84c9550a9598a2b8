"""Zenodo, the mirror and its CDN on loopback, as their sources and docs describe them."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tests.support import md5


class Request(NamedTuple):
    service: str
    file: str
    headers: dict
    time: float


class Services:
    """`faults[service, file]` lists functions of a Handler, each to answer one request instead."""

    def __init__(self, release, files):
        self.release, self.files = release, {"zenodo": dict(files), "hf": dict(files)}
        self.faults, self.requests, self.urls = {}, [], {}
        self.honour_range = True
        self.stopping = threading.Event()

    def fail(self, service, file, *faults, always=False):
        self.faults[service, file] = list(faults) * (1000 if always else 1)

    def asked(self, service, file=None):
        return [r for r in self.requests if r.service == service and file in (None, r.file)]

    @contextmanager
    def running(self):
        servers = []
        for service in ("zenodo", "hf", "cdn"):
            handler = type("Handler", (Handler,), {"services": self, "service": service})
            servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), handler))
            self.urls[service] = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield self
        finally:
            self.stopping.set()
            for server in servers:
                server.shutdown()
                server.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        services, release, path = self.services, self.services.release, urlsplit(self.path).path
        record = f"/api/records/{release.zenodo_record_id}"
        resolve = f"/datasets/{release.hf_repo_id}/resolve/v{release.version}/"
        self.file = (
            "record" if path == record else unquote(path.removesuffix("/content").rsplit("/")[-1])
        )
        self.files = services.files["zenodo" if self.service == "zenodo" else "hf"]
        services.requests.append(Request(self.service, self.file, dict(self.headers), time.time()))
        with suppress(ConnectionError):
            if "python-requests" in self.headers["User-Agent"]:
                page(403)(self)
            elif self.service == "hf" and path.startswith(resolve):
                signed = f"{services.urls['cdn']}/blob/{self.file}?Signature=secret"
                small = self.file == "manifest.json"
                self.answer(
                    307 if small else 302, Location=f"/api/cache/{self.file}" if small else signed
                )
            elif not path.startswith(
                {"zenodo": record, "hf": "/api/cache/", "cdn": "/blob/"}[self.service]
            ):
                self.answer(404)
            elif faults := services.faults.get((self.service, self.file)):
                faults.pop(0)(self)
            else:
                self.serve()

    def serve(self, deliver=None):
        if self.file == "record":
            entries = [
                {"key": key, "size": len(content), "checksum": f"md5:{md5(content)}"}
                for key, content in self.files.items()
            ]
            return self.answer(
                200, json.dumps({"files": entries}).encode(), **{"Retry-After": "60"}
            )
        content = self.files[self.file]
        if not (self.headers["Range"] and self.services.honour_range):
            return self.answer(200, content, deliver)
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        if start >= len(content):
            return self.answer(416)
        span = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self.answer(206, content[start:], deliver, **{"Content-Range": span})

    def answer(self, status, body=b"", deliver=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        (deliver or self.wfile.write)(body)

    def log_message(self, *_):
        pass


def status(code, **headers):
    return lambda handler: handler.answer(code, **headers)


def page(code):
    return lambda handler: handler.answer(
        code, b"<html>Log in</html>", **{"Content-Type": "text/html"}
    )


def cut(handler):
    handler.serve(lambda body: handler.wfile.write(body[: len(body) // 2]))


def flipped(handler):
    handler.serve(lambda body: handler.wfile.write(body[:9] + bytes([body[9] ^ 1]) + body[10:]))


def stall(handler):
    cut(handler)
    handler.services.stopping.wait(60)


def wrong_range(handler):
    content = handler.files[handler.file]
    handler.answer(
        206, content[1:], **{"Content-Range": f"bytes 1-{len(content) - 1}/{len(content)}"}
    )
