"""A real S3 server on 127.0.0.1, and a relay that makes it seem far away."""

from __future__ import annotations

import json
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from fastconv.errors import SystemFailure

HOST, KEY, SECRET = "127.0.0.1", "bench", "bench-secret"
_PORTS = [f"-{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
_START_SECONDS = 90


@contextmanager
def seaweedfs(folder: Path) -> Iterator[int]:
    """Runs `weed` with its data in `folder`, and gives its S3 port."""
    folder.mkdir()
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin", "Read", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = _free_ports(len(_PORTS))
    command = [
        *("weed", "server", "-s3", f"-ip={HOST}", f"-ip.bind={HOST}", f"-dir={folder}"),
        *(f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=32"),
        *(f"{flag}={port}" for flag, port in zip(_PORTS, ports, strict=True)),
    ]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for(server, ports[0])
            yield ports[0]
        finally:
            server.kill()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            urlopen(f"http://{HOST}:{port}", timeout=5).close()
        except HTTPError:  # It is up, and wants a key.
            return
        except OSError:
            time.sleep(0.3)
    raise SystemFailure("SeaweedFS did not start. Try `weed server -s3` by hand.")


class Relay(socketserver.ThreadingTCPServer):
    """Holds each request back for `delay` seconds, and counts the bytes of the answers."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream: int, delay: float) -> None:
        super().__init__((HOST, 0), _Connection)
        self.upstream, self.delay = upstream, delay
        self.answers: list[int] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _Connection(socketserver.BaseRequestHandler):
    server: Relay
    _was_answered = True

    def handle(self) -> None:
        with socket.create_connection((HOST, self.server.upstream)) as upstream, suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_answers, args=(upstream,), daemon=True).start()
            while request := self.request.recv(1 << 16):
                if self._was_answered:  # Otherwise this is more of the same request.
                    self._was_answered = False
                    time.sleep(self.server.delay)
                upstream.sendall(request)
            upstream.shutdown(socket.SHUT_RDWR)

    def _pass_answers(self, upstream: socket.socket) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := upstream.recv_into(buffer):
                self._was_answered = True
                self.server.answers.append(size)
                self.request.sendall(buffer[:size])
            self.request.shutdown(socket.SHUT_RDWR)
