"""vLLM's per-rank parameters, and the `sharded_state` files that hold them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from fastconv.consumers import sglang, vllm
from fastconv.consumers.server import RankFiles
from fastconv.consumers.vllm import NEWEST
from fastconv.errors import FastconvError
from fastconv.families.dialects import InVllm
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, flag
from fastconv.formats.folders import CONFIG, config_file, folder_config, in_shards, safetensors_file
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.formats.vllm.moe_backends import MOE_BACKEND, check_kernel_order, check_padding
from fastconv.formats.vllm.quantized import as_parameters, from_parameters
from fastconv.formats.vllm.serving import INDEX, default_loader_guard, serve_command
from fastconv.formats.vllm.table import ROUTED, Variant, table_for
from fastconv.io.location import Location
from fastconv.io.weights import read_with_metadata
from fastconv.notes import Risk
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import EMBED, Model
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Table
from fastconv.quant.quantization_config import declared_in

SGLANG = "sglang"

_FILE = re.compile(r"model-(?:rank|pp-([0-9]{1,4})-tp)-([0-9]{1,4})-part-[0-9]+\.safetensors")
_VERSION = re.compile(SGLANG + r"|[0-9]{1,4}\.[0-9]{1,4}(\.[\w.+]+)?")
_LAYER_KEY = re.compile(r"(?:language_model\.)?model\.layers\.([0-9]+)\.")
_UNKNOWN_CUT = (
    f"vLLM {NEWEST} and earlier releases split this model's MLP differently, and the tensors do not show which "
    f"saved them. Name the release, as in --src-opt version={NEWEST}."
)


def _parse_version(value: object) -> str:
    # As a number, 0.30 is 0.3.
    if not re.fullmatch(r"0\.[0-9]{2}" if isinstance(value, float) else _VERSION, str(value)):
        raise ValueError(f"a vLLM release in three parts, such as {NEWEST}, or {SGLANG}")
    return str(value)


def _rank_files(version: str | None = None) -> RankFiles:
    return sglang.Sglang.rank_files if version == SGLANG else vllm.Vllm.rank_files(version or NEWEST)


class VllmFormat(Format):
    name = "vllm"
    summary = "vLLM's per-rank parameters; on disk, its sharded_state files"
    axes = ("tp", "pp")
    shards_by_size = True
    own_files = (INDEX,)
    quantized = ("files", "memory")
    options = (
        Option(
            "version", None, f"the vLLM release to write for ({NEWEST}), or {SGLANG}", _parse_version, reading=False
        ),
        Option("version", None, "the release that saved it, where the cuts differ", _parse_version, writing=False),
        Option("enable_expert_parallel", False, "each TP rank holds whole experts", flag, reading=False),
        MOE_BACKEND,
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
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
        config = folder_config(source)
        quantized = declared_in(config) is not None
        for path, rank in files.items():
            views, metadata = read_with_metadata(path)
            if quantized and "version" not in metadata:
                raise FastconvError(
                    f"{path}: vLLM saves quantized weights as its kernels have repacked them, which cannot be undone. "
                    "Start from the checkpoint that it loaded."
                )
            if "version" not in metadata:
                check_kernel_order(source, views)
            tp, pp = max(tp, rank.tp + 1, _stated(metadata, "tp")), max(pp, rank.pp + 1, _stated(metadata, "pp"))
            if version is None and _VERSION.fullmatch(str(metadata.get("version"))):
                version = metadata["version"]
            if key := next((key for key in views if key in ranks[rank]), None):
                raise FastconvError(f"{path}: {key} is also in {ranks[rank][key].origin}. Remove the leftover part.")
            ranks[rank] |= {key: Stored.whole(path, view) for key, view in views.items()}
        layout = Layout(tp, pp)
        reason = f"the checkpoint is {layout}"
        check_ranks(layout.ranks(), ranks, lambda rank: source.folder / _file_name(layout, rank, 0), reason)
        if quantized:
            ranks = {rank: from_parameters(tensors) for rank, tensors in ranks.items()}
        shards = [
            Shard(rank, str(source.folder / _file_name(layout, rank, "*")), ranks[rank]) for rank in layout.ranks()
        ]
        if pp > 1:
            layout = replace(layout, layers=tuple(_layer_count(ranks[Rank(pp=stage)]) for stage in range(pp)))
        return Checkpoint(layout, shards, config, str(source.folder / CONFIG), {"version": version})

    def needed_options(self, model: Model, layout: Layout) -> dict[str, str]:
        return {"version": _UNKNOWN_CUT} if self._cut_varies(model, layout) else {}

    def _cut_varies(self, model: Model, layout: Layout) -> bool:
        """Whether releases cut the model in different ways that give the same names and shapes."""
        return layout.tp > 1 and InVllm.among(model.dialects).whole_gate_up_since is not None

    def requested(self, layout: Layout, options: Options) -> tuple[Layout, Options]:
        if layout.ep == 1:
            return layout, options
        if layout.ep != layout.tp:
            raise FastconvError(
                f"--ep {layout.ep}: vLLM's expert ranks are its TP ranks. "
                f"Pass --tp {layout.ep} --opt enable_expert_parallel=true."
            )
        return replace(layout, ep=1), {**options, "enable_expert_parallel": True}

    def arrange(self, model: Model, layout: Layout) -> Layout:
        return super().arrange(model, replace(layout, layers=layout.layers or _default_stages(model, layout.pp)))

    def canonical_keys(self, model: Model, keys: Collection[str]) -> dict[str, str]:
        """Gives every release's tensors their newest names."""
        router = f".mlp.{InVllm.among(model.dialects).router}."
        return {key: key.replace(".experts.w", f"{ROUTED}w").replace(".mlp.gate.", router) for key in keys}

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        files = _rank_files(options["version"])
        if options["enable_expert_parallel"] and "expert" not in model.counts:
            raise FastconvError("--opt enable_expert_parallel: this model has no experts. Leave it out.")
        variant = Variant(files, files, options["enable_expert_parallel"])
        return table_for(model, layout, variant)

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        variant = Variant(_rank_files(options["version"]), _rank_files(), tied_embedding_stored=True)
        with_both = table_for(model, layout, variant)
        embedding = next(row.key for row in with_both.rows if row.part == EMBED)
        tensors = [item for shard in checkpoint.shards if shard.rank.tp == 0 for item in shard.tensors.items()]
        stacks = {stored.shape[0] for key, stored in tensors if key.endswith(f"{ROUTED}w2_weight") and stored.shape}
        found = variant._replace(
            expert_parallel=layout.tp > 1 and {count * layout.tp for count in stacks} == {model.counts.get("expert")},
            tied_embedding_stored=embedding in checkpoint.shards[0].tensors,
        )
        return table_for(model, layout, found)

    def check_settings(self, target: Target) -> None:
        super().check_settings(target)
        model, version = target.model, target.options["version"]
        if version is None and self._cut_varies(model, target.layout):
            target.notes.refuse_unless_accepted(
                Risk.GUESSES,
                f"vLLM {NEWEST} cuts {model.family}'s gate_up_proj in one way, and earlier releases and SGLang in "
                "another. Each loads the other's cut without an error, and computes nonsense. "
                f"Name the release, as in --opt version={NEWEST}.",
            )
        if version == SGLANG and not sglang.Sglang.loads_rank_files(model):
            target.notes.refuse_unless_accepted(
                Risk.UNLOADABLE,
                f"SGLang lays out this {model.family} model in a way of its own, so it would refuse these tensors or "
                "load them wrongly. Start it from a `fastconv stub` with --load-format fastconv instead.",
            )
        elif not _rank_files(version).every_family and self.dialect(model).rows:
            target.notes.warnings.append(
                f"how vLLM lays out {model.family} is known only for {NEWEST}, and {version} may refuse it."
            )

    def files(self, target: Target) -> list[OutputFile]:
        layout, version = target.layout, target.options["version"] or NEWEST
        if layout.pp > 1 and not _rank_files(version).stages:
            raise FastconvError(
                f"--opt version={version} has one set of file names for all pipeline stages. "
                "Leave out --pp, or write for vLLM 0.32 or later."
            )
        if layout.layers and layout.layers != _default_stages(target.model, layout.pp):
            partition = ",".join(map(str, layout.layers))
            target.notes.warnings.append(f"start vLLM with VLLM_PP_LAYER_PARTITION={partition} to load these stages.")
        if target.options["enable_expert_parallel"] and layout.tp > 1:
            target.notes.warnings.append("start vLLM with --enable-expert-parallel to load these files.")
        check_padding(target, self.table(target.model, target.layout, target.options))
        # vLLM records no layout, and loads the files of more ranks into fewer with only a warning.
        metadata = {"tp": str(layout.tp), "pp": str(layout.pp), "version": version}
        files: list[OutputFile] = []
        settings = declared_in(target.config)
        whole_gate_up = InVllm.among(target.model.dialects).has_whole_gate_up(_rank_files(version).vllm_release)
        for rank, outputs in target.outputs.items():
            if settings is not None:
                outputs = as_parameters(outputs, settings, target.dtype, _rank_files(version), whole_gate_up)
            parts = in_shards(outputs, target.max_shard_size) if target.max_shard_size else [outputs]
            files += [safetensors_file(_file_name(layout, rank, n), part, metadata) for n, part in enumerate(parts)]
        return [*files, config_file(target.config), default_loader_guard(layout, target.options)]

    def usage(self, folder: str, layout: Layout, options: Options) -> str | None:
        return None if options["version"] == SGLANG else serve_command(folder, layout, options)


def _file_name(layout: Layout, rank: Rank, part: int | str) -> str:
    return f"model-{f'pp-{rank.pp}-tp' if layout.pp > 1 else 'rank'}-{rank.tp}-part-{part}.safetensors"


def _part_files(folder: Location) -> dict[Location, Rank]:
    return {folder / match[0]: Rank(int(match[2]), int(match[1] or 0)) for match in names_matching(folder, _FILE)}


def _stated(metadata: Mapping[str, str], axis: str) -> int:
    return int(metadata[axis]) if re.fullmatch("[0-9]{1,4}", str(metadata.get(axis))) else 1


def _layer_count(keys: Collection[str]) -> int:
    return len({match[1] for match in map(_LAYER_KEY.match, keys) if match})


def _default_stages(model: Model, pp: int) -> tuple[int, ...]:
    """Layers that are left over go one each to the stages before the last."""
    share, extra = divmod(model.size("layer"), pp)
    return tuple(share + (pp - 1 - extra <= stage < pp - 1) for stage in range(pp))
