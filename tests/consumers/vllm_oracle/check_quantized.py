"""Quantized rank files against the real vLLM. Run it with `make test-vllm`.

The default loader, given the same weights as a Hugging Face folder, gives the answer. The `sharded_state` loader fills
parameters before a kernel repacks them, so the kernels, which this back end lacks, are left out.
"""

import traceback
from functools import partial
from unittest import mock

import pytest

import fastconv
from tests.consumers.vllm_oracle import kernels, ranks
from tests.consumers.vllm_oracle.building import dtypes, in_ranks, loaders, utils
from tests.support.checkpoints import assert_same_tensors
from tests.support.models import write_with_transformers

TP = 2
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_hidden_layers": 1}
HEADS = {"head_dim": 128, "num_key_value_heads": 1}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 256}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
ROUTING = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
MODELS = {
    "llama": HEADS | {"attention_bias": True},
    "phi3": {"num_key_value_heads": 2},
    "qwen3_moe": HEADS | EXPERTS,
    "deepseek_v3": EXPERTS | LATENT | ROUTING | {"num_key_value_heads": 2, "num_attention_heads": 4},
}
CASES = [
    *(("llama", scheme) for scheme in ("fp8", "int8", "fp8-block", "int4", "nvfp4", "mxfp4", "mxfp8")),
    *(("qwen3_moe", scheme) for scheme in ("fp8", "int8", "fp8-block")),
    ("phi3", "nvfp4"),
    ("deepseek_v3", "fp8-block"),
    ("deepseek_v3", "fp8"),
]


def _state(config):
    """The default loader leaves in `weight_shape` that of whichever module it read last, and nothing reads it."""
    with ranks.set_current_vllm_config(config), dtypes.set_default_torch_dtype(config.model_config.dtype):
        model = utils.initialize_model(vllm_config=config)
        with mock.patch("vllm.model_executor.model_loader.sharded_state_loader.logger") as log:
            loaders.get_model_loader(config.load_config).load_weights(model, config.model_config)
    assert not log.warning.called, log.warning.call_args
    return {key: tensor for key, tensor in model.state_dict().items() if not key.endswith("weight_shape")}


def _check_all(jobs, root, rank):
    for name, (default, sharded) in jobs.items():
        try:
            assert_same_tensors(_state(sharded), _state(default))
        except Exception:
            (root / name / f"error-{rank}").write_text(traceback.format_exc())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("quantized"), {}
    for family, settings in MODELS.items():
        write_with_transformers(root / family, family, **SIZES | settings)
    kernels.accept_any_scheme()
    for family, scheme in CASES:
        folder = root / f"{family}-{scheme}"
        folder.mkdir()
        fastconv.convert(root / family, folder / "hf", "hf", quant=scheme)
        fastconv.convert(root / family, folder / "ours", "vllm", tp=TP, quant=scheme, options={"version": "0.35.0"})
        starts = {"auto": folder / "hf", "sharded_state": folder / "ours"}
        jobs[folder.name] = [ranks._config(TP, 1, path, load_format=how) for how, path in starts.items()]
    in_ranks(partial(_check_all, jobs, root), jobs["qwen3_moe-fp8"][0], root)
    return root


@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_rank_files_give_the_parameters_of_the_default_loader(family, scheme, results):
    errors = [path.read_text() for path in (results / f"{family}-{scheme}").glob("error-*")]
    assert not errors, errors[0]
