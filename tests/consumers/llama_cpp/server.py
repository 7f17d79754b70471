"""Runs the `llama-server` that is on PATH, on this machine alone."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection

HOST = "127.0.0.1"
IMAGE = "<image>"  # Stands for one in a prompt.
_START_SECONDS = 180


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, **fields):
        connection = HTTPConnection(HOST, self.port, timeout=300)
        try:
            connection.request("POST" if fields else "GET", path, json.dumps(fields) if fields else None)
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise ConnectionError(f"{path}: {response.status} {body!r}")
        return json.loads(body)

    def tokens(self, text, special=True):
        return self.ask("/tokenize", content=text, add_special=special)["tokens"]

    def log_probabilities(self, prompt, count):
        """Of the likeliest tokens to follow, by id."""
        # The server fails on half a character, which a random model may choose. The bias applies after the report.
        answer = self.ask(
            "/completion", prompt=prompt, n_predict=1, n_probs=count, cache_prompt=False, logit_bias=[["a", 1000]]
        )
        return {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}


@contextmanager
def serving(folder, *more, context=256):
    """`more` are further flags."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        server = Server(probe.getsockname()[1])
    flags = ["--host", HOST, "--port", server.port, "--offline", "-c", context, "-np", 1, "-t", 1, "--no-warmup"]
    command = ["llama-server", "-m", folder / "model.gguf" if folder.is_dir() else folder, *flags, *more]
    log = folder.with_suffix(".log")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["LLAMA_MEDIA_MARKER"] = IMAGE
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    try:
        _wait_until_ready(server, process, log)
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_until_ready(server, process, log):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return server.ask("/health")
        except ConnectionError:
            time.sleep(0.1)
    raise AssertionError(f"llama-server did not start:\n{log.read_text(errors='replace')[-3000:]}")
