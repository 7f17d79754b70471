"""GPTQ and AWQ: integers with zero points, stored transposed. Both calibrate, so they can only be read."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from fastconv.io.dtypes import CASTABLE, INT32, UINT8
from fastconv.planning.plan import EXACT, Decoding, ErrorBound, Output
from fastconv.quant.module import Module, Reading, Settings, blocks_in, decoded
from fastconv.quant.scheme import Scheme

_SYMMETRIC_ZEROS = {4: (0x88, 0x77), 8: (0x80, 0x7F)}  # By the width of a code: a byte of them as they are, and less 1.


class _Calibrated(Scheme):
    error = ErrorBound(half_step=0.5, largest=255)
    suffixes: Sequence[str] = (".qweight", ".qzeros", ".scales")
    mark = ".qweight"
    weight_suffix = ".weight"

    def _words(self, module: Module) -> Output:
        words = module.view(".qweight", [INT32])
        if len(words.shape) != 2:
            raise module.misfit(".qweight")
        return module.output(words)

    def _reading(self, module: Module, inputs: int, outputs: int, code: str, zero_code: str) -> Reading:
        size = module.settings["group_size"]
        size = inputs if size == -1 else min(size, inputs)
        groups, per_word = blocks_in(inputs, size), 32 // module.settings["bits"]
        scales = module.view(".scales", CASTABLE, (groups, outputs))
        words = module.view(".qzeros", [INT32], (groups, blocks_in(outputs, per_word)))
        in_bytes = module.dense(".qzeros", UINT8, groups, 4 * words.shape[1])
        padded = decoded((groups, words.shape[1] * per_word), Decoding(zero_code, module.output(in_bytes), EXACT))
        decoding = Decoding(
            code,
            self._words(module),
            self.error,
            module.output(scales),
            block=(size, 1),
            zeros=module.output(padded.narrow(1, 0, outputs)),
            groups=module.group_indices(".g_idx", inputs, size),
        )
        return Reading(self.name, (inputs, outputs), decoding, transposed=True)


def _first_other(settings: Settings, allowed: dict[str, Sequence[object]]) -> str | None:
    """The first setting that has none of its allowed values."""
    size = settings.get("group_size")
    if type(size) is not int or (size < 1 and size != -1):
        return f"group_size {size}"
    if type(settings.get("bits")) is not int:
        return f"bits {settings.get('bits')}"
    for name, values in allowed.items():
        value = settings.get(name)
        if (value.lower() if isinstance(value, str) else value) not in values:
            return name if isinstance(value, dict) else f"{name} {value}"
    return "dynamic settings for some modules" if _has_overrides(settings) else None


def _has_overrides(settings: Settings) -> bool:
    """A rule in `dynamic` that begins with "-:" only says which modules are not quantized, as their tensors do."""
    rules = settings.get("dynamic") or {}
    if not isinstance(rules, dict):
        return True
    overrides = [own or {} for pattern, own in rules.items() if not pattern.startswith("-:")]
    return not all(isinstance(own, dict) and own.items() <= settings.items() for own in overrides)


class Gptq(_Calibrated):
    name = "gptq"
    methods = ("gptq",)
    suffixes = (*_Calibrated.suffixes, ".g_idx")

    def unsupported(self, settings: Settings) -> str | None:
        formats = (None, "gptq", "gptq_v2")
        allowed: dict[str, Sequence[object]] = {"bits": (4, 8), "checkpoint_format": formats, "format": formats}
        allowed |= {"pack_dtype": (None, "int32"), "is_marlin_format": (None, False)}
        if len(_formats(settings)) > 1:
            return "a format that differs from its checkpoint_format"
        return _first_other(settings, allowed)

    def read(self, module: Module) -> Reading:
        bits = module.settings["bits"]
        words, outputs = self._words(module).shape
        if module.settings.get("desc_act"):
            module.view(".g_idx")
        zero_code = f"uint{bits}-less-one" if _stores_zeros_less_one(module) else f"uint{bits}"
        return self._reading(module, words * 32 // bits, outputs, f"uint{bits}-down", zero_code)


def _stores_zeros_less_one(module: Module) -> bool:
    """A symmetric zero point is the middle code, whatever format the settings name. Servers do not even read it."""
    zeros = module.view(".qzeros", [INT32])
    if module.settings.get("sym", True):
        middle, less_one = _SYMMETRIC_ZEROS[module.settings["bits"]]
        first_row = set(zeros.storage.read(zeros.offset, 4 * prod(zeros.shape[-1:])))
        if first_row in ({middle}, {less_one}):
            return first_row == {less_one}
    return _formats(module.settings) != {"gptq_v2"}


def _formats(settings: Settings) -> set[str]:
    return {str(settings[name]).lower() for name in ("checkpoint_format", "format") if settings.get(name)}


class Awq(_Calibrated):
    name = "awq"
    methods = ("awq",)

    def unsupported(self, settings: Settings) -> str | None:
        versions = (None, "gemm")
        allowed: dict[str, Sequence[object]] = dict.fromkeys(("version", "format", "checkpoint_format"), versions)
        if str(settings.get("backend")).lower() == "llm-awq":
            return "the backend llm-awq"
        return _first_other(settings, allowed | {"bits": (4,), "zero_point": (None, True)})

    def read(self, module: Module) -> Reading:
        inputs, words = self._words(module).shape
        return self._reading(module, inputs, words * 8, "uint4-even-first", "uint4-even-first")
