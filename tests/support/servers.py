"""An S3 server and a model hub on 127.0.0.1. Both count what they send, and misbehave on request."""

import hashlib
import json
import logging
import threading
import time
from contextlib import contextmanager

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "test-key-id", "test-secret-key"


class Server:
    """`fault` is asked about each request. It gives None, a status, "cut" or "slow"."""

    def __init__(self, application):
        self._application = application
        self.reset()

    def reset(self):
        self.fault, self.sent = lambda request: None, []

    def bytes_of(self, suffix):
        return sum(size for path, size in self.sent if path.endswith(suffix))

    def __call__(self, environ, start_response):
        request = Request(environ)
        fault = self.fault(request)
        if isinstance(fault, int):
            body = f"<Error><AWSAccessKeyId>{KEY}</AWSAccessKeyId><Message>{SECRET}</Message></Error>"
            return Response(body, fault)(environ, start_response)
        time.sleep(0.05 if fault == "slow" else 0)
        response = Response.from_app(self._application, environ, buffered=True)
        body = b"" if request.method == "HEAD" else response.get_data()
        self.sent.append((request.path, len(body)))
        start_response(response.status, response.headers.to_wsgi_list())
        return [body[: len(body) // 2] if fault == "cut" else body]

    @contextmanager
    def running(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, self, threaded=True)
        self.url = f"http://127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield self
        finally:
            server.shutdown()


class S3(Server):
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__(create_backend_app("s3"))

    def environment(self):
        """With an endpoint and keys, no client looks for a metadata service."""
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        return keys | {"AWS_ENDPOINT_URL": self.url, "AWS_ENDPOINT_URL_S3": self.url, "NO_PROXY": "127.0.0.1"}

    def upload(self, folder, prefix):
        import boto3

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=self.url, **keys)
        client.create_bucket(Bucket="models")
        for path in folder.rglob("*"):
            if path.is_file():
                client.put_object(Bucket="models", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        self.sent.clear()
        return f"s3://models/{prefix}"


class Hub(Server):
    """Serves each subfolder of `root` as a revision of owner/name."""

    def __init__(self, root):
        super().__init__(Request.application(self._answer))
        self._root = root

    def environment(self):
        home = self._root / ".home"
        cache = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "0"}
        return cache | {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}

    def _answer(self, request):
        words = request.path.removeprefix("/api/models").removeprefix("/owner/name").split("/", 3)
        _, kind, revision, name = [*words, "", "", ""][:4]
        commits = {_sha(path.name.encode()): path for path in self._root.glob("[a-z]*")}
        folder = commits.get(revision, self._root / (revision or "main"))
        if "/owner/name" not in request.path or not (folder / name).exists():
            return Response(status=404)
        commit = _sha(folder.name.encode())
        if kind == "resolve":
            data = (folder / name).read_bytes()
            response = Response(data, headers={"ETag": f'"{_sha(data)}"', "X-Repo-Commit": commit})
            return response.make_conditional(request, accept_ranges=True, complete_length=len(data))
        if kind == "tree":
            files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
            tree = [{"type": "file", "path": key, "size": len(data), "oid": _sha(data)} for key, data in files.items()]
            return Response(json.dumps(tree))
        return Response(json.dumps({"id": "owner/name", "sha": "0" * 40}))  # Out of date, as on some mirrors.


def _sha(data):
    return hashlib.sha1(data).hexdigest()
