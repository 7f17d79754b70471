"""Adapters that change which model it is: the size of its vocabulary, its ties, or its head.

Each function gives `weights` a new model. What that adds is left without pieces, for the adapter to fill.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from fastconv.errors import FastconvError
from fastconv.families import untabled
from fastconv.io.view import Shape
from fastconv.lora.adapter import Adapter
from fastconv.lora.weight_edits import EditedWeights, narrowed
from fastconv.notes import Notes
from fastconv.planning.binding import Weights
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import EMBED, HEAD, HF, Config, Model, TensorId
from fastconv.planning.placement import overlap, volume
from fastconv.planning.plan import Output, gathered_view
from fastconv.planning.tensors import Piece, Tensor, Tensors
from fastconv.structure import Kind, Structure, structure_of

_CLASSIFIERS = {
    "SEQ_CLS": ("ForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"),
    "TOKEN_CLS": ("ForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"),
    "QUESTION_ANS": ("ForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES"),
}
_LABEL_FIELDS = ("id2label", "label2id", "num_labels", "_num_labels")
_ANSWER_LABELS = 2  # A start and an end. Some heads for answers have these whatever the config says.
_TELLTALE_LABELS = 1009  # No other axis has this length.


def _untabled(config: Config, shapes: Mapping[str, Shape], like: Model) -> Model:
    return untabled.describe(config, Headers("the adapted model", HF, [shapes]), like.why_untabled)


def _fitted(tensor: Tensor, model: Model, part: str) -> Tensor:
    """A copy, without what lies beyond the part's shape."""
    whole = tuple((0, size) for size in model.parts[part].shape)
    boxes = {box: overlap(box, whole) for box in tensor.pieces if len(box) == len(whole)}
    return Tensor(
        tensor.dtype, {kept: narrowed(tensor.pieces[box], kept) for box, kept in boxes.items() if kept is not None}
    )


def resize_vocabulary(weights: Weights, rows: int, new_rows: int, notes: Notes) -> None:
    old = weights.model
    size = old.text_config.get("vocab_size")
    size = size + new_rows - rows if isinstance(size, int) else new_rows
    config = old.config_with("vocab_size", size)
    if old.untabled:
        structure = structure_of(replace(old, config=config))
        model = _untabled(config, _resized(structure, rows, new_rows), old)
    else:
        model = replace(old, config=config, sizes={**old.sizes, "vocab": size})
    for id in weights.tensors:
        if model.parts[id.part].shape != old.parts[id.part].shape:
            weights.tensors[id] = _fitted(weights.tensors[id], model, id.part)
    weights.model = model
    notes.remarks.append(f"the adapter changes the size of the vocabulary from {rows:,} to {new_rows:,}.")


def _resized(structure: Structure, rows: int, new_rows: int) -> dict[str, Shape]:
    """`structure` is that of the new config."""
    shapes = dict(structure.shapes)
    for key, shape in structure.shapes.items():
        if structure.basis == "names":
            if structure.kinds[key] in (Kind.EMBEDDING, Kind.HEAD) and shape[0] == rows:
                shapes[key] = (new_rows, *shape[1:])
        elif rows in shape and key not in structure.rearranged and structure.names_of(key):
            shapes[key] = structure.in_memory.get(structure.names_of(key)[0], shape)
    return shapes


def untie(weights: Weights, ties: Mapping[str, str], notes: Notes) -> None:
    """`ties` are the keys of tied copies, and of their originals."""
    old = weights.model
    model, copies = old.untied(), {HEAD: EMBED}
    if old.untabled:
        shapes = dict(structure_of(old).shapes)
        copies = {copy: original for copy, original in ties.items() if copy not in shapes}
        model = _untabled(model.config, shapes | {copy: shapes[original] for copy, original in copies.items()}, old)
        if remaining := structure_of(model).ties:
            raise FastconvError(
                f"the adapter changes tied weights in different ways, but a {model.family} model always ties "
                f"{min(remaining)}. Use the adapter without merging it."
            )
    for copy, original in copies.items():
        weights.tensors[TensorId(copy, ())] = _fitted(weights.tensors[TensorId(original, ())], model, copy)
    weights.model = model
    notes.remarks.append("the adapter changes the embedding or the head, so the two are no longer tied.")


def become_classifier(weights: Weights, adapter: Adapter, notes: Notes) -> None:
    """If the adapter was trained as one, the model gets that class, and as many labels as the adapter's head has."""
    old = weights.model
    architecture = _classifier_class(adapter, old)
    if architecture is None:
        return
    unlabelled = {name: value for name, value in old.config.items() if name not in _LABEL_FIELDS}
    unlabelled["architectures"] = [architecture]
    before = EditedWeights(replace(weights), adapter.origin)
    shapes = {key: shape for key, shape in before.structure.shapes.items() if before.is_stored(key)}
    probe = structure_of(_untabled(unlabelled | {"num_labels": _TELLTALE_LABELS}, shapes, old))
    head = _saved_head(adapter, probe)
    if head is None:
        if old.config.get("architectures") == [architecture]:
            return
        raise FastconvError(
            f"{adapter.origin}: it was trained as {architecture}, but does not hold that model's head. "
            "Save it again with the head among modules_to_save."
        )
    labels = next((shape[0] for shape in head.values()), _ANSWER_LABELS)
    known = old.config.get("id2label")
    names = known if isinstance(known, dict) and len(known) == labels else {str(n): f"LABEL_{n}" for n in range(labels)}
    config = unlabelled | {"id2label": names, "label2id": {str(name): n for n, name in enumerate(names.values())}}

    kept = {}  # Each old key, by the new one.
    for key in shapes:
        loaded_as = probe.names_of(key)
        if not loaded_as:
            notes.dropped[key] = f"no part of {architecture}"
        elif loaded_as[0] not in head:
            # Beside a head, the keys of a base model need their prefix.
            kept[loaded_as[0] if loaded_as[0].endswith(f".{key}") else key] = key
    loaded = {name for key in kept.values() for name in probe.names_of(key)}
    loaded |= {name for copy in probe.ties for name in probe.names_of(copy)}
    added = {name: head.get(name, shape) for name, shape in probe.in_memory.items() if name not in loaded}
    model = _untabled(config, {new: shapes[key] for new, key in kept.items()} | added, old)

    old_tensors, dtype = weights.tensors, weights.main_dtype()
    weights.model, weights.tensors = model, Tensors()
    for key in model.parts:  # Without a table, a model's parts are its keys.
        if key not in kept:
            weights.tensors[TensorId(key, ())] = Tensor(dtype)
        elif old.untabled:
            weights.tensors[TensorId(key, ())] = old_tensors[TensorId(kept[key], ())]
        else:
            weights.tensors[TensorId(key, ())] = _as_stored(before.stored_as(kept[key]).read())


def _as_stored(output: Output) -> Tensor:
    """The tensor of a model without a table. Its part has the stored axes, but for those of size one."""
    view = gathered_view(output)
    axes = [axis for axis, size in enumerate(view.shape) if size > 1]
    box, strides = tuple((0, view.shape[axis]) for axis in axes), tuple(view.strides[axis] for axis in axes)
    return Tensor(view.dtype, {box: Piece(box, view.storage, view.offset, strides, view.dtype, "", output.key)})


def _classifier_class(adapter: Adapter, model: Model) -> str | None:
    settings = adapter.settings
    for task, (suffix, mapping) in _CLASSIFIERS.items():
        if settings.task == task or settings.model_class.endswith(suffix):
            from transformers.models.auto import modeling_auto

            # A class that transformers does not know comes with the model's own code, and its head with the weights.
            found: str | None = getattr(modeling_auto, mapping).get(str(model.config.get("model_type")))
            return found
    return None


def _saved_head(adapter: Adapter, probe: Structure) -> dict[str, Shape] | None:
    """The shapes of the parameters that depend on the number of labels. None if the adapter lacks any of them."""
    saved = {**adapter.trained, **adapter.copied}
    names = [name for name, shape in probe.in_memory.items() if shape[:1] == (_TELLTALE_LABELS,)]
    if probe.basis != "transformers" or not all(name in saved and saved[name].shape for name in names):
        return None
    labels = [saved[name].shape[0] for name in names]
    return {name: (labels[0], *probe.in_memory[name][1:]) for name in names}


def check_filled(weights: Weights, origin: object) -> None:
    for id, tensor in weights.tensors.items():
        if sum(map(volume, tensor.pieces)) != prod(weights.model.parts[id.part].shape):
            raise FastconvError(
                f"{origin}: neither it nor the base holds all of {weights.model.key_of(id)}, which the model had in "
                "training.\n  Use the base that training began with, or save that module with the adapter."
            )
