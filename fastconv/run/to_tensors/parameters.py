"""The caller's parameters as targets: matching them to outputs by name, and filling them in place."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.io.dtypes import BY_TORCH, CASTABLE, DType
from fastconv.planning.plan import Output
from fastconv.planning.rounding import in_dtype
from fastconv.quant.bitsandbytes import NF4_STATE
from fastconv.quant.schemes import SCHEMES, check_fits
from fastconv.run.jobs import Progress
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import dtype_of

Holder = torch.nn.Module | MutableMapping[str, torch.Tensor]


@dataclass(eq=False)
class Parameter:
    """One tensor of the caller's, under every name that it has. A place is a dict, the key in it, and any module."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[MutableMapping[str, Any], str, torch.nn.Module | None]] = field(default_factory=list)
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
        for mapping, key, _ in self.places:
            mapping[key] = data


def parameters_of(holder: Holder) -> list[Parameter]:
    """A module's parameters and persistent buffers, or a dict's tensors."""
    entries: list[tuple[str, Any, str, torch.nn.Module | None]] = []
    if isinstance(holder, torch.nn.Module):
        for prefix, module in holder.named_modules(remove_duplicate=False):
            for mapping in (module._parameters, module._buffers):
                keys = [
                    key
                    for key, value in mapping.items()
                    if value is not None and key not in module._non_persistent_buffers_set
                ]
                entries += [(f"{prefix}.{key}".removeprefix("."), mapping, key, module) for key in keys]
    elif isinstance(holder, Mapping):
        entries = [(key, holder, key, None) for key in holder]
    else:
        raise FastconvError(f"load_into needs a module or a dict of tensors, not a {type(holder).__name__}.")
    found: dict[object, Parameter] = {}
    for name, mapping, key, module in entries:
        tensor = mapping[key]
        if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "__tensor_flatten__"):
            raise FastconvError(f"{name} is a {type(tensor).__name__}, but load_into can fill only plain tensors.")
        dtype_of(tensor, name)
        # A state_dict() holds tied parameters as distinct views of the same memory.
        identity = (
            (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.data_ptr() else id(tensor)
        )
        parameter = found.setdefault(identity, Parameter(tensor))
        parameter.names.append(name)
        parameter.places.append((mapping, key, module))
    return list(found.values())


def main_dtype(parameters: Sequence[Parameter]) -> DType | None:
    dtypes = Counter(BY_TORCH[str(p.tensor.dtype).removeprefix("torch.")] for p in parameters if not p.is_4bit)
    return next((dtype for dtype, _ in dtypes.most_common() if dtype in CASTABLE), None)


def holds_quantized(parameters: Sequence[Parameter]) -> bool:
    return any(p.is_4bit or p.names[0].endswith(("weight_scale", "weight_scale_inv", ".absmax")) for p in parameters)


def match(parameters: Sequence[Parameter], outputs: Sequence[Output], optional: set[str], runner: TensorRunner) -> None:
    """Gives each parameter its outputs, or raises. An output in `optional` need not have a parameter."""
    unused = {output.key: output for output in outputs}
    missing = []
    for parameter in parameters:
        found = [unused.pop(name) for name in parameter.names if name in unused]
        if not found:
            derived = all(name.endswith("rotary_emb.inv_freq") for name in parameter.names)
            if not derived:
                missing.append(parameter.names[0])
            continue
        if any(other[1:] != found[0][1:] for other in found) and not runner.same([(found[0], o) for o in found[1:]]):
            raise FastconvError(
                f"{' and '.join(parameter.names)} are tied here, but differ in the checkpoint. Untie them."
            )
        parameter.outputs = (
            _for_4bit(parameter, found[0], unused) if parameter.is_4bit else [_cast(parameter, found[0])]
        )
    placed = {output[1:] for output in outputs if output.key not in unused}
    if missing:
        raise TargetMismatch(
            f"the checkpoint has nothing for {listed(missing)}. Check the format, the layout and the config."
        )
    if homeless := [key for key, output in unused.items() if key not in optional and output[1:] not in placed]:
        raise TargetMismatch(
            f"the target has no place for {listed(homeless)}. Check the format, the layout and the config."
        )


def check_shape(parameter: Parameter, key: str, shape: tuple[int, ...]) -> None:
    if parameter.shape != shape:
        raise TargetMismatch(
            f"{key} has shape {list(parameter.shape)}, but the checkpoint gives {list(shape)}. "
            "Check tp, and that the model was built from this checkpoint's config."
        )


def _cast(parameter: Parameter, output: Output) -> Output:
    check_shape(parameter, output.key, output.shape)
    dtype = dtype_of(parameter.tensor, output.key)
    if dtype != output.dtype and (output.quantized_from or dtype not in CASTABLE or output.dtype not in CASTABLE):
        raise FastconvError(
            f"{output.key} is {dtype}, but the checkpoint gives {output.dtype}, which cannot be cast to that."
        )
    return in_dtype(output, dtype)


def _for_4bit(parameter: Parameter, output: Output, unused: dict[str, Output]) -> list[Output]:
    """The weight to quantize; or, if it is NF4 already, all that is stored for it."""
    settings: Any = parameter.tensor
    if (settings.quant_type, settings.blocksize) != ("nf4", SCHEMES["nf4"].columns):
        raise FastconvError(f"{output.key} is a 4-bit layer, but only NF4 with blocks of 64 can be filled.")
    if output.key + NF4_STATE not in unused:
        check_shape(parameter, output.key, output.shape)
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
    pairs, made = [], defaultdict(list)
    for parameter in parameters:
        tensor = parameter.tensor.detach() if not parameter.is_4bit else parameter.tensor.data.as_subclass(torch.Tensor)
        for output in parameter.outputs:
            packed = parameter.is_4bit and tensor.nbytes == output.size and tensor.is_contiguous()
            in_place = output is parameter.outputs[0] and not tensor.is_meta and (packed or not parameter.is_4bit)
            pairs.append((output, tensor if in_place else runner.empty(output)))
            made[parameter].append(pairs[-1])
    runner.fill(pairs, progress)
    for parameter, results in made.items():
        if parameter.is_4bit:
            _install_4bit(parameter, results)
        elif parameter.tensor.is_meta:
            parameter.replace(results[0][1])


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
    for _, _, module in parameter.places:
        if module is not None:
            vars(module)["quant_state"] = state
