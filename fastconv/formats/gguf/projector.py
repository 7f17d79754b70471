"""The `mmproj` file, in which llama.cpp keeps a vision tower. Its tensors are rows of the model's one table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fastconv.errors import FastconvError
from fastconv.families.dialects import InGguf
from fastconv.formats.gguf.architecture import architecture_of
from fastconv.formats.gguf.config import ARCHITECTURE, own_entries, stored_values, wrapper_for
from fastconv.formats.gguf.parts import STEM, TOWER, Metadata, metadata_in
from fastconv.io.gguf import BY_DTYPE, SUFFIX, Entry, frame_gguf
from fastconv.io.json_files import json_bytes
from fastconv.io.location import Location
from fastconv.notes import Notes
from fastconv.planning.model import Config
from fastconv.planning.plan import Document, Output, TensorFile

FILE = TOWER + STEM + SUFFIX
PROCESSORS = ("processor_config.json", "preprocessor_config.json")  # In the order that transformers prefers.
_STATISTICS = ("image_mean", "image_std")
_USUAL = [0.5, 0.5, 0.5]  # For both, in every release that has such a file here.


def projector_file(
    architecture: InGguf, outputs: Sequence[Output], side_files: Mapping[str, Document], notes: Notes
) -> TensorFile:
    """--quant leaves a tower alone: it is small, and sensitive."""
    processor = _image_processor(side_files, notes)
    own: Config = {f"vision.{name}": _channels(processor, name) for name in _STATISTICS}
    own |= {"has_vision_encoder": True, **architecture.projector}
    metadata = {ARCHITECTURE: "clip", "general.type": "mmproj"} | stored_values("clip", own)
    entries = [Entry(output.key, BY_DTYPE[output.dtype], output.shape) for output in outputs]
    return TensorFile(FILE, frame_gguf(metadata, entries), list(outputs))


def processor_files(metadata: Metadata, tower: Location | None) -> list[Document]:
    """transformers' file for preparing images, if the model that `metadata` describes has this tower."""
    clip = own_entries(metadata_in(tower))
    wrapper = wrapper_for(metadata, clip)
    if wrapper is None:
        return []
    statistics = {name: clip.get(f"vision.{name}") for name in _STATISTICS}
    checked = {name: _channels(statistics, name) for name in _STATISTICS}
    return [Document(PROCESSORS[1], json_bytes(architecture_of(wrapper.sample_model).image_processor(clip) | checked))]


def _image_processor(files: Mapping[str, Document], notes: Notes) -> Config:
    for name in filter(files.__contains__, PROCESSORS):
        found = files[name].read_json()
        if name == PROCESSORS[0]:
            found = found.get("image_processor") or {}
        if isinstance(found, dict) and all(found.get(statistic) for statistic in _STATISTICS):
            if found.get("do_normalize") is False:
                return {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
            return found
    notes.remarks.append(f"no {PROCESSORS[1]} says how pixels are normalized, so {FILE} has the releases' 0.5.")
    return dict.fromkeys(_STATISTICS, _USUAL)


def _channels(processor: Config, name: str) -> list[float]:
    values = processor[name] if isinstance(processor[name], list) else [processor[name]] * 3
    if len(values) != 3 or not all(isinstance(value, int | float) and abs(value) < 1e30 for value in values):
        raise FastconvError(f"the image processor's {name} is {processor[name]!r}, but must be three numbers.")
    return list(map(float, values))
