"""The `mmproj` file, in which llama.cpp keeps a vision tower. Its tensors are rows of the model's one table."""

from __future__ import annotations

from collections.abc import Sequence

from fastconv.errors import FastconvError
from fastconv.formats.base import Target
from fastconv.formats.gguf.architecture import Architecture
from fastconv.formats.gguf.config import ARCHITECTURE, stored_values
from fastconv.io.gguf import BY_DTYPE, Entry, frame_gguf
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.planning.model import Config
from fastconv.planning.plan import Output, TensorFile

FILE = "mmproj-model.gguf"
_PROCESSORS = ("processor_config.json", "preprocessor_config.json")  # In the order that transformers prefers.
_STATISTICS = ("image_mean", "image_std")
_USUAL = [0.5, 0.5, 0.5]  # For both, in every release that has such a file here.


def projector_file(target: Target, architecture: Architecture, outputs: Sequence[Output]) -> TensorFile:
    """--quant leaves a tower alone: it is small, and sensitive."""
    processor = _image_processor(target)
    own: Config = {f"vision.{name}": _channels(processor, name) for name in _STATISTICS}
    own |= {"has_vision_encoder": True, **architecture.projector}
    metadata = {ARCHITECTURE: "clip", "general.type": "mmproj"} | stored_values("clip", own)
    entries = [Entry(output.key, BY_DTYPE[output.dtype], output.shape) for output in outputs]
    return TensorFile(FILE, frame_gguf(metadata, entries), list(outputs))


def _image_processor(target: Target) -> Config:
    files: dict[str, Location] = {f.name: f.content for f in target.side_files if not isinstance(f.content, bytes)}
    for name in filter(files.__contains__, _PROCESSORS):
        found = read_json(files[name])
        if name == _PROCESSORS[0]:
            found = found.get("image_processor") or {}
        if isinstance(found, dict) and all(found.get(statistic) for statistic in _STATISTICS):
            if found.get("do_normalize") is False:
                return {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
            return found
    target.notes.remarks.append(f"no {_PROCESSORS[1]} says how pixels are normalized, so {FILE} has the releases' 0.5.")
    return dict.fromkeys(_STATISTICS, _USUAL)


def _channels(processor: Config, name: str) -> list[float]:
    values = processor[name] if isinstance(processor[name], list) else [processor[name]] * 3
    if len(values) != 3 or not all(isinstance(value, int | float) and abs(value) < 1e30 for value in values):
        raise FastconvError(f"the image processor's {name} is {processor[name]!r}, but must be three numbers.")
    return list(map(float, values))
