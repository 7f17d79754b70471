"""Quantized sources. Each weight's codes and scales become one computed matrix, which tables read like any other."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

from fastconv._native import acyclic, untracked
from fastconv.errors import FastconvError, listed
from fastconv.io.dtypes import BF16, BY_TORCH, CASTABLE, FP8, INT8, UINT8, DType
from fastconv.io.view import View
from fastconv.planning.binding import Stored
from fastconv.planning.model import Config
from fastconv.quant.module import Damaged, Module, Settings, Unsupported
from fastconv.quant.packed import Packed, PackedLayout
from fastconv.quant.quantization_config import Found, is_all_floats
from fastconv.quant.scheme import Scheme
from fastconv.quant.schemes import READABLE
from fastconv.structure.from_names import conv1d_weights

Tensors = Mapping[str, Stored]
Shards = Sequence[Tensors]

# Settings that tell a method's variants apart, for naming one that is unknown.
_VARIANTS = ("quant_algo", "bnb_4bit_quant_type")
_ACTIVATIONS = re.compile(r"(?<!\.)[._](input|output|activation|q|k|v|kv|prob)_(global_scale|scale|zero_point)$")
_CACHE = ("q", "k", "v", "kv", "prob")
_OF_A_QUANTIZER = re.compile(
    r"weight_(scale|packed|zero_point|g_idx|global_scale)\w*$|_scale_inv$|_proj_(blocks|scales)$"
    r"|\.(qweight|qzeros|scales|g_idx|SCB|absmax|qscale_weight|pre_quant_scale)$"
)


class StoredQuantization(NamedTuple):
    """How a checkpoint is quantized.

    dtype: What its weights are rounded to if they are dequantized.
    opaque: Whether its tensors were left as they are stored. They can then only be copied.
    unsupported: Why they cannot be dequantized.
    activation_scales: Those that were set aside, by key. Dequantized weights have no use for them.
    portable: Whether other files can hold the weights as they are quantized.
    """

    found: Found
    dtype: DType
    opaque: bool = False
    unsupported: str | None = None
    activation_scales: Tensors = MappingProxyType({})
    portable: bool = True

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.found.settings)

    def config_for_copy(self, as_read: Config, as_written: Config) -> Config:
        """Among tensors that were left as they are stored, scales would outvote the weights on the model's dtype."""
        return self.found.restored_in(as_read if self.opaque else as_written)


def unpacked(shards: Shards, found: Found, config: Config, dtype: DType | None) -> tuple[Shards, StoredQuantization]:
    """The tensors of a checkpoint whose settings say that it is quantized, with each weight dequantized.

    Without `dtype` the weights are to stay quantized. If that can only be done by copying, they are left as they are.
    """
    packing = StoredQuantization(found, dtype or declared_dtype(config))
    method = _method_name(found.settings)
    schemes = [scheme for scheme in READABLE if scheme.is_announced(found.settings)]
    opaque = packing._replace(opaque=True)

    if not schemes:
        return shards, opaque._replace(unsupported=f"the method {method}")
    reader = _Reader(schemes, found.settings, packing.dtype, conv1d_weights(config))
    try:
        read = [reader.read(tensors) for tensors in shards]
    except Unsupported as error:
        return shards, opaque._replace(unsupported=f"{method} with {error}")
    except Damaged as error:
        if dtype is not None or any(scheme.movable for scheme in schemes):
            raise
        return shards, opaque._replace(unsupported=f"{method} as it is stored here: {str(error).rstrip('.')}")
    if dtype is None and (reader.activation_scales or not reader.movable):
        return shards, opaque
    return read, packing._replace(activation_scales=reader.activation_scales)


def check_not_quantized(tensors: Tensors, remarks: list[str]) -> None:
    """For a cast of a checkpoint without any settings, which would otherwise pass codes on as weights."""
    if is_all_floats(tensors):
        return
    if narrow := [key for key, stored in tensors.items() if _is_narrow_float(stored)]:
        remarks.append(f"{listed(narrow, 2)} is narrower than 16 bits and has no scales, so it is copied, not cast.")
    for key, stored in tensors.items():
        if _OF_A_QUANTIZER.search(key):
            raise FastconvError(
                f"{stored.origin}: {key} belongs to a quantized weight, but nothing says how that was quantized.\n"
                "  Pass a config that has its quantization_config with --config, or leave out --dtype to copy it."
            )


def declared_dtype(config: Config) -> DType:
    named = BY_TORCH.get(str(config.get("dtype") or config.get("torch_dtype")))
    return named if named is not None and named in CASTABLE else BF16


def _method_name(settings: Settings) -> str:
    variants = [f"({settings[name]})" for name in _VARIANTS if settings.get(name)]
    is_mlx = "quant_method" not in settings and {"bits", "group_size"} <= settings.keys()  # MLX names no method.
    return " ".join(["of MLX" if is_mlx else str(settings.get("quant_method")), *variants])


class _Reader:
    """Finds the weights among the tensors of each shard, and notes what allows only copying them."""

    def __init__(self, schemes: Sequence[Scheme], settings: Settings, dtype: DType, conv1d: tuple[str, ...]) -> None:
        self._schemes, self._settings, self._dtype = schemes, settings, dtype
        self._conv1d = conv1d
        self._forms: dict[object, PackedLayout] = {}
        self.activation_scales: dict[str, Stored] = {}
        self.movable = any(scheme.movable for scheme in schemes)

    def read(self, stored: Tensors) -> Tensors:
        for scheme in self._schemes:
            if reason := scheme.unsupported(self._settings):
                raise Unsupported(reason)
        others = dict(stored)
        weights: dict[str, Stored] = {}
        # Schemes with the same mark have the same suffixes, so any of them finds the weights of all.
        for scheme in {scheme.mark: scheme for scheme in self._schemes}.values():
            mark = scheme.mark
            for stem in [key.removesuffix(mark) for key in others if key.endswith(mark)]:
                if weight := self._weight(scheme, stem, others):
                    weights[stem + scheme.weight_suffix] = weight
        for key in list(others):
            if self._scales_activations(key, others[key], weights):
                self.activation_scales[key] = others.pop(key)
            else:
                _check_plain(key, others[key], weights)
        return others | weights

    def _weight(self, finder: Scheme, stem: str, others: dict[str, Stored]) -> Stored | None:
        """Takes a weight's tensors out of `others`, if they are one."""
        views: dict[str, View] = {}
        is_conv1d = bool(self._conv1d) and (stem + finder.weight_suffix).endswith(self._conv1d)
        kinds: list[object] = [is_conv1d]
        keys = []
        for suffix in finder.suffixes:
            if stored := others.get(key := stem + suffix):
                view = views[suffix] = stored.first
                kinds += (suffix, view.dtype.name, view.shape, view.strides, stored.shape)
                keys.append(key)
        origin = others[stem + finder.mark].origin
        form = self._forms.get(signature := tuple(kinds))
        if form is None:
            form = self._new_form(
                finder.mark, Module(f"{origin}: {stem}", views, self._settings), stem, others, is_conv1d
            )
            if form is None:
                return None
            if form.first.typical:
                self._forms[signature] = form
        for key in keys:
            del others[key]
        packed = untracked(Packed(form, origin, stem, untracked(views)))
        return acyclic(Stored, origin, form.shape, packed.view())

    def _new_form(self, mark: str, module: Module, stem: str, others: Tensors, is_conv1d: bool) -> PackedLayout | None:
        if all(view.dtype in CASTABLE for view in module.views.values()):
            return None  # It only has a name like that of a scale.
        if any(others[stem + suffix].shape != view.shape for suffix, view in module.views.items()):
            raise Unsupported(f"{stem} in several chunks")
        scheme = next((scheme for scheme in self._schemes if scheme.mark == mark and scheme.holds(module)), None)
        if scheme is None:
            stored = ", ".join(f"{stem.rpartition('.')[2]}{s} in {view.dtype}" for s, view in module.views.items())
            raise Unsupported(stored)
        form = PackedLayout.of(scheme, module, self._dtype, is_conv1d)
        # A stack of experts under transformers' names is cut into its experts by the tables.
        self.movable &= form.movable and (not form.first.stack or stem.endswith("weight"))
        return form

    def _scales_activations(self, key: str, stored: Stored, weights: Tensors) -> bool:
        match = _ACTIVATIONS.search(key)
        if match is None:
            return False
        owner = key[: match.start()]
        if owner in weights or f"{owner}.weight" in weights:
            return True
        return match[1] in _CACHE and (prod(stored.shape) == 1 or bool(self._settings.get("kv_cache_scheme")))


def _is_narrow_float(stored: Stored) -> bool:
    return any(view.dtype.size == 1 and view.dtype.name.startswith("fp") for _, view in stored.chunks)


def _check_plain(key: str, stored: Stored, weights: Tensors) -> None:
    """Whatever no scheme has claimed must be an ordinary tensor."""
    module, _, name = key.rpartition(".")
    dtype = stored.first.dtype if stored.chunks else BF16
    if _OF_A_QUANTIZER.search(key) or (f"{module}.weight" in weights and name != "bias"):
        raise Unsupported(name)
    if name == "weight" and dtype in (FP8, INT8, UINT8):
        raise Damaged(f"{stored.origin}: {key} is quantized, but its scales are missing. The checkpoint is incomplete.")
    if _is_narrow_float(stored):
        raise Unsupported(f"{key} in {dtype}")
