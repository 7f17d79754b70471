"""What a quantization scheme is. Each is one object, listed in schemes.py."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fastconv.io.dtypes import DType
from fastconv.io.view import Constant, Shape, dense_view
from fastconv.planning.plan import ErrorBound, Output, Quantization, Statistic
from fastconv.quant.module import Codes, Module, Reading, Settings, blocks_in


class Scheme:
    """How weights are stored under it, how such a checkpoint is recognised, and how far off they may be.

    A scheme that is only read, or only written, leaves the other half alone.
    """

    name: str
    error: ErrorBound
    methods: Sequence[str] = ()  # Each `quant_method` that may announce it. The first is the one that it writes.
    codes: Codes  # For the `outputs` here, which store them beside a grid of scales under the `mark`.

    # Writing.

    rows = 1  # With `columns`, the weights that share a scale.
    columns = 0  # None: a whole row.
    scale_dtype: DType | None = None  # None: that of the weights.
    statistic: Statistic | None = None  # What a first pass must find out about the weights.
    tolerated = 0.05  # The share of the weights that may be left alone before a later variant is taken.

    @property
    def method(self) -> str:
        return self.methods[0]

    @property
    def kernel(self) -> str:
        """The name of its struct in csrc/schemes."""
        return self.name

    def variants(self) -> list[Scheme]:
        """The forms in which it may be written. The first is the best, and the later ones fit more weights."""
        return [self]

    def fits(self, shape: Shape) -> bool:
        return 0 not in shape and shape[-2] % self.rows == 0 and shape[-1] % (self.columns or 1) == 0

    def caveat(self, shape: Shape) -> str | None:
        """What a loader may get wrong about a weight that fits."""
        return None

    def outputs(self, weights: Output, keep: range | None = None, measured: float = 0.0) -> list[Output]:
        """The tensors that are stored for a weight.

        keep: The columns of a tensor-parallel rank, if a scale serves whole rows.
        measured: The result of the first pass.
        """
        *stack, rows, columns = weights.shape
        quantization = Quantization(self.kernel, weights, keep or range(columns), measured)
        suffix, _, dtype, per_element = self.codes
        grid = blocks_in(rows, self.rows), blocks_in(columns, self.columns or columns)
        return [
            product(quantization, 0, suffix, dtype, *stack, rows, len(quantization.keep) // per_element),
            product(quantization, 1, self.mark, self.scale_dtype or weights.dtype, *stack, *grid),
        ]

    def config(self, dtype: DType, left_alone: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config`. Loaders leave alone the modules that are named."""
        raise NotImplementedError

    # Reading. The keys of a weight's stored tensors are a common stem and a suffix each.

    suffixes: Sequence[str] = ()  # All that may be there.
    mark = ""  # The one by which a weight is found.
    weight_suffix = ""  # That of the dequantized weight.
    movable = False  # Whether a weight can go into another layout without being dequantized.

    def is_announced(self, settings: Settings) -> bool:
        """Whether a checkpoint with this `quantization_config` may hold such weights."""
        return settings.get("quant_method") in self.methods

    def unsupported(self, settings: Settings) -> str | None:
        """What the settings ask for that `read` does not do."""
        return None

    def holds(self, module: Module) -> bool:
        """Tells it from other schemes that the same settings announce, by suffixes and dtypes alone."""
        return True

    def read(self, module: Module) -> Reading:
        raise NotImplementedError

    def rejoined(self, key: str, shape: Shape, grids: Mapping[str, Output], sources: Sequence[Module]) -> list[Output]:
        """The tensors that are stored for a weight which was cut or joined, given its grids by suffix."""
        return list(grids.values())


def product(quantization: Quantization, index: int, suffix: str, dtype: DType, *shape: int) -> Output:
    """One result of a quantization."""
    return Output(quantization.weights.key + suffix, dtype, shape, (), (quantization, index))


def constant(key: str, dtype: DType, data: bytes) -> Output:
    return Output.of(key, dense_view(Constant(data), 0, dtype, (len(data) // dtype.size,)))
