"""Meta's Llama releases: `consolidated.NN.pth`, one per tensor-parallel rank, and `params.json`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fastconv.errors import FastconvError
from fastconv.families.llama import LLAMA
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target
from fastconv.formats.folders import read_shard, torch_file
from fastconv.formats.meta.params import (
    FIELDS,
    PARAMS,
    VERSIONS,
    is_like_llama_3_2,
    params_for,
    parse_version,
    read_params,
    settings_from,
)
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.io.json_files import json_bytes
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.planning.binding import Shard
from fastconv.planning.layout import Layout
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.plan import Document, Output, OutputFile
from fastconv.planning.table import Drop, Row, Table
from fastconv.settings import known
from fastconv.settings.checks import check_head_count
from fastconv.settings.compare import Difference

_EMBEDDING, OUTPUT, _GATE = "tok_embeddings.weight", "output.weight", "layers.0.feed_forward.w1.weight"
_QUERY = "layers.0.attention.wq.weight"
_SHARD, _SHARD_NAME = re.compile(r"consolidated\.([0-9]{2,4})\.pth"), "consolidated.{:02d}.pth"

# Meta keeps the two members of a rotary pair adjacent, hence (freq pair) on wq and wk.
# With more ranks than KV heads, `kv_copy` repeats each head on neighbouring ranks.
ROWS = (
    Row("layers.{layer}.attention.wq.weight",    "q.weight",          "([head] freq pair) dim"),
    Row("layers.{layer}.attention.wk.weight",    "k.weight",          "([kv_head kv_copy] freq pair) dim"),
    Row("layers.{layer}.attention.wv.weight",    "v.weight",          "([kv_head kv_copy] channel) dim"),
    Row("layers.{layer}.attention.wo.weight",    "attn_out.weight",   "dim ([head] channel)"),
    Row("layers.{layer}.feed_forward.w1.weight", "gate.weight",       "[ffn] dim"),
    Row("layers.{layer}.feed_forward.w2.weight", "down.weight",       "dim [ffn]"),
    Row("layers.{layer}.feed_forward.w3.weight", "up.weight",         "[ffn] dim"),
    Row("layers.{layer}.attention_norm.weight",  "attn_norm.weight",  "dim"),
    Row("layers.{layer}.ffn_norm.weight",        "mlp_norm.weight",   "dim"),
    Row("norm.weight",                           "final_norm.weight", "dim"),
)  # fmt: skip
_DROPS = (Drop("*rope.freqs", "follows from rope_theta"),)


class Consolidated(Format):
    """What Mistral's releases have taken from Meta's: the tensors' names, and a params.json in place of a config."""

    owns_config = False
    rows: Sequence[Row]  # All but the embedding's, which the generations split along different axes.

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        embedding = Row(_EMBEDDING, EMBED, VERSIONS[options.get("llama_version") or "3"].embedding)
        sizes = {"kv_copy": max(layout.tp // model.size("kv_head"), 1)}
        return self.dialect(model).applied(Table((embedding, *self.rows), _DROPS, sizes))

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        """An embedding that is narrower than the model is split as it was up to Llama 2."""
        tensors = checkpoint.shards[0].tensors
        widths = {tensors[key].shape[1:] for key in (_EMBEDDING, _QUERY) if key in tensors}
        return self.table(model, layout, {"llama_version": "2" if len(widths) > 1 else "3"})


class Meta(Consolidated):
    name = "meta"
    summary = "Meta's Llama releases: consolidated.NN.pth and params.json"
    axes = ("tp",)
    own_files = (PARAMS,)
    derives_head_size = True
    rows = (*ROWS, Row(OUTPUT, HEAD, "[vocab] dim"))
    fields = FIELDS
    options = (
        Option("llama_version", None, f"{', '.join(VERSIONS)}; 3 when writing, guessed when reading", parse_version),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        return _SHARD.fullmatch(file.name) is not None if file else bool(shard_files(folder))

    def open(self, source: Source) -> Checkpoint:
        shards, path = read_ranks(source.folder), source.folder / PARAMS
        query, _ = (_matrix(shards[0], key) for key in (_QUERY, _EMBEDDING))
        dim = query.shape[1]
        if dim % query.shape[0] == 0:  # wq is square, so its rows reveal the number of ranks.
            _all_shard_files(source.folder, dim // query.shape[0])
        config, params = source.config, {}
        if config is None:
            params = read_params(source)
            vocab, ffn = (_matrix(shards[0], key).shape[0] * len(shards) for key in (OUTPUT, _GATE))
            ranks = [{key: stored.first for key, stored in shard.tensors.items()} for shard in shards]
            params["n_kv_heads"] //= _kv_copies(source, ranks) if params["n_kv_heads"] == len(ranks) else 1
            if tied := _is_tied(source, ranks):
                shards = list(map(_without_head, shards))
            config = LLAMA.config_for(settings_from(params, source, vocab, ffn, tied, query.dtype))
        elif path.exists():
            params = read_params(source)
            check_head_count(config, params["n_heads"], f"{path}: n_heads")
        return Checkpoint(Layout(tp=len(shards)), shards, config, str(path), settings=params)

    def lost_settings(self, model: Model) -> list[Difference]:
        lost = super().lost_settings(model)
        if is_like_llama_3_2(model.settings):
            return [difference for difference in lost if difference.setting is not known.ROPE_SCALING]
        return lost

    def files(self, target: Target) -> list[OutputFile]:
        shards = [
            torch_file(_SHARD_NAME.format(rank.tp), [outputs], lambda dicts: dicts[0])
            for rank, outputs in target.outputs.items()
        ]
        return [*shards, Document(PARAMS, json_bytes(params_for(target, self.fields_for(target.model))))]


def shard_files(folder: Location) -> dict[int, Location]:
    return {int(match[1]): folder / match[0] for match in names_matching(folder, _SHARD)}


def _all_shard_files(folder: Location, count: int | None = None) -> list[Location]:
    """In the order of their ranks, of which none may be missing. By default, the highest number is the last."""
    paths = shard_files(folder)
    count = count or max(paths, default=0) + 1
    reason = f"the checkpoint has {count} shards"
    return check_ranks(range(count), paths, lambda rank: paths.get(rank) or folder / _SHARD_NAME.format(rank), reason)


def read_ranks(folder: Location) -> list[Shard]:
    return [read_shard(path, tp) for tp, path in enumerate(_all_shard_files(folder))]


def _matrix(shard: Shard, key: str) -> View:
    stored = shard.tensors.get(key)
    if stored is None or len(stored.shape) != 2 or 0 in stored.shape:
        raise FastconvError(
            f"{shard.origin}: {key} is missing or is not a matrix. Check that this is a Llama checkpoint."
        )
    return stored.first


def _kv_copies(source: Source, ranks: list[dict[str, View]]) -> int:
    """params.json counts repeated KV heads as heads, so only the weights can tell."""
    keys = [key for key in ranks[0] if key.endswith((".wk.weight", ".wv.weight")) and all(key in r for r in ranks)]

    def repeats(*neighbours: tuple[int, int]) -> bool:
        pairs = [(Output.of(key, ranks[a][key]), Output.of(key, ranks[b][key])) for a, b in neighbours for key in keys]
        question = "KV heads are repeated across ranks"
        return source.same(pairs[:1], question, otherwise=False) and source.same(pairs, question, otherwise=False)

    if len(ranks) == 1 or not keys or not repeats((0, 1)):
        return 1
    counts = (copies for copies in range(len(ranks), 1, -1) if len(ranks) % copies == 0)
    return next((n for n in counts if repeats(*((t - t % n, t) for t in range(len(ranks)) if t % n))), 1)


def _is_tied(source: Source, ranks: list[dict[str, View]]) -> bool:
    """No flag records tying: the head is simply a copy of the embedding."""
    shapes = {
        (views[_EMBEDDING].shape, views[OUTPUT].shape) if {_EMBEDDING, OUTPUT} <= views.keys() else None
        for views in ranks
    }
    if len(shapes) > 1:
        return False
    pairs = [(views[_EMBEDDING], views[OUTPUT]) for views in ranks]
    (_, columns), (rows, _) = (view.shape for view in pairs[0])
    if pairs[0][0].shape == (rows * len(ranks), columns) and pairs[0][1].shape == (rows, columns * len(ranks)):
        pairs = [
            (embedding.narrow(0, t * rows, rows), output.narrow(1, s * columns, columns))
            for s, (embedding, _) in enumerate(pairs)
            for t, (_, output) in enumerate(pairs)
        ]
    outputs = [(Output.of(_EMBEDDING, a), Output.of(OUTPUT, b)) for a, b in pairs]
    return source.same(outputs, "the head is tied to the embedding", otherwise=False)


def _without_head(shard: Shard) -> Shard:
    return shard._replace(tensors={key: stored for key, stored in shard.tensors.items() if key != OUTPUT})
