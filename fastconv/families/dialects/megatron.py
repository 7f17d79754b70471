"""The words in which a block states its rows for Megatron.

A block spells them as a rank's file of a `GPTModel` does, under `LAYER`, with every norm apart. Each kind of checkpoint
then gives them its own prefix, numbers and stacking.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastconv.planning.dialect import Dialect
from fastconv.planning.model import Config, Model
from fastconv.planning.table import Row
from fastconv.settings.checks import Entries, any_field
from fastconv.settings.fields import Field
from fastconv.settings.values import Setting, Settings, Values

GPT, HYBRID = "gpt", "hybrid"
LAYER = "decoder.layers.{local_layer}"
ATTENTION, MLP = f"{LAYER}.self_attention", f"{LAYER}.mlp"
ONE_EXPERT = "local_experts.{local_expert}"
FIRST_HALF, SECOND_HALF = (2, 0), (2, 1)  # The numbering of a `HybridModel`'s rows.


class Bridge(NamedTuple):
    """How Megatron-Bridge builds a family. Each path is within `megatron.bridge.models`, and empty for the stock one.

    config, builder, transformer: Classes that run_config.yaml names.
    provider: One class that takes the place of all three, in the file's older form.
    spec: The function that gives its layers.
    entries: Given a model and its arguments, those entries of the file that differ from the arguments.
    """

    config: str = ""
    builder: str = ""
    transformer: str = ""
    provider: str = ""
    spec: str = ""
    entries: Callable[[Model, Entries], Config] = lambda model, args: {}


@dataclass(eq=False, repr=False, kw_only=True)
class InMegatron(Dialect):
    """How Megatron builds a block or a family, in either kind of checkpoint.

    rows_for: Further rows, given the model and whether they are for reading.
    local_rows: Those that the local layer spec cuts in another way.
    dist_rows: Those that `torch_dist` stores in another way.
    tower: The rows beside the language model, which the first stage holds.
    stacks_tower: Whether `torch_dist` stacks the tower's layers.
    fused_norms: Linear layers, each with the norm that Transformer Engine keeps inside it. Both within a layer.
    needs_te: Whether only Transformer Engine's spec has its layers.
    prefers_te: It is trained with Transformer Engine, and in `torch_dist` the local spec keeps its own names.
    prefers_local: Unless told, only the local spec's names are written to `torch_dist`.
    numbers_layers: Whether `torch_dist` does so even if all are alike.
    attention_names: Kinds of attention that `torch_dist` stores apart, and their layers.
    model_class: The one that Megatron-Bridge uses.
    sole_class: Whether the other cannot hold it.
    whole_layers: Whether a layer is one block already, so that a `HybridModel` does not count its halves.
    irregular: Whether its own spec builds layers that differ in more than their kind of attention and of MLP.
    whole_experts: Whether Megatron cannot cut its experts.
    whole_attention: Nor its attention, so that TP must be 1.
    whole_pipeline: Whether PP must be 1.
    norms_apart: Those that its spec does not fuse, although Transformer Engine's does.
    filled: An optional group of parts that Megatron insists on, so that `rows_for` fills in for it if it is absent.
    older_names: How some keys end, and how they ended in earlier versions.
    with_tower: Makes the `bridge` of a model with a tower from that of the language model alone.
    config: Given the arguments, those entries of a rebuilt config that its sample's fields do not write.
    rebuilt: For a model with a tower, whether run_config.yaml says all that its config needs.
    """

    format = "megatron"
    rows_for: Callable[[Model, bool], Iterable[Row]] = lambda model, reading: ()
    local_rows: Sequence[Row] = ()
    dist_rows: Sequence[Row] = ()
    tower: Sequence[Row] | None = None
    stacks_tower: bool = False
    fused_norms: Mapping[str, str] = field(default_factory=dict)
    needs_te: bool = False
    prefers_te: bool = False
    prefers_local: bool = False
    numbers_layers: bool = False
    attention_names: Mapping[str, Sequence[int]] = field(default_factory=dict)
    model_class: str = GPT
    sole_class: bool = False
    whole_layers: bool = False
    irregular: bool = False
    whole_experts: bool = False
    whole_attention: bool = False
    whole_pipeline: bool = False
    norms_apart: Collection[str] = ()
    filled: str = ""
    older_names: Mapping[str, str] = field(default_factory=dict)
    bridge: Bridge = field(default_factory=Bridge)
    with_tower: Callable[[Bridge], Bridge] = lambda bridge: bridge
    config: Callable[[Entries], Config] = lambda args: {}
    rebuilt: bool = False

    @property
    def has_local_spec(self) -> bool:
        return not self.needs_te and self.tower is None


def imported(path: str) -> Config:
    """A function or a dtype, as run_config.yaml names it."""
    return {"_call_": False, "_target_": path}


def transformers_config(module: str, name: str, config: object) -> Config:
    """A config as run_config.yaml holds it. No entry of its own may name something for Megatron-Bridge to call."""

    def inert(value: object) -> object:
        if isinstance(value, dict):
            return {key: inert(item) for key, item in value.items() if not str(key).startswith("_")}
        return list(map(inert, value)) if isinstance(value, list) else value

    entries = inert(config or {})
    assert isinstance(entries, dict)
    own = {key: value for key, value in entries.items() if key not in ("model_type", "dtype", "torch_dtype")}
    return own | {"_target_": f"transformers.models.{module}.configuration_{module}.{name}"}


def token_ids(config: Entries, names: str) -> Config:
    """Those of the `NAME_token_id` that a config has."""
    keys = [f"{name}_token_id" for name in names.split()]
    return {key: config[key] for key in keys if type(config.get(key)) is int}


def expected(name: str, args: Mapping[str, Any]) -> Field:
    """Arguments that a family's code has built in. `name` is what a message calls them."""
    unusual = Setting(f"args that differ from those of {name}", any_field)

    def read(stored: Entries, settings: Settings) -> Values:
        return {unusual: [arg for arg, value in args.items() if stored.get(arg, value) != value] or None}

    return Field(" ".join(args), read, lambda _: args)


def pieces(key: str, part: str, parts: dict[str, tuple[str, str]], columns: str = "") -> tuple[Row, list[Row]]:
    """A fused tensor as a rank holds it, and as `torch_dist` keeps it apart.

    parts: For each label in `part`, its name in `torch_dist` and its rows.
    """
    joined = " | ".join(f"{label}: {rows}" for label, (_, rows) in parts.items())
    apart = [
        Row(f"{key}.{name}", part.replace("*", label), f"({rows}) {columns}") for label, (name, rows) in parts.items()
    ]
    return Row(key, part, f"({joined}) {columns}"), apart
