"""A repository on the Hugging Face hub, at one commit."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fastconv.errors import FastconvError
from fastconv.io.remote.ranges import Connections, RangesIgnored, wait_asked_in
from fastconv.io.remote.store import Chunks, RequestFailed, Status, Store

_TIMEOUT_SECONDS = 60
_MARKERS = (
    "config.json", "adapter_config.json", "params.json", "fastconv.json", "transformer/config.json",
    "model.safetensors", "model.safetensors.index.json",  # A server downloads only the weights into its own folder.
)  # fmt: skip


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
        self._links: dict[str, str] = {}
        self._linking: dict[str, threading.Lock] = {}
        self._connections = Connections()

    def pin(self, patiently: bool = True) -> None:
        """Every file then comes from one commit, wherever the branch moves."""
        if constants.HF_HUB_OFFLINE:
            raise FastconvError(f"{self.url}: it is not in the hub's cache, and HF_HUB_OFFLINE is set.")
        self.retried("", self._look_up) if patiently else self._look_up()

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
        return self.retried(key, lambda: self._download(key)) if fetch and self.download else None

    def _download(self, key: str) -> Path:
        # The first goes by the revision's name, so that the cache can answer to that name offline.
        revision = self.commit if self._named else self.revision
        with _translated_errors():
            path = Path(hf_hub_download(self.model_id, key, revision=revision, cache_dir=self._cache))
        if self.commit not in path.parts:
            raise RequestFailed(412)
        self._named = True
        return path

    def chunks(self, key: str, entry: Status, start: int, end: int) -> Chunks:
        link = self._link(key)
        is_hubs_own = urlsplit(link)[:2] in (urlsplit(constants.ENDPOINT)[:2], ("https", "huggingface.co"))
        try:  # The token is for the hub alone.
            yield from self._connections.chunks(link, build_hf_headers() if is_hubs_own else {}, start, end)
        except RangesIgnored:
            raise FastconvError(f"{self.url_of(key)}: the server ignores ranges. Name it as {self.model_id}.") from None
        except RequestFailed as failure:
            if is_hubs_own or failure.status not in (400, 401, 403, 410):
                raise
            with self._linking[key]:  # The link has expired. If access has ended, the hub will say so.
                if self._links.get(key) == link:
                    del self._links[key]
            raise RequestFailed(403, wait=0) from None

    def _link(self, key: str) -> str:
        """Where the file lies. The hub limits how often it may be asked, so one thread asks, and the answer is kept.

        It signs a link for the range that the question names. This one names none, so its link serves all.
        """
        with self._linking.setdefault(key, threading.Lock()):
            if key not in self._links:
                url = hf_hub_url(self.model_id, key, revision=self.commit)
                with _translated_errors():  # Left to itself, the client would ask for Xet's description instead.
                    found = get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS, headers={"Accept": "*/*"})
                self._links[key] = urljoin(url, found.location)
            return self._links[key]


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
        if response is None:
            raise RequestFailed(None) from None
        raise RequestFailed(response.status_code, wait_asked_in(response.status_code, response.headers)) from None
