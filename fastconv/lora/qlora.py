"""QLoRA trains an adapter on a base that bitsandbytes quantized as it was loaded. This gives that base back."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.io.dtypes import BF16, CASTABLE, FP16, DType
from fastconv.io.view import View
from fastconv.lora.weight_edits import EditedWeight, EditedWeights
from fastconv.notes import Risk
from fastconv.pipeline.source import Opened
from fastconv.planning.plan import Output, computed_view, gathered_view, transposed
from fastconv.quant.round_trip import round_trip
from fastconv.structure import Kind, Structure, module_of, structure_of


def quantize_base(opened: Opened, scheme: str, dtype: DType | None) -> None:
    """Changes `opened.weights`. Training loaded them as `dtype`, if that has 16 bits."""
    if opened.packing is not None:
        raise FastconvError("--src-opt qlora: this base is quantized already. Leave the option out.")
    weights, notes = opened.weights, opened.notes
    structure = structure_of(weights.model, ask=True)
    if structure.doubt:
        notes.refuse_unless_accepted(Risk.GUESSES, structure.doubt)
    parameters = EditedWeights(weights, "--src-opt qlora")
    names = _quantized_in_training(structure)
    for name in names:
        parameter = parameters.require(name)
        loaded_as = dtype if dtype is not None and dtype in (BF16, FP16) else parameter.dtype
        parameter.write(_as_trained_on(parameter, scheme, loaded_as))
        parameter.round_to(loaded_as)
    notes.remarks.append(f"{len(names)} linear layers of the base are rounded to {scheme}, as they were in training.")


def _quantized_in_training(structure: Structure) -> list[str]:
    """transformers' default: every plain linear layer but the head, the last one, and those tied or in fp32."""
    spared = {*structure.ties, *structure.ties.values(), *structure.fp32}
    last = module_of(next(reversed(list(structure.in_memory)), ""))
    names = []
    for key, kind in structure.kinds.items():
        if key in spared or key not in structure.matrices or kind is Kind.HEAD:
            continue
        for name in structure.names_of(key):
            module = module_of(name)
            is_linear = module in structure.linears and module not in structure.subclassed
            if (is_linear or kind is Kind.CONV1D) and module != last:
                names.append(name)
    return list(dict.fromkeys(names))


def _as_trained_on(parameter: EditedWeight, scheme: str, dtype: DType) -> View:
    if parameter.dtype not in CASTABLE:
        raise FastconvError(f"{parameter.name} is {parameter.dtype}, but only bf16, fp16 and fp32 can be quantized.")
    matrix = parameter.read()._replace(dtype=dtype)
    if parameter.kind is not Kind.CONV1D:
        return computed_view(round_trip(matrix, scheme))
    as_linear = Output.of(parameter.name, transposed(gathered_view(matrix)))
    return transposed(computed_view(round_trip(as_linear, scheme)))
