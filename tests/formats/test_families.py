"""The families, against what vLLM saved and what transformers holds."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fastconv
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_same_tensors,
    edit_json,
    read_files,
    read_hf,
    read_json,
)
from tests.support.command import refusal
from tests.support.families import ALL_FAMILIES, tiny_model
from tests.support.models import logits, save_hf

CASES = DATA / "families"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def edited(case, folder, tensors=None, **fields):
    """A reference model with other tensors or fields. Returns its tensors."""
    tensors = read_hf(CASES / case / "hf") | (tensors or {})
    tensors = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    save_hf(folder, read_json(CASES / case / "hf/config.json") | fields, tensors)
    return tensors


@pytest.mark.parametrize("case", sorted(CASES.iterdir()), ids=lambda case: case.name)
def test_both_directions_match_what_vllm_saved(case, tmp_path):
    ((name, variant),) = read_json(case / "case.json")["variants"].items()
    layout = {axis: variant[axis] for axis in ("tp", "pp", "ep") if axis in variant}

    fastconv.convert(case / "hf", tmp_path / "vllm", "vllm", **layout, options=variant["options"], sync=False)
    report = fastconv.convert(case / name, tmp_path / "hf", "hf", src_options={"moe_backend": "triton"}, sync=False)

    assert_same_tensors(read_files(tmp_path / "vllm"), read_files(case / name))
    assert_same_tensors(read_hf(tmp_path / "hf"), read_hf(case / "hf"))
    assert not report.warnings


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_names_and_stacks_of_a_loaded_model_are_read_and_filled(family, tmp_path):
    model = tiny_model(family)
    held = model.state_dict()
    model.save_pretrained(tmp_path / "held", save_original_format=False)
    report = fastconv.convert(tmp_path / "held", tmp_path / "out", "hf", sync=False)
    blank = {key: torch.zeros_like(tensor) for key, tensor in held.items()}

    fastconv.load_into(blank, tmp_path / "out")

    assert not report.warnings
    reloaded = type(model).from_pretrained(tmp_path / "out", dtype=torch.float32)
    widened = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in held.items()}
    assert_same_tensors(reloaded.state_dict(), widened)
    assert_same_tensors(fastconv.convert_state_dict(held, model.config), read_hf(tmp_path / "out"))
    assert_same_tensors(blank, held)


@pytest.mark.parametrize(
    ("family", "left_out"),
    [
        ("gpt_oss", "rope_parameters layer_types sliding_window swiglu_limit rms_norm_eps"),
        ("gemma3_text", "rope_parameters layer_types query_pre_attn_scalar hidden_activation"),
        ("gemma2", "layer_types attn_logit_softcapping final_logit_softcapping"),
        ("glm4_moe", "rope_parameters partial_rotary_factor rms_norm_eps routed_scaling_factor"),
        ("deepseek_v3", "routed_scaling_factor norm_topk_prob topk_method scoring_func"),
        ("llama4_text", "rope_parameters moe_layers rms_norm_eps"),
        ("ministral3", "rope_parameters rms_norm_eps"),
        ("qwen3_next", "rope_parameters partial_rotary_factor norm_topk_prob"),
        ("smollm3", "rope_parameters tie_word_embeddings"),
        ("minimax_m2", "rope_parameters"),
    ],
)
def test_the_defaults_that_are_spelled_out_are_those_of_transformers(family, left_out, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "hf")
    config = read_json(tmp_path / "hf/config.json")
    (tmp_path / "hf/config.json").write_text(json.dumps({k: config[k] for k in config.keys() - left_out.split()}))
    assert not fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", sync=False).warnings
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "hf"))


def test_gemma3s_two_ropes_are_written_for_transformers_4_too(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
    }
    tiny_model("gemma3_text", rope_parameters=ropes).save_pretrained(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", sync=False)

    config = read_json(tmp_path / "out/config.json")
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (5e5, 2e3)
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 8.0}
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "hf"))


def test_vllm_is_told_how_deepseek_routes(tmp_path):
    edited("deepseek-v3", tmp_path / "hf")
    edit_json(tmp_path / "hf/config.json", topk_method=..., scoring_func=...)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm")
    config = read_json(tmp_path / "out/config.json")
    assert (config["topk_method"], config["scoring_func"]) == ("noaux_tc", "sigmoid")


def test_kimi_k2_is_laid_out_as_deepseek(tmp_path):
    edited("deepseek-v3", tmp_path / "hf", model_type="kimi_k2")
    assert fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm", tp=2).family == "kimi_k2"
    assert_same_tensors(read_files(tmp_path / "out"), read_files(CASES / "deepseek-v3/vllm-tp2"))


def test_qwen2_5_vl_is_read_with_the_flat_config_of_its_releases(tmp_path):
    config = read_json(CASES / "qwen2-5-vl/hf/config.json")
    flat = config.pop("text_config") | config | {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}}
    save_hf(tmp_path / "hf", flat, read_hf(CASES / "qwen2-5-vl/hf"))
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm", tp=2)
    assert_same_tensors(read_files(tmp_path / "out"), read_files(CASES / "qwen2-5-vl/vllm-tp2"))
    assert read_json(tmp_path / "out/config.json")["rope_scaling"] == flat["rope_scaling"]


@pytest.mark.parametrize(("to", "key"), [("hf", "gate_up_proj"), ("vllm", "w13_weight")])
def test_alternating_gate_and_up_channels_take_one_copy_for_each_expert(to, key):
    (file,) = fastconv.plan(CASES / "gpt-oss/hf", to).tensor_files
    assert [len(output.copies) for output in file.outputs if output.key.endswith(key)] == [6, 6]


def test_a_tower_is_on_the_first_stage_only(tmp_path):
    fastconv.convert(CASES / "qwen3-5/hf", tmp_path, "vllm", pp=2)
    first, last = (load_file(path) for path in sorted(tmp_path.glob("*.safetensors")))
    assert "visual.pos_embed.weight" in first
    assert all(key.startswith("language_model.") for key in last)


def prediction_layer(copies):
    """For the reference DeepSeek, under the released names."""
    main = read_hf(CASES / "deepseek-v3/hf")
    layer = {key.replace("layers.2.", "layers.3."): -main[key] for key in main if "layers.2." in key}
    own = {"enorm": (20,), "hnorm": (20,), "eh_proj": (20, 40), "shared_head.norm": (20,)}
    layer |= {f"model.layers.3.{name}.weight": torch.randn(shape).bfloat16() for name, shape in own.items()}
    if copies is not None:
        layer["model.layers.3.embed_tokens.weight"] = main["model.embed_tokens.weight"] * copies
        layer["model.layers.3.shared_head.head.weight"] = main["lm_head.weight"] * copies
    return layer


@pytest.mark.parametrize("copies", [1, 2, None], ids=["equal copies", "other copies", "no copies"])
def test_a_prediction_layer_stays_in_hf_and_is_left_out_of_vllm_with_a_remark(copies, tmp_path):
    tensors = edited("deepseek-v3", tmp_path / "hf", prediction_layer(copies), num_nextn_predict_layers=1)

    kept = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf")
    served = fastconv.convert(tmp_path / "hf", tmp_path / "vllm", "vllm", tp=2, verify=True)

    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert not kept.warnings
    assert_same_tensors(read_files(tmp_path / "vllm"), read_files(CASES / "deepseek-v3/vllm-tp2"))
    assert "multi-token prediction" in " ".join(served.remarks) and not served.warnings
    assert "model.layers.3.eh_proj.weight" in served.dropped
    declared = [read_json(tmp_path / name / "config.json")["num_nextn_predict_layers"] for name in ("out", "vllm")]
    assert declared == [1, 0]


@pytest.mark.parametrize(("layers", "declared"), [({}, 0), (prediction_layer(1), 1)], ids=["both gone", "one gone"])
def test_prediction_layers_that_are_gone_are_no_longer_declared(layers, declared, tmp_path):
    edited("deepseek-v3", tmp_path / "hf", layers, num_nextn_predict_layers=2)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", verify=True)
    assert read_json(tmp_path / "out/config.json")["num_nextn_predict_layers"] == declared


def test_qwen3_5s_language_model_may_keep_the_keys_and_promises_of_its_release(tmp_path):
    text = read_json(CASES / "qwen3-5/hf/config.json")["text_config"] | {"mtp_num_hidden_layers": 1}
    tensors = {key: value for key, value in read_hf(CASES / "qwen3-5/hf").items() if "visual" not in key}
    save_hf(tmp_path / "hf", text, tensors)

    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf")

    assert not report.warnings
    assert fastconv.plan(tmp_path / "hf", "vllm", tp=2).family == text["model_type"]
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "hf"))
    assert read_json(tmp_path / "out/config.json")["mtp_num_hidden_layers"] == 0


def test_qwens_prediction_module_may_stack_its_experts_although_the_model_does_not(tmp_path):
    main = read_hf(CASES / "qwen3-next/hf")
    module = {key.replace("model.layers.1.", "mtp.layers.0."): -main[key] for key in main if "layers.1." in key}
    own = {"fc": (20, 40), "norm": (20,), "pre_fc_norm_embedding": (20,), "pre_fc_norm_hidden": (20,)}
    module |= {f"mtp.{name}.weight": torch.randn(shape).bfloat16() for name, shape in own.items()}
    stacked, experts = dict(module), "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([stacked.pop(f"{experts}.{n}.{name}_proj.weight") for n in range(6)])
        for name in ("gate", "up", "down")
    )
    stacked |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    edited("qwen3-next", tmp_path / "hf", stacked)
    assert_same_tensors(fastconv.load(tmp_path / "hf"), main | module)


@pytest.mark.parametrize("to", ["hf", "vllm"])
@pytest.mark.parametrize("bias", [7 + torch.arange(6) / 1000, torch.zeros(6)], ids=["fine", "exact in fp16"])
def test_a_cast_spares_the_routers_bias_and_says_so(to, bias, tmp_path):
    edited("deepseek-v3", tmp_path / "hf", {BIAS: bias})
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", to, dtype="fp16")
    got = fastconv.load(tmp_path / "out")
    assert_same_bits(got[BIAS], bias)
    assert got["model.layers.1.mlp.gate.weight"].dtype == torch.float16
    assert to == "vllm" or "e_score_correction_bias" in report.remarks[0]  # vLLM's is fp32 in any case.


@pytest.mark.parametrize(
    ("tensors", "fields", "named"),
    [
        ({"model.layers.0.self_attn.k_scale": torch.ones(1)}, {}, "k_scale"),
        ({"model.norm.weight": None}, {}, "model.norm.weight is missing"),
        ({}, {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_checkpoint_that_its_table_does_not_fit_goes_only_to_hf(tensors, fields, named, tmp_path):
    stored = edited("deepseek-v3", tmp_path / "hf", tensors, **fields)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf")
    assert_same_tensors(read_hf(tmp_path / "out"), stored)
    assert named in report.warnings[0]
    assert named in refusal(tmp_path / "hf", "vllm")


@pytest.mark.parametrize(
    ("case", "fields", "to", "keywords", "text"),
    [
        ("deepseek-v3", {"rope_interleave": False}, "vllm", {}, "rope_interleave"),
        ("deepseek-v3", {}, "vllm", {"tp": 2, "ep": 3}, "--tp 3 --opt enable_expert_parallel=true"),
        ("deepseek-v3", {}, "vllm", {"tp": 4, "options": {"enable_expert_parallel": True}}, "expert axis"),
        ("gemma2", {}, "vllm", {"options": {"enable_expert_parallel": True}}, "no experts"),
        ("gemma2", {}, "torchtune", {}, "no place for"),
        ("gpt-oss", {}, "vllm", {"tp": 4}, "these would work: 1, 2."),
        ("qwen3-next", {}, "vllm", {"tp": 4}, "these would work: 1, 2"),
    ],
)
def test_what_would_compute_another_model_is_refused(case, fields, to, keywords, text, tmp_path):
    edited(case, tmp_path / "hf", **fields)
    assert text in refusal(tmp_path / "hf", to, **keywords)


def test_llamas_tensors_do_not_make_a_llama(tmp_path):
    shutil.copytree(DATA / "vllm-llama-gqa/hf", tmp_path / "hf")
    edit_json(tmp_path / "hf/config.json", model_type="granite", architectures=["GraniteForCausalLM"])
    for to in ("meta", "torchtune", "nanotron", "rtp-llm", "megatron"):
        assert "granite" in refusal(tmp_path / "hf", to)


def test_an_earlier_vllm_is_warned_of_where_only_the_newest_was_checked(tmp_path):
    report = fastconv.convert(CASES / "gpt-oss/hf", tmp_path, "vllm", options={"version": "0.30.0"})
    assert "0.35.0" in report.warnings[0]
