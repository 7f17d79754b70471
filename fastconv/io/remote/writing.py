"""The requests that change an S3 bucket. They go through boto3, since obstore cannot upload parts out of order."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from fastconv.errors import FastconvError
from fastconv.io.remote import credentials
from fastconv.io.remote.buckets import SERVICES, Bucket
from fastconv.io.remote.store import IN_FLIGHT, RequestFailed

_PASSING = ("RequestTimeout", "ConditionalRequestConflict")  # Their statuses do not say so.


class Taken(Exception):
    """An object that was to be new exists."""


class Writer:
    """Make it after the bucket was listed, which settles its region."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        with bucket.setting_up():
            self._client = credentials.s3_client(
                bucket.region,
                max_pool_connections=IN_FLIGHT,
                retries={"total_max_attempts": 1},  # Retrying is left to `Store`.
                request_checksum_calculation="when_required",  # Many other servers refuse Amazon's newer checksums.
                s3={"payload_signing_enabled": False},
            )

    def begin(self, key: str, metadata: Mapping[str, str]) -> str:
        """Returns the upload's id."""
        return str(self._ask("create_multipart_upload", key, Metadata=metadata)["UploadId"])

    def put_part(self, key: str, upload: str, index: int, data: bytearray) -> str:
        """Returns its tag. `index` counts from 0."""
        return str(self._ask("upload_part", key, UploadId=upload, PartNumber=index + 1, Body=data)["ETag"])

    def complete(self, key: str, upload: str, tags: Mapping[int, str], only_if_new: bool) -> None:
        parts = [{"PartNumber": index + 1, "ETag": tags[index]} for index in sorted(tags)]
        self._create("complete_multipart_upload", key, only_if_new, UploadId=upload, MultipartUpload={"Parts": parts})

    def abort(self, key: str, upload: str) -> None:
        self._ask("abort_multipart_upload", key, UploadId=upload)

    def put(self, key: str, data: bytes, metadata: Mapping[str, str], only_if_new: bool) -> None:
        self._create("put_object", key, only_if_new, Body=data, Metadata=metadata)

    def delete(self, key: str) -> None:
        self._ask("delete_object", key)

    def metadata(self, key: str) -> dict[str, str]:
        found = self._ask("head_object", key).get("Metadata", {})
        return {name.lower(): value for name, value in found.items()}

    def _create(self, operation: str, key: str, only_if_new: bool, **arguments: Any) -> None:
        if only_if_new:
            try:
                self._ask(operation, key, IfNoneMatch="*", **arguments)
                return
            except NotImplementedError:  # An older server.
                pass
        self._ask(operation, key, **arguments)

    def _ask(self, operation: str, key: str, **arguments: Any) -> Any:
        return self._bucket.retried(key, partial(self._ask_once, operation, key, arguments))

    def _ask_once(self, operation: str, key: str, arguments: Mapping[str, Any]) -> Any:
        exceptions = import_module("botocore.exceptions")
        try:
            return getattr(self._client, operation)(Bucket=self._bucket.name, Key=key, **arguments)
        except exceptions.ClientError as error:
            status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
        except (exceptions.ConnectionError, exceptions.HTTPClientError):
            raise RequestFailed(None) from None
        except exceptions.BotoCoreError:  # It found no keys.
            status, code = 401, None
        if status in (401, 403) or code == "ExpiredToken":
            raise FastconvError(
                f"{self._bucket.url_of(key)}: access is denied. Check {SERVICES['s3'].credentials}, and the rights to "
                "put and delete objects and to abort uploads."
            )
        if "IfNoneMatch" in arguments and status in (412, 501):
            raise Taken if status == 412 else NotImplementedError
        raise RequestFailed(status, wait=0 if code in _PASSING else None)
