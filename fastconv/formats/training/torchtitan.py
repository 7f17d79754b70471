"""torchtitan: a distributed checkpoint under its own names, which have changed with each release."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from fastconv.errors import TargetMismatch, listed
from fastconv.families import describe
from fastconv.families.dialects import InTorchtitan
from fastconv.formats.base import Checkpoint, Option, Options, Source, one_of
from fastconv.formats.chunks import as_output, end_to_end
from fastconv.formats.spellings import stored_spelling
from fastconv.formats.training.dcp import Dcp
from fastconv.io.distcp import index_paths
from fastconv.io.location import Location
from fastconv.limits import MAX_PICKLE_BYTES
from fastconv.notes import Risk
from fastconv.planning.binding import Shard
from fastconv.planning.dialect import overlaid
from fastconv.planning.layout import Layout
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.plan import filled
from fastconv.planning.table import Drop, Row, Table, rekeyed
from fastconv.settings import known
from fastconv.settings.rope import llama3_scaling

_OWN_KEY = re.compile(rb"(?<![\w.])tok_embeddings\.weight")
_EXPERT_BIAS = re.compile(r".*\.expert_bias(_E)?")
_OLDER_ATTENTION = re.compile(r"^(layers\.[0-9]+)\.attn\.")  # Qwen3.5's, in 0.3.
_TOWER_QUERY = re.compile(r"vision_encoder\..*\.attn\.wq\.\w+")
_DROPS = (Drop("freqs_cis", "follows from the rope settings"), Drop("*.tokens_per_expert*", "a count for training"))

_OUTER_ROWS = (
    Row("tok_embeddings.weight", EMBED,               "vocab dim"),
    Row("norm.weight",           "final_norm.weight", "dim"),
    Row("lm_head.weight",        HEAD,                "vocab dim", unless_tied=True),
)  # fmt: skip
# What the keys of each release hold, and what the one before it has for that.
_BEFORE_0_4 = {
    ".inner_attention.": ".",
    **{f".feed_forward.{name}": f".moe.{name}" for name in ("router", "expert_", "routed_experts", "shared_experts")},
}
_BEFORE_0_3 = {
    "lm_head.": "output.",
    ".qkv_linear.": ".",
    ".routed_experts.inner_experts.": ".experts.",
    **dict.fromkeys(("_EFD", "_EDF", "_EGD", "_EG", "_ED", "_E"), ""),
}


class Torchtitan(Dcp):
    name = InTorchtitan.format
    summary = "torchtitan's checkpoint/step-N folders, of releases 0.2 to 0.4. Read only"
    family_table = ""
    options = (
        *Dcp.options,
        Option(
            "expert_bias", "check", "check or drop: one that hf cannot hold", one_of("check", "drop"), writing=False
        ),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        return super().recognizes(folder, file) and self.recognizes_run(folder)

    def recognizes_run(self, folder: Location) -> bool:
        way = self.way(folder) if super().recognizes_run(folder) else None
        return way is not None and any(map(_has_own_keys, index_paths(way.folders[-1])[:1]))

    def open(self, source: Source) -> Checkpoint:
        checkpoint = super().open(source)
        (shard,) = checkpoint.shards
        model = describe(checkpoint.config, checkpoint.config_origin if source.config is None else "--config")
        self.check(model)
        if InTorchtitan.among(model.dialects).llama3_rope:
            _check_rope(model, source)
        if "router_correction" not in model.parts:
            shard = _without_expert_biases(shard, source)
        return replace(checkpoint, shards=[_with_fused_tower(shard)])

    def check(self, model: Model) -> None:
        super().check(model)
        if not InTorchtitan.among(model.dialects).rotary:
            raise TargetMismatch(
                f"{self.name} does not hold {model.family} models: fastconv does not know their rotary order there. "
                "`fastconv formats` lists those that it holds."
            )

    def canonical_keys(self, model: Model, keys: Collection[str]) -> Mapping[str, str]:
        return {key: _OLDER_ATTENTION.sub(r"\1.attention.", key) for key in keys}

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        return self._tables(model)[0]

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        """Each part may follow another release, as in a run from between two."""
        shapes = {key: stored.shape for key, stored in checkpoint.shards[0].tensors.items()}

        def stored_rows(table: Table) -> int:
            last = {"layer": model.size("layer") - 1}
            return sum(row.key.format(**dict.fromkeys(row.fields, 0) | last) in shapes for row in table.rows)

        # What is missing is then named as in the likeliest release.
        tables = sorted(self._tables(model), key=stored_rows, reverse=True)
        return stored_spelling(model, tables, shapes)

    def _tables(self, model: Model) -> list[Table]:
        """Those of 0.4, 0.3 and 0.2."""
        dialect = InTorchtitan.among(model.dialects)
        in_0_4 = dialect.applied(Table(_OUTER_ROWS)).rows
        in_0_3 = rekeyed(overlaid(in_0_4, dialect.older_rows), _BEFORE_0_4)
        return [
            Table([replace(row, pattern=row.pattern.replace("pair freq", dialect.rotary)) for row in rows], _DROPS)
            for rows in (in_0_4, in_0_3, rekeyed(in_0_3, _BEFORE_0_3))
        ]


def _has_own_keys(index: Location) -> bool:
    """The index is searched as bytes, since parsing one of many ranks takes seconds."""
    if not index.is_file() or index.stat().st_size > MAX_PICKLE_BYTES:
        return False
    data = index.read_bytes()
    return b".ffn_norm." in data and _OWN_KEY.search(data) is not None


def _with_fused_tower(shard: Shard) -> Shard:
    """A tower's q, k and v are one part, since every other format fuses them."""
    tensors = dict(shard.tensors)
    for query in filter(_TOWER_QUERY.fullmatch, shard.tensors):
        keys = [query.replace(".wq.", f".w{name}.") for name in "qkv"]
        if tensors[query].shape and all(key in tensors and tensors[key].shape == tensors[query].shape for key in keys):
            tensors[query.replace(".wq.", ".qkv.")] = end_to_end([tensors.pop(key) for key in keys])
    return shard._replace(tensors=tensors)


def _check_rope(model: Model, source: Source) -> None:
    base, scaling = model.settings[known.ROPE_BASE], model.settings[known.ROPE_SCALING]
    if base != 500_000 or scaling not in (llama3_scaling(8), llama3_scaling(32)):
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"all of torchtitan's {model.family} flavors train with rope_theta 500000 and llama3 scaling, and this "
            "config has other rope settings. Unless the run changed them too, the result computes something else. "
            "Pass the config of the flavor that was trained as --config.",
        )


def _without_expert_biases(shard: Shard, source: Source) -> Shard:
    """torchtitan balances any model's experts with a bias, which also steers the trained model's routing."""
    biases = [key for key, stored in shard.tensors.items() if _EXPERT_BIAS.fullmatch(key) and 0 not in stored.shape]
    if not biases:
        return shard
    pairs = [(as_output(key, shard.tensors[key]), filled(shard.tensors[key].shape, 0.0)) for key in biases]
    if source.same(pairs, "the biases that balance the experts are zero", otherwise=True):
        source.notes.dropped |= dict.fromkeys(biases, "zeros, which do not steer the router")
    elif source.options["expert_bias"] == "drop":
        source.notes.warnings.append(f"{listed(biases, 2)} is dropped, so some tokens go to other experts than before.")
    else:
        source.notes.refuse_unless_accepted(
            Risk.LOST_WEIGHTS,
            f"{shard.origin}: {listed(biases, 2)} is not all zero. It steers the router, and this model has no place "
            "for it outside torchtitan. Without it, as with --src-opt expert_bias=drop, tokens go to other experts.",
        )
    return shard._replace(tensors={key: stored for key, stored in shard.tensors.items() if key not in biases})
