"""Runs a real server on this machine's loopback interface."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

PATIENCE = 900  # Seconds.

without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def running(command, environment, log, ready):
    """Yields its address, once its log has the text `ready`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            words, env=os.environ | environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while ready not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its ranks too.
        process.wait()


def post(url, body):
    """The answer, also if it is a refusal."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with without_proxy.open(request, timeout=PATIENCE) as response:
            return json.load(response)
    except urllib.error.HTTPError as refusal:
        return json.load(refusal)
