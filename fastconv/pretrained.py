"""A ready model of transformers or diffusers, from any source."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from fastconv.arguments import ConfigLike, StrPath
from fastconv.calls import Call, SourceKeywords, calling
from fastconv.errors import FastconvError
from fastconv.io.dtypes import BY_TORCH, CASTABLE, FP32, DType
from fastconv.loading import fill
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import plan_tensors
from fastconv.pipeline.tokenizers import generation_settings
from fastconv.planning.model import HF
from fastconv.quant.quantization_config import QUANTIZATION
from fastconv.run.to_tensors.parameters import parameters_of
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.structure import building


def from_pretrained(
    src: StrPath,
    *,
    model_class: Any = None,
    source: str | None = None,
    config: ConfigLike | None = None,
    **keywords: Unpack[SourceKeywords],
) -> Any:
    """The model that its library's own `from_pretrained` would give for the converted folder, in evaluation mode.

    model_class: By default, the one that the config names. No other code than the library's and this class is run.
    """
    with calling(src, HF, source, config, keywords) as call:
        opened = call.open()
        dtype = call.request.dtype or _default_dtype(opened)
        can_stay_packed = opened.packing is not None and opened.packing.portable and call.request.dtype is None
        if call.request.quant is not None or can_stay_packed:
            model = _quantized(opened, model_class, dtype, call)
        else:
            model = _plain(opened, model_class, dtype, call)
        if getattr(model, "generation_config", None) is not None and (settings := generation_settings(opened)):
            model.generation_config = type(model.generation_config).from_dict(settings)
    return model.eval()


def _default_dtype(opened: Opened) -> DType:
    """As the libraries choose it."""
    model = opened.weights.model
    if model.is_diffusers:
        return FP32
    declared = BY_TORCH.get(str(model.config.get("dtype") or model.config.get("torch_dtype")))
    return declared if declared is not None and declared in CASTABLE else opened.weights.main_dtype()


def _plain(opened: Opened, model_class: Any, dtype: DType, call: Call) -> Any:
    """Each weight is read straight into its parameter."""
    described = opened.weights.model
    config = described.config_as_written(dtype) or described.inferred_config
    if not config:
        raise FastconvError("the source has no config, so no model can be built from it. Pass one as config.")
    build = building.diffusers_model if described.is_diffusers else building.transformers_model
    model = build(config, model_class, torch_dtype(dtype))
    fill(model, parameters_of(model), opened, call._replace(request=replace(call.request, dtype=dtype)))
    if call.runner.device.type != "cpu":
        model.to(call.runner.device)  # For the buffers that it has made for itself.
    return model


def _quantized(opened: Opened, model_class: Any, dtype: DType, call: Call) -> Any:
    """Only transformers knows the layers of each scheme. It takes the tensors over without copying them."""
    if opened.weights.model.is_diffusers:
        raise FastconvError("a diffusers model is built only unquantized. Pass dtype, and leave out quant.")
    target = plan_tensors(opened, call.request, None, [call.rank])
    model_class, config = building.class_and_config(target.config, model_class)
    if QUANTIZATION in target.config:
        config.quantization_config = target.config[QUANTIZATION]
    tensors = call.make_all(opened)
    model, found = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch_dtype(dtype),
        device_map=call.runner.device,
        output_loading_info=True,
    )
    if missing := sorted(found["missing_keys"]):
        raise FastconvError(f"transformers found no quantized tensor for {missing[0]}. Pass dtype, and no quant.")
    return model
