"""Chooses the kind of destination by its name. Those in buckets are imported only when one is named."""

from __future__ import annotations

import os

from fastconv.errors import FastconvError
from fastconv.formats.gguf.files import SUFFIX
from fastconv.formats.gguf.parts import check_file_name
from fastconv.pipeline.locate import is_url, place_in_bucket
from fastconv.run.jobs import Runner
from fastconv.run.rank_group import RankGroup
from fastconv.run.to_files.destination import Conversion, Destination
from fastconv.run.to_files.local.conversion import LocalConversion
from fastconv.run.to_files.local.folder import Folder
from fastconv.run.to_files.local.lone_file import file_or_folder


def destination_at(name: str | os.PathLike[str], overwrite: bool) -> Destination:
    if not is_url(name):
        return file_or_folder(name, overwrite)
    from fastconv.run.to_files.bucket.prefix import LoneObject, Prefix

    scheme, _, rest = os.fspath(name).partition(":")
    if scheme.lower() != "s3":
        raise FastconvError(f"fastconv writes to a local folder or to s3://, but not to {scheme}://.")
    path = place_in_bucket("s3", rest.lstrip("/"))
    if not rest.endswith(SUFFIX):
        return Prefix(path, overwrite)
    check_file_name(path)
    return LoneObject(path, overwrite)


def conversion_to(destination: Destination, runner: Runner, group: RankGroup, sync: bool, resume: bool) -> Conversion:
    if isinstance(destination, Folder):
        return LocalConversion(destination, runner, group, sync, resume)
    from fastconv.run.to_files.bucket.conversion import Uploading
    from fastconv.run.to_files.bucket.prefix import Prefix

    assert isinstance(destination, Prefix)
    return Uploading(destination, runner)
