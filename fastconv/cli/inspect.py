"""`fastconv inspect`."""

from collections import Counter
from dataclasses import asdict
from math import prod
from typing import Any

from fastconv.arguments import Origin
from fastconv.cli.convert import ConfigFile, From, Json, Revision, Src, SrcOpt, parse_options
from fastconv.cli.terminal import say, say_json, say_table
from fastconv.errors import FastconvError
from fastconv.formats import all_formats
from fastconv.formats.base import Format
from fastconv.pipeline.source import Opened
from fastconv.pipeline.summary import notes_data, notes_text
from fastconv.pipeline.target import fitting_tp_sizes
from fastconv.planning.compose import logical_output
from fastconv.planning.inputs import input_files
from fastconv.planning.layout import Layout
from fastconv.planning.model import Model
from fastconv.planning.plan import Dequantized
from fastconv.planning.tensors import Tensor
from fastconv.units import format_size


def inspect(
    src: Src,
    source: From = None,
    revision: Revision = None,
    config: ConfigFile = None,
    src_opt: SrcOpt = None,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint is and what it can become, from its headers alone."""
    opened = Origin(src, source, config, parse_options(src_opt, "--src-opt"), revision=revision).open(None, None)
    facts = _facts(opened)
    if as_json:
        say_json(facts | notes_data(opened.notes))
        return
    stages = opened.layout.layers or ()
    counts = "".join(f", {count} {axis}s" for axis, count in facts["counts"].items())
    say_table(
        [
            ["format", facts["format"]],
            ["family", f"{facts['family']}{counts}"],
            ["layout", f"{opened.layout}; layers {list(stages)}" if len(stages) > 1 else opened.layout],
            ["parameters", f"{facts['parameters']:,} in {facts['tensors']} tensors"],
            ["dtypes", ", ".join(f"{name} ({count} tensors)" for name, count in facts["dtypes"].items())],
            ["size", f"{format_size(facts['bytes'])} in {facts['files']} weights file{'s' * (facts['files'] != 1)}"],
        ]
    )
    say("")
    say_table([["--to", "--tp"], *([name, ", ".join(map(str, sizes))] for name, sizes in facts["tp_sizes"].items())])
    if opened.packing:
        remedy = "--dtype dequantizes it, which the other formats and the larger sizes may need"
        say(f"\nIt is quantized. {'fastconv can only copy this kind' if opened.packing.unsupported else remedy}.")
    if notes := notes_text(opened.notes):
        say(f"\n{notes}")


def _facts(opened: Opened) -> dict[str, Any]:
    weights, model = opened.weights, opened.weights.model
    outputs = [logical_output(weights, id) for id in weights.tensors]
    files = input_files([*outputs, *(equality.second for equality in weights.equalities)])
    fitting = {format.name: _tp_sizes(format, model) for format in all_formats() if format.writable}
    return {
        "format": opened.format.name,
        "family": model.family,
        "layout": asdict(opened.layout),
        "counts": model.counts,
        "tensors": len(outputs),
        "parameters": sum(prod(output.shape) for output in outputs),
        "dtypes": dict(Counter(map(_stored_as, weights.tensors.values())).most_common()),
        "quantization": opened.packing and opened.packing.config,
        "files": len(files),
        "bytes": sum(files.values()),
        "tp_sizes": {name: sizes for name, sizes in sorted(fitting.items()) if sizes},
    }


def _stored_as(tensor: Tensor) -> str:
    for piece in tensor.pieces.values():
        if isinstance(piece.storage, Dequantized):
            return piece.storage.scheme
    return tensor.dtype.name


def _tp_sizes(format: Format, model: Model) -> list[int]:
    """With the format's default options. Empty if it cannot hold the model."""
    try:
        format.check(model)
        layout = format.arrange(model, Layout())
    except FastconvError:
        return []
    return fitting_tp_sizes(format, model, layout, format.parsed_options({}, reading=False))
