"""A repository on the Hugging Face hub, at one commit."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fastconv.errors import FastconvError
from fastconv.io.remote.store import RequestFailed, Status, Store

_TIMEOUT_SECONDS = 60
_LINK_SECONDS = 600  # A signed link is valid for an hour.
_MOST_SKIPPED = 1 << 20  # Bytes that are read and dropped when a mirror ignores a range.
_MARKERS = (
    "config.json", "adapter_config.json", "params.json", "fastconv.json", "transformer/config.json",
    "model.safetensors", "model.safetensors.index.json",  # A server downloads only the weights into its own folder.
)  # fmt: skip


class _Link(NamedTuple):
    url: str
    expires: float


class Repository(Store):
    """With `download`, a file is fetched into the hub's cache when more than its header is needed."""

    credentials_advice = (
        "The model is gated or private, or does not exist. Accept its terms on its page, and log in with "
        "`hf auth login` or set HF_TOKEN."
    )
    endpoint_advice = "Check the network, and HF_ENDPOINT."

    def __init__(self, model_id: str, revision: str | None, download: bool, cache: str | None = None) -> None:
        super().__init__()
        self._cache = cache
        self.model_id, self.revision, self.download = model_id, revision, download
        self.url = f"hf://{model_id}@{revision}" if revision else f"hf://{model_id}"
        self.commit = ""
        self._named = False
        self._links: dict[str, _Link] = {}

    def pin(self, patiently: bool = True) -> None:
        """Every file then comes from one commit, wherever the branch moves."""
        if constants.HF_HUB_OFFLINE:
            raise FastconvError(f"{self.url}: it is not in the hub's cache, and HF_HUB_OFFLINE is set.")
        self._retried("", self._look_up) if patiently else self._look_up()

    def cached_snapshot(self) -> Path | None:
        """The folder in the hub's cache that holds whatever was downloaded of this revision."""
        for name in _MARKERS:
            if isinstance(found := try_to_load_from_cache(self.model_id, name, self._cache, self.revision), str):
                return Path(found.removesuffix(name))
        return None

    def lasting_name(self, key: str) -> str:
        snapshot = self.cached_snapshot() if self.download else None
        if snapshot is not None and snapshot.name == self.commit:
            return str(snapshot / key)
        return f"hf://{self.model_id}@{self.commit}/{key}".removesuffix("/")

    def _look_up(self) -> None:
        """The commit is the one that a download gets. On a mirror, the API may still name an older one."""
        with _translated_errors():
            tree = HfApi().list_repo_tree(self.model_id, revision=self.revision, recursive=True)
            files = [item for item in tree if isinstance(item, RepoFile)]
        if not files:
            raise RequestFailed(404)
        url = hf_hub_url(self.model_id, min(files, key=lambda file: file.size).path, revision=self.revision)
        with _translated_errors():
            self.commit = str(get_hf_file_metadata(url).commit_hash)
        folders: dict[str, dict[str, Status]] = {"": {}}
        for file in files:
            _add(folders, file.path, Status(False, file.size, file.blob_id))
        self.listings.update(folders)

    def _list(self, folder: str) -> dict[str, Status]:
        return {}  # `pin` has listed all that exist.

    def local_copy(self, key: str, fetch: bool) -> Path | None:
        if isinstance(cached := try_to_load_from_cache(self.model_id, key, self._cache, self.commit), str):
            return Path(cached)
        return self._retried(key, lambda: self._download(key)) if fetch and self.download else None

    def _download(self, key: str) -> Path:
        # The first goes by the revision's name, so that the cache can answer to that name offline.
        revision = self.commit if self._named else self.revision
        with _translated_errors():
            path = Path(hf_hub_download(self.model_id, key, revision=revision, cache_dir=self._cache))
        if self.commit not in path.parts:
            raise RequestFailed(412)
        self._named = True
        return path

    def _read(self, key: str, entry: Status, offset: int, target: memoryview) -> None:
        request = self._request(key)
        request.add_header("Range", f"bytes={offset}-{offset + len(target) - 1}")
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                if urlsplit(response.url).netloc != urlsplit(request.full_url).netloc:
                    self._links[key] = _Link(response.url, time.monotonic() + _LINK_SECONDS)
                if response.status != 206 and offset > _MOST_SKIPPED:
                    raise FastconvError(f"{self.url_of(key)}: the server ignores ranges. Name it as {self.model_id}.")
                if response.status != 206:
                    response.read(offset)
                filled = response.readinto(target)
        except HTTPError as error:
            raise RequestFailed(error.code) from None
        except (OSError, HTTPException):
            raise RequestFailed(None) from None
        if filled != len(target):
            raise RequestFailed(None)

    def _request(self, key: str) -> Request:
        """The hub limits how often it may be asked where a file lies, so its answer is kept for a while."""
        link = self._links.get(key)
        if link is not None and time.monotonic() < link.expires:
            return Request(link.url)
        request = Request(hf_hub_url(self.model_id, key, revision=self.commit))
        for name, value in build_hf_headers().items():
            request.add_unredirected_header(name, value)  # The token is for the hub alone.
        return request


def _add(folders: dict[str, dict[str, Status]], key: str, entry: Status) -> None:
    """Also the folders above it."""
    folder, _, name = key.rpartition("/")
    if folder not in folders:
        _add(folders, folder, Status(is_folder=True))
    folders.setdefault(folder, {})[name] = entry


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its own errors, and those of whichever HTTP library it uses.
        if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):  # The cache's disk.
            raise
        response: Any = getattr(error, "response", None)
        raise RequestFailed(getattr(response, "status_code", None)) from None
