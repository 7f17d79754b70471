"""Megatron's `fsdp_dtensor` and `torch_dcp` formats: torch's own distributed checkpoint of a rank file's dict.

Layers and experts keep their numbers, and a gated MLP's first matrix may come as two.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.chunks import end_to_end
from fastconv.io.distcp import Index, read_item
from fastconv.io.location import Location
from fastconv.io.view import File
from fastconv.planning.binding import Stored
from fastconv.settings.checks import Entries

_WEIGHTS = "model."
_GATE, _UP = "_w", "_v"
_EXPERT = re.compile(
    r"(?P<mlp>.*\.experts\.)(?:local_experts\.(?P<inner>[0-9]{1,6})\.)?"
    r"(?P<name>linear_fc[12]\.(?:weight|bias))(?P<last>[0-9]{1,6})?"
)
_ADVICE = "Save the checkpoint with --ckpt-format torch_dist, which can be read."


def saved_common(index: Index, files: Mapping[str, File]) -> dict[str, Any]:
    """Each entry beside the weights is an item of its own, and so is each argument if they were a dict."""

    def value(name: str) -> object:
        return read_item(files[index.objects[name].file], index.objects[name]).root

    if "args" in index.objects:
        return {"args": value("args")}
    return {"args": {name.removeprefix("args."): value(name) for name in index.objects if name.startswith("args.")}}


def as_torch_dist(tensors: Mapping[str, Stored], args: Entries, path: Location) -> dict[str, Stored]:
    """The same tensors as `torch_dist` has them when it numbers the layers."""
    if not any(key.startswith(_WEIGHTS) for key in tensors):
        raise FastconvError(
            f"{path.with_name('metadata.json')}: this file is missing, and {path.name} is not that of a "
            "fsdp_dtensor checkpoint. Copy or download the checkpoint again."
        )
    weights = {key.removeprefix(_WEIGHTS): stored for key, stored in tensors.items() if key.startswith(_WEIGHTS)}
    if args.get("tensor_model_parallel_size") not in (None, 1) and not args.get("squared_relu"):
        whole = [key for key in weights if re.search(r"linear_fc1\.weight[0-9]*$", key) and "vision" not in key]
        if whole:  # Each rank's gate and up rows would lie together.
            raise FastconvError(f"{path}: this fsdp_dtensor checkpoint has {whole[0]} fused, with TP. {_ADVICE}")
    return _with_stacked_experts(_with_fused_gates(weights, path), path)


def _with_fused_gates(weights: Mapping[str, Stored], path: Location) -> dict[str, Stored]:
    found = dict(weights)
    for key in [key.removesuffix(_GATE) for key in weights if key.endswith(_GATE) and ".linear_fc1." in key]:
        gate, up = found.pop(key + _GATE), found.pop(key + _UP, None)
        if up is None or up.shape != gate.shape or not gate.shape or key in found:
            raise FastconvError(f"{path}: {key}{_GATE} needs a {key}{_UP} of the same shape, and no {key}.")
        found[key] = end_to_end([gate, up])
    return found


def _with_stacked_experts(weights: Mapping[str, Stored], path: Location) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    experts: dict[str, list[tuple[int, Stored]]] = defaultdict(list)
    for key, stored in weights.items():
        match = _EXPERT.fullmatch(key)
        if match and (number := match["inner"] or match["last"]):
            experts[f"{match['mlp']}experts.{match['name']}"].append((int(number), stored))
        else:
            found[key] = stored
    for key, own in experts.items():
        first = own[0][1]
        if sorted(number for number, _ in own) != list(range(len(own))) or any(s.shape != first.shape for _, s in own):
            raise FastconvError(f"{path}: the experts of {key} have gaps, repeats or different shapes. {_ADVICE}")
        chunks = [
            ((number, *start), view._replace(shape=(1, *view.shape), strides=(0, *view.strides)))
            for number, stored in own
            for start, view in stored.chunks
        ]
        found[key] = Stored(first.origin, (len(own), *first.shape), chunks)
    return found
