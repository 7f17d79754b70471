"""RTP-LLM's pre-converted ("ft style") checkpoints: each rank's final tensors, with kernels stored [in, out]."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from fastconv.errors import FastconvError
from fastconv.families.dialects import InRtpLlm
from fastconv.formats.base import Checkpoint, Format, Options, Source, Target
from fastconv.formats.folders import CONFIG, config_file, folder_config, in_shards, read_indexed, safetensors_file
from fastconv.io.dtypes import FP32
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location
from fastconv.notes import Risk
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.plan import Document, Output, OutputFile, TensorFile
from fastconv.planning.table import Row, Table
from fastconv.settings import known
from fastconv.settings.checks import Entries
from fastconv.settings.fields import Fields, named, write_only
from fastconv.settings.rope import UNSCALED_ROPE, scaling_of
from fastconv.settings.values import Settings

_INDEX = "model.safetensors.index.json"
_PART_SIZE = 6 << 30
_FILE = re.compile(r"model-\d+-\d+-part-\d+\.safetensors")
_KEY = re.compile(r"rank_([0-9]{1,4})_([0-9]{1,4})_[0-9]+\.(.*)", re.DOTALL)

_L = "layers.{layer}."
_A, _F = f"{_L}self_attention_weights.", f"{_L}ffn_weights."
_QKV = "(q: [head] channel | k: [kv_head kv_copy] channel | v: [kv_head kv_copy] channel)"

_ROWS = (
    Row("global.embedding",                    EMBED,               "vocab [dim]"),
    Row("global.pre_decoder_layernorm.gamma",  "embed_norm.weight", "dim"),
    Row("global.pre_decoder_layernorm.bias",   "embed_norm.bias",   "dim"),
    Row("global.final_layernorm.gamma",        "final_norm.weight", "dim"),
    Row("global.final_layernorm.beta",         "final_norm.bias",   "dim"),
    Row(f"{_L}pre_layernorm_weights.gamma",    "attn_norm.weight",  "dim"),
    Row(f"{_L}pre_layernorm_weights.beta",     "attn_norm.bias",    "dim"),
    Row(f"{_A}query_weight.kernel",            "*.weight",          f"dim {_QKV}"),
    Row(f"{_A}q_layernorm.gamma",              "q_norm.weight",     "channel"),
    Row(f"{_A}k_layernorm.gamma",              "k_norm.weight",     "channel"),
    Row(f"{_A}attention_output_weight.kernel", "attn_out.weight",   "([head] channel) dim"),
    Row(f"{_A}attention_output_weight.bias",   "attn_out.bias",     "dim"),
    Row(f"{_L}post_layernorm_weights.gamma",   "mlp_norm.weight",   "dim"),
    Row(f"{_L}post_layernorm_weights.beta",    "mlp_norm.bias",     "dim"),
    Row(f"{_F}intermediate_weight13.kernel",   "*.weight",          "dim (gate: [ffn] | up: [ffn])"),
    Row(f"{_F}intermediate_weight2.kernel",    "down.weight",       "[ffn] dim"),
    Row(f"{_F}intermediate_weight3.kernel",    "plain_up.weight",   "dim [ffn]"),
    Row(f"{_F}intermediate_weight3.bias",      "plain_up.bias",     "[ffn]"),
    Row(f"{_F}intermediate_weight2.kernel",    "plain_down.weight", "[ffn] dim"),
    Row(f"{_F}intermediate_weight2.bias",      "plain_down.bias",   "dim"),
)  # fmt: skip


def _applied_scaling(settings: Settings) -> Entries | None:
    scaling = scaling_of(settings, "linear", "dynamic", "yarn", "llama3")
    return {name: value for name, value in scaling.items() if not name.startswith(("llama_4", "mrope"))} or None


# What the server reads of the config.
_FIELDS = (*named(known.EPSILON, known.ROPE_BASE, known.ROPE_SCALING), write_only("rope_scaling", _applied_scaling))


class RtpLlm(Format):
    name = "rtp-llm"
    summary = "RTP-LLM's pre-converted weights, one set of files per rank"
    axes = ("tp",)
    shards_by_size = True
    own_files = (_INDEX, "done")
    fields = _FIELDS

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        if file is not None and file.name != _INDEX:
            return _FILE.fullmatch(file.name) is not None
        if not (folder / _INDEX).exists():
            return (folder / "model-00-00-part-00000.safetensors").exists()
        if (folder / "model.safetensors").exists():
            return False
        # The index has the name of transformers', which is slow to parse for a large model.
        return any(folder.glob("model-*-part-*")) and "is_ft_style_weight" in read_json(folder / _INDEX)

    def open(self, source: Source) -> Checkpoint:
        path = source.folder / _INDEX
        index = read_json(path)
        ranks: dict[tuple[int, int], dict[str, Stored]] = defaultdict(dict)
        for key, stored in read_indexed(path, index).items():
            match = _KEY.fullmatch(key)
            if not match or ranks[int(match[1]), int(match[2])].setdefault(match[3], stored) is not stored:
                raise FastconvError(
                    f"{stored.origin}: {key} is not one rank's tensor. Check that the index is RTP-LLM's."
                )
        settings = index.get("__env__params__")
        stated = str(settings.get("TP_SIZE", 1) if isinstance(settings, dict) else 1)
        size = max(max(ranks)[0] + 1, int(stated) if re.fullmatch("[0-9]{1,4}", stated) else 1)
        for tp in range(size):
            if (tp, 0) not in ranks:
                raise FastconvError(f"{path}: it lists nothing for rank {tp} of {size} ({_file_name(tp, 0)}).")
        # Data-parallel ranks are replicas, and are compared like any others.
        shards = [Shard(Rank(tp), f"{path}, rank {tp}", tensors) for (tp, _), tensors in sorted(ranks.items())]
        return Checkpoint(Layout(tp=size), shards, folder_config(source), str(source.folder / CONFIG))

    def fields_for(self, model: Model) -> Fields:
        fields = super().fields_for(model)
        return fields if InRtpLlm.among(model.dialects).scales_rope else (*fields, UNSCALED_ROPE)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        sharded, alibi = layout.tp > 1, InRtpLlm.among(model.dialects).alibi
        rows = [
            *_ROWS,
            Row(f"{_A}query_weight.bias", "*.bias", f"1 {_QKV}" if sharded else _QKV),
            # BLOOM's loader falls back to the embedding, which works only while that is whole.
            Row("global.lm_head", HEAD, "[vocab | _: padding] dim", dtype=FP32, unless_tied=alibi and not sharded),
        ]
        if alibi:
            rows.append(
                Row("global.linear_bias_slopes", "slopes", "[head]", dtype=FP32, values=_alibi(model.size("head")))
            )
        else:
            rows.append(Row("global.final_layernorm.beta", "beta", "dim", values=[0.0] * model.size("dim")))
        padding = -model.size("vocab") % (8 * layout.tp) if sharded else 0
        sizes = {"padding": padding, "kv_copy": max(layout.tp // model.size("kv_head"), 1)}
        return self.dialect(model).applied(Table(rows, sizes=sizes))

    def files(self, target: Target) -> list[OutputFile]:
        _warn(target, InRtpLlm.among(target.model.dialects))
        files: list[TensorFile] = []
        for rank, outputs in target.outputs.items():
            # The server's expert rank equals its tensor rank by default, even for a dense model.
            named = [output._replace(key=f"rank_{rank.tp:02d}_00_{rank.tp:02d}.{output.key}") for output in outputs]
            parts = in_shards(named, target.max_shard_size) if target.max_shard_size else _in_parts(named)
            files += [safetensors_file(_file_name(rank.tp, n), part, None) for n, part in enumerate(parts)]
        size = str(target.layout.tp)
        index = {
            "metadata": {"total_size": sum(file.size for file in files)},
            "weight_map": dict(sorted((output.key, file.name) for file in files for output in file.outputs)),
            "is_ft_style_weight": True,
            "__env__params__": {"TP_SIZE": size, "DP_SIZE": "1", "WORLD_SIZE": size, "ACT_TYPE": target.dtype.name},
        }
        return [*files, Document(_INDEX, json_bytes(index)), config_file(target.config), Document("done", b"")]


def _file_name(tp: int, part: int) -> str:
    return f"model-{tp:02d}-00-part-{part:05d}.safetensors"


def _in_parts(outputs: Sequence[Output]) -> list[list[Output]]:
    """As RTP-LLM's converter does it: a part is closed once it has reached the size."""
    parts: list[list[Output]] = []
    size = _PART_SIZE
    for output in outputs:
        if size >= _PART_SIZE:
            parts.append([])
            size = 0
        parts[-1].append(output)
        size += output.size
    return parts


def _alibi(heads: int) -> list[float]:
    power = 1 << (heads.bit_length() - 1)
    return [2 ** (-8 * (h + 1) / power if h < power else -4 * (2 * (h - power) + 1) / power) for h in range(heads)]


def _warn(target: Target, server: InRtpLlm) -> None:
    warnings = target.notes.warnings
    if server.warning:
        warnings.append(server.warning)
    if target.dtype == FP32:
        warnings.append("the RTP-LLM server takes an fp32 model for fp16 unless ACT_TYPE is set. Consider --dtype.")
    fixed = ("global.lm_head", "global.linear_bias_slopes")
    if odd := next((o for o in target.outputs[Rank()] if o.dtype != target.dtype and o.key not in fixed), None):
        target.notes.refuse_unless_accepted(
            Risk.UNLOADABLE,
            f"{odd.key} stays {odd.dtype}, but the RTP-LLM server casts nothing. Pass --dtype {target.dtype}.",
        )
