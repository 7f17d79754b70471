"""What a block or a family can say of each format's consumer. For any other format, a plain `Dialect` says it all."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fastconv.families.dialects.gguf import InGguf as InGguf
from fastconv.families.dialects.megatron import InMegatron as InMegatron
from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Row

# The dialect of a model that transformers has loaded, where that differs from its files.
LOADED = "transformers"
TITAN_ATTENTION, TITAN_MLP = "layers.{layer}.attention", "layers.{layer}.feed_forward"


@dataclass(eq=False, repr=False, kw_only=True)
class InVllm(Dialect):
    """How vLLM builds a family. Where it has several names for a tensor, it saves the first in the alphabet."""

    format = "vllm"
    on_every_stage: Collection[str] = ()  # Of "embed", "norm" and "head".
    has_head: bool = True  # Otherwise it computes the logits with the embedding.
    router: str = "experts.gate"  # Within the MLP.
    kernel: str = "attn"  # The module, within the attention, that keeps the scales of the KV cache.
    # From this release it cuts gate_up_proj as one matrix, which no name or shape reveals.
    whole_gate_up_since: tuple[int, ...] | None = None

    def has_whole_gate_up(self, release: tuple[int, ...] | None) -> bool:
        return release is not None and self.whole_gate_up_since is not None and release >= self.whole_gate_up_since


@dataclass(eq=False, repr=False, kw_only=True)
class InTorchtitan(Dialect):
    """Its rows are named as in release 0.4. They spell a rotary head `pair freq`, which `rotary` then replaces."""

    format = "torchtitan"
    older_rows: Sequence[Row] = ()  # Those that differ in earlier releases, which fuse nothing.
    rotary: str = ""  # "freq pair" as in Meta's code, or "channel". Without either, torchtitan lacks the family.
    llama3_rope: bool = False  # Whether all its flavors have Llama 3.1's theta and scaling.


@dataclass(eq=False, repr=False, kw_only=True)
class InTorchtune(Dialect):
    """What a family's builder does."""

    format = "torchtune"
    interleaved: bool = True  # Otherwise it keeps the rotary order of transformers.
    scales_rope: bool = True  # As Llama 3.1 does.
    ties: bool = True  # Otherwise a tied model gets a copy of its embedding as a head.


@dataclass(eq=False, repr=False, kw_only=True)
class InRtpLlm(Dialect):
    """What the server does for a family."""

    format = "rtp-llm"
    alibi: bool = False  # BLOOM's loader, instead of a rotary model's.
    scales_rope: bool = True
    warning: str = ""


KINDS = {kind.format: kind for kind in (InGguf, InMegatron, InVllm, InTorchtitan, InTorchtune, InRtpLlm)}
