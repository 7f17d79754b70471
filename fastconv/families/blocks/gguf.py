"""What several families state alike for GGUF. `fastconv.formats.gguf.architecture` has the traits that they may set."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import GGUF_LAYER, Block
from fastconv.planning.dialect import Dialect
from fastconv.settings import known
from fastconv.settings.checks import Entries, count_field
from fastconv.settings.fields import Field
from fastconv.settings.values import Setting, Settings, Values

NAME = "gguf"

# Some architectures call the norm before the MLP after its place behind the attention.
POST_ATTENTION_NORM = Dialect(renames={f"{GGUF_LAYER}.ffn_norm.": f"{GGUF_LAYER}.post_attention_norm."})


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


def tower_left_out(*keys: str, text_family: str = "") -> Block:
    """For a tower that has no rows in GGUF. `keys` are wildcards for its tensors in Hugging Face's files."""
    return Block(dialects={NAME: Dialect(settings={"tower": keys, "text_family": text_family})})
