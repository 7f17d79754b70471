"""Megatron-Core's `torch` checkpoints, one file per rank, and what `torch_dist` shares with them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence

from fastconv.errors import FastconvError, listed
from fastconv.families.blocks import megatron as names
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, one_of, positive
from fastconv.formats.folders import CONFIG
from fastconv.formats.megatron.args import (
    MEGATRON,
    common_entries,
    padded_vocab,
    script_caveats,
    settings_in,
    stated_args,
)
from fastconv.formats.megatron.bridge import RUN_CONFIG
from fastconv.formats.megatron.config import (
    check_vocabulary,
    check_weight_layout,
    read_saved,
    source_config,
)
from fastconv.formats.megatron.fields import FIELDS
from fastconv.formats.megatron.rank_files import (
    ITERATION,
    RANK_FILE,
    TRACKER,
    first_rank_file,
    iteration_folder,
    rank_files,
    read_ranks,
    with_counted_layers,
)
from fastconv.formats.megatron.rows import (
    EMBEDDING,
    LAYERS,
    OUTPUT,
    Spelling,
    canonical_keys,
    gpt_table,
    irregular_parts,
    layer_rows,
    predicts_like_last_layer,
    variant,
)
from fastconv.io.location import Location
from fastconv.planning.binding import Shard
from fastconv.planning.layout import Layout
from fastconv.planning.model import Model
from fastconv.planning.pattern import Indivisible, extents
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Table
from fastconv.settings.values import Settings

VOCAB_OPTIONS = (
    Option(
        "make_vocab_size_divisible_by", 128, "each rank's vocabulary is padded to a multiple", positive, reading=False
    ),
    Option("vocab_size", None, "the vocabulary without padding, where args lack it", positive, writing=False),
)
NORM_NAMES = Option(
    "norm_names", "te", "te or local: the layer spec that will load it", one_of("te", "local"), reading=False
)
_ONE_BIAS_SWITCH = ("attn_out", "down", "router", "expert_down", "shared_down")  # add_bias_linear serves them all.


def stored_vocab(shard: Shard, tp: int) -> int:
    """The embedding's rows with their padding, which need not follow the usual rule."""
    embedding = shard.tensors.get(EMBEDDING)
    return embedding.shape[0] * tp if embedding and embedding.shape else 0


class MegatronCore(Format):
    """What both kinds of checkpoint have in common."""

    family_table = MEGATRON
    owns_config = False
    fields = FIELDS
    axes = ("tp", "pp", "vpp", "ep")

    def check(self, model: Model) -> None:
        super().check(model)
        if irregular := irregular_parts(model):
            raise FastconvError(
                f"{self.name} cannot hold {listed(irregular)} in only some layers. Choose another format."
            )
        biased = {f"{name}.bias" in model.parts for name in _ONE_BIAS_SWITCH if f"{name}.weight" in model.parts}
        if len(biased) > 1:
            raise FastconvError(
                f"{self.name} has one switch for the biases of o_proj and the MLP, so it cannot hold attention_bias "
                "without mlp_bias, or the reverse. Choose another format."
            )

    def arrange(self, model: Model, layout: Layout) -> Layout:
        if layout.vpp > 1 and layout.pp == 1:
            raise FastconvError(
                f"Megatron has virtual stages only in a pipeline: --vpp {layout.vpp} needs --pp 2 or more."
            )
        return super().arrange(model, layout)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        groups = model.size("kv_head")
        if groups % layout.tp and layout.tp % groups:
            raise Indivisible(f"the kv_head axis, whose length is {groups}")
        if options.get("norm_names") == "local" and (refusal := variant(model, names.LOCAL).refusal):
            raise FastconvError(f"--opt norm_names=local: {refusal}")
        if not predicts_like_last_layer(model):
            raise FastconvError("Megatron builds its prediction layers like the last layer, but this model's differ.")
        padded = padded_vocab(model.size("vocab"), options["make_vocab_size_divisible_by"], layout.tp)
        return gpt_table(model, self.spelling(model, layout, options, padded))

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        if checkpoint.settings:
            check_weight_layout(checkpoint.settings, model, checkpoint.settings_origin)
        return gpt_table(model, self.stored_spelling(model, checkpoint))

    @abstractmethod
    def spelling(self, model: Model, layout: Layout, options: Options, padded: int) -> Spelling: ...

    @abstractmethod
    def stored_spelling(self, model: Model, checkpoint: Checkpoint) -> Spelling: ...

    def stated_settings(self, stored: Options, model: Model) -> Settings:
        return settings_in(stored, model)

    def check_settings(self, target: Target) -> None:
        super().check_settings(target)
        target.notes.warnings += script_caveats(stated_args(target.model))

    def canonical_keys(self, model: Model, keys: Collection[str]) -> dict[str, str]:
        return canonical_keys(model, keys)


class Megatron(MegatronCore):
    name = "megatron"
    summary = "Megatron-Core's torch format: mp_rank_* folders"
    own_files = (TRACKER, RANK_FILE, RUN_CONFIG)
    options = (ITERATION, *VOCAB_OPTIONS, NORM_NAMES)

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        only_tracker = (folder / TRACKER).exists() and not (folder / CONFIG).exists()  # Opening says what is missing.
        if only_tracker and any(folder.glob("global_step_*")):  # verl has the same tracker.
            return False
        return file is None and (only_tracker or first_rank_file(folder) is not None)

    def open(self, source: Source) -> Checkpoint:
        folder = iteration_folder(source.folder, source.options["iteration"])
        if (folder / ".metadata").exists():
            raise FastconvError(f"{folder}: this is a torch_dist checkpoint. Pass --from megatron-dist.")
        ranks = read_ranks(folder, source.notes, expert_key=".mlp.experts.")
        first, tp = ranks.shards[0], ranks.layout.tp
        saved = read_saved(folder, ranks.args, ranks.args_file)
        config, rebuilt_from = source_config(source, saved)
        _check_expert_layout(ranks.shards, saved.args, tp)
        check_vocabulary(saved.args, config, stored_vocab(first, tp), tp, source.notes)
        layers = config.get("num_hidden_layers")
        layout = with_counted_layers(ranks, LAYERS, layers if type(layers) is int else None)
        return Checkpoint(
            layout,
            ranks.shards,
            config,
            saved.origin,
            settings=saved.args,
            settings_origin=saved.origin,
            rebuilt_from=rebuilt_from,
        )

    def spelling(self, model: Model, layout: Layout, options: Options, padded: int) -> Spelling:
        if layout.tp > 1 and any("expert" in row.fields and row.key.endswith(".bias") for row in layer_rows(model)):
            raise FastconvError(
                "Megatron cannot cut experts that have biases, and its torch format needs them cut like the rest. "
                "Use --ep instead of --tp, or --to megatron-dist."
            )
        spec = names.LOCAL if options["norm_names"] == "local" else names.TE
        return Spelling(padded, [spec], copies_head=layout.pp > 1, copies_embedding=layout.pp > 1)

    def stored_spelling(self, model: Model, checkpoint: Checkpoint) -> Spelling:
        shards, args = checkpoint.shards, checkpoint.settings or {}
        return Spelling(
            stored_vocab(shards[0], checkpoint.layout.tp),
            [names.LOCAL] if _has_local_cuts(model, shards) else [],
            copies_head=OUTPUT in shards[-1].tensors and not args.get("untie_embeddings_and_output_weights"),
            copies_embedding=checkpoint.layout.pp > 1 and EMBEDDING in shards[-1].tensors,
        )

    def files(self, target: Target) -> list[OutputFile]:
        return rank_files(target, common_entries(target, target.options["norm_names"]))


def _has_local_cuts(model: Model, shards: Sequence[Shard]) -> bool:
    """Transformer Engine's spec made them too at first. So the names do not tell."""
    for row in variant(model, names.LOCAL).rows[:1]:
        end, whole = row.key.removeprefix(names.LAYER), extents(row.pattern, model.sizes)[0].size
        shapes = (stored.shape for shard in shards for key, stored in shard.tensors.items() if key.endswith(end))
        return next(shapes, ())[:1] != (whole,)
    return False


def _check_expert_layout(shards: Sequence[Shard], args: Options, tp: int) -> None:
    advice = "Save the checkpoint with --ckpt-format torch_dist, which can be read."
    if args.get("num_experts") and args.get("expert_tensor_parallel_size") not in (None, tp):
        raise FastconvError(f"{shards[0].origin}: expert_tensor_parallel_size differs from the TP size. {advice}")
    for shard in shards:
        if any(key.endswith(".experts.weight1") for key in shard.tensors):
            raise FastconvError(f"{shard.origin}: its experts are in the legacy grouped GEMM layout. {advice}")
