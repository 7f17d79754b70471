"""Megatron-Core's `torch` checkpoints, one file per rank, and what `torch_dist` shares with them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from fastconv.errors import FastconvError, listed
from fastconv.families.dialects import megatron as names
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, one_of, positive
from fastconv.formats.folders import CONFIG
from fastconv.formats.megatron.args import (
    FILLED,
    common_entries,
    padded_vocab,
    script_caveats,
    settings_in,
    stated_args,
)
from fastconv.formats.megatron.bridge import RUN_CONFIG, SavedArgs, read_saved
from fastconv.formats.megatron.config import (
    check_vocabulary,
    check_weight_layout,
    counts_halves,
    source_config,
    text_config,
)
from fastconv.formats.megatron.fields import FIELDS
from fastconv.formats.megatron.other_names import canonical_keys, rank_names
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
    HYBRID_NORM,
    LAYERS,
    OUTPUT,
    WRAPPED,
    Spelling,
    dialect_of,
    irregular_parts,
    layer_rows,
    megatron_table,
    model_class,
    predicts_like_last_layer,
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
    "norm_names", None, "te or local: the one layer spec that will load it", one_of("te", "local"), reading=False
)
MODEL_CLASS = Option(
    "model_class", None, "gpt or hybrid, if not Megatron-Bridge's", one_of(names.GPT, names.HYBRID), reading=False
)
_EXPERT_NAMES = Option(
    "expert_names", None, "grouped or sequential, if not both", one_of("grouped", "sequential"), reading=False
)
_ONE_BIAS_SWITCH = (".linear_proj.", ".linear_fc2.", ".router.")  # add_bias_linear serves them all.


def key_prefix(keys: Iterable[str]) -> str:
    return WRAPPED if any(key.startswith(WRAPPED) for key in keys) else ""


def stored_vocab(shard: Shard, tp: int) -> int:
    """The embedding's rows with their padding, which need not follow the usual rule."""
    embedding = shard.tensors.get(EMBEDDING) or shard.tensors.get(WRAPPED + EMBEDDING)
    return embedding.shape[0] * tp if embedding and embedding.shape else 0


def holds(shard: Shard, key: str) -> bool:
    """Whether the language model has a key, with or without a tower beside it."""
    return key in shard.tensors or WRAPPED + key in shard.tensors


def checkpoint_of(
    source: Source, iteration: Location, saved: SavedArgs, shards: Sequence[Shard], tp: int | None
) -> Checkpoint:
    """With its config, but not yet its layout. `tp` is the size that it was saved at, if its files show that."""
    config, rebuilt_from = source_config(source, saved, wrapped=bool(key_prefix(shards[0].tensors)))
    check_vocabulary(saved.args, config, stored_vocab(shards[0], tp or 1), tp, source.notes)
    tokenizer = iteration / "tokenizer"
    return Checkpoint(
        Layout(),
        shards,
        config,
        saved.origin,
        settings=saved.args,
        settings_origin=saved.origin,
        rebuilt_from=rebuilt_from,
        tokenizer_folder=tokenizer if tokenizer.is_dir() else None,
    )


class MegatronCore(Format):
    """What both kinds of checkpoint have in common."""

    family_table = names.InMegatron.format
    owns_config = False
    fields = FIELDS
    axes = ("tp", "pp", "vpp", "ep")

    def check(self, model: Model) -> None:
        super().check(model)
        if not dialect_of(model).irregular and (irregular := irregular_parts(model)):
            raise FastconvError(
                f"{self.name} cannot hold {listed(irregular)} in only some layers. Choose another format."
            )
        keys = {row.key for row in layer_rows(model)}
        switched = [key for key in keys if key.endswith(tuple(f"{name}weight" for name in _ONE_BIAS_SWITCH))]
        biased = {key.removesuffix("weight") + "bias" in keys for key in switched}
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
        if layout.pp > 1 and dialect_of(model).whole_pipeline:
            raise FastconvError(f"Megatron-Bridge cannot split this {model.family} model into stages. Leave out --pp.")
        return super().arrange(model, layout)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        dialect = dialect_of(model)
        if layout.tp > 1 and dialect.whole_attention:
            raise FastconvError(f"Megatron cannot cut the attention of {model.family}. Use --ep or --pp, not --tp.")
        groups = model.size("kv_head") if "kv_head" in model.sizes else 1
        if groups % layout.tp and layout.tp % groups:
            raise Indivisible(f"the kv_head axis, whose length is {groups}")
        hybrid = model_class(model, options) == names.HYBRID
        if options.get("norm_names") == "local" and (hybrid or not dialect.has_local_spec):
            what = "a HybridModel" if dialect.has_local_spec else "this model's layers"
            raise FastconvError(f"--opt norm_names=local: Megatron has {what} only with Transformer Engine.")
        if not predicts_like_last_layer(model, hybrid):
            raise FastconvError("Megatron builds its prediction layers like the last layer, but this model's differ.")
        padded = padded_vocab(model.size("vocab"), options["make_vocab_size_divisible_by"], layout.tp)
        return megatron_table(model, self.spelling(model, layout, options, padded)._replace(hybrid=hybrid))

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        if checkpoint.settings:
            check_weight_layout(checkpoint.settings, model, checkpoint.settings_origin)
        if dialect_of(model).filled and (checkpoint.settings or {}).get(FILLED):
            model = model.without(dialect_of(model).filled)
        spelling, hybrid = self.stored_spelling(model, checkpoint), holds(checkpoint.shards[-1], HYBRID_NORM)
        return megatron_table(model, spelling._replace(hybrid=hybrid, reading=True))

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
    options = (ITERATION, *VOCAB_OPTIONS, NORM_NAMES, _EXPERT_NAMES, MODEL_CLASS)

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
        saved = read_saved(folder, ranks.args or {}, ranks.args_file)
        _check_expert_layout(ranks.shards, saved.args, ranks.layout.tp)
        checkpoint = checkpoint_of(source, folder, saved, ranks.shards, ranks.layout.tp)
        prefix, layers = key_prefix(ranks.shards[0].tensors), text_config(checkpoint.config).get("num_hidden_layers")
        halves = holds(ranks.shards[-1], HYBRID_NORM) and counts_halves(checkpoint.config)
        layout = with_counted_layers(ranks, prefix + LAYERS, layers if type(layers) is int else None, halves)
        return replace(checkpoint, layout=layout)

    def spelling(self, model: Model, layout: Layout, options: Options, padded: int) -> Spelling:
        if layout.tp > 1 and dialect_of(model).whole_experts:
            raise FastconvError(
                "Megatron cannot cut experts that have biases, and its torch format needs them cut like the rest. "
                "Use --ep instead of --tp, or --to megatron-dist."
            )
        is_staged = layout.pp > 1
        return Spelling(padded, options["norm_names"] or "te", copies_head=is_staged, copies_embedding=is_staged)

    def stored_spelling(self, model: Model, checkpoint: Checkpoint) -> Spelling:
        shards, args = checkpoint.shards, checkpoint.settings or {}
        return Spelling(
            stored_vocab(shards[0], checkpoint.layout.tp),
            "local" if _has_local_cuts(model, shards) else "",
            copies_head=holds(shards[-1], OUTPUT) and not args.get("untie_embeddings_and_output_weights"),
            copies_embedding=checkpoint.layout.pp > 1 and holds(shards[-1], EMBEDDING),
        )

    def files(self, target: Target) -> list[OutputFile]:
        common = common_entries(target, target.options["norm_names"])
        return rank_files(target, common, partial(rank_names, dialect_of(target.model), target.options))


def _has_local_cuts(model: Model, shards: Sequence[Shard]) -> bool:
    """Transformer Engine's spec made them too at first. So the names do not tell."""
    for row in dialect_of(model).local_rows[:1]:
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
