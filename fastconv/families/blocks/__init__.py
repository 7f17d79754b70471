"""The blocks that language models are composed of. Public as `fastconv.blocks`."""

from fastconv.families import dialects
from fastconv.families.blocks import towers
from fastconv.families.blocks.attention import attention, gated_attention, norms, sandwich_norms
from fastconv.families.blocks.block import Block
from fastconv.families.blocks.delta_net import delta_net
from fastconv.families.blocks.latent import latent_attention
from fastconv.families.blocks.mamba import mamba
from fastconv.families.blocks.mlp import corrected_router, experts, mixed_mlps, mlp, shared_expert
from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Kind
from fastconv.planning.transforms import Transform
from fastconv.settings import known as settings
from fastconv.settings.fields import Field, field, fixed
from fastconv.settings.rope import with_two_ropes
from fastconv.settings.values import Setting, by_layer
from fastconv.settings.windows import window

__all__ = [
    "Block", "Dialect", "Field", "Kind", "Setting", "Transform", "attention", "by_layer", "corrected_router",
    "delta_net", "dialects", "experts", "field", "fixed", "gated_attention", "latent_attention", "mamba", "mixed_mlps",
    "mlp", "norms", "sandwich_norms", "settings", "shared_expert", "towers", "window", "with_two_ropes",
]  # fmt: skip
