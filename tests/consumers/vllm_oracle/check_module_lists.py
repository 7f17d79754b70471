"""The real vLLM must take exactly the quantized weights for codes. Run it with `make test-vllm`.

Its CPU back end has no kernels for them. So each model is built plain, and vLLM's choice for each layer is recorded.
"""

import json
from contextlib import ExitStack
from importlib import import_module
from math import prod
from unittest import mock

import pytest

import fastconv
from fastconv.pipeline.quant_selection import Choice
from tests.consumers.vllm_oracle import ranks
from tests.consumers.vllm_oracle.building import dtypes, utils
from tests.support.families import FAMILIES, MULTIMODAL_MODELS, tiny_model
from tests.support.models import write_with_transformers

LAYERS = "vllm.model_executor.layers"
linear = import_module(f"{LAYERS}.linear")
fp8 = import_module(f"{LAYERS}.quantization.fp8")
compressed = import_module(f"{LAYERS}.quantization.compressed_tensors.compressed_tensors")

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
OTHERS = {"granitemoe": EXPERTS, "phimoe": EXPERTS, "olmoe": EXPERTS, "starcoder2": {}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lists")


def saved(root, family):
    if family in OTHERS:
        write_with_transformers(root / family, family, hidden_size=128, num_attention_heads=4, **OTHERS[family])
    elif not (root / family).exists():
        tiny_model(family).save_pretrained(root / family)
    return root / family


def takes_codes(config, layer, prefix, decide):
    if isinstance(config, fp8.Fp8Config):
        with mock.patch.multiple(fp8, Fp8LinearMethod=lambda *_: "codes", Fp8MoEMethod=lambda *_: "codes"):
            return decide(config, layer, prefix) == "codes"
    if isinstance(layer, linear.LinearBase):
        return config.get_scheme_dict(layer, prefix) is not None
    config._add_fused_moe_to_target_scheme_map()
    names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
    (choice,) = {config.get_scheme_dict(layer, f"{prefix}.0.{name}") is not None for name in names}
    return choice


def weights_taken_for_codes(folder):
    config, chosen = ranks._config(1, 1, folder), []

    def recording(decide):
        def get_quant_method(config, layer, prefix):
            if isinstance(layer, linear.LinearBase | fp8.RoutedExperts) and takes_codes(config, layer, prefix, decide):
                chosen.append(layer)
            return linear.UnquantizedLinearMethod() if isinstance(layer, linear.LinearBase) else None

        return get_quant_method

    with ExitStack() as stack:
        stack.enter_context(ranks.set_current_vllm_config(config))
        stack.enter_context(dtypes.set_default_torch_dtype(config.model_config.dtype))
        for kind in (fp8.Fp8Config, compressed.CompressedTensorsConfig):
            stack.enter_context(mock.patch.object(kind, "get_quant_method", recording(kind.get_quant_method)))
        ranks.distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        ranks.distributed.ensure_model_parallel_initialized(1, 1)
        try:
            utils.initialize_model(vllm_config=config)
        finally:
            ranks.distributed.destroy_model_parallel()
            ranks.distributed.destroy_distributed_environment()
    names = ("weight", "w13_weight", "w2_weight")
    return sum(getattr(layer, name).numel() for layer in chosen for name in names if hasattr(layer, name))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
@pytest.mark.parametrize("skipping", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_vllm_selects_as_many_weights_as_are_quantized(family, skipping, scheme, root, tmp_path):
    skip = (r"\.1\.|vis" if family in MULTIMODAL_MODELS else r"\.1\.") if skipping else None
    with mock.patch.object(Choice, "_fits", return_value=True):  # No tensor is written.
        plan = fastconv.plan(saved(root, family), "hf", quant=scheme, skip=skip)
    (config,) = [json.loads(file.content) for file in plan.files if file.name == "config.json"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    outputs = [output for file in plan.tensor_files for output in file.outputs]
    quantized = sum(prod(output.shape) for output in outputs if output.quantized_from and output.key.endswith("weight"))

    assert weights_taken_for_codes(tmp_path) == quantized > 0
