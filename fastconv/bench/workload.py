"""What a run of the benchmark works on, and how hard it tries."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fastconv.api import plan
from fastconv.arguments import Origin
from fastconv.bench import models
from fastconv.bench.timing import Effort
from fastconv.errors import FastconvError
from fastconv.pipeline.locate import is_url, lasting_name, locate
from fastconv.run.to_files.local.disk import flush, free_space
from fastconv.units import format_size


@dataclass(frozen=True)
class Workload:
    path: Path
    name: str
    format: str
    files: list[Path]

    @classmethod
    def at(cls, path: Path, name: str) -> Workload:
        planned = plan(path, "hf")
        return cls(path, name, planned.source_format, sorted({Path(str(file)) for file in planned.inputs()}))

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def safetensors(self) -> list[Path]:
        """The files for the peers, which read nothing else."""
        return [file for file in self.files if file.suffix == ".safetensors"] if self.format == "hf" else []

    def __str__(self) -> str:
        return f"{self.name}, {format_size(self.size)}"


def _folder_of(source: str) -> Path:
    """The other tools need the files on this machine."""
    if is_url(source):
        raise FastconvError(f"{source}: the benchmark needs a local folder or a model id.")
    found = locate(source)
    Origin(found).open(None, None).download()
    return Path(lasting_name(found))


@dataclass(frozen=True)
class BenchOptions:
    """scratch: An empty folder, on the disk that is to be measured.
    asked_threads: What --threads says. Without it, `threads` is the CPU's default, and some work has another.
    """

    scratch: Path
    source: str | None
    threads: int
    quick: bool = False
    full: bool = False
    gpu: str = "cuda:0"
    asked_threads: int | None = None
    kind: str | None = None  # The model that is made for want of a source, if not a Llama. See `models.KINDS`.

    def effort(self, kernel: bool = False) -> Effort:
        if self.quick:
            return Effort(3, 1)
        if kernel:
            return Effort(31, 5) if self.full else Effort(11, 0.3)
        return Effort(7, 30) if self.full else Effort(3, 6)

    @cached_property
    def model(self) -> Workload:
        if self.source:
            return Workload.at(_folder_of(self.source), self.source)
        config, name = (models.SMALL, "a small Llama") if self.quick else (models.REFERENCE, "the reference Llama")
        if self.kind:
            full, small = models.KINDS[self.kind]
            config, name = small if self.quick else full, self.kind
        self.need_space(models.size_of(config))
        models.write_model(self.scratch / "model", config)
        flush(self.scratch / "model/model.safetensors")  # Or writing it back would take a core from some contender.
        return Workload.at(self.scratch / "model", name)

    @contextmanager
    def with_model(self, kind: str) -> Iterator[BenchOptions]:
        """For a section that has a model of its own."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            yield replace(self, scratch=Path(scratch), source=None, kind=kind)

    def need_space(self, size: int) -> None:
        if (free := free_space(self.scratch)) is not None and free < size:
            raise FastconvError(
                f"{self.scratch.parent}: the benchmark needs {format_size(size)}, and {format_size(free)} is free. "
                "Choose another folder with --dir, or use --quick."
            )
