"""A model that peft has wrapped holds its base and its adapter in one state dict. This parts them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fastconv.errors import FastconvError
from fastconv.formats.base import InnerAdapter, Source
from fastconv.formats.chunks import as_output
from fastconv.formats.training.steps import PathToWeights, first_with
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.planning.binding import Stored
from fastconv.planning.model import Config
from fastconv.planning.plan import Output, gathered_view

VERL_SETTINGS = "lora_train_meta.json"
_PEFT_SETTINGS = "adapter_config.json"
_PREFIX = "base_model.model."
_OF_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)(\.|$)")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_WRAPPED_PARAMETER = re.compile(r"(\w+)(?:\.base_layer)+\.(\w+)$")


def split_off_adapter(
    tensors: Mapping[str, Stored], way: PathToWeights, source: Source
) -> tuple[Mapping[str, Stored], InnerAdapter | None]:
    """The base model's tensors under its own names, of which there may be none, and the adapter."""
    if not any(key.startswith(_PREFIX) for key in tensors):
        return tensors, None
    has_base = any(".base_layer." in key and not key.endswith(".bias") for key in tensors)
    base, views = {}, {}
    for key, stored in tensors.items():
        if has_base and not _OF_ADAPTER.search(key):
            base[_WRAPPERS.sub("", key.removeprefix(_PREFIX))] = stored
        elif 0 not in stored.shape:
            views[key] = _whole_view(key, stored, source)
    return base, InnerAdapter(way.folders[-1], views, *_settings(tensors, way))


def _whole_view(key: str, stored: Stored, source: Source) -> View:
    """An adapter is not bound like a model, so its replicas are compared here."""
    if isinstance(stored.content, View):
        return stored.content
    firsts = dict(reversed(stored.chunks))
    pairs = [(Output.of(key, firsts[at]), Output.of(key, view)) for at, view in stored.chunks if view != firsts[at]]
    if pairs and source.compare and source.options["replicas"] == "check" and not source.compare(pairs):
        raise FastconvError(
            f"{stored.origin}: the ranks' copies of {key} differ. "
            "To go on from the first, pass --src-opt replicas=first."
        )
    return gathered_view(as_output(key, stored))


def _settings(tensors: Mapping[str, Stored], way: PathToWeights) -> tuple[Config, Location]:
    """As in peft's own file, and where they come from. They lack `lora_alpha` if nothing records it."""
    weights = way.folders[-1]
    if folder := first_with(_PEFT_SETTINGS, iter([weights / "lora_adapter", *way.places(look_above=True)])):
        return {"lora_alpha": 8} | read_json(folder / _PEFT_SETTINGS), folder / _PEFT_SETTINGS  # peft's default.
    wrapped = filter(None, map(_WRAPPED_PARAMETER.search, tensors))
    ranks = [stored.shape[0] for key, stored in tensors.items() if ".lora_A." in key and stored.shape]
    shown: Config = {
        "r": min(ranks, default=None),
        "use_dora": any(".lora_magnitude_vector" in key for key in tensors),
        "target_parameters": sorted({f"{m[1]}.{m[2]}" for m in wrapped if m[2] not in ("weight", "bias")}),
    }
    path = weights / VERL_SETTINGS
    recorded = read_json(path) if path.exists() else {}
    # verl writes an alpha of 0 when it does not know it.
    return shown | {name: value for name, value in recorded.items() if value}, path
