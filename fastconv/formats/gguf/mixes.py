"""What --quant means for GGUF: a type for most matrices, and llama.cpp's rules for those that get another."""

from __future__ import annotations

from typing import NamedTuple

from fastconv.formats.gguf.architecture import EMBEDDING, OUTPUT
from fastconv.io.gguf import F16, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, TensorType

_SENSITIVE = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
_IN_SMALL_BLOCKS = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}


class Traits(NamedTuple):
    """What the rules ask of a model."""

    layers: int
    experts: int
    tied: bool
    is_70b: bool


class Mix(NamedTuple):
    """`file_type` is its number in `general.file_type`. A medium mix spends more bits in half of the layers."""

    file_type: int
    usual: TensorType
    medium: bool = False

    def type_of(self, name: str, columns: int, traits: Traits) -> TensorType:
        """Of a matrix, by its GGUF name. Blocks must divide its rows."""
        wanted = self._wanted(name, traits)
        fitting = (kind for kind in (wanted, _IN_SMALL_BLOCKS.get(wanted, wanted)) if columns % kind.weights == 0)
        return next(fitting, F16)

    def _wanted(self, name: str, traits: Traits) -> TensorType:
        if name in (EMBEDDING, OUTPUT):
            is_head = name == OUTPUT or traits.tied
            return Q6_K if is_head and self.usual != Q8_0 else self.usual
        _, layer, role, _ = name.split(".")
        if traits.experts == 8 and role in ("attn_k", "attn_v"):
            return Q8_0
        if traits.experts == 8 and role == "attn_output" and self.usual == Q4_K:
            return Q5_K
        if self.medium and role in _SENSITIVE and _gets_more_bits(int(layer), traits.layers):
            return Q6_K
        if traits.is_70b and role == "attn_v" and self.usual == Q4_K:
            return Q5_K
        return self.usual


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and last eighth, and every third layer between them."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


MIXES = {
    "q8_0": Mix(7, Q8_0),
    "q4_0": Mix(2, Q4_0),
    "q4_k_m": Mix(15, Q4_K, medium=True),
    "q5_k_m": Mix(17, Q5_K, medium=True),
    "q6_k": Mix(18, Q6_K),
}
