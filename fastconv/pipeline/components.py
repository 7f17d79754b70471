"""A diffusers pipeline as a whole: each of its components is converted, or carried over as it is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.formats.folders import CONFIG, with_variant
from fastconv.formats.hf import PIPELINE_INDEX, VARIANTS, WEIGHT_FILES, only_variant
from fastconv.formats.record import RECORD
from fastconv.formats.side_files import other_files, side_files
from fastconv.io.json_files import read_json
from fastconv.io.location import Location, name_within
from fastconv.notes import Notes, Risk
from fastconv.pipeline.links import without_outside_links
from fastconv.pipeline.quantizing import Measure
from fastconv.pipeline.source import Opened, open_checkpoint
from fastconv.pipeline.target import Plan, Request, plan_files
from fastconv.planning.model import HF
from fastconv.planning.plan import Document, OutputFile

_DENOISERS = ("transformer", "unet")  # How their names begin. --quant applies to these.
_WEIGHTS = re.compile(r"(\w+_)?model[.-](.*\.)?(safetensors|bin|json|msgpack|h5|onnx|onnx_data|xml)")
_VARIANT = re.compile(rf".*\.({'|'.join((*VARIANTS, 'ema', 'non_ema'))})[.-].*")
_DEEPEST = 4


def plan_conversion(opened: Opened, request: Request, measure: Measure | None = None) -> Plan:
    """Of the model; or, if it is the main component of a pipeline and the target can hold that, of the whole."""
    root, folder = _pipeline_root(opened), opened.folder
    if root is None or folder is None or request.format.name != HF:
        return plan_files(opened, request, measure)
    if request.tokenizer is not None:
        raise FastconvError(f"--tokenizer: a pipeline has folders for its tokenizers. Pass {folder} as SRC.")
    components = {folder.name: folder} | _components(root)
    plans = _plan_components(opened, components, request, measure)
    main = plans[folder.name]

    notes = Notes(quantized_share=main.notes.quantized_share)
    noting = replace(opened, notes=notes)
    files: list[OutputFile] = [*without_outside_links(_outer_files(root), noting, ())]
    for name, place in components.items():
        plan = plans.get(name)
        written = [] if plan is None else [file for file in plan.files if file.name != RECORD]
        is_merged = plan is main and bool(opened.adapters)
        is_quantized = plan is not None and plan.notes.quantized_share is not None
        carried = _carried(place, {file.name for file in written}, is_merged or is_quantized)
        files += [file._replace(name=f"{name}/{file.name}") for file in written]
        files += without_outside_links([file._replace(name=f"{name}/{file.name}") for file in carried], noting, ())
        if plan is not None:
            _add_notes(notes, plan.notes, name, {file.name for file in carried})
    used = {root / file.name.partition("/")[0] for file in files}
    notes.dropped = dict.fromkeys(other_files(root, used, (RECORD,)), "no component of the pipeline") | notes.dropped
    files.append(main.files[-1])  # Its record, which is to list what was accepted for any component.

    equalities = [equality for plan in plans.values() for equality in plan.equalities]
    others = {name: components[name] for name, plan in plans.items() if plan is not main}
    whole = replace(main, files=files, equalities=equalities, notes=notes, components=others)
    return whole.recording({"accepted": notes.accepted})


def _pipeline_root(opened: Opened) -> Location | None:
    """The pipeline's folder, if the user named that rather than the model's own."""
    root = opened.root
    return root if root is not None and root != opened.folder and (root / PIPELINE_INDEX).exists() else None


def other_models(opened: Opened) -> dict[str, Location] | None:
    """The components with weights beside this one, by name. None unless it was opened as a pipeline."""
    root = _pipeline_root(opened)
    if root is None:
        return None
    return {name: place for name, place in _components(root).items() if place != opened.folder and _has_weights(place)}


def _plan_components(
    opened: Opened, components: Mapping[str, Location], request: Request, measure: Measure | None
) -> dict[str, Plan]:
    """Of the first, which is `opened`, and of the others that the request changes."""
    main, *others = components
    opened = replace(opened, notes=opened.notes.copy())
    if opened.adapters and (twins := [name for name in others if name.startswith(f"{main}_")]):
        opened.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"the adapter is merged into {main}, but may belong to {twins[0]}. Pass that component's folder as SRC.",
        )
    plans = {main: _plan_component(opened, request, measure)}
    for name in others:
        own = request if name.startswith(_DENOISERS) else replace(request, quant=None, skip=None)
        is_affected = own.dtype or own.quant or own.max_shard_size or own.options["variant"]
        if is_affected and _has_weights(components[name]):
            component = open_checkpoint(components[name], HF, None, {}, opened.compare, request.dtype)
            plans[name] = _plan_component(component, own, measure)
    return plans


def _outer_files(root: Location) -> list[Document]:
    names = {PIPELINE_INDEX, *(file.name for file in side_files(root)), *(path.name for path in root.glob("*.py"))}
    return [Document(name, root / name) for name in sorted(names)]


def _plan_component(opened: Opened, request: Request, measure: Measure | None) -> Plan:
    """One that had only a variant keeps that name while it is true, so that it is loaded as before."""
    assert opened.folder is not None
    variant = only_variant(opened.folder)
    if variant is not None and (request.dtype is None or request.dtype.name == variant):
        request = replace(request, options={**request.options, "variant": request.options["variant"] or variant})
    return plan_files(replace(opened, root=opened.folder), request, measure)


def _components(root: Location) -> dict[str, Location]:
    """The index names each with its library and class, or with nulls if the pipeline lacks it."""
    folders = {path.name: path for path in root.iterdir() if path.is_dir()}
    index = read_json(root / PIPELINE_INDEX)
    pairs = {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    names = [name for name, pair in pairs.items() if not name.startswith("_") and set(map(type, pair)) == {str}]
    if missing := [name for name in names if name not in folders]:
        raise FastconvError(
            f"{root / PIPELINE_INDEX}: it lists {missing[0]}, which is not here. Copy that folder too, or pass one "
            "component's folder as SRC."
        )
    return {name: folders[name] for name in names}


def _has_weights(folder: Location) -> bool:
    names = [with_variant(name, variant) for name in WEIGHT_FILES for variant in (None, *VARIANTS)]
    return (folder / CONFIG).exists() and any((folder / name).exists() for name in names)


def _carried(folder: Location, written: set[str], is_changed: bool) -> list[Document]:
    """The files that are copied. Of a converted component, no weights are but variants that are still its own."""
    source_variant = only_variant(folder) if written else None
    carried = []
    for path in _files_below(folder, _DEEPEST):
        name = name_within(path, folder)
        if name in written or name == RECORD:
            continue
        if written and _WEIGHTS.fullmatch(name):
            variant = _VARIANT.fullmatch(name)
            if is_changed or variant is None or variant[1] == source_variant:
                continue
        carried.append(Document(name, path))
    return carried


def _files_below(folder: Location, depth: int) -> Iterator[Location]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if not path.is_dir():
            yield path
        elif depth:
            yield from _files_below(path, depth - 1)


def _add_notes(whole: Notes, own: Notes, component: str, carried: set[str]) -> None:
    whole.warnings += [f"{component}: {text}" for text in own.warnings]
    whole.remarks += [f"{component}: {text}" for text in own.remarks]
    whole.assumptions += [f"{component}: {text}" for text in own.assumptions]
    whole.accepted += [name for name in own.accepted if name not in whole.accepted]
    whole.dropped |= {f"{component}/{name}": why for name, why in own.dropped.items() if name not in carried}
    whole.unquantized |= {f"{component}/{name}": why for name, why in own.unquantized.items()}
