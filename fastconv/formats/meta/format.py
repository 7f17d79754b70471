"""Meta's Llama releases: `consolidated.NN.pth`, one per tensor-parallel rank, and `params.json`."""

from __future__ import annotations

import re

from fastconv.errors import FastconvError
from fastconv.families.llama import LLAMA
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, check_derived_head_size
from fastconv.formats.folders import torch_file
from fastconv.formats.meta.params import (
    FIELDS,
    PARAMS,
    VERSIONS,
    is_like_llama_3_2,
    params_for,
    parse_version,
    read_params,
    settings_from,
    unknown_params,
)
from fastconv.formats.ranks import check_ranks
from fastconv.io.json_files import json_bytes
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.io.weights import read_weights, without_wrappers
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.plan import Document, Output, OutputFile
from fastconv.planning.table import Drop, Row, Table
from fastconv.settings import known
from fastconv.settings.checks import (
    check_head_count,
)
from fastconv.settings.compare import Difference

_EMBEDDING, _OUTPUT, _GATE = "tok_embeddings.weight", "output.weight", "layers.0.feed_forward.w1.weight"
_QUERY = "layers.0.attention.wq.weight"

# Meta keeps the two members of a rotary pair adjacent, hence (freq pair) on wq and wk.
# With more ranks than KV heads, `kv_copy` repeats each head on neighbouring ranks.
_ROWS = (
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
    Row(_OUTPUT,                                 HEAD,                "[vocab] dim"),
)  # fmt: skip
_DROPS = (Drop("*rope.freqs", "follows from rope_theta"),)


class Meta(Format):
    name = "meta"
    summary = "Meta's Llama releases: consolidated.NN.pth and params.json"
    axes = ("tp",)
    own_files = (PARAMS,)
    owns_config = False
    fields = FIELDS
    options = (
        Option("llama_version", None, f"{', '.join(VERSIONS)}; 3 when writing, guessed when reading", parse_version),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        return _shard_number(file) is not None if file else bool(shard_files(folder))

    def open(self, source: Source) -> Checkpoint:
        paths, ranks = read_ranks(source.folder)
        query, _ = (_matrix(paths[0], ranks[0], key) for key in (_QUERY, _EMBEDDING))
        dim = query.shape[1]
        if dim % query.shape[0] == 0:  # wq is square, so its rows reveal the number of ranks.
            _check_complete(source.folder, paths, dim // query.shape[0])
        params_file = source.folder / PARAMS
        config, params = source.config, {}
        if config is None:
            params = read_params(params_file)
            vocab, ffn = (_matrix(paths[0], ranks[0], key).shape[0] * len(ranks) for key in (_OUTPUT, _GATE))
            params["n_kv_heads"] //= _kv_copies(source, ranks) if params["n_kv_heads"] == len(ranks) else 1
            tied = _drop_tied_output(source, ranks)
            config = LLAMA.config_for(settings_from(params, source, vocab, ffn, tied, query.dtype))
        elif params_file.exists():
            params = read_params(params_file)
            check_head_count(config, params["n_heads"], f"{params_file}: n_heads")
        source.warn_of_unknown(params_file, unknown_params(params))
        return Checkpoint(Layout(tp=len(ranks)), as_shards(paths, ranks), config, str(params_file), settings=params)

    def lost_settings(self, model: Model) -> list[Difference]:
        lost = super().lost_settings(model)
        if is_like_llama_3_2(model.settings):
            return [difference for difference in lost if difference.setting is not known.ROPE_SCALING]
        return lost

    def check(self, model: Model) -> None:
        super().check(model)
        check_derived_head_size(model, self.name)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        split = VERSIONS[options["llama_version"] or "3"].embedding_split
        return self.dialect(model).applied(meta_table(model, layout, split))

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        return self.dialect(model).applied(meta_table(model, layout, stored_embedding_split(checkpoint)))

    def files(self, target: Target) -> list[OutputFile]:
        shards = [
            torch_file(_shard_name(rank.tp), [outputs], lambda dicts: dicts[0])
            for rank, outputs in target.outputs.items()
        ]
        return [*shards, Document(PARAMS, json_bytes(params_for(target, self.fields_for(target.model))))]


def meta_table(model: Model, layout: Layout, embedding_split: str) -> Table:
    embedding = Row(_EMBEDDING, EMBED, "[vocab] dim" if embedding_split == "vocab" else "vocab [dim]")
    return Table((embedding, *_ROWS), _DROPS, {"kv_copy": max(layout.tp // model.size("kv_head"), 1)})


def stored_embedding_split(checkpoint: Checkpoint) -> str:
    tensors = checkpoint.shards[0].tensors
    widths = {tensors[key].shape[1:] for key in (_EMBEDDING, _QUERY) if key in tensors}
    return "dim" if len(widths) > 1 else "vocab"


def read_ranks(folder: Location) -> tuple[dict[int, Location], list[dict[str, View]]]:
    """Each rank's file and its tensors. No rank may be missing."""
    paths = shard_files(folder)
    _check_complete(folder, paths, max(paths, default=0) + 1)
    return paths, [without_wrappers(read_weights(path), path) for path in paths.values()]


def as_shards(paths: dict[int, Location], ranks: list[dict[str, View]]) -> list[Shard]:
    return [
        Shard(Rank(tp), str(paths[tp]), {key: Stored.whole(paths[tp], view) for key, view in views.items()})
        for tp, views in enumerate(ranks)
    ]


def _shard_name(number: int) -> str:
    return f"consolidated.{number:02d}.pth"


def _shard_number(path: Location) -> int | None:
    match = re.fullmatch(r"consolidated\.([0-9]{2,4})\.pth", path.name)
    return int(match[1]) if match else None


def shard_files(folder: Location) -> dict[int, Location]:
    return dict(sorted((n, path) for path in folder.iterdir() if (n := _shard_number(path)) is not None))


def _check_complete(folder: Location, paths: dict[int, Location], count: int) -> None:
    reason = f"the checkpoint has {count} shards"
    check_ranks(range(count), paths, lambda rank: paths.get(rank) or folder / _shard_name(rank), reason)


def _matrix(path: Location, views: dict[str, View], key: str) -> View:
    if key not in views or len(views[key].shape) != 2 or 0 in views[key].shape:
        raise FastconvError(f"{path}: {key} is missing or is not a matrix. Check that this is a Llama checkpoint.")
    return views[key]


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


def _drop_tied_output(source: Source, ranks: list[dict[str, View]]) -> bool:
    """No flag records tying: the head is simply a copy of the embedding."""
    shapes = {
        (views[_EMBEDDING].shape, views[_OUTPUT].shape) if {_EMBEDDING, _OUTPUT} <= views.keys() else None
        for views in ranks
    }
    if len(shapes) > 1:
        return False
    pairs = [(views[_EMBEDDING], views[_OUTPUT]) for views in ranks]
    (_, columns), (rows, _) = (view.shape for view in pairs[0])
    if pairs[0][0].shape == (rows * len(ranks), columns) and pairs[0][1].shape == (rows, columns * len(ranks)):
        pairs = [
            (embedding.narrow(0, t * rows, rows), output.narrow(1, s * columns, columns))
            for s, (embedding, _) in enumerate(pairs)
            for t, (_, output) in enumerate(pairs)
        ]
    outputs = [(Output.of(_EMBEDDING, a), Output.of(_OUTPUT, b)) for a, b in pairs]
    if not source.same(outputs, "the head is tied to the embedding", otherwise=False):
        return False
    for views in ranks:
        del views[_OUTPUT]
    return True
