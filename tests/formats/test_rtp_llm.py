import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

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
from tests.support.golden import variants
from tests.support.models import write_llama, write_with_transformers

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("variant", variants("rtp-llm"))
def test_writes_what_rtp_llms_converter_saved(variant, tmp_path, backend):
    fastconv.convert(variant.hf, tmp_path, "rtp-llm", **variant.layout, device=backend.device)

    assert_same_tensors(read_files(tmp_path), read_files(variant.folder))
    got, want = read_json(tmp_path / INDEX), read_json(variant.folder / INDEX)
    assert got.pop("metadata")["total_size"] == sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    assert got == {name: value for name, value in want.items() if name != "metadata"}
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize("variant", variants("rtp-llm"))
def test_reads_what_rtp_llms_converter_saved(variant, tmp_path, backend):
    fastconv.convert(variant.folder, tmp_path, "hf", device=backend.device)
    assert_same_tensors(read_hf(tmp_path), read_hf(variant.hf))


@pytest.mark.parametrize(("origin", "tp"), [("rtp-llm-tp1", 4), ("rtp-llm-tp4", 1)])
def test_reshards_directly(origin, tp, tmp_path):
    fastconv.convert(DATA / "rtp-llama-gqa" / origin, tmp_path, "rtp-llm", tp=tp)
    assert_same_tensors(read_files(tmp_path), read_files(DATA / f"rtp-llama-gqa/rtp-llm-tp{tp}"))


@pytest.mark.parametrize("max_memory", ["64K", "200K", None])
def test_meta_shards_go_straight_to_a_cast_transposed_layout_at_any_tile_size(max_memory, tmp_path, backend):
    sizes = {"hidden_size": 192, "intermediate_size": 328, "num_hidden_layers": 1, "vocab_size": 100}
    hf = write_llama(tmp_path / "hf", torch.float32, **sizes)
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=4, device=backend.device, max_memory=max_memory)

    keywords = {"tp": 2, "dtype": "fp16", "device": backend.device, "max_memory": max_memory}
    fastconv.convert(tmp_path / "meta", tmp_path / "rtp", "rtp-llm", **keywords)

    def second_half(*names, axis=0):
        return torch.cat([hf[f"model.layers.0.{name}_proj.weight"].chunk(2, axis)[1] for name in names]).T.half()

    got = {key.removeprefix("rank_01_00_01."): t for key, t in read_hf(tmp_path / "rtp").items()}
    qkv = second_half("self_attn.q", "self_attn.k", "self_attn.v")
    assert_same_bits(got["layers.0.self_attention_weights.query_weight.kernel"], qkv)
    assert_same_bits(got["layers.0.ffn_weights.intermediate_weight13.kernel"], second_half("mlp.gate", "mlp.up"))
    assert_same_bits(got["layers.0.ffn_weights.intermediate_weight2.kernel"], second_half("mlp.down", axis=1))
    assert_same_bits(got["global.embedding"], hf["model.embed_tokens.weight"][:, 96:].half())
    assert_same_bits(got["global.lm_head"], torch.cat([hf["lm_head.weight"][56:], torch.zeros(12, 192)]))


def test_llama_attention_biases_are_split_by_head_and_the_row_parallel_one_is_copied(tmp_path):
    write_with_transformers(tmp_path / "hf", "llama", attention_bias=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "rtp", "rtp-llm", tp=4)

    hf, got = read_hf(tmp_path / "hf"), read_hf(tmp_path / "rtp")
    q, k, v, o = (hf[f"model.layers.1.self_attn.{name}_proj.bias"] for name in "qkvo")
    for rank, kv_head in enumerate((0, 0, 1, 1)):
        prefix = f"rank_{rank:02d}_00_{rank:02d}.layers.1.self_attention_weights"
        want = torch.cat([q.chunk(4)[rank], k.chunk(2)[kv_head], v.chunk(2)[kv_head]])
        assert_same_bits(got[f"{prefix}.query_weight.bias"], want[None])
        assert_same_bits(got[f"{prefix}.attention_output_weight.bias"], o)


def test_the_config_gains_the_spellings_that_the_server_reads(tmp_path):
    fastconv.convert(DATA / "rtp-llama-gqa/hf", tmp_path, "rtp-llm")
    config = read_json(tmp_path / "config.json")
    assert (config["torch_dtype"], config["rope_theta"], config["rope_scaling"]) == ("bfloat16", 500000, None)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("llama", {"mlp_bias": True}, "gate_proj.bias"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
    ],
)
def test_refuses_what_the_server_would_silently_get_wrong(model_type, settings, named, tmp_path):
    write_with_transformers(tmp_path / "hf", model_type, **settings)
    assert named in refusal(tmp_path / "hf", "rtp-llm")


def test_kv_heads_and_ranks_must_divide_one_another(tmp_path):
    write_llama(tmp_path / "hf", num_attention_heads=6, num_key_value_heads=3, intermediate_size=84)
    assert "these would work: 1, 3, 6." in refusal(tmp_path / "hf", "rtp-llm", tp=2)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("bloom", {"layer_norm_epsilon": 1e-3}, "=0.001 (instead of 1e-05)"),
        ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling=linear"),
    ],
)
def test_settings_that_the_server_ignores_are_refused(model_type, settings, named, tmp_path):
    write_with_transformers(tmp_path / "hf", model_type, **settings)
    assert named in refusal(tmp_path / "hf", "rtp-llm")


@pytest.fixture
def ranks(tmp_path):
    return shutil.copytree(DATA / "rtp-llama-gqa/rtp-llm-tp4", tmp_path / "rtp")


def nudge(folder, rank, name, amount):
    file = folder / f"model-{rank:02d}-00-part-00000.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[f"rank_{rank:02d}_00_{rank:02d}.{name}"].view(-1)[-1] += amount
    save_file(tensors, file)


def test_a_head_with_more_than_16_bits_of_precision_stays_fp32(ranks, tmp_path):
    nudge(ranks, 0, "global.lm_head", 1e-6)
    fastconv.convert(ranks, tmp_path / "out", "hf")
    assert read_hf(tmp_path / "out")["lm_head.weight"].dtype == torch.float32


@pytest.mark.parametrize("name", ["global.final_layernorm.beta", "layers.0.self_attention_weights.query_weight.kernel"])
def test_values_that_would_be_lost_on_reading_are_refused(name, ranks):
    nudge(ranks, 1, name, 1)
    assert name in refusal(ranks)


def test_a_rank_that_the_index_lacks_is_named(ranks):
    places = read_json(ranks / INDEX)["weight_map"]
    edit_json(ranks / INDEX, weight_map={key: file for key, file in places.items() if not key.startswith("rank_03")})
    assert "model-03-00-part-00000.safetensors" in refusal(ranks)


def test_a_rank_can_be_written_in_several_parts(tmp_path):
    fastconv.convert(DATA / "rtp-llama-gqa/hf", tmp_path, "rtp-llm", tp=4, max_shard_size="8KB")
    assert (tmp_path / "model-03-00-part-00001.safetensors").exists()
    assert_same_tensors(read_hf(tmp_path), read_hf(DATA / "rtp-llama-gqa/rtp-llm-tp4"))


@pytest.mark.parametrize("change", [0, 1, 1e6])
def test_a_tied_model_that_was_cast_reads_back_tied_unless_its_head_changed(change, tmp_path):
    tensors = write_llama(tmp_path / "hf", torch.float32, tie_word_embeddings=True)
    fastconv.convert(tmp_path / "hf", rtp := tmp_path / "rtp", "rtp-llm", tp=2, dtype="fp16")
    assert_same_bits(read_hf(rtp)["rank_00_00_00.global.lm_head"], tensors["model.embed_tokens.weight"][:56])
    nudge(rtp, 0, "global.lm_head", change)

    report = fastconv.convert(rtp, tmp_path / "back", "hf")

    want = {key: t.half() for key, t in tensors.items()}
    if change:
        want["lm_head.weight"] = torch.cat([t for key, t in read_hf(rtp).items() if "lm_head" in key])[:104]
    assert_same_tensors(read_hf(tmp_path / "back"), want)
    assert read_json(tmp_path / "back/config.json")["tie_word_embeddings"] == (not change)
    assert len(report.warnings) == bool(change)
