"""The gguf format. Each case's expected.json has digests of the files that llama.cpp's own programs made of it."""

import json
import re
import shutil
import sys

import gguf
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from fastconv.formats.gguf.mixes import MIXES, ModelFacts
from fastconv.formats.gguf.rope import llama3_divisors
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.gguf import (
    CASES,
    NO_VOCAB,
    reader,
    setting_digests,
    settings_of,
    source_of,
    tensor_digests,
    values_of,
)
from tests.support.golden import assert_reads_as
from tests.support.models import save_hf, write_adapter, write_llama, write_with_transformers

EXPECTED = {path.parent.name: read_json(path)["variants"] for path in sorted(CASES.glob("*/expected.json"))}
FOREIGN = {"llama3": CASES / "llama3/q8_0.gguf", "phi3": CASES / "phi3/q4_k_m.gguf"}  # As llama.cpp wrote them.


def assert_is_reference(folder, case, variant):
    expected = EXPECTED[case][variant]
    assert tensor_digests(folder) == expected["tensors"]
    settings = setting_digests(folder)
    assert {name: settings.get(name) for name in expected["settings"]} == expected["settings"]


def bare(source, tmp_path, **keywords):
    """A GGUF file with nothing beside it, as people download them."""
    fastconv.convert(source, tmp_path / "written", "gguf", sync=False, **keywords)
    (tmp_path / "bare").mkdir()
    return (tmp_path / "written/model.gguf").rename(tmp_path / "bare/tiny.gguf")


@pytest.mark.parametrize(("case", "variant"), [(case, name) for case in EXPECTED for name in EXPECTED[case]])
def test_it_writes_what_llama_cpp_does_and_verifies_it(case, variant, tmp_path):
    quant = None if variant == "bf16" else variant
    report = fastconv.convert(CASES / case / "hf", tmp_path / "out", "gguf", quant=quant, verify=True, sync=False)

    assert_is_reference(tmp_path / "out", case, variant)
    assert [text for text in report.warnings if "longrope" not in text] == []


@pytest.mark.parametrize(("format", "layout"), [("megatron", {"pp": 2}), ("vllm", {"tp": 2}), ("meta", {})])
def test_any_source_gives_the_same_file(format, layout, tmp_path):
    fastconv.convert(CASES / "llama3/hf", tmp_path / "shards", format, sync=False, accept="lost-settings", **layout)
    report = fastconv.convert(tmp_path / "shards", tmp_path / "out", "gguf", quant="Q8_0", sync=False)
    assert_is_reference(tmp_path / "out", "llama3", "q8_0")
    assert report.usage == f"llama-server -m {tmp_path}/out/model.gguf"


@pytest.mark.parametrize("case", EXPECTED)
def test_a_bare_file_gives_back_the_weights_and_a_config_for_the_same_file(case, tmp_path):
    file = bare(CASES / case / "hf", tmp_path)

    report = fastconv.convert(file.parent, tmp_path / "back", "hf", sync=False)
    fastconv.convert(tmp_path / "back", tmp_path / "again", "gguf", tokenizer=CASES / case / "hf", sync=False)

    assert_same_tensors(read_hf(tmp_path / "back"), read_hf(CASES / case / "hf"))
    assert_is_reference(tmp_path / "again", case, "bf16")
    assert not report.warnings


def test_the_record_brings_back_the_whole_config(tmp_path):
    fastconv.convert(CASES / "llama3/hf", tmp_path / "gguf", "gguf")
    assert not assert_reads_as(tmp_path / "gguf", CASES / "llama3/hf", tmp_path / "back").warnings


def test_a_setting_that_was_edited_in_the_file_wins(tmp_path):
    fastconv.convert(CASES / "qwen2/hf", tmp_path / "gguf", "gguf")
    field = gguf.GGUFReader(tmp_path / "gguf/model.gguf", "r+").fields["qwen2.rope.freq_base"]
    field.parts[field.data[0]][0] = 1000.0

    fastconv.convert(tmp_path / "gguf", tmp_path / "back", "hf")
    assert read_json(tmp_path / "back/config.json")["rope_parameters"]["rope_theta"] == 1000


def test_an_edited_rope_base_that_the_stored_frequencies_contradict_is_refused(tmp_path):
    fastconv.convert(CASES / "llama3/hf", tmp_path / "gguf", "gguf")
    field = gguf.GGUFReader(tmp_path / "gguf/model.gguf", "r+").fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] = 1000.0

    assert "disagrees with fastconv.json: rope_freqs.weight follows from none" in refusal(tmp_path / "gguf")


def test_llama_cpps_file_dequantizes_to_the_values_of_its_own_reader(tmp_path):
    fastconv.convert(FOREIGN["llama3"], tmp_path / "out", "hf", dtype="fp32")

    got, want = read_hf(tmp_path / "out"), values_of(FOREIGN["llama3"])
    halves_apart = want["blk.1.attn_q.weight"].view(2, 8, 2, 32).transpose(1, 2).reshape(32, 32)
    assert_same_bits(got["model.layers.1.self_attn.q_proj.weight"], halves_apart)
    assert_same_bits(got["lm_head.weight"], want["output.weight"])
    config = read_json(tmp_path / "out/config.json")
    assert config["rope_parameters"] == read_json(CASES / "llama3/hf/config.json")["rope_parameters"]
    assert "quantization_config" not in config


def test_stacked_experts_dequantize_one_by_one(tmp_path):
    fastconv.convert(CASES / "qwen3moe/hf", tmp_path / "gguf", "gguf", quant="q4_0")
    fastconv.convert(tmp_path / "gguf", tmp_path / "out", "hf", dtype="fp32")

    want = values_of(tmp_path / "gguf")["blk.0.ffn_down_exps.weight"][2]
    assert_same_bits(read_hf(tmp_path / "out")["model.layers.0.mlp.experts.2.down_proj.weight"], want)


@pytest.mark.parametrize("to", ["hf", "gguf", "megatron"])
def test_a_quantized_file_is_not_dequantized_unasked(to, tmp_path):
    assert "--dtype bf16" in refusal(shutil.copy(FOREIGN["llama3"], tmp_path / "tiny.gguf"), to)


def test_a_bare_file_is_quantized_with_its_own_tokenizer(tmp_path):
    fastconv.convert(bare(CASES / "phi3/hf", tmp_path), tmp_path / "out", "gguf", quant="q4_k_m")
    assert_is_reference(tmp_path / "out", "phi3", "q4_k_m")


def test_the_parts_of_a_split_file_are_read_together(tmp_path):
    whole, folder = reader(bare(CASES / "qwen2/hf", tmp_path)), tmp_path / "split"
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "tiny.gguf", "qwen2", split_max_tensors=5)
    for name, field in whole.fields.items():
        if name.startswith("qwen2."):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    fastconv.convert(folder, tmp_path / "back", "hf")
    assert_same_tensors(read_hf(tmp_path / "back"), read_hf(CASES / "qwen2/hf"))
    (folder / "tiny-00002-of-00003.gguf").unlink()
    assert "tiny-00002-of-00003.gguf: this file is missing" in refusal(folder)
    shutil.copy(FOREIGN["phi3"], folder)
    assert "Pass one of them" in refusal(folder)


def test_a_config_for_another_model_is_refused(tmp_path):
    file, config = bare(CASES / "qwen2/hf", tmp_path), read_json(CASES / "qwen2/hf/config.json")
    assert "the config is a llama model's" in refusal(file, config=config | {"model_type": "llama"})
    assert "head_count is 2" in refusal(file, config=config | {"num_attention_heads": 4, "num_key_value_heads": 2})


def test_an_adapter_is_merged_before_quantizing(tmp_path):
    write_llama(tmp_path / "base")
    write_adapter(tmp_path / "adapter")
    fastconv.convert(tmp_path / "base", tmp_path / "merged", "hf", lora=tmp_path / "adapter")
    for name, source, lora in (("one", "base", tmp_path / "adapter"), ("two", "merged", None), ("none", "base", None)):
        fastconv.convert(tmp_path / source, tmp_path / name, "gguf", quant="q8_0", lora=lora, options=NO_VOCAB)

    assert tensor_digests(tmp_path / "one") == tensor_digests(tmp_path / "two") != tensor_digests(tmp_path / "none")


def test_skip_takes_either_name(tmp_path):
    report = fastconv.convert(CASES / "llama3/hf", tmp_path / "out", "gguf", quant="q4_0", skip=r"lm_head|1\.attn_v")

    plain = {name for name, digest in tensor_digests(tmp_path / "out").items() if digest.startswith("BF16")}
    assert plain == {"output.weight", "blk.1.attn_v.weight"}
    assert report.unquantized["output.weight"] == "matched by --skip"


def test_gemmas_tower_is_left_out_on_request_with_a_warning(tmp_path):
    source = shutil.copytree(DATA / "families/gemma3-vl/hf", tmp_path / "source")
    text = read_json(source / "config.json")["text_config"]
    edit_json(source / "config.json", text_config=text | {"layer_types": None, "query_pre_attn_scalar": 12})

    report = fastconv.convert(source, tmp_path / "out", "gguf", options=NO_VOCAB | {"mmproj": False}, verify=True)
    fastconv.convert(tmp_path / "out", tmp_path / "back", "hf")

    assert any("vision_tower" in warning for warning in report.warnings)
    assert settings_of(tmp_path / "out")["gemma3.rope.scaling.factor"] == 8
    assert read_json(tmp_path / "back/config.json")["architectures"] == ["Gemma3ForCausalLM"]
    language = {key.removeprefix("language_model."): t for key, t in read_hf(source).items() if "language" in key}
    assert_same_tensors(read_hf(tmp_path / "back"), language)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("llama3", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama3", {"model_type": "mistral", "sliding_window": 16}, "--opt context_length=16"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast=16"),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ("qwen2", {"rope_parameters": YARN | {"rope_type": "llama3"}}, "llama3"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "layer_types": ["sliding_attention"]}, "window"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("gemma3", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar=256"),
        ("gemma3", {"layer_types": ["sliding_attention", "full_attention"] * 3}, "sliding_window=["),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_a_config_that_llama_cpp_would_compute_differently_is_refused(case, changes, named, tmp_path):
    source = source_of(case, tmp_path)
    edit_json(source / "config.json", **changes)
    assert named in refusal(source, "gguf")


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("qwen3", {"attention_bias": True}, "o_proj.bias"),
        ("qwen2", {"head_dim": 8}, "head_dim=8"),
        ("bloom", {}, "bloom"),
    ],
)
def test_tensors_that_llama_cpp_would_not_load_are_refused(model_type, settings, named, tmp_path):
    write_with_transformers(tmp_path / "hf", model_type, **settings)
    assert named in refusal(tmp_path / "hf", "gguf", options=NO_VOCAB)


def test_a_context_within_the_sliding_window_is_the_same_model(tmp_path):
    write_llama(tmp_path / "hf", model_type="mistral", sliding_window=16)
    options = NO_VOCAB | {"context_length": 16}

    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "gguf", options=options, verify=True)

    assert settings_of(tmp_path / "out")["llama.context_length"] == 16
    assert not report.warnings


@pytest.mark.parametrize(("channels", "factor"), [(64, 32.0), (128, 8.0), (128, 32.0)])
def test_llama_3s_divisors_scale_the_frequencies_as_transformers_does(channels, factor):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 8192
    config = LlamaConfig(head_dim=channels, rope_parameters=rope, max_position_embeddings=131072)
    plain = 5e5 ** -(torch.arange(0, channels, 2) / channels)

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")

    torch.testing.assert_close(plain / torch.tensor(llama3_divisors(rope, channels)), scaled, rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("mix", "name", "traits", "expected"),
    [
        ("q4_k_m", "blk.13.attn_v.weight", ModelFacts(80, 0, 4, True, False), "q5_k"),
        ("q4_k_m", "blk.12.attn_v.weight", ModelFacts(80, 0, 4, True, False), "q6_k"),
        ("q4_0", "blk.1.attn_k.weight", ModelFacts(32, 8, 4, False, False), "q8_0"),
        ("q4_k_m", "blk.1.attn_output.weight", ModelFacts(32, 8, 4, False, False), "q5_k"),
        ("q4_k_m", "blk.1.attn_output.weight", ModelFacts(32, 128, 4, False, False), "q4_k"),
        ("q5_k_m", "blk.1.ffn_down_exps.weight", ModelFacts(32, 128, 4, False, False), "q6_k"),
        ("q4_0", "token_embd.weight", ModelFacts(32, 0, 4, False, False), "q6_k"),
    ],
)
def test_the_rules_for_large_models(mix, name, traits, expected):
    in_every_layer = [re.sub(r"\d+", str(layer), name) for layer in range(traits.layers)]

    assert MIXES[mix].wanted_types(set(in_every_layer), traits)[name].name == expected


def test_verify_finds_a_wrong_block_and_exchanged_rows(tmp_path):
    source = source_of("llama3", tmp_path)
    file = bare(source, tmp_path, quant="q4_0")
    tensors = {key: tensor.clone() for key, tensor in read_hf(source).items()}
    tensors["lm_head.weight"][7] *= 1.2
    tensors["model.layers.0.self_attn.k_proj.weight"][[0, 1]] = tensors["model.layers.0.self_attn.k_proj.weight"][
        [1, 0]
    ]
    save_file(tensors, source / "model.safetensors")

    result = CliRunner().invoke(app, ["verify", str(source), str(file), "--json"], catch_exceptions=False)

    wrong = [difference["tensor"] for difference in json.loads(result.stdout)["differences"]]
    assert wrong == ["model.layers.0.self_attn.k_proj.weight", "lm_head.weight"]


def test_inspect_and_dry_run_name_the_types_without_importing_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; from fastconv.cli import main; main()"
    program, flags = (sys.executable, "-c", code), ("--to", "gguf", "--quant", "q4_k_m")

    planned = run("convert", CASES / "phi3/hf", tmp_path / "out", *flags, "--dry-run", program=program)
    written = run("convert", CASES / "phi3/hf", tmp_path / "out", *flags, program=program)
    inspected = run("inspect", tmp_path / "out", program=program)

    assert ["token_embd.weight", "q5_0", "320", "x", "32", "1"] in [
        line.split() for line in planned.stdout.splitlines()
    ]
    assert written.returncode == 0, written.stderr
    assert "gguf" in inspected.stdout and "q5_0" in inspected.stdout


def test_each_format_names_its_own_schemes(tmp_path):
    write_llama(tmp_path / "hf")
    assert "q4_k_m" in refusal(tmp_path / "hf", "gguf", quant="int4")
    assert "--to gguf" in refusal(tmp_path / "hf", "hf", quant="q4_k_m")


def test_weights_beside_a_gguf_file_are_preferred(tmp_path):
    save_hf(tmp_path / "hf", read_json(CASES / "phi3/hf/config.json"), read_hf(CASES / "phi3/hf"))
    shutil.copy(FOREIGN["phi3"], tmp_path / "hf")
    assert fastconv.plan(tmp_path / "hf", "hf").source_format == "hf"
