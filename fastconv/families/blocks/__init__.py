"""The blocks that language models are composed of. Public as `fastconv.blocks`."""

from fastconv.families.blocks import towers
from fastconv.families.blocks.attention import attention, gated_attention, norms, sandwich_norms
from fastconv.families.blocks.block import Block
from fastconv.families.blocks.delta_net import delta_net
from fastconv.families.blocks.latent import latent_attention
from fastconv.families.blocks.mlp import corrected_router, experts, mixed_mlps, mlp, shared_expert
from fastconv.planning.dialect import Dialect
from fastconv.planning.transforms import Transform

__all__ = [
    "Block", "Dialect", "Transform", "attention", "corrected_router", "delta_net", "experts", "gated_attention",
    "latent_attention", "mixed_mlps", "mlp", "norms", "sandwich_norms", "shared_expert", "towers",
]  # fmt: skip
