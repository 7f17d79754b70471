"""The side files, other than a tokenizer's, that a GGUF source's settings stand for."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from fastconv.formats.gguf.architecture import architecture_of
from fastconv.formats.gguf.config import own_entries, wrapper_for
from fastconv.formats.gguf.files import is_projector
from fastconv.formats.gguf.parts import settings_file
from fastconv.formats.gguf.pooling import MODULES, POOLING, pooling_files
from fastconv.formats.gguf.projector import PROCESSORS, processor_file
from fastconv.io.gguf import SUFFIX, read_gguf
from fastconv.io.location import Location
from fastconv.io.view import File
from fastconv.planning.plan import Document


def with_inner_files(read: Collection[Location], beside: Mapping[str, Document]) -> dict[str, Document]:
    """`read` are the files that hold the weights. Those `beside` them say more, so they win."""
    first = settings_file(read)
    if first is None:
        return dict(beside)
    metadata, made = read_gguf(File.at(first)).settings, []
    stored = own_entries(metadata)
    if MODULES not in beside:
        made += pooling_files(stored.get(POOLING), stored.get("embedding_length"))
    tower = next((path for path in read if path.suffix == SUFFIX and is_projector(path)), None)
    if tower is not None and not any(name in beside for name in PROCESSORS):
        clip = own_entries(read_gguf(File.at(tower)).settings)
        if wrapper := wrapper_for(metadata, clip):
            made.append(processor_file(architecture_of(wrapper.sample_model), clip))
    return {file.name: file for file in made} | dict(beside)
