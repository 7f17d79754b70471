"""The blocks that a registered language model is made of."""

from fastconv.families.blocks import *  # noqa: F403
from fastconv.families.blocks import __all__ as __all__
