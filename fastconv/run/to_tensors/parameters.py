"""The caller's parameters as targets: matching them to outputs by name, and filling them in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.io.dtypes import CASTABLE, DType
from fastconv.planning.plan import Output
from fastconv.quant.bitsandbytes import NF4_STATE
from fastconv.quant.schemes import SCHEMES, check_fits
from fastconv.run.jobs import Progress
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import DTYPES, check_fillable, dtype_of, mark_changed

Holder = torch.nn.Module | MutableMapping[str, torch.Tensor]


class Holding(NamedTuple):
    """Where the caller keeps a tensor: under a key of a dict, which may belong to a module."""

    name: str
    mapping: MutableMapping[str, Any]
    key: str
    module: torch.nn.Module | None


@dataclass(eq=False)
class Parameter:
    """One tensor of the caller's, under every name that it has."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    entries: list[Holding] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)  # Several for a 4-bit layer.

    @property
    def is_4bit(self) -> bool:
        return any(kind.__name__ == "Params4bit" for kind in type(self.tensor).__mro__)

    @property
    def shape(self) -> tuple[int, ...]:
        state = getattr(self.tensor, "quant_state", None) if self.is_4bit else None
        return tuple(self.tensor.shape if state is None else state.shape)

    def replace(self, data: torch.Tensor) -> None:
        """Keeps the tensor's class and attributes, and its ties."""
        old = self.tensor
        if isinstance(old, torch.nn.Parameter):
            data = torch.Tensor._make_subclass(type(old), data, old.requires_grad and not self.is_4bit)
        vars(data).update(vars(old))
        self.tensor = data
        for entry in self.entries:
            entry.mapping[entry.key] = data


def _entries(holder: Holder) -> Iterator[Holding]:
    if isinstance(holder, torch.nn.Module):
        for prefix, module in holder.named_modules(remove_duplicate=False):
            yield from _own_entries(f"{prefix}." if prefix else "", module)
    elif isinstance(holder, Mapping):
        yield from (Holding(key, holder, key, None) for key in holder)
    else:
        raise FastconvError(f"load_into needs a module or a dict of tensors, not a {type(holder).__name__}.")


def _own_entries(prefix: str, module: torch.nn.Module) -> Iterator[Holding]:
    for mapping in (module._parameters, module._buffers):
        for key, value in mapping.items():
            if value is not None and key not in module._non_persistent_buffers_set:
                yield Holding(prefix + key, mapping, key, module)


def _identity(tensor: torch.Tensor) -> object:
    """A state_dict() holds tied parameters as distinct views of the same memory."""
    if tensor.is_meta or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def parameters_of(holder: Holder) -> list[Parameter]:
    """A module's parameters and persistent buffers, or a dict's tensors."""
    found: dict[object, Parameter] = {}
    for entry in _entries(holder):
        name, tensor = entry.name, entry.mapping[entry.key]
        if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "__tensor_flatten__"):
            raise FastconvError(f"{name} is a {type(tensor).__name__}, but load_into can fill only plain tensors.")
        dtype_of(tensor, name)
        if not tensor.is_meta:
            check_fillable(tensor, name)
        parameter = found.setdefault(_identity(tensor), Parameter(tensor))
        parameter.names.append(name)
        parameter.entries.append(entry)
    return list(found.values())


def main_dtype(parameters: Sequence[Parameter]) -> DType | None:
    dtypes = Counter(DTYPES[p.tensor.dtype] for p in parameters if not p.is_4bit)
    return next((dtype for dtype, _ in dtypes.most_common() if dtype in CASTABLE), None)


def holds_quantized(parameters: Sequence[Parameter]) -> bool:
    return any(p.is_4bit or p.names[0].endswith(("weight_scale", "weight_scale_inv", ".absmax")) for p in parameters)


def match(parameters: Sequence[Parameter], outputs: Sequence[Output], runner: TensorRunner) -> None:
    """Gives each parameter its outputs, or raises. An output that follows from the config needs no parameter."""
    unused = {output.key: output for output in outputs}
    missing = []
    for parameter in parameters:
        found = [unused.pop(name) for name in parameter.names if name in unused]
        if not found:
            derived = all(name.endswith("rotary_emb.inv_freq") for name in parameter.names)
            if not derived:
                missing.append(parameter.names[0])
            continue
        _check_tied(parameter, found, runner)
        if parameter.is_4bit:
            parameter.outputs = _for_4bit(parameter, found[0], unused)
        else:
            parameter.outputs = [_cast(parameter, found[0])]
    if missing:
        raise TargetMismatch(
            f"the checkpoint has nothing for {listed(missing)}. Check the format, the layout and the config."
        )
    placed = {_contents(output) for output in outputs if output.key not in unused} if unused else set()
    homeless = [key for key, output in unused.items() if not _is_generated(output) and _contents(output) not in placed]
    if homeless:
        raise TargetMismatch(
            f"the target has no place for {listed(homeless)}. Check the format, the layout and the config."
        )


def _is_generated(output: Output) -> bool:
    return bool(output.copies) and all(isinstance(copy.storage, bytes) for copy in output.copies)


def _contents(output: Output) -> Output:
    """The same for one tensor under two names."""
    return output._replace(key="")


def _check_tied(parameter: Parameter, outputs: Sequence[Output], runner: TensorRunner) -> None:
    first, *others = outputs
    doubtful = [(first, other) for other in others if _contents(other) != _contents(first)]
    if doubtful and not runner.same(doubtful):
        raise FastconvError(f"{' and '.join(parameter.names)} are tied here, but differ in the checkpoint. Untie them.")


def _check_shape(parameter: Parameter, output: Output) -> None:
    if parameter.shape != output.shape:
        raise TargetMismatch(
            f"{output.key} has shape {list(parameter.shape)}, but the checkpoint gives {list(output.shape)}. "
            "Check tp, and that the model was built from this checkpoint's config."
        )


def _cast(parameter: Parameter, output: Output) -> Output:
    _check_shape(parameter, output)
    dtype = dtype_of(parameter.tensor, output.key)
    if dtype != output.dtype and (output.quantized_from or dtype not in CASTABLE or output.dtype not in CASTABLE):
        raise FastconvError(
            f"{output.key} is {dtype}, but the checkpoint gives {output.dtype}, which cannot be cast to that."
        )
    return output.in_dtype(dtype)


def _for_4bit(parameter: Parameter, output: Output, unused: dict[str, Output]) -> list[Output]:
    """The weight to quantize; or, if it is NF4 already, all that is stored for it."""
    settings: Any = parameter.tensor
    if (settings.quant_type, settings.blocksize) != ("nf4", SCHEMES["nf4"].columns):
        raise FastconvError(f"{output.key} is a 4-bit layer, but only NF4 with blocks of 64 can be filled.")
    if output.key + NF4_STATE not in unused:
        _check_shape(parameter, output)
        check_fits(SCHEMES["nf4"], output, "Keep this layer unquantized.")
        return [output]
    if 2 * output.size != torch.Size(parameter.shape).numel():
        raise TargetMismatch(
            f"{output.key} has shape {list(parameter.shape)}, but the checkpoint has {2 * output.size} weights."
        )
    return [output, *(unused.pop(key) for key in list(unused) if key.startswith(f"{output.key}."))]


def fill(parameters: Sequence[Parameter], runner: TensorRunner, progress: Progress | None) -> None:
    """Parameters without memory of the right size get it only once everything has been read."""
    _quantize_4bit(parameters, runner)
    made = {parameter: _targets(parameter, runner) for parameter in parameters if parameter.outputs}
    for parameter in made:
        for entry in parameter.entries:  # Tensors that share memory need not share a version.
            mark_changed(entry.mapping[entry.key])
    runner.fill([pair for pairs in made.values() for pair in pairs], progress)
    for parameter, results in made.items():
        if parameter.is_4bit:
            _install_4bit(parameter, results)
        elif parameter.tensor.is_meta:
            parameter.replace(results[0][1])


def _targets(parameter: Parameter, runner: TensorRunner) -> list[tuple[Output, torch.Tensor]]:
    """Each output with the tensor that receives it. The first goes into the parameter's own memory if it fits."""
    first, *others = parameter.outputs
    own = parameter.tensor.data.as_subclass(torch.Tensor)
    fits = not own.is_meta
    if parameter.is_4bit:
        fits = fits and own.nbytes == first.size and own.is_contiguous()
    return [(first, own if fits else runner.empty(first)), *((output, runner.empty(output)) for output in others)]


def _quantize_4bit(parameters: Sequence[Parameter], runner: TensorRunner) -> None:
    plain = [p for p in parameters if p.is_4bit and len(p.outputs) == 1]
    twice = [p for p in plain if getattr(p.tensor, "compress_statistics", False)]
    means = dict(zip(twice, runner.measure("mean", [p.outputs[0] for p in twice]), strict=True))
    for parameter in plain:
        scheme = SCHEMES["nf4-double" if parameter in means else "nf4"]
        parameter.outputs = scheme.outputs(parameter.outputs[0], measured=means.get(parameter, 0.0))


def _install_4bit(parameter: Parameter, results: Sequence[tuple[Output, torch.Tensor]]) -> None:
    from bitsandbytes.functional import QuantState  # The layer itself comes from there.

    (weight, values), *others = results
    stored = {output.key.removeprefix(f"{weight.key}."): tensor for output, tensor in others}
    state = QuantState.from_dict(stored, device=values.device)
    packed = values.reshape(-1).view(vars(parameter.tensor).get("quant_storage", torch.uint8)).view(-1, 1)
    if parameter.tensor.is_meta:
        parameter.replace(packed)
    else:
        parameter.tensor.requires_grad_(False).data = packed
    vars(parameter.tensor).update(quant_state=state, bnb_quantized=True)
    for entry in parameter.entries:
        if entry.module is not None:
            vars(entry.module)["quant_state"] = state
