"""Amazon S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.remote.store import RequestFailed, Status, Store

_CHUNK_BYTES = 256 << 10  # Of a response, held at a time.


class Service(NamedTuple):
    credentials: str
    endpoint: str


SERVICES = {
    "s3": Service("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", "AWS_ENDPOINT_URL and AWS_REGION"),
    "gs": Service("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_BASE_URL"),
    "az": Service("AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ENDPOINT"),
}


class Bucket(Store):
    def __init__(self, scheme: str, name: str) -> None:
        super().__init__()
        self.url = f"{scheme}://{name}"
        self.credentials_advice = f"Check {SERVICES[scheme].credentials}, and the rights to list and to read."
        self.endpoint_advice = f"Check the network, and {SERVICES[scheme].endpoint}."
        try:
            from obstore.store import from_url
        except ImportError:
            raise FastconvError(
                f"{self.url}: this needs fastconv's `remote` extra. Run `pip install obstore boto3`."
            ) from None
        # Plain HTTP is used only if the user names such an endpoint. Retrying is left to `Store`.
        settings: dict[str, Any] = {
            "client_options": {"allow_http": True, "timeout": "300s"},
            "retry_config": {"max_retries": 0},
        }
        try:
            self._client = from_url(self.url, **settings, **(_aws_profile() if scheme == "s3" else {}))
        except Exception:  # Its words may repeat a credential.
            raise FastconvError(f"{self.url}: the settings are incomplete. {self.credentials_advice}") from None

    def _list(self, folder: str) -> dict[str, Status]:
        with _translated_errors():
            listing = self._client.list_with_delimiter(folder or None)
        entries = {prefix: Status(is_folder=True) for prefix in listing["common_prefixes"]}
        for found in listing["objects"]:
            # Some tools mark a folder with an empty object of its name.
            if found["path"] != folder and found["path"] not in entries:
                entries[found["path"]] = Status(False, found["size"], _version(found))
        return {key.rpartition("/")[2]: entry for key, entry in entries.items()}

    def _read(self, key: str, entry: Status, offset: int, target: memoryview) -> None:
        filled = 0
        with _translated_errors():
            response = self._client.get(key, options={"range": (offset, offset + len(target))})
            if response.meta["size"] != entry.size or _version(response.meta) != entry.version:
                raise RequestFailed(412)
            for chunk in response.stream(_CHUNK_BYTES):
                data = memoryview(chunk)
                target[filled : filled + len(data)] = data
                filled += len(data)
        if filled != len(target):
            raise RequestFailed(None)


def _version(meta: Any) -> str:
    """Its ETag, or its time on a server that gives none."""
    if meta["e_tag"]:
        return str(meta["e_tag"]).strip('"')  # Azure quotes a tag when it serves a file, but not when it lists one.
    return str(int(meta["last_modified"].timestamp()))  # Only a listing has fractions of a second.


def _aws_profile() -> dict[str, Any]:
    """obstore reads credentials from variables and from the platform, but not from the AWS command's files."""
    if any(name in os.environ for name in ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE", "AWS_WEB_IDENTITY_TOKEN_FILE")):
        return {}
    named = any(name in os.environ for name in ("AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"))
    if not named and not Path("~/.aws/credentials").expanduser().exists():
        return {}
    from obstore.auth.boto3 import Boto3CredentialProvider

    return {"credential_provider": Boto3CredentialProvider()}


@contextmanager
def _translated_errors() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, OSError) as error:
        raise RequestFailed(_status(str(error))) from None


def _status(message: str) -> int | None:
    """obstore tells the status only in its message."""
    if found := re.search(r"status code: (\d{3})", message):
        return int(found[1])
    if "redirect" in message.lower():  # The bucket is in another region.
        return 301
    if "token" in message.partition("\n")[0].partition("http")[0].lower() or "/api/token" in message:
        return 401  # No credentials were given, and the platform has none.
    return None
