"""Checkpoints that other quantizers wrote. The digests are of what each one's own library makes of them."""

import json
import shutil
import struct

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fastconv
from fastconv.arguments import Origin
from fastconv.io.dtypes import FP32
from fastconv.run.machine import Machine
from fastconv.verify.comparison import PlainRunner, compare
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import refusal
from tests.support.models import save_hf, write_llama
from tests.support.quantizers import dequantize, digest, quantize

CASES = DATA / "low-bit"
DIGESTS = {name: entry["sha256"] for name, entry in read_json(CASES / "digests.json")["dequantized"].items()}
SOURCES = [name for name in DIGESTS if (CASES / name).exists()]
DOWN = "model.layers.0.mlp.down_proj"


def edited(name, folder, tensors=None, **settings):
    """A copy of a case with other tensors and settings. A tensor of None is removed."""
    config = read_json(CASES / name / "config.json")
    config["quantization_config"] |= settings
    changed = read_hf(CASES / name) | (tensors or {})
    save_hf(folder, config, {key: tensor for key, tensor in changed.items() if tensor is not None})
    return folder


def verified(a, b):
    with PlainRunner(Machine.choose()) as runner:
        return compare(Origin(a).open(FP32, runner.same), Origin(b).open(FP32, runner.same), runner)


@pytest.mark.parametrize("name", SOURCES)
def test_dequantizing_gives_the_bits_of_the_sources_own_library(name, backend):
    assert digest(fastconv.load(CASES / name, dtype="bf16", device=backend.tensors)) == DIGESTS[name]


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8"])
def test_what_fastconv_wrote_dequantizes_as_in_compressed_tensors(scheme, tmp_path):
    fastconv.convert(CASES / "fp4-llama/hf", tmp_path, "hf", quant=scheme, sync=False, verify=True)
    assert digest(fastconv.load(tmp_path, dtype="bf16")) == DIGESTS[f"fp4-llama/{scheme}"]


@pytest.mark.parametrize("name", SOURCES)
def test_dequantized_files_are_plain_and_verify_agrees_with_the_kernels(name, tmp_path):
    report = fastconv.convert(CASES / name, tmp_path / "out", "hf", dtype="bf16", sync=False, verify=True)

    assert "quantization_config" not in read_json(tmp_path / "out/config.json")
    assert not list((tmp_path / "out").glob("*quant*"))
    assert all(key in report.dropped for key in read_hf(CASES / name) if "input_" in key and "scale" in key)
    layout = {"to": "vllm", "tp": 2, "tp_rank": 1}
    got = fastconv.load(CASES / name, dtype="bf16", max_memory="64K", **layout)
    assert_same_tensors(got, fastconv.load(tmp_path / "out", **layout))


@pytest.mark.parametrize("name", SOURCES)
def test_without_dtype_a_source_is_copied_whole(name, tmp_path):
    fastconv.convert(CASES / name, tmp_path, "hf", sync=False, verify=True)

    assert_same_tensors(read_hf(tmp_path), read_hf(CASES / name))
    for file in (CASES / name).glob("*.json"):
        assert read_json(tmp_path / file.name).items() >= read_json(file).items()


@pytest.mark.parametrize("name", [name for name in SOURCES if (CASES / name).with_name("hf").exists()])
def test_verify_accepts_a_rounded_source_but_not_with_two_rows_swapped(name, tmp_path):
    original = (CASES / name).with_name("hf")
    assert verified(original, CASES / name).same

    tensors = read_hf(original)
    tensors[f"{DOWN}.weight"][[3, 4]] = tensors[f"{DOWN}.weight"][[4, 3]]
    save_hf(tmp_path, read_json(original / "config.json"), tensors)
    assert [difference.tensor for difference in verified(tmp_path, CASES / name).differences] == [f"{DOWN}.weight"]


def test_verify_compares_the_scales_of_activations(tmp_path):
    name, key = "ct-llama/fp8-static-kv", f"{DOWN}.input_scale"
    other = edited(name, tmp_path, {key: torch.tensor([7.0]).bfloat16()})
    assert [difference.tensor for difference in verified(CASES / name, other).differences] == [key]


@pytest.mark.parametrize("name", ["modelopt-llama/nvfp4", "gptq-llama/v2-asym"])
def test_settings_are_found_in_a_file_beside_the_config(name, tmp_path):
    shutil.copytree(CASES / name, source := tmp_path / "source")
    edit_json(source / "config.json", quantization_config=...)

    assert digest(fastconv.load(source, dtype="bf16")) == DIGESTS[name]
    fastconv.convert(source, tmp_path / "copy", "hf", sync=False)
    assert digest(fastconv.load(tmp_path / "copy", dtype="bf16")) == DIGESTS[name]


def test_settings_are_found_in_a_nested_config_and_stay_there(tmp_path):
    name = "awq-llama/gemm"
    config = {"model_type": "wrapper", "text_config": read_json(CASES / name / "config.json")}
    save_hf(tmp_path / "source", config, read_hf(CASES / name))

    fastconv.convert(tmp_path / "source", tmp_path / "copy", "hf", sync=False)
    fastconv.convert(tmp_path / "source", tmp_path / "plain", "hf", dtype="bf16", sync=False)

    assert digest(read_hf(tmp_path / "plain")) == DIGESTS[name]
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()
    assert read_json(tmp_path / "copy/config.json")["text_config"] == config["text_config"]


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "named"),
    [
        ("gptq-llama/v1-sym", {"bits": 3}, {}, "bits 3"),
        ("gptq-llama/v1-sym", {"format": "marlin", "checkpoint_format": "marlin"}, {}, "marlin"),
        ("gptq-llama/v1-sym", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, {}, "dynamic"),
        ("awq-llama/gemm", {"version": "gemv"}, {}, "gemv"),
        ("awq-llama/gemm", {}, {"model.layers.0.mlp.act.scales": torch.ones(64)}, "scales"),
        ("modelopt-llama/fp8", {"quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ"),
        (
            "modelopt-llama/fp8",
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {DOWN: {"quant_algo": "INT4_AWQ"}}},
            {},
            "INT4_AWQ",
        ),
        ("modelopt-llama/nvfp4", {}, {f"{DOWN}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        ("ct-llama/int4-asym", {"format": "marlin-24"}, {}, "marlin-24"),
        ("ct-llama/int4-asym", {"transform_config": {"config_groups": {}}}, {}, "transforms"),
        ("bnb-llama/int8", {}, {f"{DOWN}.weight_format": torch.tensor(3, dtype=torch.uint8)}, "weight_format"),
    ],
)
def test_what_is_unknown_is_copied_or_refused_by_name(name, settings, tensors, named, tmp_path):
    source = edited(name, tmp_path / "source", tensors, **settings)
    assert named in refusal(source, dtype="bf16")
    assert_same_tensors(fastconv.load(source), read_hf(source))


@pytest.mark.parametrize(
    ("name", "suffix", "tensor"),
    [
        ("gptq-llama/v1-act-order", "g_idx", None),
        ("gptq-llama/v1-act-order", "g_idx", torch.full((64,), 4, dtype=torch.int32)),
        ("awq-llama/gemm", "qzeros", torch.zeros(1, 8, dtype=torch.int32)),
        ("ct-llama/int4-asym", "weight_zero_point", None),
        ("ct-llama/nvfp4-w4a4", "weight_global_scale", None),
        ("modelopt-llama/nvfp4", "weight_scale_2", torch.ones(2)),
    ],
)
def test_a_missing_or_unfitting_side_tensor_is_named(name, suffix, tensor, tmp_path):
    source = edited(name, tmp_path / "source", {f"{DOWN}.{suffix}": tensor})
    assert f"{DOWN}.{suffix}" in refusal(source, dtype="bf16")


@pytest.mark.parametrize(("zeros", "format"), [(0x88, "gptq"), (0x88, "gptq_v2"), (0x77, "gptq_v2")])
def test_a_symmetric_zero_point_is_the_middle_code_however_it_is_stored(zeros, format, tmp_path):
    name = "gptq-llama/v1-sym"
    stored = {
        key: t.view(torch.uint8).fill_(zeros).view(t.dtype)
        for key, t in read_hf(CASES / name).items()
        if "qzeros" in key
    }
    source = edited(name, tmp_path, stored, format=format, checkpoint_format=format)
    assert digest(fastconv.load(source, dtype="bf16")) == DIGESTS[name]


@pytest.mark.parametrize("name", ["gptq-llama/v1-sym", "awq-llama/gemm"])
def test_dynamic_rules_that_change_no_setting_are_passed_over(name, tmp_path):
    source = edited(name, tmp_path, dynamic={"lm_head": {}, "-:.*visual.*": {}, "+:.*mlp.*": {"bits": 4}})
    assert digest(fastconv.load(source, dtype="bf16")) == DIGESTS[name]


def test_modelopts_mixed_precision_reads_each_layer_as_its_own_export_does(tmp_path):
    names = {"self_attn": "modelopt-llama/fp8", "mlp": "modelopt-llama/nvfp4"}
    tensors, want = {}, {}
    for part, name in names.items():
        tensors |= {key: t for key, t in read_hf(CASES / name).items() if f".{part}." in key}
        want |= {key: t for key, t in fastconv.load(CASES / name, dtype="bf16").items() if f".{part}." in key}
    layers = {DOWN: {"quant_algo": "W4A16_NVFP4"}, "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}
    source = edited(names["self_attn"], tmp_path, tensors, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    got = fastconv.load(source, dtype="bf16")
    assert_same_tensors({key: got[key] for key in want}, want)


def exponents(stored):
    return stored.view(torch.float8_e8m0fnu)


# The settings; the scheme with the same arithmetic; and how its codes and scales are stored instead.
RESPELLED = [
    ({"quant_method": "mxfp8"}, "mxfp8", lambda w, s: {"weight": w, "weight_scale_inv": s}),
    ({"quant_method": "mxfp8"}, "mxfp8", lambda w, s: {"weight": w, "weight_scale": s}),
    ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "mxfp8", lambda w, s: {"weight": w, "weight_scale": s}),
    (
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        "fp8-block",
        lambda w, s: {"weight": w, "weight_scale": s[:, None, :, None]},
    ),
    (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "fp8",
        lambda w, s: {"weight": w, "weight_scale": s.flatten()},
    ),
    ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8-block", lambda w, s: {"weight": w, "scale": s}),
    (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "mxfp4",
        lambda w, s: {"weight": w.view(torch.int8), "scale": exponents(s)},
    ),
]


@pytest.mark.parametrize(("settings", "scheme", "respelled"), RESPELLED)
def test_releases_that_only_name_their_tensors_otherwise(settings, scheme, respelled, tmp_path):
    stored = quantize(torch.randn(256, 384, generator=torch.Generator().manual_seed(0)).bfloat16(), scheme)
    tensors = {f"layer.{name}": t.contiguous() for name, t in respelled(*stored.values()).items()}
    norm = {"norm.scale": torch.ones(4).bfloat16()}
    save_hf(
        tmp_path / "hf", {"model_type": "other", "quantization_config": settings, "expert_dtype": "fp4"}, tensors | norm
    )

    fastconv.convert(tmp_path / "hf", tmp_path / "plain", "hf", dtype="bf16", verify=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "copy", "hf")

    assert_same_tensors(read_hf(tmp_path / "plain"), {"layer.weight": dequantize(stored, torch.bfloat16)} | norm)
    assert "expert_dtype" not in read_json(tmp_path / "plain/config.json")
    assert digest(read_hf(tmp_path / "copy")) == digest(tensors | norm)


def test_codes_without_any_settings_are_not_cast(tmp_path):
    shutil.copytree(CASES / "awq-llama/gemm", source := tmp_path / "source")
    edit_json(source / "config.json", quantization_config=..., model_type="other", architectures=["Other"])
    assert "--config" in refusal(source, dtype="bf16")


def test_biases_of_zeros_that_the_model_lacks_are_left_behind(tmp_path):
    name, key = "gptq-llama/v1-sym", f"{DOWN}.bias"
    assert (
        digest(fastconv.load(edited(name, tmp_path / "zeros", {key: torch.zeros(64)}), dtype="bf16")) == DIGESTS[name]
    )
    assert key in refusal(edited(name, tmp_path / "ones", {key: torch.ones(64)}), dtype="bf16")


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_gptq_matrix_that_is_larger_than_a_chunk(bits, act_order, backend, tmp_path):
    generator, per_word = torch.Generator().manual_seed(bits), 32 // bits
    codes, zeros = (torch.randint(0, 2**bits, (rows, 200), generator=generator) for rows in (272, 9))
    scales, groups = torch.rand(9, 200, generator=generator).half(), torch.arange(272) // 32
    groups = groups[torch.randperm(272, generator=generator)] if act_order else groups

    def packed(values):
        return (values.reshape(len(values), -1, per_word) << bits * torch.arange(per_word)).sum(2).int()

    stored = {
        "qweight": packed(codes.T).T.contiguous(),
        "qzeros": packed(zeros),
        "scales": scales,
        "g_idx": groups.int(),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": "gptq_v2"}
    save_hf(
        tmp_path,
        {"model_type": "other", "quantization_config": settings},
        {f"layer.{name}": t for name, t in stored.items()},
    )

    got = fastconv.load(tmp_path, dtype="fp16", device=backend.tensors, max_memory="64K")

    assert_same_tensors(got, {"layer.weight": ((codes - zeros[groups]) * scales[groups].float()).T.half()})


@pytest.mark.parametrize("rows", [128, 72])
def test_stacked_experts_in_block_fp8(rows, backend, tmp_path):
    weights = torch.randn(3, rows, 200, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[[1]], [[9]], [[81]]]
    )
    experts = [quantize(weight, "fp8-block") for weight in weights]
    stored = {f"experts.up{name[6:]}": torch.stack([expert[name] for expert in experts]) for name in experts[0]}
    save_hf(
        tmp_path,
        {"model_type": "other", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
        stored,
    )

    got = fastconv.load(tmp_path, dtype="bf16", device=backend.tensors, max_memory="64K")

    assert_same_tensors(got, {"experts.up": torch.stack([dequantize(expert, torch.bfloat16) for expert in experts])})


def test_a_nan_code_stays_nan_and_an_overflow_is_named(backend, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(4, 64)
    config = {"model_type": "other", "quantization_config": {"quant_method": "fp8"}}
    save_hf(tmp_path, config, {"layer.weight": codes, "layer.weight_scale": torch.tensor(200.0)})

    got = fastconv.load(tmp_path, dtype="bf16", device=backend.tensors)["layer.weight"].cpu()

    torch.testing.assert_close(got, (codes.float() * 200).bfloat16(), rtol=0, atol=0, equal_nan=True)
    with pytest.raises(fastconv.FastconvError, match=r"layer\.weight holds a finite value that is too large"):
        fastconv.load(tmp_path, dtype="fp16", device=backend.tensors)


def test_gpt2s_conv1d_layers_are_transposed_back(tmp_path):
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=50)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path / "plain")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "plain", quantization_config=nf4)
    model.save_pretrained(tmp_path / "nf4")

    got = fastconv.load(tmp_path / "nf4", dtype="bf16")

    for key, weight in read_hf(tmp_path / "plain").items():
        torch.testing.assert_close(got[key], weight, rtol=0, atol=0.02)
    assert_same_tensors(fastconv.load(tmp_path / "nf4"), read_hf(tmp_path / "nf4"))


def test_scales_in_e8m0_and_packed_int8(tmp_path):
    tensors = write_llama(tmp_path, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
    config, key = read_json(tmp_path / "config.json"), f"{DOWN}.weight"
    stored = quantize(tensors.pop(key), "int8")
    words = (stored["weight"].int() + 128).byte().view(torch.int32)
    group = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": group}}
    packed = {f"{key}_packed": words, f"{key}_scale": stored["weight_scale"]}
    save_hf(tmp_path / "int8", config | {"quantization_config": settings}, tensors | packed)
    assert_same_bits(fastconv.load(tmp_path / "int8", dtype="bf16")[key], dequantize(stored, torch.bfloat16))

    codes = stored["weight"].float().to(torch.float8_e4m3fn)
    scaled = {key: codes, f"{key}_scale_inv": torch.tensor([[0.125]]).to(torch.float8_e8m0fnu)}
    save_hf(tmp_path / "fp8", config | {"quantization_config": {"quant_method": "fp8"}}, tensors | scaled)
    assert_same_bits(fastconv.load(tmp_path / "fp8", dtype="bf16")[key], codes.bfloat16() / 8)


def test_fp4_tensors_are_copied_as_torch_has_them(tmp_path):
    tensors = {"layer.weight": torch.arange(64, dtype=torch.uint8).view(4, 16).view(torch.float4_e2m1fn_x2)}
    (source := tmp_path / "source").mkdir()
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text(
        json.dumps({"model_type": "other", "quantization_config": {"quant_method": "mxfp4"}})
    )

    fastconv.convert(source, tmp_path / "out", "hf", verify=True)

    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert_same_tensors(fastconv.load(source), tensors)
    assert "layer.weight in fp4" in refusal(source, dtype="bf16")


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F6_E3M2"])
def test_fp6_tensors_are_copied(dtype, tmp_path):
    entry = {"dtype": dtype, "shape": [2, 8], "data_offsets": [0, 12]}
    header = json.dumps({"layer.weight": entry}).encode()
    (source := tmp_path / "source").mkdir()
    (source / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(range(12)))
    (source / "config.json").write_text('{"model_type": "other"}')

    fastconv.convert(source, tmp_path / "out", "hf", verify=True)

    written = (tmp_path / "out/model.safetensors").read_bytes()
    assert json.loads(written[8:-12])["layer.weight"] == entry
    assert written[-12:] == bytes(range(12))
