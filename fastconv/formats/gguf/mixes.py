"""What --quant means for GGUF: a type for most matrices, and llama.cpp's rules for those that get another."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fastconv.formats.gguf.architecture import EMBEDDING, OUTPUT
from fastconv.io.gguf import F16, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, TensorType

EMBEDDINGS = (EMBEDDING, "per_layer_token_embd.weight")
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|per_layer_model_proj|ssm_conv1d|shortconv\.conv\.|^(position_embd|token_types)\."
)
_IN_SMALL_BLOCKS = {Q2_K: Q4_0, Q3_K: Q4_0, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0, IQ4_XS: IQ4_NL}


class ModelFacts(NamedTuple):
    """What the rules ask of a model.

    group: How many heads of the first layer share keys and values. 0 if it has none.
    weighted: Whether there is an importance matrix.
    """

    layers: int
    experts: int
    group: int
    is_70b: bool
    weighted: bool


class Ordinal(NamedTuple):
    """Of a matrix among the `total` of its kind."""

    number: int
    total: int

    def in_first(self, share: int) -> bool:
        return self.number < self.total // share


Rule = Callable[[Ordinal, ModelFacts], TensorType | None]  # None stands for the usual type.


def _as_usual(*_: object) -> None:
    return None


class Mix(NamedTuple):
    """`file_type` is its number in `general.file_type`.

    values, down: The rules for the attention's values and for the MLP's last matrix.
    output, output_with_eight: The type of the attention's output, and that in a model with exactly 8 experts.
    """

    file_type: int
    usual: TensorType
    values: Rule = _as_usual
    down: Rule = _as_usual
    output: TensorType | None = None
    output_with_eight: TensorType | None = None

    def wanted_types(self, names: Collection[str], model: ModelFacts) -> dict[str, TensorType]:
        """Of the matrices with these GGUF names, if blocks were to divide all rows."""
        wanted = dict.fromkeys(names, self.usual)
        in_order = sorted((name for name in names if name.startswith("blk.")), key=lambda name: (_layer_of(name), name))
        values = [name for name in in_order if name.endswith(_VALUES)]
        for number, name in enumerate(values):
            wanted[name] = self._values_type(Ordinal(number, len(values)), model)
        for number, name in enumerate(name for name in in_order if "ffn_down" in name):
            place = Ordinal(_layer_of(name) if model.experts > 1 else number, model.layers)
            wanted[name] = self.down(place, model) or self.usual
        for name in in_order:
            if name.endswith("attn_k.weight") and model.experts == 8:
                wanted[name] = Q8_0
            elif name.endswith("attn_output.weight"):
                wanted[name] = (self.output_with_eight if model.experts == 8 else self.output) or self.usual
        heads = [OUTPUT] if OUTPUT in wanted else [name for name in EMBEDDINGS if name in wanted]
        for name in heads:
            wanted[name] = Q8_0 if self.usual == Q8_0 else Q6_K
        return wanted

    def _values_type(self, place: Ordinal, model: ModelFacts) -> TensorType:
        if model.experts == 8:
            return Q8_0
        kind = self.values(place, model) or self.usual
        return Q5_K if model.is_70b and kind in (Q3_K, Q4_K) else kind


def is_quantized(name: str, shape: Sequence[int]) -> bool:
    """Whether llama.cpp quantizes such a tensor at all. One row counts as a vector."""
    return name.endswith("weight") and max(shape[:-1], default=1) > 1 and not _NEVER_QUANTIZED.search(name)


def fitting(wanted: TensorType, columns: int) -> TensorType:
    """The type that takes its place if its blocks do not divide the rows."""
    candidates = wanted, _IN_SMALL_BLOCKS.get(wanted, wanted)
    return next((kind for kind in candidates if columns % kind.weights == 0), F16)


def _layer_of(name: str) -> int:
    return int(name.split(".")[1])


def _half_in_six_bits(place: Ordinal, _: ModelFacts) -> TensorType | None:
    """The first and last eighth, and every third between them."""
    number, total = place
    return Q6_K if place.in_first(8) or number >= 7 * total // 8 or (number - total // 8) % 3 == 2 else None


def _iq4(file_type: int, usual: TensorType) -> Mix:
    return Mix(
        file_type,
        usual,
        values=lambda _, model: Q5_K if model.group >= 4 else None,
        down=lambda place, model: Q5_K if place.in_first(8) and not model.weighted else None,
        output_with_eight=Q5_K,
    )


MIXES = {
    "q2_k": Mix(
        10,
        Q2_K,
        values=lambda _, model: Q4_K if model.group >= 4 else Q3_K,
        down=lambda *_: Q3_K,
        output=Q3_K,
        output_with_eight=Q5_K,
    ),
    "q3_k_m": Mix(
        12,
        Q3_K,
        values=lambda place, _: Q5_K if place.number < 2 else Q4_K,
        down=lambda place, _: Q5_K if place.in_first(16) else Q4_K,
        output=Q4_K,
        output_with_eight=Q5_K,
    ),
    "iq4_xs": _iq4(30, IQ4_XS),
    "iq4_nl": _iq4(25, IQ4_NL),
    "q4_0": Mix(2, Q4_0, down=lambda place, model: Q4_1 if place.in_first(8) and model.weighted else None),
    "q4_k_s": Mix(
        14,
        Q4_K,
        values=lambda place, _: Q5_K if place.number < 4 else None,
        down=lambda place, _: Q5_K if place.in_first(8) else None,
        output_with_eight=Q5_K,
    ),
    "q4_k_m": Mix(15, Q4_K, _half_in_six_bits, _half_in_six_bits, output_with_eight=Q5_K),
    "q5_k_m": Mix(17, Q5_K, _half_in_six_bits, _half_in_six_bits),
    "q6_k": Mix(18, Q6_K),
    "q8_0": Mix(7, Q8_0),
}
