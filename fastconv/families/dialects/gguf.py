"""The words in which a block or a family states its dialect for GGUF."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastconv.errors import FastconvError
from fastconv.planning.dialect import Dialect
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field
from fastconv.settings.fields import Field
from fastconv.settings.values import Setting, Settings, Values

LAYER = "blk.{layer}"

# The renames of architectures that call the norm before the MLP after its place behind the attention.
POST_ATTENTION_NORM = {f"{LAYER}.ffn_norm.": f"{LAYER}.post_attention_norm."}


@dataclass(eq=False, repr=False, kw_only=True)
class InGguf(Dialect):
    """What llama.cpp does for a family. A family without a name here is not held.

    name: llama.cpp's.
    also_reads: Other names whose files hold this family, as far as text goes.
    samples: For files with experts, or without: what makes the family's sample such a model, if it is not.
    rope: Whether the usual fields describe its rope. Otherwise it has none, or fields of its own.
    rope_types: The kinds of rope scaling that it has.
    rope_details: The further parameters of a scaling that its files state, each with its key.
    unstated_rope_details: Those that no file states, each with the value that the family's models have.
    mscale_unit: What its files store for a YaRN `mscale_all_dim` of 1, if they store that.
    sections: If it gives an image's axes a share of the rope each, the shares of a config that states none.
    rotary_size: The setting that counts the channels of which its rope takes all or a share.
    biases: The linear layers, by part, for which it loads one.
    interleaved: Whether the two members of a rotary pair are adjacent in q and k.
    partial_rotary: Whether it can rotate only some of a head's channels.
    derives_head_size: Whether the heads must add up to the hidden size.
    ignores_window: Whether it attends to the whole context although the file states a window.
    is_70b: Whether llama.cpp takes a model for that size, at which it gives v more bits.
    literal_tokens: Whether a SentencePiece tokenizer's added tokens are listed just as they are marked and spelled.
    norm_shift: What it expects to have been added to every norm's weight.
    departures: Given a model's settings, lists how llama.cpp departs from a file that states them truly.
    tower: Wildcards for the keys of a tower without which the language model computes the same for text.
    projector: The settings of the tower's own file, if it has rows.
    tower_config: Given the settings of such a file, returns what a config has beside its `text_config`.
    image_processor: Given the same, returns the config of transformers' image processor.
    text_family: The `model_type` of the language model without the tower.
    """

    format = "gguf"
    name: str = ""
    also_reads: Collection[str] = ()
    samples: Mapping[bool, Config] = field(default_factory=dict)
    rope: bool = True
    rope_types: Collection[str] = ("linear", "yarn")
    rope_details: Mapping[str, str] = field(default_factory=dict)
    unstated_rope_details: Mapping[str, Any] = field(default_factory=dict)
    mscale_unit: float = 0.0
    sections: Sequence[int] = ()
    rotary_size: Setting[int] = known.HEAD_SIZE
    biases: Collection[str] = ()
    interleaved: bool = False
    partial_rotary: bool = False
    derives_head_size: bool = False
    ignores_window: bool = False
    is_70b: Callable[[Settings], bool] = lambda _: False
    literal_tokens: bool = False
    norm_shift: float = 0.0
    departures: Callable[[Settings], Sequence[str]] = lambda _: ()
    tower: Sequence[str] = ()
    projector: Mapping[str, Any] = field(default_factory=dict)
    tower_config: Callable[[Entries], Config] = lambda _: {}
    image_processor: Callable[[Entries], Config] = lambda _: {}
    text_family: str = ""


def in_each_layer(entries: Entries, name: str, settings: Settings) -> list[int]:
    """A count or a flag, which a file gives once or for each layer."""
    count, stored = settings[known.LAYERS], entries.get(name)
    values = stored if isinstance(stored, list) else [stored] * count
    if len(values) < count:
        raise FastconvError(f"{name} has {len(values)} values, for {count} layers. The file is damaged.")
    return [int(value) if isinstance(value, bool) else count_field({name: value}, name) for value in values[:count]]


def shown(setting: Setting[Any], by: Callable[[Entries], Any]) -> Field:
    """A setting that only the tensors show. `by` is given their shapes, when a file is read without a config."""

    def read(entries: Entries, settings: Settings) -> Values:
        return {setting: by(entries)} if "token_embd.weight" in entries else {}

    return Field(read=read)


def has_tensor(setting: Setting[bool], ending: str) -> Field:
    return shown(setting, lambda shapes: any(name.endswith(ending) for name in shapes))
