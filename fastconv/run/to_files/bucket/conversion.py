"""Takes a plan from nothing to objects in a bucket.

A bucket has no lock and no rename. But an upload is invisible until it is completed, so all the work is done first.
Then the old objects go and the new ones appear, in an order in which a reader finds a whole checkpoint or none.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from posixpath import basename

from fastconv.errors import FastconvError
from fastconv.formats.folders import CONFIG
from fastconv.formats.hf import PIPELINE_INDEX
from fastconv.formats.meta.params import PARAMS
from fastconv.formats.record import RECORD
from fastconv.io.location import Location
from fastconv.io.remote.writing import Taken
from fastconv.pipeline.provenance import Provenance
from fastconv.pipeline.target import Plan
from fastconv.planning.plan import Document
from fastconv.run.jobs import Runner
from fastconv.run.to_files.bucket.filling import fill, frame_of
from fastconv.run.to_files.bucket.parts import Requests, Upload, part_size
from fastconv.run.to_files.bucket.prefix import Prefix
from fastconv.run.to_files.destination import Conversion, IsWanted, Progress, Verifier

_OPENERS = (CONFIG, PARAMS, PIPELINE_INDEX)  # No loader takes a folder without its own.
_COPY_BYTES = 8 << 20
_RIVAL_WAITS = (0.5, 1, 2, 4, 8, 15, 30)  # In seconds, for another run to finish its commit.

log = logging.getLogger("fastconv")


class Uploading(Conversion):
    def __init__(self, destination: Prefix, runner: Runner) -> None:
        super().__init__()
        self._destination, self._runner = destination, runner
        self._found: dict[str, object] = {}  # The versions of the objects that may be replaced.
        self._accepts_rival = False
        self._uploads: dict[str, Upload] = {}
        self._small: dict[str, bytes] = {}
        self._names: list[str] = []
        self._withdrawn: list[list[str]] = []  # What to delete again, if the run ends now.
        self._memory = runner.machine.memory // 4  # Once for unfinished parts, and once for those on their way.
        runner.sources.remote.keep_close(runner.machine.memory, runner.machine.computing_threads)
        self._requests = Requests(self._memory)
        self.callback(self._abort)

    def reserve(self, inputs: Iterable[Path], is_wanted: IsWanted | None) -> Provenance | None:
        if is_wanted and (found := self._destination.finished_conversion()) and is_wanted(found):
            return found
        self._accepts_rival = is_wanted is not None
        self._found = self._destination.versions()
        self._destination.check_spares(inputs)
        self._destination.check()
        return None

    def write(self, plan: Plan, made: Provenance, progress: Progress | None, verifier: Verifier | None) -> None:
        assert verifier is None
        self._made, size = made, plan.size
        self._destination.check_spares(plan.inputs())
        self._runner.check(plan.equalities)
        large = self._begin(plan)
        report = progress or (lambda done, total: None)
        fill(plan.tensor_files, self._uploads, self._runner, self._memory, lambda done: report(done, size))
        for name, source in large.items():
            _copy(source, self._uploads[name])
        for upload in self._uploads.values():
            upload.flush()
        self._requests.wait()
        self._runner.check_sources_unchanged()
        report(size, size)

    def _begin(self, plan: Plan) -> dict[str, Location]:
        """Starts every upload. Returns the documents that are too large to be held until the commit."""
        destination, large = self._destination, {}
        upload = partial(Upload, destination.writer, self._requests)
        for file in plan.files:
            if not isinstance(file, Document):
                self._uploads[file.name] = upload(destination.key_of(file.name), file.size, frame_of(file))
            elif isinstance(file.content, bytes):
                self._small[file.name] = file.content
            elif file.size <= part_size(file.size):
                self._small[file.name] = file.content.read_bytes()
            else:
                self._uploads[file.name] = upload(destination.key_of(file.name), file.size, [])
                large[file.name] = file.content
        if not destination.keeps_record:
            del self._small[RECORD]
        self._names = [*self._small, *self._uploads]
        for started in self._uploads.values():
            self._requests.start(partial(started.begin, destination.metadata(self._made)))
        self._requests.wait()
        return large

    def commit(self) -> list[str]:
        try:
            if self._destination.versions() != self._found:
                raise Taken
            steps = _in_steps(self._names)
            if [*self._found] == self._names and len(self._names) == 1:  # One object takes another's place at once.
                self._publish(self._names[0], only_if_new=False)
            else:
                self._replace(steps)
        except Taken:
            self._yield_to_rival()
        self._destination.path.store.listings.clear()
        return []

    def _replace(self, steps: list[list[str]]) -> None:
        """The first object is created only if it is new, so that of two runs, one gets no further."""
        for step in reversed(_in_steps(self._found)):
            self._side_by_side(self._delete, step)
        (first,), *rest = steps
        self._publish(first, only_if_new=True)
        self._withdrawn = steps
        for step in rest[:-1]:
            self._side_by_side(partial(self._publish, only_if_new=False), step)
        if rest:
            self._finish([name for step in steps[:-1] for name in step], steps[-1])
        self._withdrawn = []

    def _finish(self, published: list[str], last: list[str]) -> None:
        """A run that replaces the same checkpoint may have deleted the first object, and then gone on beside this."""
        if not self._destination.all_belong_to(self._made, published):
            self._withdrawn = []  # They may be the other run's by now.
            raise Taken
        self._side_by_side(partial(self._publish, only_if_new=False), last)
        if not self._destination.all_belong_to(self._made, published):
            self._withdrawn = [last]  # So that no loader takes a mixture.
            raise Taken

    def _side_by_side(self, request: Callable[[str], None], names: Iterable[str]) -> None:
        for name in names:
            self._requests.start(partial(request, name))
        self._requests.wait()

    def _delete(self, name: str) -> None:
        self._destination.writer.delete(self._destination.key_of(name))

    def _publish(self, name: str, only_if_new: bool) -> None:
        destination = self._destination
        if name in self._uploads:
            self._uploads[name].complete(only_if_new)
        else:
            metadata = destination.metadata(self._made)
            destination.writer.put(destination.key_of(name), self._small[name], metadata, only_if_new)

    def _yield_to_rival(self) -> None:
        """With `--if-needed`, it does not matter which run's objects these are, if the conversion is the same."""
        for seconds in _RIVAL_WAITS if self._accepts_rival else ():
            self._destination.path.store.listings.clear()
            if found := self._destination.finished_conversion():
                if found.digest == self._made.digest:
                    return
                break
            time.sleep(seconds)
        raise FastconvError(f"{self._destination}: something else wrote there meanwhile, so this output was not kept.")

    def _abort(self) -> None:
        """The parts of an unfinished upload would be paid for, though no listing shows them."""
        self._requests.close()
        try:
            for upload in self._uploads.values():
                upload.abort()
            for step in reversed(self._withdrawn):
                for name in step:
                    self._delete(name)
        except FastconvError as error:
            log.warning("Unfinished uploads or files remain at %s. %s", self._destination, error)


def _in_steps(names: Iterable[str]) -> list[list[str]]:
    """The order in which files appear. They disappear in the opposite one, and the first step has one file.

    The record goes first, so that `--overwrite` knows the files of a commit that was cut short. An index goes before
    its shards, so that some of them cannot pass for all. What makes a folder loadable goes last.
    """
    steps: dict[tuple[int, int], list[str]] = {}
    for name in sorted(names):
        steps.setdefault(_step_of(name), []).append(name)
    ordered = [steps[step] for step in sorted(steps)]
    if ordered and len(ordered[0]) > 1:
        ordered[:1] = [ordered[0][:1], ordered[0][1:]]
    return ordered


def _step_of(name: str) -> tuple[int, int]:
    if name == RECORD:
        return 0, 0
    if basename(name) in _OPENERS:
        return 4, -name.count("/")
    if name.endswith(".gguf"):
        is_opened_first = not name.startswith("mmproj-") and ("-of-" not in name or "-00001-of-" in name)
        return (3 if is_opened_first else 2), 0
    return (2 if name.endswith(".safetensors") else 1), 0


def _copy(source: Location, upload: Upload) -> None:
    with source.open("rb") as stream:
        offset = 0
        while data := stream.read(_COPY_BYTES):
            upload.write(offset, memoryview(data))
            offset += len(data)
