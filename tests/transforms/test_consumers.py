"""Quantized folders suit their consumers. tests/consumers/vllm_zoo has vLLM itself load the same kinds of folder."""

from functools import partial

import pytest
import torch
import transformers

import fastconv
from fastconv.consumers.transformers import GUARD
from fastconv.pipeline.source import open_checkpoint
from fastconv.run.machine import Machine
from fastconv.verify.comparison import PlainRunner, compare
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import refusal
from tests.support.models import logits, save_hf, write_llama, write_with_transformers
from tests.support.quantizers import dequantize, quantize, quantize_model

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 8, "num_hidden_layers": 1}
TOKENS = torch.tensor([[5, 9, 1]])


convert = partial(fastconv.convert, accept="guesses")  # For the models that transformers lacks.


def settings(folder):
    return read_json(folder / "config.json")["quantization_config"]


def quantized(folder):
    return {key.partition(".weight")[0] for key in read_hf(folder) if "weight_scale" in key}


def write_matrices(folder, architecture, shapes, **config):
    """Of a type that transformers lacks, so that only the names and vLLM's record decide."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{name}.weight": (torch.randn(shape, generator=generator) * (1 + number)).bfloat16()
        for number, (name, shape) in enumerate(shapes.items())
    }
    save_hf(folder, {"model_type": "homemade", "architectures": [architecture]} | config, tensors)
    return tensors


def faults(a, b):
    opened = [open_checkpoint(folder, None, None, {}, None) for folder in (a, b)]
    with PlainRunner(Machine.choose()) as runner:
        return " ".join(map(str, compare(*opened, runner).differences))


V4 = {f"layers.0.attn.{name}": (128, 128) for name in ("wq_a", "wkv", "wq_b", "wo_a")}


def test_what_vllm_was_seen_to_fuse_shares_a_global_scale_and_what_it_keeps_plain_stays(tmp_path):
    tensors = write_matrices(tmp_path / "hf", "DeepseekV4ForCausalLM", V4)
    report = convert(tmp_path / "hf", tmp_path / "out", "hf", quant="nvfp4", verify=True)

    wq_a, wkv, wq_b, wo_a = tensors.values()
    want = {"layers.0.attn.wo_a.weight": wo_a}
    for name, weight, fused in (("wq_a", wq_a, [wq_a, wkv]), ("wkv", wkv, [wq_a, wkv]), ("wq_b", wq_b, [])):
        want |= {f"layers.0.attn.{name}.{end}": t for end, t in quantize(weight, "nvfp4", fused).items()}
    assert_same_tensors(read_hf(tmp_path / "out"), want)
    assert "vLLM" in report.unquantized["layers.0.attn.wo_a.weight"]


@pytest.mark.parametrize(
    ("scheme", "skip", "fault"),
    [
        ("fp8", None, "no place for its scales"),
        ("nvfp4", "wo_a", "theirs differ"),
        ("fp8", "wo_a|wkv", "only some of them are quantized"),
    ],
)
def test_an_unknown_architecture_is_warned_of_and_verify_knows_what_vllm_needs(scheme, skip, fault, tmp_path):
    write_matrices(tmp_path / "hf", "Unknown", V4)
    report = convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme, skip=skip)
    assert any(warning.startswith("vLLM") for warning in report.warnings)
    assert not faults(tmp_path / "hf", tmp_path / "out")

    edit_json(tmp_path / "out/config.json", architectures=["DeepseekV4ForCausalLM"])
    assert fault in faults(tmp_path / "hf", tmp_path / "out")


def test_the_list_has_the_prefix_that_vllm_builds_a_layer_with(tmp_path):
    shapes = {f"model.layers.1.mamba.{name}": (128, 128) for name in ("in_proj", "out_proj")}
    write_matrices(tmp_path / "hf", "FalconH1ForCausalLM", shapes, num_hidden_layers=4)
    convert(tmp_path / "hf", out := tmp_path / "out", "hf", quant="fp8-block", skip="out_proj", verify=True)
    entries = settings(out)["modules_to_not_convert"]
    entries.remove("model.5.mixer.out_proj")

    edit_json(out / "config.json", quantization_config=settings(out) | {"modules_to_not_convert": entries})
    assert "tells vLLM that model.layers.1.mamba.out_proj is quantized" in faults(tmp_path / "hf", out)


@pytest.mark.parametrize(
    ("scheme", "width", "is_quantized"), [("nvfp4", 48, False), ("nvfp4", 64, True), ("fp8", 48, True)]
)
def test_a_towers_mlp_is_left_alone_if_two_ranks_would_cut_its_groups(scheme, width, is_quantized, tmp_path):
    shapes = {"model.visual.blocks.0.mlp.linear_fc2": (64, width), "model.layers.0.mlp.down_proj": (64, 64)}
    write_matrices(
        tmp_path / "hf", "Qwen3VLForConditionalGeneration", shapes, vision_config={"intermediate_size": width}
    )
    convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme)
    assert (quantized(tmp_path / "out") == shapes.keys()) == is_quantized


@pytest.mark.parametrize(("scheme", "groups", "is_warned"), [("int4", 1, True), ("int4", 2, False), ("fp8", 1, False)])
def test_a_packed_mamba_layer_that_vllm_cannot_split_is_warned_of(scheme, groups, is_warned, tmp_path):
    shapes = {"model.layers.0.mamba.in_proj": (128, 128)}
    write_matrices(tmp_path / "hf", "GraniteMoeHybridForCausalLM", shapes, mamba_n_groups=groups)
    report = convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme)
    assert any("above TP 1" in warning for warning in report.warnings) == is_warned


def test_blocks_get_compressed_tensors_names_where_vllm_would_lose_their_scales(tmp_path):
    tensors = write_llama(tmp_path / "hf", **WIDE)
    edit_json(tmp_path / "hf/config.json", architectures=["MiniCPM3ForCausalLM", "LlamaForCausalLM"])
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8-block", verify=True)

    want = quantize_model(tensors, "fp8-block")
    assert_same_tensors(read_hf(tmp_path / "out"), {key.removesuffix("_inv"): t for key, t in want.items()})
    (group,) = settings(tmp_path / "out")["config_groups"].values()
    assert (group["weights"]["strategy"], group["weights"]["block_structure"]) == ("block", [128, 128])


@pytest.mark.parametrize(("width", "group"), [(256, 128), (192, 64), (160, 32)])
def test_int4_takes_the_largest_group_that_fits(width, group, tmp_path, backend):
    tensors = write_llama(tmp_path / "hf", **WIDE | {"intermediate_size": width})
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="int4", device=backend.device, verify=True)

    weight = tensors[key := "model.layers.0.mlp.down_proj.weight"].view(128, -1, group)
    scales = (weight.abs().amax(2, keepdim=True).float() / 7.5).bfloat16()
    want = ((weight / scales).round().clamp(-8, 7) * scales).flatten(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    model(TOKENS)  # compressed-tensors unpacks at the first call.
    assert torch.equal(model.get_parameter(key), want)


@pytest.mark.parametrize(
    ("scheme", "sizes", "left"),
    [
        ("int4", {"intermediate_size": 80}, {"down"}),
        ("fp8-block", {"num_key_value_heads": 4}, {"q", "k", "v"}),
    ],
)
def test_what_blocks_do_not_divide_is_left_alone_with_all_that_is_fused_to_it(scheme, sizes, left, tmp_path):
    write_llama(tmp_path / "hf", **WIDE | sizes)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme)
    assert {key.split(".")[-2].removesuffix("_proj") for key in report.unquantized if "_proj" in key} == left
    assert not report.warnings
    assert torch.cosine_similarity(logits(tmp_path / "out"), logits(tmp_path / "hf"), -1).mean() > 0.8


def test_a_scheme_that_would_leave_most_of_the_model_alone_is_refused(tmp_path):
    write_llama(tmp_path / "hf", hidden_size=80, intermediate_size=128)
    message = refusal(tmp_path / "hf", quant="int4")
    assert all(text in message for text in ("q_proj.weight", "[80, 80]", "--skip", "fp8, int8, nvfp4"))


def stacks_of_granite(folder):
    write_with_transformers(folder, "granitemoe", **WIDE | {"intermediate_size": 256, "num_local_experts": 3})
    parent = "model.layers.0.block_sparse_moe"
    return parent, f"{parent}.input_linear.weight", f"{parent}.output_linear.weight", lambda stack: stack


def stacks_of_qwen(folder):
    """Its releases hold them as [in, out]."""
    parent, generator = "model.language_model.layers.0.mlp", torch.Generator().manual_seed(0)
    shapes = {f"{parent}.experts.gate_up_proj": (3, 128, 512), f"{parent}.experts.down_proj": (3, 256, 128)}
    tensors = {key: torch.randn(shape, generator=generator).bfloat16() for key, shape in shapes.items()}
    save_hf(folder, {"model_type": "homemade", "architectures": ["Qwen3VLMoeForConditionalGeneration"]}, tensors)
    return parent, *shapes, lambda stack: stack.mT.contiguous()


@pytest.mark.parametrize("write", [stacks_of_granite, stacks_of_qwen])
@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_stacked_experts_are_quantized_apart_and_stacked_again_when_dequantized(write, scheme, tmp_path):
    parent, gate_up, down, oriented = write(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme, verify=True)
    convert(tmp_path / "out", tmp_path / "back", "hf", dtype="bf16", verify=True)

    source, written, back = (read_hf(tmp_path / name) for name in ("hf", "out", "back"))
    assert back.keys() == source.keys()
    assert read_json(tmp_path / "back/config.json").keys().isdisjoint(GUARD)
    for expert in range(3):
        gate, up = oriented(source[gate_up])[expert].chunk(2)
        plain = {"gate": gate, "up": up, "down": oriented(source[down])[expert]}
        again = [*oriented(back[gate_up])[expert].chunk(2), oriented(back[down])[expert]]
        for (name, weight), dequantized in zip(plain.items(), again, strict=True):
            want, module = quantize(weight, scheme, () if name == "down" else (gate, up)), f"{expert}.{name}_proj"
            assert_same_tensors({end: written[f"{parent}.experts.{module}.{end}"] for end in want}, want)
            assert torch.equal(dequantized, dequantize(want, torch.bfloat16))


def test_stacked_experts_in_a_dtype_of_their_own_are_quantized_apart(tmp_path):
    parent, gate_up, down, _ = stacks_of_granite(tmp_path / "hf")
    tensors = read_hf(tmp_path / "hf")
    tensors |= {key: tensors[key].half() for key in (gate_up, down)}
    save_hf(tmp_path / "mixed", read_json(tmp_path / "hf/config.json"), tensors)

    convert(tmp_path / "mixed", tmp_path / "out", "hf", quant="fp8", verify=True)

    assert f"{parent}.experts.0.gate_proj" in quantized(tmp_path / "out")


def test_transformers_stops_at_experts_that_it_cannot_stack_and_the_warning_names_a_way(tmp_path):
    stacks_of_granite(tmp_path / "hf")
    (warning,) = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8").warnings
    with pytest.raises(ValueError, match="quantized experts"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    assert "--skip experts" in warning
    assert not fastconv.convert(tmp_path / "hf", tmp_path / "skipped", "hf", quant="fp8", skip="experts").warnings
    assert torch.cosine_similarity(logits(tmp_path / "skipped"), logits(tmp_path / "hf"), -1).min() > 0.95


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_an_encoder_decoder_generates(scheme, tmp_path):
    sizes = {"vocab_size": 64, "d_model": 128, "d_ff": 128, "d_kv": 64, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    model.save_pretrained(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme)

    keywords = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "out")
    got, want = (each.generate(TOKENS, **keywords).logits[0] for each in (loaded, model))
    assert quantized(tmp_path / "out")
    assert torch.cosine_similarity(got, want) > 0.95


def test_a_sentence_transformer_encodes_by_calling_forward(tmp_path):
    model = write_with_transformers(tmp_path / "hf", "llama", **WIDE)
    (tmp_path / "hf/modules.json").write_text("[]")
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8")
    got = transformers.AutoModel.from_pretrained(tmp_path / "out").forward(TOKENS).last_hidden_state
    assert torch.cosine_similarity(got, model.model(TOKENS).last_hidden_state, -1).min() > 0.95


@pytest.mark.parametrize(("family", "scheme"), [("gpt_bigcode", "int4"), ("llama", "nvfp4"), ("llama", "mxfp8")])
def test_transformers_is_told_to_unpack_at_once_what_it_would_fail_on_later(family, scheme, tmp_path):
    """GPTBigCode's initialization reads weights, and floats of 4 and 8 bits would be unpacked to bf16."""
    write_with_transformers(tmp_path / "hf", family, torch.float32, **WIDE)
    assert not fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme).warnings
    fastconv.convert(tmp_path / "out", tmp_path / "plain", "hf", dtype="fp32")
    assert torch.cosine_similarity(logits(tmp_path / "out"), logits(tmp_path / "plain"), -1).min() > 0.99


def test_a_scheme_that_diffusers_cannot_load_is_refused(tmp_path):
    save_hf(tmp_path / "hf", {"_class_name": "Homemade"}, {"blocks.0.to_q.weight": torch.ones(64, 64)})
    assert "--accept unloadable" in refusal(tmp_path / "hf", quant="fp8")
