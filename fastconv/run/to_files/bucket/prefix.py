"""Which objects a conversion may create or replace, and whether they already are a conversion."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from fastconv.errors import FastconvError
from fastconv.io.location import Location, for_each, name_within
from fastconv.io.remote.buckets import Bucket
from fastconv.io.remote.path import RemotePath
from fastconv.io.remote.writing import Writer
from fastconv.pipeline.provenance import Provenance, recorded_provenance
from fastconv.run.to_files.belongings import files_below, has_rival
from fastconv.run.to_files.destination import Demands, Destination
from fastconv.run.to_files.gguf_file import GgufFile

# A reader finds each of these by one file, and every header is known before the tensors are.
_FORMATS = ("hf", "vllm", "mistral", "gguf")

# Each object's metadata names its conversion. Whatever replaces the object drops that.
_DIGEST, _PROVENANCE = "fastconv-digest", "fastconv-conversion"
_MOST_METADATA = 1800  # Bytes. S3 allows 2 kB.


class Prefix(Destination):
    """A folder in a bucket."""

    path: RemotePath

    @property
    def folder(self) -> RemotePath:
        return self.path

    @cached_property
    def writer(self) -> Writer:
        assert isinstance(self.path.store, Bucket)
        return Writer(self.path.store)

    def key_of(self, name: str) -> str:
        return str((self.folder / name).key)

    def contents(self) -> Sequence[Location]:
        return list(files_below(self.path.iterdir()))

    def versions(self) -> dict[str, object]:
        """Of each file by its name, as it is now."""
        self.path.store.listings.clear()
        return {name_within(path, self.folder): path.stat().st_mtime_ns for path in self.contents()}

    def check_demands(self, demands: Demands) -> None:
        if demands.format not in _FORMATS:
            raise FastconvError(
                f"{self}: {demands.format} cannot be written to a bucket, only {', '.join(_FORMATS)}. "
                "Convert into a local folder, and upload that."
            )
        if demands.verify:
            raise FastconvError(
                f"{self}: --verify must read the output before it is kept, which a bucket does not allow. "
                "Run `fastconv verify SRC DST` afterwards."
            )
        if demands.resume:
            raise FastconvError(f"{self}: a failed upload leaves nothing for --resume. Leave it out.")
        if demands.is_distributed:
            raise FastconvError(f"{self}: a bucket is written by one process. Start it without torchrun.")

    def check_spares(self, inputs: Iterable[Location]) -> None:
        doomed = {_spelling(path) for path in [self.path, *self.contents()]}
        for path in inputs:
            if not doomed.isdisjoint(map(_spelling, [path, *path.parents])):
                raise FastconvError(
                    f"{self}: it is or contains {path.name}, which this conversion reads. Choose another destination."
                )

    def metadata(self, made: Provenance) -> dict[str, str]:
        """For each object of that conversion."""
        return {_DIGEST: made.digest}

    def finished_conversion(self) -> Provenance | None:
        found = {name_within(path, self.folder): path.stat().st_size for path in self.contents()}
        made = self._claimed() if found else None
        if made is None or not made.sizes.items() <= found.items() or self._has_rival(found.keys() - made.sizes.keys()):
            return None
        return made if self.all_belong_to(made, made.sizes) else None

    def all_belong_to(self, made: Provenance, names: Iterable[str]) -> bool:
        return set(for_each(self._digest, [self.folder / name for name in names])) == {made.digest}

    def _claimed(self) -> Provenance | None:
        return recorded_provenance(self.path)

    def _has_rival(self, added: Iterable[str]) -> bool:
        return has_rival(name for name in added if "/" not in name)

    def _digest(self, path: Location) -> str | None:
        return self.writer.metadata("/".join(path.parts)).get(_DIGEST)


class LoneObject(GgufFile[RemotePath], Prefix):
    """A URL that ends in `.gguf`."""

    def metadata(self, made: Provenance) -> dict[str, str]:
        """The sizes of many parts would not fit, and the listing has them."""
        text = json.dumps(made._replace(sizes={}, warnings=[]), separators=(",", ":"))
        with_warnings = json.dumps(made._replace(sizes={}), separators=(",", ":"))
        kept = with_warnings if len(with_warnings) <= _MOST_METADATA else text
        return super().metadata(made) | {_PROVENANCE: kept, "fastconv-files": str(len(made.sizes))}

    def _claimed(self) -> Provenance | None:
        sizes = {path.name: path.stat().st_size for path in self.contents()}
        metadata = self.writer.metadata(self.key_of(next(iter(sizes))))
        with suppress(ValueError, LookupError, TypeError):  # Another program wrote it.
            if int(metadata["fastconv-files"]) == len(sizes):
                return Provenance(*json.loads(metadata[_PROVENANCE]))._replace(sizes=sizes)
        return None


def _spelling(path: Location) -> str:
    """A URL that the user named may have become a `Path`, which drops one of the two slashes."""
    return str(path).replace("://", ":/")
