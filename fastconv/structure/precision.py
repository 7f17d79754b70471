"""Which tensors transformers and diffusers keep in fp32 when they load a model in 16 bits."""

from __future__ import annotations

from dataclasses import replace

from fastconv.io.dtypes import BF16, FP16, FP32, DType
from fastconv.planning.binding import Weights
from fastconv.planning.model import Model
from fastconv.structure import structure_of

_BUILT_IN_FP32 = (".A_log", ".mask_emb")  # Some models make these in fp32 without listing them.
_KEPT_BY_DIFFUSERS = {"wan": {"time_embedder", "scale_shift_table", "norm1", "norm2", "norm3"}}  # Modules, by family.


def sparing_fp32(weights: Weights, dtype: DType | None, for_hf: bool) -> Model:
    """The model, with the tensors that a cast to `dtype` must spare. A family's table names those itself."""
    model = weights.model
    if dtype not in (BF16, FP16) or not weights.tensors.with_dtype(FP32):
        return model
    if for_hf and (kept := _KEPT_BY_DIFFUSERS.get(model.family)):
        parts = [name for name, part in model.parts.items() if not kept.isdisjoint(part.row.key.split("."))]
        return replace(model, full_precision=parts)
    if not model.untabled:
        return model
    structure = structure_of(model)
    listed = structure.fp32 if dtype == FP16 else structure.always_fp32
    return replace(model, full_precision={*listed, *(key for key in model.parts if key.endswith(_BUILT_IN_FP32))})
