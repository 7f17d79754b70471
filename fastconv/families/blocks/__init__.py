"""The blocks that language models are composed of. Public as `fastconv.blocks`."""

from fastconv.families.blocks.attention import attention, norms
from fastconv.families.blocks.block import Block
from fastconv.families.blocks.mlp import experts, mlp
from fastconv.planning.dialect import Dialect

__all__ = ["Block", "Dialect", "attention", "experts", "mlp", "norms"]
