"""Finds a source: on disk, in object storage, or on the Hugging Face hub."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.remote.path import RemotePath
from fastconv.io.remote.store import RequestFailed

SourceName = str | os.PathLike[str] | Location

log = logging.getLogger("fastconv")

# `Path` drops one of the two slashes.
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://?(?P<rest>.*)", re.DOTALL)
_MODEL_ID = r"\w[\w.-]*/\w[\w.-]*"
_HUB_PLACE = re.compile(rf"(?P<id>{_MODEL_ID})(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?(?:/(?P<key>.*))?", re.ASCII)

_hub_cache: ContextVar[str | None] = ContextVar("hub_cache", default=None)


@contextmanager
def downloading_to(folder: str | None) -> Iterator[None]:
    """The cache for every model id that the block locates, also an adapter's base. None is the hub's usual one."""
    token = _hub_cache.set(folder)
    try:
        yield
    finally:
        _hub_cache.reset(token)


def is_url(name: object) -> bool:
    return isinstance(name, RemotePath) or _URL.fullmatch(str(name)) is not None


def locate(source: SourceName, revision: str | None = None, download: bool = True) -> Location:
    """Text of the form `owner/name` that is not a local path is a model id.

    revision: Of a model on the hub. It means nothing for any other source.
    download: Whether the files of a model id go into the hub's cache as they are read. A URL's never do.
    """
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    if os.path.exists(path):
        return path
    if url := _URL.fullmatch(os.fspath(source)):
        found = _at_url(url["scheme"].lower(), url["rest"], revision)
        if not found.exists():
            raise FastconvError(f"{found}: it does not exist. Check the spelling.")
        return found
    if isinstance(source, str) and re.fullmatch(_MODEL_ID, source, re.ASCII):
        return _model(source, revision, download)
    raise FastconvError(f"{source}: no such file or folder. A model id has the form owner/name.")


def locate_revision(source: SourceName, revision: str | None, download: bool = True) -> Location:
    """As `locate`, for a revision that the user named, and that must not be ignored."""
    if revision is not None and isinstance(source, str | os.PathLike):
        on_hub = str(source).startswith("hf:") or not (is_url(source) or os.path.exists(Path(source).expanduser()))
        if not on_hub:
            raise FastconvError(
                f"--revision {revision}: only a model on the hub has revisions, and this source is none."
            )
    return locate(source, revision, download)


def lasting_name(source: Location) -> str:
    """What names the same weights in another folder and on another day."""
    if not isinstance(source, RemotePath):
        return os.path.abspath(str(source))
    return source.store.lasting_name("/".join(source.parts))


def _at_url(scheme: str, rest: str, revision: str | None) -> RemotePath:
    if scheme == "hf":
        return _hub_place(rest, revision)
    from fastconv.io.remote.buckets import SERVICES

    if scheme not in SERVICES:
        raise FastconvError(f"{scheme}:// is not a kind of URL that fastconv reads: {', '.join(SERVICES)} or hf.")
    return place_in_bucket(scheme, rest)


def place_in_bucket(scheme: str, rest: str) -> RemotePath:
    """Whether or not anything is there. `rest` follows the two slashes."""
    bucket, _, key = rest.partition("/")
    # A URL is printed and stored, so it must hold no secret. Nor is it repeated here.
    if "?" in rest or not re.fullmatch(r"[\w.-]+", bucket):
        raise FastconvError(f"expected {scheme}://bucket/folder. Credentials go into the service's usual variables.")
    from fastconv.io.remote.buckets import Bucket

    return RemotePath(Bucket(scheme, bucket)) / key.strip("/")


def _hub_place(rest: str, revision: str | None) -> RemotePath:
    from fastconv.io.remote.hub import Repository  # Slow to import.

    place = _HUB_PLACE.fullmatch(rest)
    if place is None or "?" in rest:
        raise FastconvError("expected hf://owner/name, perhaps with @revision and /folder.")
    if revision and place["revision"] not in (None, revision):
        raise FastconvError(f"hf://{rest} names another revision than --revision {revision}. Leave one out.")
    repository = Repository(place["id"], place["revision"] or revision, download=False)
    repository.pin()
    return RemotePath(repository) / (place["key"] or "").strip("/")


def _model(model_id: str, revision: str | None, download: bool) -> Location:
    from fastconv.io.remote.hub import Repository

    repository = Repository(model_id, revision, download, _hub_cache.get())
    cached = repository.cached_snapshot()
    try:
        repository.pin(patiently=cached is None)
    except (RequestFailed, FastconvError) as error:
        was_denied = isinstance(error, RequestFailed) and not error.may_pass
        if cached is None or was_denied:
            cause = repository.explained("", error.status) if isinstance(error, RequestFailed) else error
            raise FastconvError(f"{model_id}: no such folder, so it was taken for a model id.\n  {cause}") from None
        if cached.name != revision:  # As in transformers, the cache stands in for a hub that cannot be asked.
            log.warning("%s: the hub cannot be asked, so its cached commit %s is used.", model_id, cached.name)
        return cached
    return RemotePath(repository)
