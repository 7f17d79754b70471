"""Chooses the kind of destination by its name. All but a folder are imported only when one is named."""

from __future__ import annotations

import os
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.io.gguf import SUFFIX
from fastconv.pipeline.locate import is_url, place_in_bucket
from fastconv.run.jobs import Runner
from fastconv.run.rank_group import RankGroup
from fastconv.run.to_files.destination import Conversion, Destination
from fastconv.run.to_files.local.conversion import LocalConversion
from fastconv.run.to_files.local.folder import Folder


def destination_at(name: str | os.PathLike[str], overwrite: bool) -> Destination:
    if not is_url(name):
        return _file_or_folder(name, overwrite)
    from fastconv.run.to_files.bucket.prefix import LoneObject, Prefix

    scheme, _, rest = os.fspath(name).partition(":")
    if scheme.lower() != "s3":
        raise FastconvError(f"fastconv writes to a local folder or to s3://, but not to {scheme}://.")
    path = place_in_bucket("s3", rest.lstrip("/"))
    return LoneObject(path, overwrite) if rest.endswith(SUFFIX) else Prefix(path, overwrite)


def _file_or_folder(path: str | os.PathLike[str], overwrite: bool) -> Folder:
    """A folder that has such a name stays a folder. A link in the file's place is replaced, not what it points to."""
    file = Path(os.path.expanduser(path))
    if file.suffix != SUFFIX or os.fspath(path).endswith(os.sep) or file.is_dir():
        return Folder.at(path, overwrite)
    from fastconv.run.to_files.local.lone_file import LoneFile

    return LoneFile(Path(os.path.realpath(file.parent), file.name), overwrite)


def conversion_to(destination: Destination, runner: Runner, group: RankGroup, sync: bool, resume: bool) -> Conversion:
    if isinstance(destination, Folder):
        return LocalConversion(destination, runner, group, sync, resume)
    from fastconv.run.to_files.bucket.conversion import Uploading
    from fastconv.run.to_files.bucket.prefix import Prefix

    assert isinstance(destination, Prefix)
    return Uploading(destination, runner)
