"""torchtune: one flat state dict under its own names, beside the Hugging Face config."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families.dialects import InTorchtune
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, flag
from fastconv.formats.folders import CONFIG, config_file, folder_config, read_shard, torch_file
from fastconv.formats.hf import weights_file
from fastconv.io.location import Location, is_listed
from fastconv.io.weights import mentions
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Row, Table
from fastconv.settings import known
from fastconv.settings.checks import Entries
from fastconv.settings.fields import Fields, named, write_only
from fastconv.settings.rope import UNSCALED_ROPE, llama3_scaling, scaling_of
from fastconv.settings.values import Settings

_WEIGHTS = "model-00001-of-00001.bin"
_SUFFIXES = (".bin", ".pt", ".pth", ".safetensors")
_TRAINING_FILES = ("recipe_state.", "adapter_")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "output_proj")
_UNKNOWN_ORDER = (
    "the rotary order of q and k depends on whether triton_kernel is on, which the tensors do not show. "
    "Pass --src-opt triton_kernel=false for torchtune's own builders, or true if that option was on."
)


def _parse_modules(value: Any) -> list[str]:
    names = re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(name in _ATTENTION for name in names):
        raise ValueError(f"a list of some of {', '.join(_ATTENTION)}")
    return list(names)


def _rows(rotary: str, ties: bool) -> tuple[Row, ...]:
    return (
        Row("tok_embeddings.weight",                  EMBED,               "vocab dim"),
        Row("layers.{layer}.sa_norm.scale",           "attn_norm.weight",  "dim"),
        Row("layers.{layer}.attn.q_proj.weight",      "q.weight",          f"(head {rotary}) dim"),
        Row("layers.{layer}.attn.q_proj.bias",        "q.bias",            f"(head {rotary})"),
        Row("layers.{layer}.attn.k_proj.weight",      "k.weight",          f"(kv_head {rotary}) dim"),
        Row("layers.{layer}.attn.k_proj.bias",        "k.bias",            f"(kv_head {rotary})"),
        Row("layers.{layer}.attn.v_proj.weight",      "v.weight",          "(kv_head channel) dim"),
        Row("layers.{layer}.attn.v_proj.bias",        "v.bias",            "(kv_head channel)"),
        Row("layers.{layer}.attn.output_proj.weight", "attn_out.weight",   "dim (head channel)"),
        Row("layers.{layer}.attn.q_norm.scale",       "q_norm.weight",     "channel"),
        Row("layers.{layer}.attn.k_norm.scale",       "k_norm.weight",     "channel"),
        Row("layers.{layer}.mlp_norm.scale",          "mlp_norm.weight",   "dim"),
        Row("layers.{layer}.mlp.w1.weight",           "gate.weight",       "ffn dim"),
        Row("layers.{layer}.mlp.w2.weight",           "down.weight",       "dim ffn"),
        Row("layers.{layer}.mlp.w3.weight",           "up.weight",         "ffn dim"),
        Row("norm.scale",                             "final_norm.weight", "dim"),
        Row("output.weight",                          HEAD,                "vocab dim", unless_tied=ties),
    )  # fmt: skip


def _built_scaling(settings: Settings) -> Entries | None:
    """A builder takes only the factor."""
    scaling = scaling_of(settings, "llama3")
    return llama3_scaling(scaling["factor"]) if scaling else None


# The arguments of its model builders.
_FIELDS = (*named(known.EPSILON, known.ROPE_BASE, known.ROPE_SCALING), write_only("rope_scaling", _built_scaling))


class Torchtune(Format):
    name = "torchtune"
    summary = "torchtune: one state dict, and config.json"
    fields = _FIELDS
    options = (
        Option("triton_kernel", None, "q and k keep the rotary order of transformers; false when writing", flag),
        Option(
            "lora_attn_modules",
            None,
            f"any of {', '.join(_ATTENTION)}: named .base.weight",
            _parse_modules,
            reading=False,
        ),
        Option("apply_lora_to_mlp", False, "w1, w2 and w3 are named .base.weight", flag, reading=False),
        Option("apply_lora_to_output", False, "the head is named .base.weight", flag, reading=False),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        # A folder that transformers would load is judged by the file that it would load.
        if file := file or weights_file(folder):
            return _has_torchtune_keys(file)
        # Opening says if a file under its own name is damaged.
        return is_listed(folder / _WEIGHTS) or any(map(_has_torchtune_keys, _candidates(folder)))

    def open(self, source: Source) -> Checkpoint:
        shard = read_shard(source.file or _only_weights(source.folder))
        if (source.folder / "recipe_state.pt").exists():
            from fastconv.formats.megatron.rank_files import OPTIMIZER_STATE  # Every detection imports this module.

            source.notes.dropped["recipe_state.pt"] = OPTIMIZER_STATE
        return Checkpoint(Layout(), [shard], folder_config(source), str(source.folder / CONFIG))

    def needed_options(self, model: Model, layout: Layout) -> dict[str, str]:
        return {"triton_kernel": _UNKNOWN_ORDER} if InTorchtune.among(model.dialects).interleaved else {}

    def requested(self, layout: Layout, options: Options) -> tuple[Layout, Options]:
        """The record must state the order, for the way back."""
        return layout, {**options, "triton_kernel": bool(options["triton_kernel"])}

    def canonical_keys(self, model: Model, keys: Collection[str]) -> dict[str, str]:
        return {key: re.sub(r"\.base(\.weight|\.bias)$", r"\1", key) for key in keys}

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        builder = InTorchtune.among(model.dialects)
        interleaved = builder.interleaved and not options["triton_kernel"]
        return self.dialect(model).applied(Table(_rows("freq pair" if interleaved else "channel", builder.ties)))

    def fields_for(self, model: Model) -> Fields:
        fields = super().fields_for(model)
        return fields if InTorchtune.among(model.dialects).scales_rope else (*fields, UNSCALED_ROPE)

    def files(self, target: Target) -> list[OutputFile]:
        options = target.options
        modules = [f"attn.{name}" for name in options["lora_attn_modules"] or ()]
        modules += ["mlp.w1", "mlp.w2", "mlp.w3"] if options["apply_lora_to_mlp"] else []
        adapted = {f"layers.{n}.{module}.weight" for n in range(target.model.size("layer")) for module in modules}
        if options["apply_lora_to_output"]:
            if target.model.tied:
                raise FastconvError("--opt apply_lora_to_output: a tied model has no head of its own. Leave it out.")
            adapted.add("output.weight")
        outputs = [
            output._replace(key=output.key.removesuffix("weight") + "base.weight") if output.key in adapted else output
            for output in target.outputs[Rank()]
        ]
        return [torch_file(_WEIGHTS, [outputs], lambda dicts: dicts[0]), config_file(target.config)]


def _candidates(folder: Location) -> list[Location]:
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES)
    return [path for path in paths if not path.name.startswith((".", *_TRAINING_FILES))]


def _has_torchtune_keys(path: Location) -> bool:
    return mentions(path, b".sa_norm.scale")


def _only_weights(folder: Location) -> Location:
    candidates = _candidates(folder)
    found = [path for path in candidates if _has_torchtune_keys(path)] or candidates
    if len(found) != 1:
        names = listed([path.name for path in found]) or "none"
        raise FastconvError(f"{folder}: expected one torchtune weights file, found {names}. Pass the file as SRC.")
    return found[0]
