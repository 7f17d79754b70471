"""Serves a folder as a bucket on 127.0.0.1, at next to no cost in CPU time.

A real service leaves the cores to its client, while SeaweedFS and a relay take more of them than a loader does. This
one only lists files and sends ranges of them, with `sendfile`. It checks no signature.
"""

from __future__ import annotations

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from fastconv.bench.s3_server import HOST

_VERSION = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
_LISTED_VERSION = '<ETag>"1"</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>'


class LightServer(ThreadingHTTPServer):
    """Any bucket holds `files`, by their keys. Each request is held back for `delay` seconds."""

    request_queue_size = 1024

    def __init__(self, files: dict[str, Path], delay: float) -> None:
        super().__init__((HOST, 0), _Connection)
        self.files, self.delay = files, delay
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _Connection(BaseHTTPRequestHandler):
    server: LightServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(self.server.delay)
        url = urlsplit(self.path)
        key = unquote(url.path[1:]).partition("/")[2]
        if not key:
            self._list(parse_qs(url.query).get("prefix", [""])[0])
        elif key in self.server.files:
            self._send_range(self.server.files[key])
        else:
            self._begin(404, 0, {})

    def _list(self, prefix: str) -> None:
        items = set()
        for key, path in self.server.files.items():
            if not key.startswith(prefix):
                continue
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if slash:
                items.add(f"<CommonPrefixes><Prefix>{escape(prefix + folder)}/</Prefix></CommonPrefixes>")
            else:
                size = path.stat().st_size
                items.add(f"<Contents><Key>{escape(key)}</Key><Size>{size}</Size>{_LISTED_VERSION}</Contents>")
        listing = f"<ListBucketResult>{''.join(sorted(items))}</ListBucketResult>".encode()
        self._begin(200, len(listing), {})
        self.wfile.write(listing)

    def _send_range(self, path: Path) -> None:
        size = path.stat().st_size
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        last = min(last, size - 1)
        self._begin(206, last + 1 - first, _VERSION | {"Content-Range": f"bytes {first}-{last}/{size}"})
        with path.open("rb") as stream:
            self.connection.sendfile(stream, first, last + 1 - first)

    def _begin(self, status: int, size: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(size)}).items():
            self.send_header(name, value)
        self.end_headers()
