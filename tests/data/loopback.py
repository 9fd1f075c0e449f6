"""A server on 127.0.0.1 that plays both sources, well or badly."""

import hashlib
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath

from data.cifar_files import LAYOUTS

from autograd_clinic.data.download import RemoteFile, Source

FILES = {
    "first": {PurePosixPath(name).name: content for name, content in LAYOUTS["parquet"].items()},
    "second": {PurePosixPath(name).name: content for name, content in LAYOUTS["binary.tar.gz"].items()},
}


class Server(ThreadingHTTPServer):
    """`faults` maps the name of a source or a file to the way in which it misbehaves."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.faults, self.requests = {}, []
        self.halfway, self.go_on = threading.Event(), threading.Event()

    def sources(self):
        return tuple(
            Source(
                source,
                f"http://127.0.0.1:{self.server_port}/{source}/",
                f"cifar-10-{source}",
                tuple(RemoteFile(name, len(b), hashlib.sha256(b).hexdigest()) for name, b in files.items()),
            )
            for source, files in FILES.items()
        )


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, source, name = self.path.split("/")
        self.server.requests.append(name)
        with suppress(ConnectionError):
            self.answer(FILES[source][name], self.server.faults.get(name) or self.server.faults.get(source))

    def answer(self, content, fault):
        if fault == "missing":
            return self.send_error(404)
        if fault == "silent":
            return self.server.go_on.wait()
        start = 0 if fault == "drops" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        content = {"corrupt": content[::-1], "too long": content * 2}.get(fault, content)[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if fault in ("drops", "drops but resumes"):
            return self.wfile.write(content[:40_000])
        if fault == "trickles":
            while not self.server.go_on.wait(0.02):
                self.wfile.write(b"x")
            return
        self.wfile.write(content[: len(content) // 2])
        if fault == "stalls":
            self.server.halfway.set()
            self.server.go_on.wait()
        self.wfile.write(content[len(content) // 2 :])

    def log_message(self, *_):
        pass
