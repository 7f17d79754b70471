"""Low-rank updates: which parameter each belongs to, and the computed matrices that stand for it afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, DType
from fastconv.io.view import Shape, View
from fastconv.lora.adapter import Adapter, Factors
from fastconv.lora.weight_edits import EditedWeight, EditedWeights
from fastconv.notes import Notes, Risk
from fastconv.pipeline.source import Opened
from fastconv.planning.model import Model
from fastconv.planning.plan import Merged, Normalized, Output, computed_view, filled, transposed
from fastconv.structure import Kind, structure_of

_SWAPPING_PEFT = (0, 20)  # Some versions before it took every stack of experts to be [in, out].


class Update(NamedTuple):
    """Adds `(b @ a) * scale` to a weight [out, in], or to each matrix of a stack. `transposed` if it is [in, out]."""

    factors: Factors
    scale: float
    transposed: bool

    def sides(self, expert: int = 0, experts: int = 1) -> tuple[Output, Output]:
        """Two matrices whose product has the weight's own orientation."""
        b, a, name = self.factors.b, self.factors.a, self.factors.module
        rank = a.shape[0] // experts
        # A has each expert's rows together. B has one column of every expert in turn.
        a = a.narrow(0, expert * rank, rank)
        down, across = b.strides[:2]
        b = View(b.storage, b.offset + expert * across, b.dtype, (b.shape[0], rank), (down, experts * across))
        left, right = (transposed(a), transposed(b)) if self.transposed else (b, a)
        return Output.of(name, left), _as_matrix(Output.of(name, right))


def _as_matrix(output: Output) -> Output:
    """A convolution's weights for one output are a row."""
    return output._replace(shape=(output.shape[0], prod(output.shape[1:])))


def find_updates(adapter: Adapter, parameters: EditedWeights, notes: Notes) -> list[tuple[EditedWeight, Update]]:
    targets = [(factors, *_target(adapter, factors, parameters)) for factors in adapter.factors]
    structure, model = parameters.structure, parameters.weights.model
    normalized = {name for key in structure.normalized for name in structure.names_of(key)}
    found = []
    for factors, name, parameter in targets:
        rank, scale = adapter.settings.rank_and_scale(name)
        _check_rank(adapter, factors, rank * _experts(factors, parameter))
        if factors.embedding and parameter.name in normalized:
            raise FastconvError(
                f"{adapter.origin}: {factors.module} normalizes its result, and peft adds the update after that. "
                "No merged weight computes the same, so serve this adapter unmerged."
            )
        orientations = _orientations(factors, parameter)
        if not orientations:
            raise FastconvError(
                f"{adapter.origin}: its factors A {list(factors.a.shape)} and B {list(factors.b.shape)} do not fit "
                f"{parameter.name}, which is {list(parameter.shape)}. Check that the adapter belongs to this model."
            )
        if len(orientations) == 1:
            is_transposed = orientations[0]
        elif _is_stack(factors, parameter):
            siblings = (_orientations(f, p) for f, _, p in targets if f.module == factors.module and _is_stack(f, p))
            certain = next((options[0] for options in siblings if len(options) == 1), None)
            is_transposed = _stack_is_transposed(adapter, parameter, model, notes) if certain is None else certain
        else:
            # peft corrects `fan_in_fan_out` from the layer's type, so the flag decides only where that is a guess.
            is_flagged = structure.basis == "names" and adapter.settings.fan_in_fan_out
            is_transposed = factors.embedding or parameter.kind is Kind.CONV1D or is_flagged
        found.append((parameter, Update(factors, scale, is_transposed)))
    return found


def _target(adapter: Adapter, factors: Factors, parameters: EditedWeights) -> tuple[str, EditedWeight]:
    """The name that patterns are matched with, and the parameter. Keys do not say which of a module's it is."""
    names = adapter.settings.targeted_parameters(factors.module)
    candidates = [(name, parameter) for name in names if (parameter := parameters.find(name))]
    if not candidates:
        return factors.module, parameters.require(f"{factors.module}.weight")
    # peft wraps the module once for each, in the module's order.
    candidates.sort(key=lambda candidate: parameters.order[candidate[1].name], reverse=True)
    fitting = [candidate for candidate in candidates if _orientations(factors, candidate[1])]
    if len(fitting) == 1:
        return fitting[0]
    if factors.depth >= len(candidates):
        raise FastconvError(f"{adapter.origin}: it has more updates of {factors.module} than target_parameters names.")
    return candidates[factors.depth]


def _is_stack(factors: Factors, parameter: EditedWeight) -> bool:
    return len(parameter.shape) == 3 and len(factors.a.shape) == 2


def _experts(factors: Factors, parameter: EditedWeight) -> int:
    return parameter.shape[0] if _is_stack(factors, parameter) else 1


def _check_rank(adapter: Adapter, factors: Factors, rank: int) -> None:
    a, b = factors.a.shape, factors.b.shape
    if len(a) < 2 or len(b) != len(a) or not a[0] == b[1] == prod(b[1:]) == rank:
        raise FastconvError(
            f"{adapter.origin}: {factors.module} has A {list(a)} and B {list(b)}, but {adapter.settings.origin} calls "
            f"for matrices of rank {rank}. Check that the two files belong together."
        )


def _orientations(factors: Factors, parameter: EditedWeight) -> list[bool]:
    """The values of `transposed` with which the factors have the parameter's shape."""
    weight = parameter.shape[1:] if _is_stack(factors, parameter) else parameter.shape
    product = (*factors.b.shape[:1], *factors.a.shape[1:])
    options = [False] if product == weight else []
    if len(weight) == 2 and product[::-1] == weight:
        options.append(True)
    return options


def _stack_is_transposed(adapter: Adapter, parameter: EditedWeight, model: Model, notes: Notes) -> bool:
    """peft follows a mark on the module."""
    structure = structure_of(model, ask=True)
    if parameter.name not in structure.in_memory:
        raise FastconvError(
            f"{adapter.origin}: the matrices of {parameter.name} are square, and only transformers, which cannot build "
            "this model, knows which way round to apply their update. Merge this adapter with peft."
        )
    marked = parameter.name in structure.marked_transposed
    if not marked and adapter.settings.peft_version < _SWAPPING_PEFT:
        notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{adapter.origin}: it adapts square matrices of experts, and versions of peft before 0.20 differ in which "
            "way round they apply the update. They are taken to be [out, in]. To be sure, merge the adapter with the "
            "peft that trained it.",
        )
    return marked


def updated(parameter: EditedWeight, update: Update, dtype: DType) -> Iterator[tuple[Shape, View]]:
    """The start and the contents of boxes that cover the parameter."""
    factors = update.factors
    if _is_stack(factors, parameter):
        experts, *shape = parameter.shape
        for expert in range(experts):
            base = parameter.read((expert, 0, 0), (1, *shape))._replace(shape=tuple(shape))
            view = computed_view(merged(base, *update.sides(expert, experts), update.scale, dtype))
            yield (expert, 0, 0), view._replace(shape=(1, *shape), strides=(0, *view.strides))
        return
    base = _as_matrix(parameter.read())
    matrix = merged(base, *update.sides(), update.scale, dtype)
    if factors.magnitudes:
        axis = 1 if update.transposed else 0
        magnitudes = _as_row(factors.magnitudes, base.shape[axis], f"{factors.module}.lora_magnitude_vector")
        matrix = Normalized(dtype, base.shape, base, matrix.b, matrix.a, update.scale, magnitudes=magnitudes, axis=axis)
    yield (0,) * len(parameter.shape), computed_view(matrix, parameter.shape)


def updated_bias(bias: EditedWeight, change: View, scale: float, dtype: DType) -> View:
    (length,) = bias.shape
    base = bias.read()._replace(shape=(1, length))
    matrix = merged(base, filled((1, 1), 1.0), _as_row(change, length, f"the update of {bias.name}"), scale, dtype)
    return computed_view(matrix)._replace(shape=(length,), strides=(dtype.size,))


def merged(base: Output, left: Output, right: Output, scale: float, dtype: DType) -> Merged:
    if not {base.dtype, left.dtype, right.dtype} <= set(CASTABLE):
        raise FastconvError(
            f"{base.key} is {base.dtype}, and its update {left.dtype} and {right.dtype}. "
            "Only bf16, fp16 and fp32 can be merged."
        )
    return Merged(dtype, base.shape, base, left, right, scale)


def _as_row(view: View, length: int, name: str) -> Output:
    if prod(view.shape) != length or view.dtype not in CASTABLE:
        raise FastconvError(
            f"{name} is {view.dtype} {list(view.shape)}, but should be {length} floats. "
            "Check that the adapter belongs to this model."
        )
    return Output.of(name, view)._replace(shape=(1, length))


def note_idle(opened: Opened, origin: object, factors: Sequence[tuple[View, View, float]], alpha_given: bool) -> None:
    """For updates that change nothing. `factors` are the B, the A and the scale of each."""

    def is_zero(view: View) -> bool:
        return opened.compare is not None and opened.compare([(Output.of("", view), filled(view.shape, 0.0))])

    if unscaled := sum(scale == 0 for _, _, scale in factors):
        fact = f"{origin}: the alpha of {unscaled} of its {len(factors)} updates is 0, so they change nothing."
        if alpha_given or unscaled < len(factors):
            opened.notes.remarks.append(fact)
        else:
            advice = "Some trainers record 0 when they do not know it. Pass the true alpha as --lora-alpha."
            opened.notes.refuse_unless_accepted(Risk.GUESSES, f"{fact} {advice}")
    elif factors and all(is_zero(b) or is_zero(a) for b, a, _ in factors):
        opened.notes.remarks.append(
            f"{origin}: all its low-rank updates are zero and change nothing, as before training."
        )
