"""`fastconv inspect`."""

from collections import Counter
from dataclasses import asdict
from math import prod
from typing import Any

from fastconv.arguments import Origin
from fastconv.cli.convert import ConfigFile, From, Json, Revision, Src, SrcOpt, parse_options
from fastconv.cli.terminal import say, say_json, say_table
from fastconv.errors import FastconvError, listed, translated_os_errors
from fastconv.formats import all_formats
from fastconv.formats.base import Format
from fastconv.io.location import Location
from fastconv.lora.folders import is_adapter, last_step
from fastconv.notes import Notes
from fastconv.pipeline.locate import locate_revision
from fastconv.pipeline.source import Opened
from fastconv.pipeline.summary import notes_data, notes_text
from fastconv.pipeline.target import fitting_tp_sizes
from fastconv.planning.compose import logical_output
from fastconv.planning.inputs import input_files
from fastconv.planning.layout import Layout
from fastconv.planning.model import Model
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
    origin = Origin(src, source, config, parse_options(src_opt, "--src-opt"), revision=revision)
    notes = Notes()
    with translated_os_errors():
        path = locate_revision(src, revision, download=False)
        adapter = _adapter_at(last_step(path, Notes()), notes)
    try:
        opened = origin._replace(src=path).open(None, None)
    except FastconvError as error:
        if adapter is None:
            raise
        notes.remarks.append(f"it cannot be merged into the base that it names: {error}")
        _say_adapter_alone(adapter, notes, as_json)
        return
    facts: dict[str, Any] = _facts(opened) | {"adapter": adapter}
    if as_json:
        say_json(facts | notes_data(opened.notes))
        return
    if adapter is not None:
        say_table(_adapter_rows(adapter))
        say("")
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
        if opened.packing.unsupported:
            remedy = f"fastconv can only {'copy' if opened.packing.portable else 'describe'} this kind"
        say(f"\nIt is quantized. {remedy}.")
    if text := notes_text(opened.notes):
        say(f"\n{text}")


def _adapter_at(path: Location, notes: Notes) -> dict[str, Any] | None:
    if not is_adapter(path):
        return None
    from fastconv.lora.description import adapter_facts  # Slow to import.

    return adapter_facts(path, notes)


def _say_adapter_alone(adapter: dict[str, Any], notes: Notes, as_json: bool) -> None:
    if as_json:
        say_json({"adapter": adapter} | notes_data(notes))
    else:
        say_table(_adapter_rows(adapter))
        say(f"\n{notes_text(notes)}")


def _adapter_rows(adapter: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [
        ["adapter", f"{adapter['kind']}, saved by {adapter['tool']}; {adapter['parameters']:,} parameters"],
        ["base", adapter["base"] or "not named"],
        ["rank", listed([str(rank) for rank in adapter["ranks"]], 8)],
        ["scale", listed([f"{scale:g}" for scale in adapter["scales"]], 8)],
        ["updates", listed([f"{name} ({count})" for name, count in adapter["updates"].items()], 12)],
        ["replaces", listed(adapter["replaces"])],
    ]
    return [row for row in rows if row[1]]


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
    schemes = (piece.storage.scheme for piece in tensor.pieces.values())
    return next(filter(None, schemes), tensor.dtype.name)


def _tp_sizes(format: Format, model: Model) -> list[int]:
    """With the format's default options. Empty if it cannot hold the model."""
    try:
        format.check(model)
        layout = format.arrange(model, Layout())
    except FastconvError:
        return []
    return fitting_tp_sizes(format, model, layout, format.parsed_options({}, reading=False))
