"""Every scheme."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE
from fastconv.planning.plan import Output
from fastconv.quant.bitsandbytes import Fp4, Nf4, Nf4Double, RowwiseInt8
from fastconv.quant.fp8 import Fp8, Fp8Block
from fastconv.quant.gptq import Awq, Gptq
from fastconv.quant.integer import Int4, Int8
from fastconv.quant.modelopt import ModelOpt
from fastconv.quant.mx import DeepseekV4, GptOssMxfp4, Mxfp4, Mxfp8, NamedMxfp8
from fastconv.quant.nvfp4 import Nvfp4, Nvfp4Search
from fastconv.quant.scheme import Scheme

# What --quant takes.
_WRITTEN = (Fp8(), Fp8Block(), Int8(), Int4(), Nf4(), Nf4Double(), Nvfp4(), Nvfp4Search(), Mxfp4(), Mxfp8())
SCHEMES = {scheme.name: scheme for scheme in _WRITTEN}
_ONLY_READ = (Gptq(), Awq(), ModelOpt(), GptOssMxfp4(), Fp4(), RowwiseInt8(), DeepseekV4())
READABLE = (*_WRITTEN, *_ONLY_READ, NamedMxfp8("_scale"), NamedMxfp8("_scale_inv"))


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise FastconvError(f"--quant {name}: no such scheme. Choose from {', '.join(SCHEMES)}.")
    return SCHEMES[name]


def check_fits(scheme: Scheme, weights: Output, advice: str) -> None:
    if weights.dtype not in CASTABLE:
        raise FastconvError(f"{weights.key} is {weights.dtype}, but only bf16, fp16 and fp32 can be quantized.")
    if not scheme.fits(weights.shape):
        others = ", ".join(name for name, other in SCHEMES.items() if other.fits(weights.shape))
        raise FastconvError(
            f"{weights.key} has shape {list(weights.shape)}, which {scheme.name} cannot divide into units of "
            f"{scheme.rows} x {scheme.columns or 'all'}.\n  {advice} These would fit it: {others or 'none'}."
        )
