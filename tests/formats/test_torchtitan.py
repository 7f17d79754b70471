"""torchtitan's checkpoints: those that its own code saved, and others made from them or with plain indexing."""

import re

import pytest
import torch
import torch.distributed.checkpoint.format_utils as dcp_utils

import fastconv
from tests.support.checkpoints import edit_json, read_hf
from tests.support.command import refusal
from tests.support.families import tiny_model
from tests.support.golden import assert_reads_as
from tests.support.training import CASES, assert_gives, copied_run, llama_run, name_of, references, save_dcp

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE = {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}}
NAMES = {
    "model.": "", "embed_tokens": "tok_embeddings", "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm", "self_attn": "attention", "o_proj": "wo", "q_proj": "wq", "k_proj": "wk",
    "v_proj": "wv", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "mlp": "feed_forward", "lm_head": "output",
}  # fmt: skip


def respelled(tensors, names):
    for old, new in names.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return tensors


def state_of(step, tmp_path):
    """As torch's own reader joins it."""
    dcp_utils.dcp_to_torch_save(step, tmp_path / "whole.pt")
    return torch.load(tmp_path / "whole.pt", weights_only=False)


@pytest.mark.parametrize("run", references("torchtitan"), ids=name_of)
def test_what_torchtitan_saved_is_its_model(run, tmp_path):
    report = assert_reads_as(run, run.parent / "hf", tmp_path / "out", config=run.parent / "hf/config.json")
    assert (report.source_format, report.warnings) == ("torchtitan", [])


@pytest.mark.parametrize("release", ["0.2", "0.3", "nested"])
def test_llamas_rotary_pairs_are_adjacent_in_every_release(release, tmp_path):
    run, tensors = llama_run(tmp_path, **ROPE)
    state = respelled(tensors, NAMES)
    for key in filter(re.compile(r"\.w[qk]\.").search, state):
        state[key] = state[key].view(-1, 6, 24)[:, [0, 3, 1, 4, 2, 5]].flatten(0, 1)
    if release == "0.3":
        state = respelled(state, {f"n.w{x}.": f"n.qkv_linear.w{x}." for x in "qkv"} | {"output": "lm_head"})
    save_dcp(
        run / "checkpoint/step-5", {"model": state | {"freqs_cis": torch.ones(3)}} if release == "nested" else state
    )
    assert_gives(run, tensors, tmp_path / "out")


def test_the_experts_of_0_3(tmp_path):
    case, inner = CASES / "titan-qwen3-moe", "routed_experts.inner_experts"
    names = {"experts.w1": f"{inner}.w1_EFD", "experts.w3": f"{inner}.w3_EFD", "experts.w2": f"{inner}.w2_EDF"}
    names |= {f"n.w{x}.": f"n.qkv_linear.w{x}." for x in "qkv"} | {"output": "lm_head", "_bias": "_bias_E"}
    save_dcp(tmp_path / "step-1", respelled(state_of(case / "v0.2.2/step-10", tmp_path), names))
    assert_gives(tmp_path / "step-1", read_hf(case / "hf"), tmp_path / "out", config=case / "hf/config.json")


@pytest.mark.parametrize("release", ["0.2", "0.4"])
def test_deepseek_keeps_its_bias_as_the_routers_correction(release, tmp_path):
    model = tiny_model("deepseek_v3", torch.float32, num_hidden_layers=2)
    model.save_pretrained(tmp_path / "hf")
    latent = {"q_a_proj": "wq_a", "q_a_layernorm": "q_norm", "q_b_proj": "wq_b", "kv_a_proj_with_mqa": "wkv_a"}
    latent |= {"kv_a_layernorm": "kv_norm", "kv_b_proj": "wkv_b", "gate.e_score_correction_bias": "expert_bias"}
    state = respelled(model.state_dict(), latent | {"mlp.gate.": "mlp.router.gate."} | NAMES)
    gate_up = state.pop("layers.1.feed_forward.experts.gate_w3").unflatten(1, (2, -1))
    if release == "0.2":
        state = respelled(state, {"1.feed_forward": "1.moe"})
        state |= {"layers.1.moe.experts.w1": gate_up[:, 0], "layers.1.moe.experts.w3": gate_up[:, 1]}
    else:
        names = {"wkv_b": "inner_attention.wkv_b", "_bias": "_bias_E", ".experts.w2": ".routed_experts.w2.weight"}
        state = respelled(state, names | {"output": "lm_head"})
        state["layers.1.feed_forward.routed_experts.w13.weight"] = gate_up
        for mlp in ("layers.0.feed_forward", "layers.1.feed_forward.shared_experts"):
            state[f"{mlp}.w13.weight"] = torch.stack([state.pop(f"{mlp}.{name}.weight") for name in ("w1", "w3")])
    save_dcp(tmp_path / "step-1", state)
    assert_gives(tmp_path / "step-1", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")
    edit_json(tmp_path / "hf/config.json", rope_interleave=False)
    assert "rope_interleave" in refusal(tmp_path / "step-1", config=tmp_path / "hf/config.json")


def test_a_trained_expert_bias_is_dropped_only_on_request(tmp_path):
    run, want = copied_run("titan-qwen3-moe/v0.2.2", tmp_path), read_hf(CASES / "titan-qwen3-moe/hf")
    state = state_of(run / "step-10", tmp_path)
    state["layers.0.moe.expert_bias"][-1] = 1e-3
    save_dcp(run / "step-11", state)
    assert re.search("layers.0.moe.expert_bias is not all zero.*expert_bias=drop", refusal(run), re.S)
    assert_gives(run, want, tmp_path / "out", "other experts", src_options={"expert_bias": "drop"})


def test_a_config_without_torchtitans_rope_is_refused(tmp_path):
    run = copied_run("titan-llama/v0.4.0", tmp_path)
    edit_json(run / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert "--config" in refusal(run)
    assert_gives(run, read_hf(CASES / "titan-llama/hf"), tmp_path / "out", "llama3 scaling", accept="guesses")


@pytest.mark.parametrize(("family", "message"), [("phi3", "rotary order"), ("olmo", "no table")])
def test_a_family_whose_rotary_order_is_unknown_is_refused(family, message, tmp_path):
    run = copied_run("titan-llama/v0.4.0", tmp_path)
    edit_json(run / "config.json", model_type=family, rope_parameters=...)
    assert message in refusal(run)


def test_a_missing_tensor_is_named_as_in_its_release(tmp_path):
    run = copied_run("titan-qwen3-moe/v0.2.2", tmp_path)
    state = state_of(run / "step-10", tmp_path)
    del state["layers.0.moe.experts.w3"]
    save_dcp(run / "step-11", state)
    assert "layers.0.moe.experts.w3 is missing" in refusal(run)


def test_the_other_back_end_is_refused_by_name(tmp_path):
    (tmp_path / "run/step-3").mkdir(parents=True)
    (tmp_path / "run/step-3/metadata.pkl").touch()
    assert "metadata.pkl: torchtitan's torch_checkpointing" in refusal(tmp_path / "run")


def test_a_transformers_model_with_similar_names_is_not_taken_for_torchtitans(tmp_path):
    names = ("model.tok_embeddings.weight", "model.layers.0.ffn_norm.weight")
    save_dcp(tmp_path / "run", {"model": {name: torch.ones(2) for name in names}})
    assert fastconv.plan(tmp_path / "run", "hf", config={"model_type": "internlm2"}).source_format == "dcp"


@pytest.mark.parametrize("release", ["0.2", "0.4"])
def test_gpt_oss_has_its_experts_transposed(release, tmp_path):
    model = tiny_model("gpt_oss", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "hf")
    state = respelled(model.state_dict(), {"gate_up_proj": "mlp1", "down_proj": "mlp2", "router": "router.gate"})
    up, down, up_bias, down_bias = (
        state.pop(f"model.layers.0.mlp.experts.mlp{n}") for n in ("1", "2", "1_bias", "2_bias")
    )
    state = respelled(state, NAMES)
    if release == "0.2":
        own = {"mlp1_weight": up.mT, "mlp1_bias": up_bias, "mlp2_weight": down.mT, "mlp2_bias": down_bias}
        state = respelled(state, {"feed_forward": "moe"}) | {f"layers.0.moe.experts.{k}": t for k, t in own.items()}
    else:
        own = {
            "w13.weight": torch.stack([up.mT[:, ::2], up.mT[:, 1::2]], 1),
            "w2.weight": down.mT,
            "w2.bias": down_bias,
        }
        own["w13.bias"] = torch.stack([up_bias[:, ::2], up_bias[:, 1::2]], 1)
        state = respelled(state, {"output": "lm_head"})
        state |= {f"layers.0.feed_forward.routed_experts.{key}": tensor for key, tensor in own.items()}
        for end in ("weight", "bias"):
            heads = [state.pop(f"layers.0.attention.w{x}.{end}").unflatten(0, (2, -1)) for x in "qkv"]
            state[f"layers.0.attention.qkv_linear.wqkv.{end}"] = torch.cat(heads, 1).flatten(0, 1)
    save_dcp(tmp_path / "step-1", {key: tensor.contiguous() for key, tensor in state.items()})
    assert_gives(tmp_path / "step-1", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")


def test_qwen3_5_keeps_q_k_and_v_apart_in_its_delta_nets_and_its_tower(tmp_path):
    model = tiny_model("qwen3_5")
    model.save_pretrained(tmp_path / "hf")
    text, state = model.config.text_config, {}
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    for key, tensor in model.state_dict().items():
        if fused := re.search(r"(in_proj_)qkv|(conv)1d|attn\.qkv", key):
            is_tower = "visual" in key
            start = "attn.w" if is_tower else fused[1] or "conv_"
            pieces = tensor.chunk(3) if is_tower else tensor.tensor_split([keys, 2 * keys])
            state |= {key.replace(fused[0], start + name): piece for name, piece in zip("qkv", pieces, strict=True)}
        else:
            state[key] = tensor.flatten(1) if tensor.ndim == 5 else tensor
    tower = {key: state.pop(key) for key in list(state) if "visual" in key}
    names = {
        "model.visual": "vision_encoder",
        "blocks": "layers",
        "embed.proj": "embed",
        "pos_embed.weight": "pos_embed",
    }
    own = {"language_model.": "", "linear_attn": "attention"}
    state = respelled(state, own | NAMES | {"output": "lm_head", ".attention.": ".attn."})
    save_dcp(tmp_path / "step-1", state | respelled(tower, names))
    assert_gives(tmp_path / "step-1", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")
