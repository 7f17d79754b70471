"""Real megatron-core, on two CPU ranks, computes from fastconv's output what transformers computes from its input."""

import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, read_json
from tests.support.command import run_two_ranks
from tests.support.models import logits, write_with_transformers

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
SHARED = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 12}
SIGMOID = {
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "n_shared_experts": 2, "n_group": 2,
    "topk_group": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1,
}  # fmt: skip
LATENT = {
    **SIGMOID, "num_key_value_heads": 8, "q_lora_rank": 14, "kv_lora_rank": 10, "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6, "v_head_dim": 9, "max_position_embeddings": 64,
}  # fmt: skip
DELTA_NET = {
    **SHARED, "head_dim": 16, "layer_types": [LINEAR, FULL], "linear_key_head_dim": 7, "linear_value_head_dim": 5,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6,
}  # fmt: skip
MSCALED = {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3}

# The family, its settings, and the layer spec that loads it.
MODELS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 65536}, "te"),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, "local"),
    "mistral-window": ("mistral", {"sliding_window": 5}, "local"),
    "qwen2-tied": (
        "qwen2", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "local"
    ),
    "qwen3-one-kv-head": (
        "qwen3",
        {"head_dim": 10, "num_key_value_heads": 1, "use_sliding_window": True, "sliding_window": 5,
         "max_window_layers": 1, "rope_parameters": YARN, "max_position_embeddings": 64},
        "te",
    ),
    "mixtral": ("mixtral", EXPERTS, "local"),
    "qwen3-moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": False}, "te"),
    "qwen3-moe-dense": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [1]}, "local"),
    "qwen2-moe": ("qwen2_moe", SHARED, "te"),
    "glm": ("glm4_moe", {**SIGMOID, "head_dim": 12, "attention_bias": True, "use_qk_norm": True}, "te"),
    "deepseek-yarn": ("deepseek_v3", {**LATENT, "rope_parameters": MSCALED}, "te"),
    "deepseek-local": ("deepseek_v3", LATENT, "local"),
    "deepseek-uniform": ("deepseek_v3", {**LATENT, "q_lora_rank": None, "first_k_dense_replace": 0}, "te"),
    "gpt-oss": (
        "gpt_oss",
        {**EXPERTS, "head_dim": 12, "sliding_window": 5, "rope_parameters": {**YARN, "truncate": False},
         "max_position_embeddings": 64},
        "te",
    ),
    "qwen3-next": ("qwen3_next", DELTA_NET, "te"),
}  # fmt: skip
FORMATS = ("megatron", "megatron-dist")
LAYOUTS = {("gpt-oss", "megatron"): {"ep": 2}, ("glm", "megatron"): {"ep": 2}}
PIPELINES = {
    "predicting": (DATA / "deepseek-v3-mtp/hf", {"pp": 2}),
    "predicting-virtual": (DATA / "deepseek-v3-mtp/hf", {"pp_layers": [[1, 0], [0, 1]]}),
    "delta-net": (DATA / "qwen3-next/hf", {"pp": 2}),
}


def convert(source, out, format, spec, layout):
    options = {"norm_names": spec, "make_vocab_size_divisible_by": 8}
    fastconv.convert(source, out, format, **layout, options=options, sync=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starting the ranks is slow, so one pair of them runs every checkpoint."""
    root = tmp_path_factory.mktemp("megatron-core")
    for name, (family, settings, spec) in MODELS.items():
        model = write_with_transformers(root / name, family, torch.float32, **settings)
        for key, buffer in model.named_buffers():
            if key.endswith("correction_bias"):
                buffer.normal_(std=0.2)
        model.save_pretrained(root / name)
        for format in FORMATS:
            convert(root / name, root / f"{name}.{format}", format, spec, LAYOUTS.get((name, format), {"tp": 2}))
    for name, (source, layout) in PIPELINES.items():
        convert(source, root / name, "megatron", "te", layout)
        convert(source, root / name / "reference", "megatron-dist", "te", {})
    run_two_ranks("tests.support.megatron_rank", root)
    return root


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_megatron_core_on_two_ranks_gives_the_logits_of_transformers(name, format, folder):
    got = torch.load(folder / f"{name}.{format}/logits.pt", weights_only=True)

    torch.testing.assert_close(got, logits(folder / name), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_config_rebuilt_from_args_gives_the_same_logits(name, folder, tmp_path):
    fastconv.convert(folder / f"{name}.megatron/release", tmp_path, "hf", sync=False)  # No fastconv.json in there.

    assert read_json(tmp_path / "config.json")["model_type"] == MODELS[name][0]
    torch.testing.assert_close(
        logits(tmp_path), logits(folder / name), rtol=0, atol=1e-5 if name == "qwen3-next" else 0
    )


@pytest.mark.parametrize("name", PIPELINES)
def test_stages_hold_what_megatron_cuts_for_them(name, folder):
    assert [torch.load(folder / name / f"same-{rank}.pt") for rank in (0, 1)] == [True, True]
