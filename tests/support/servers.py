"""An S3 server and a model hub on 127.0.0.1. Both count what they send, and misbehave on request."""

import hashlib
import io
import json
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlencode

from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

KEY, SECRET = "test-key-id", "test-secret-key"


class _Connection(BaseHTTPRequestHandler):
    """Stays open between requests, as a real service's does."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        environ = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in self.headers.items()}
        environ |= {"REQUEST_METHOD": self.command, "PATH_INFO": unquote(path, "latin1"), "QUERY_STRING": query}
        environ |= {"RAW_URI": self.path, "REMOTE_PORT": self.client_address[1], "CONTENT_LENGTH": str(len(body))}
        environ |= {"wsgi.input": io.BytesIO(body), "wsgi.url_scheme": "http", "wsgi.errors": sys.stderr}
        environ |= {"SERVER_NAME": "127.0.0.1", "SERVER_PORT": str(self.server.server_port)}
        response, is_cut = self.server.respond(environ)
        body = b"" if self.command == "HEAD" else response.get_data()
        response.headers.setdefault("Content-Length", len(body))
        self.send_response_only(response.status_code)
        for name, value in response.headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if is_cut else body)
        self.close_connection |= is_cut

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


class Server:
    """`fault` is asked about each request. It gives None, a status, a whole response, "cut" or "slow"."""

    def __init__(self, application):
        self._application = application
        self.reset()

    def reset(self):
        self.fault, self.sent = lambda request: None, []

    def bytes_of(self, suffix):
        return sum(size for path, size in self.sent if path.endswith(suffix))

    def _respond(self, environ):
        request = Request(environ)
        fault = self.fault(request)
        if isinstance(fault, int):
            body = f"<Error><AWSAccessKeyId>{KEY}</AWSAccessKeyId><Message>{SECRET}</Message></Error>"
            return Response(body, fault), False
        if isinstance(fault, Response):
            return fault, False
        time.sleep(0.05 if fault == "slow" else 0)
        response = Response.from_app(self._application, environ, buffered=True)
        self.sent.append((request.path, 0 if request.method == "HEAD" else len(response.get_data())))
        return response, fault == "cut"

    @contextmanager
    def _listening(self, tls=None):
        with _Listener(("127.0.0.1", 0), _Connection) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.respond = self._respond
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    @contextmanager
    def running(self, tls=None):
        with self._listening(tls) as self.url:
            yield self


class S3(Server):
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__(self._answer)
        self._moto, self._last, self._lock = create_backend_app("s3"), None, threading.Lock()

    def _answer(self, environ, start_response):
        """moto copies a whole object for each range, so the last one that it gave is kept while it is unchanged."""
        request = Request(environ)
        if request.method != "GET" or not request.range:
            return self._moto(environ, start_response)
        whole = {name: value for name, value in environ.items() if name != "HTTP_RANGE"}
        head = Response.from_app(self._moto, whole | {"REQUEST_METHOD": "HEAD"}, buffered=True)
        if head.status_code != 200 or head.content_length < 8 << 20:
            return self._moto(environ, start_response)
        with self._lock:
            if self._last is None or self._last.headers["ETag"] != head.headers["ETag"]:
                self._last = Response.from_app(self._moto, whole, buffered=True)
            data, tag = self._last.get_data(), self._last.headers["ETag"]
        start, end = request.range.range_for_length(len(data))
        headers = {"ETag": tag, "Last-Modified": head.headers["Last-Modified"]}
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return Response(data[start:end], 206, headers)(environ, start_response)

    def environment(self):
        """With an endpoint and keys, no client looks for a metadata service. Nor is it allowed to."""
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        keys |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": self.url}
        keys |= {"AWS_CONFIG_FILE": "/nonexistent", "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent"}
        return keys | {"AWS_ENDPOINT_URL": self.url, "AWS_ENDPOINT_URL_S3": self.url, "NO_PROXY": "127.0.0.1"}

    def client(self):
        import boto3

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        return boto3.client("s3", endpoint_url=self.url, **keys)

    def upload(self, folder, prefix):
        client = self.client()
        client.create_bucket(Bucket="models")
        for path in folder.rglob("*"):
            if path.is_file():
                client.put_object(Bucket="models", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        self.sent.clear()
        return f"s3://models/{prefix}"


class Hub(Server):
    """Serves each subfolder of `root` as a revision of owner/name, which was once called owner/old-name.

    As on the real hub, weights lie on another host, behind a signed link. That is valid only for the range that was
    asked of the hub, and only in its `era`, and takes no token. Other files lie behind a redirect within the hub,
    and a listing comes in pages. With `token`, the model is private.
    """

    def __init__(self, root):
        super().__init__(Request.application(self._answer))
        self._root, self.era, self.token = root, 0, None

    @contextmanager
    def running(self):
        with self._listening() as self.url, self._listening() as self.storage_url:
            yield self

    def environment(self):
        home = self._root / ".home"
        cache = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "0"}
        return cache | {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}

    def _answer(self, request):
        if request.host_url.startswith(self.storage_url + "/"):
            return self._stored(request)
        if "/owner/old-name" in request.path:
            return redirect(request.full_path.replace("old-name", "name").rstrip("?"), 307)
        is_allowed = self.token is None or request.headers.get("Authorization") == f"Bearer {self.token}"
        if "/owner/name" not in request.path or not is_allowed:
            return Response(status=401, headers={"X-Error-Code": "RepoNotFound"})
        words = request.path.removeprefix("/api/models").removeprefix("/owner/name").split("/", 3)
        _, kind, revision, name = [*words, "", "", ""][:4]
        commits = {_sha(path.name.encode()): path for path in self._root.glob("[a-z]*")}
        folder = commits.get(revision, self._root / (revision or "main"))
        if not (folder / name).exists():
            code = "EntryNotFound" if folder.exists() else "RevisionNotFound"
            return Response(status=404, headers={"X-Error-Code": code})
        if kind == "resolve":
            return self._resolve(request, folder, name)
        if kind == "tree":
            return self._tree(request, folder)
        return Response(json.dumps({"id": "owner/name", "sha": "0" * 40}))  # Out of date, as on some mirrors.

    def _resolve(self, request, folder, name):
        data = (folder / name).read_bytes()
        if name.endswith(".safetensors"):
            signed = urlencode({"range": request.headers.get("Range", ""), "era": self.era})
            response = redirect(f"{self.storage_url}/{folder.name}/{name}?{signed}")
            response.headers.update({"X-Linked-Etag": f'"{_sha(data)}"', "X-Linked-Size": len(data)})
        elif "cached" not in request.args:
            response = redirect(f"{request.path}?cached=1", 307)
        else:
            response = _file(request, data)
        response.headers["X-Repo-Commit"] = _sha(folder.name.encode())
        return response

    def _stored(self, request):
        if "Authorization" in request.headers:
            return Response(status=400)
        if request.args["era"] != str(self.era) or request.args["range"] not in ("", request.headers.get("Range")):
            return Response(status=403)
        return _file(request, (self._root / request.path[1:]).read_bytes())

    def _tree(self, request, folder):
        start, paths = int(request.args.get("cursor", 0)), sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths[start : start + 2]}
        tree = [{"type": "file", "path": key, "size": len(data), "oid": _sha(data)} for key, data in files.items()]
        more = {"Link": f'<{request.base_url}?cursor={start + 2}>; rel="next"'} if paths[start + 2 :] else {}
        return Response(json.dumps(tree), headers=more)


def _file(request, data):
    response = Response(data, headers={"ETag": f'"{_sha(data)}"'})
    return response.make_conditional(request, accept_ranges=True, complete_length=len(data))


def _sha(data):
    return hashlib.sha1(data).hexdigest()
