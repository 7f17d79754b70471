"""vLLM's per-rank parameters, and the `sharded_state` files that hold them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.families.llama import EMBED, HEAD, LAYER
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target
from fastconv.formats.folders import CONFIG, config_file, folder_config, in_shards, safetensors_file
from fastconv.io.dtypes import FP32
from fastconv.io.weights import read_with_metadata
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Row, Stage, Table, linear

NEWEST, SGLANG = "0.35.0", "sglang"
_SCALES_SINCE = (0, 14)
_ROUTED_SINCE = (0, 24)
_STAGES_SINCE = (0, 32)  # Earlier, pipeline stages overwrite each other's files.
_GENERIC_PHI3_SINCE = (0, 35)  # It cuts Phi-3's gate_up_proj as one matrix, which no name or shape reveals.

_FILE = re.compile(r"model-(?:rank|pp-([0-9]{1,4})-tp)-([0-9]{1,4})-part-[0-9]+\.safetensors")
_VERSION = re.compile(SGLANG + r"|[0-9]{1,4}\.[0-9]{1,4}(\.[\w.+]+)?")
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_VOCAB, _VOCAB_MULTIPLE = "[vocab | _: padding] dim", 64
_A = f"{LAYER}.self_attn"

# With more ranks than KV heads, `kv_copy` repeats each head on neighbouring ranks.
_QKV = "(q: [head] channel | k: [kv_head kv_copy] channel | v: [kv_head kv_copy] channel)"
_GATE_UP = "(gate: [ffn] | up: [ffn])"
_LAYER_ROWS = (
    Row(f"{LAYER}.input_layernorm.weight",          "attn_norm.weight", "dim"),
    *linear(f"{_A}.qkv_proj",                       "*",                _QKV, "dim"),
    Row(f"{_A}.q_norm.weight",                      "q_norm.weight",    "channel"),
    Row(f"{_A}.k_norm.weight",                      "k_norm.weight",    "channel"),
    *linear(f"{_A}.o_proj",                         "attn_out",         "dim", "([head] channel)"),
    Row(f"{LAYER}.post_attention_layernorm.weight", "mlp_norm.weight",  "dim"),
    *linear(f"{LAYER}.mlp.down_proj",               "down",             "dim", "[ffn]"),
)  # fmt: skip
_SCALES = tuple(Row(f"{_A}.attn._{n}_scale", "scale", "", dtype=FP32, values=[1.0]) for n in ("q", "k", "v", "prob"))


def _expert_rows(family: str, routed: bool) -> tuple[Row, ...]:
    module = f"{LAYER}.{'block_sparse_moe' if family == 'mixtral' else 'mlp'}"
    experts = "experts.routed_experts" if routed else "experts"
    router = "experts.gate" if routed and family == "qwen3_moe" else "gate"  # It has both names.
    return (
        Row(f"{module}.{router}.weight",      "router.weight",      "route dim"),
        Row(f"{module}.{experts}.w13_weight", "expert_*.weight",    f"expert {_GATE_UP} dim"),
        Row(f"{module}.{experts}.w2_weight",  "expert_down.weight", "expert dim [ffn]"),
    )  # fmt: skip


def _parse_version(value: object) -> str:
    # As a number, 0.30 is 0.3.
    if not re.fullmatch(r"0\.[0-9]{2}" if isinstance(value, float) else _VERSION, str(value)):
        raise ValueError(f"a vLLM release in three parts, such as {NEWEST}, or {SGLANG}")
    return str(value)


def _release(version: str) -> tuple[int, ...]:
    """SGLang names its tensors as early vLLM did."""
    return (0, 0) if version == SGLANG else tuple(map(int, version.split(".")[:2]))


class Vllm(Format):
    name = "vllm"
    summary = "vLLM's per-rank parameters; on disk, its sharded_state files"
    families = ("llama", "mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe")
    axes = ("tp", "pp")
    shards_by_size = True
    quantized = ("memory",)  # On disk, each kernel wants keys of its own.
    options = (
        Option(
            "version", None, f"the vLLM release to write for ({NEWEST}), or {SGLANG}", _parse_version, reading=False
        ),
        Option("version", None, "the release that saved a sharded Phi-3", _parse_version, writing=False),
    )

    def recognizes(self, folder: Path, file: Path | None) -> bool:
        if file is not None:
            return _FILE.fullmatch(file.name) is not None
        # An index proves nothing: vLLM's saving script copies it along with the tokenizer.
        return bool(_part_files(folder)) and not (folder / "model.safetensors").exists()

    def open(self, source: Source) -> Checkpoint:
        files = _part_files(source.folder)
        staged = {path.name.startswith("model-pp-") for path in files}
        if len(staged) > 1:
            raise FastconvError(f"{source.folder}: model-rank-* and model-pp-* files are of two saves. Keep one set.")
        ranks: dict[Rank, dict[str, Stored]] = defaultdict(dict)
        tp, pp, version = 1, 1 + any(staged), source.options["version"]
        for path, rank in files.items():
            views, metadata = read_with_metadata(path)
            tp, pp = max(tp, rank.tp + 1, _stated(metadata, "tp")), max(pp, rank.pp + 1, _stated(metadata, "pp"))
            if version is None and _VERSION.fullmatch(str(metadata.get("version"))):
                version = metadata["version"]
            if key := next((key for key in views if key in ranks[rank]), None):
                raise FastconvError(f"{path}: {key} is also in {ranks[rank][key].origin}. Remove the leftover part.")
            ranks[rank] |= {key: Stored.whole(path, view) for key, view in views.items()}
        layout = Layout(tp, pp)
        if missing := [rank for rank in layout.ranks() if rank not in ranks]:
            path = source.folder / _file_name(layout, missing[0], 0)
            raise FastconvError(f"{path}: this file is missing. Copy or save it again.")
        shards = [
            Shard(rank, str(source.folder / _file_name(layout, rank, "*")), ranks[rank]) for rank in layout.ranks()
        ]
        if pp > 1:
            layout = replace(layout, layers=tuple(_layer_count(ranks[Rank(pp=stage)]) for stage in range(pp)))
        config = folder_config(source)
        if version is None and tp > 1 and config.get("model_type") == "phi3":
            source.notes.warnings.append(
                f"the files are taken to be from vLLM {NEWEST}. Earlier releases split Phi-3's MLP differently, and "
                "would be read wrongly: for those, pass --src-opt version=..."
            )
        found = {"version": version, **self.revealed_options(shards)}
        return Checkpoint(layout, shards, config, str(source.folder / CONFIG), found)

    def revealed_options(self, shards: Sequence[Shard]) -> Options:
        """`canonical_keys` gives every release's tensors their newest names."""
        return {"names": NEWEST, "embedding_stored": _EMBEDDING in shards[0].tensors}

    def check(self, model: Model) -> None:
        super().check(model)
        if model.family.startswith("qwen3") and "attn_out.bias" in model.parts:
            raise FastconvError(
                "vLLM's Qwen3 has no self_attn.o_proj.bias, so with attention_bias=true it computes another model."
            )

    def arrange(self, model: Model, layout: Layout) -> Layout:
        return super().arrange(model, replace(layout, layers=layout.layers or _default_stages(model, layout.pp)))

    def canonical_keys(self, model: Model, keys: Collection[str]) -> dict[str, str]:
        routed = {key: key.replace(".experts.w", ".experts.routed_experts.w") for key in keys}
        return {key: name.replace(".mlp.gate.", ".mlp.experts.gate.") for key, name in routed.items()}

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        version, mixtral = options["version"] or NEWEST, model.family == "mixtral"
        names = _release(options.get("names", version))
        first: Stage | None = None if mixtral else "first"  # Mixtral builds these on every stage.
        last: Stage | None = None if mixtral else "last"
        # Of two names for one tensor, vLLM keeps the first in the alphabet.
        shared = HEAD in model.ties and (layout.pp == 1 or mixtral) and not options.get("embedding_stored")
        whole = model.family == "phi3" and _release(version) >= _GENERIC_PHI3_SINCE
        rows = (
            *(() if shared else (Row(_EMBEDDING, EMBED, _VOCAB, first),)),
            *_LAYER_ROWS,
            *linear(f"{LAYER}.mlp.gate_up_proj", "*", "[gate: ffn | up: ffn]" if whole else _GATE_UP, "dim"),
            *_expert_rows(model.family, routed=names >= _ROUTED_SINCE),
            *(_SCALES if names >= _SCALES_SINCE else ()),
            Row("model.norm.weight", "final_norm.weight", "dim", last),
            Row(_OUTPUT, EMBED if shared else HEAD, _VOCAB, last),
        )
        padding = -model.size("vocab") % _VOCAB_MULTIPLE
        return Table(rows, sizes={"padding": padding, "kv_copy": max(layout.tp // model.size("kv_head"), 1)})

    def caveats(self, target: Target) -> list[str]:
        if target.model.family != "phi3" or target.layout.tp == 1 or target.options["version"]:
            return []
        return [
            f"Phi-3's gate_up_proj is cut for vLLM {NEWEST}. Earlier releases and SGLang cut it differently, and would "
            "load it without an error but compute nonsense. Name the release with --opt version=..."
        ]

    def files(self, target: Target) -> list[OutputFile]:
        layout, version = target.layout, target.options["version"] or NEWEST
        if layout.pp > 1 and _release(version) < _STAGES_SINCE:
            raise FastconvError(
                f"--opt version={version} has one set of file names for all pipeline stages. "
                f"Leave out --pp, or write for vLLM {'.'.join(map(str, _STAGES_SINCE))} or later."
            )
        if layout.layers and layout.layers != _default_stages(target.model, layout.pp):
            partition = ",".join(map(str, layout.layers))
            target.notes.warnings.append(f"start vLLM with VLLM_PP_LAYER_PARTITION={partition} to load these stages.")
        # vLLM records no layout, and loads the files of more ranks into fewer with only a warning.
        metadata = {"tp": str(layout.tp), "pp": str(layout.pp), "version": version}
        files: list[OutputFile] = []
        for rank, outputs in target.outputs.items():
            parts = in_shards(outputs, target.max_shard_size) if target.max_shard_size else [outputs]
            files += [safetensors_file(_file_name(layout, rank, n), part, metadata) for n, part in enumerate(parts)]
        return [*files, config_file(target.config)]


def _file_name(layout: Layout, rank: Rank, part: int | str) -> str:
    return f"model-{f'pp-{rank.pp}-tp' if layout.pp > 1 else 'rank'}-{rank.tp}-part-{part}.safetensors"


def _part_files(folder: Path) -> dict[Path, Rank]:
    matches = ((path, _FILE.fullmatch(path.name)) for path in sorted(folder.iterdir()))
    return {path: Rank(int(match[2]), int(match[1] or 0)) for path, match in matches if match}


def _stated(metadata: Mapping[str, str], axis: str) -> int:
    return int(metadata[axis]) if re.fullmatch("[0-9]{1,4}", str(metadata.get(axis))) else 1


def _layer_count(keys: Collection[str]) -> int:
    return len({key.split(".")[2] for key in keys if key.startswith("model.layers.")})


def _default_stages(model: Model, pp: int) -> tuple[int, ...]:
    """Layers that are left over go one each to the stages before the last."""
    share, extra = divmod(model.size("layer"), pp)
    return tuple(share + (pp - 1 - extra <= stage < pp - 1) for stage in range(pp))
