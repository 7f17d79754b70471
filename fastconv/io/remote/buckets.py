"""Amazon S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from fastconv import _native
from fastconv.errors import FastconvError
from fastconv.io.remote import credentials
from fastconv.io.remote.store import CHUNK_BYTES, Chunks, RequestFailed, Status, Store

_EXPIRED = re.compile("ExpiredToken|TokenRefreshRequired")
_OTHER_REGION = re.compile("redirect|AuthorizationHeaderMalformed|IllegalLocationConstraint", re.IGNORECASE)


class Service(NamedTuple):
    credentials: str
    endpoint: str


SERVICES = {
    "s3": Service("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", "AWS_ENDPOINT_URL and AWS_REGION"),
    "gs": Service("GOOGLE_APPLICATION_CREDENTIALS, or gcloud's application-default login", "GOOGLE_BASE_URL"),
    "az": Service("AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT and its key", "AZURE_STORAGE_ENDPOINT"),
}


class Bucket(Store):
    def __init__(self, scheme: str, name: str) -> None:
        super().__init__()
        self.scheme, self.name, self.url = scheme, name, f"{scheme}://{name}"
        self.credentials_advice = f"Check {SERVICES[scheme].credentials}, and the rights to list and to read."
        self.endpoint_advice = f"Check the network, and {SERVICES[scheme].endpoint}."
        self.region: str | None = None  # If S3 has named another than the configured one.
        self._reconnecting = threading.Lock()
        self._client = self._connect()

    def _connect(self) -> Any:
        with self.setting_up():
            settings = self._settings()
            # Plain HTTP is used only if the user names such an endpoint. Retrying is left to `Store`.
            settings["client_options"] = {"allow_http": True, "timeout": "300s"} | settings.get("client_options", {})
            return import_module("obstore.store").from_url(self.url, retry_config={"max_retries": 0}, **settings)

    def _settings(self) -> credentials.Settings:
        if self.scheme == "s3":
            return credentials.amazon(self.name, self.region)
        return credentials.google() if self.scheme == "gs" else credentials.azure()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Surrounds the making of a client."""
        try:
            yield
        except ImportError:
            raise FastconvError(
                f"{self.url}: this needs fastconv's `remote` extra. "
                "Run `pip install obstore boto3 'google-auth[requests]'`."
            ) from None
        except Exception:  # Its words may repeat a credential.
            raise FastconvError(f"{self.url}: the settings are incomplete. {self.credentials_advice}") from None

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        """Gives the client. Where a new one may succeed, the next attempt gets that."""
        from obstore.exceptions import BaseError

        client = self._client
        try:
            yield client
        except (BaseError, OSError) as error:
            message = str(error)
            if _EXPIRED.search(message):
                with self._reconnecting:
                    if self._client is client:
                        self._client = self._connect()
                raise RequestFailed(401, wait=0) from None
            if self.scheme == "s3" and _OTHER_REGION.search(message):
                raise RequestFailed(301, wait=0 if self._follow_region(client) else None) from None
            raise RequestFailed(_status(message)) from None

    def _follow_region(self, failed: Any) -> bool:
        """Whether there is a client for another region now. S3 names the right one even when it refuses."""
        with self._reconnecting:
            if self._client is failed and self.region is None:
                with self.setting_up():
                    client = credentials.s3_client()
                try:
                    answer = client.head_bucket(Bucket=self.name)
                except Exception as error:
                    answer = getattr(error, "response", None) or {}
                self.region = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
                if self.region:
                    self._client = self._connect()
            return self._client is not failed

    def _list(self, folder: str) -> dict[str, Status]:
        with self._asking() as client:
            listing = client.list_with_delimiter(folder or None)
        entries = {prefix: Status(is_folder=True) for prefix in listing["common_prefixes"]}
        for found in listing["objects"]:
            # Some tools mark a folder with an empty object of its name.
            if found["path"] != folder and found["path"] not in entries:
                entries[found["path"]] = Status(False, found["size"], _version(found))
        return {key.rpartition("/")[2]: entry for key, entry in entries.items()}

    def chunks(self, key: str, entry: Status, start: int, end: int) -> Chunks:
        with self._asking() as client:
            yield from _get(client, key, entry, start, end).stream(CHUNK_BYTES)

    def _read(self, key: str, entry: Status, offset: int, target: memoryview) -> None:
        """obstore gathers a whole answer without the GIL, which it needs to hand over a chunk."""
        with self._asking() as client:
            data = memoryview(_get(client, key, entry, offset, offset + len(target)).bytes())
        if len(data) != len(target):
            raise RequestFailed(None)
        _native.copy_bytes(target, data)


def _get(client: Any, key: str, entry: Status, start: int, end: int) -> Any:
    response = client.get(key, options={"range": (start, end)})
    if response.meta["size"] != entry.size or _version(response.meta) != entry.version:
        raise RequestFailed(412)
    return response


def _version(meta: Any) -> str:
    """Its ETag, or its time on a server that gives none."""
    if meta["e_tag"]:
        return str(meta["e_tag"]).strip('"')  # Azure quotes a tag when it serves a file, but not when it lists one.
    return str(int(meta["last_modified"].timestamp()))  # Only a listing has fractions of a second.


def _status(message: str) -> int | None:
    """obstore tells the status only in its message."""
    if found := re.search(r"status code: (\d{3})", message):
        return int(found[1])
    if "credential provider" in message:
        return 401  # A login has ended.
    if "token" in message.partition("\n")[0].partition("http")[0].lower() or "/api/token" in message:
        return 401  # No credentials were given, and the platform has none.
    return None
