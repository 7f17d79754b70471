"""Today's families in GGUF, against digests of files that llama-server has confirmed."""

import json
import shutil

import gguf
import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import refusal
from tests.support.gguf import NO_VOCAB, reader, settings_of
from tests.support.gguf_families import REFERENCES, SPECIMENS, WITH_MMPROJ, digests, write_specimen
from tests.support.models import save_hf


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    """Each is made once. A test that edits one passes a folder for its copy."""
    root = tmp_path_factory.mktemp("specimens")

    def folder_of(name, copy=None):
        if not (root / name).exists():
            write_specimen(name, root / name)
        return shutil.copytree(root / name, copy / "source") if copy else root / name

    return folder_of


def to_gguf(source, folder, **keywords):
    return fastconv.convert(
        source, folder, "gguf", options=NO_VOCAB | keywords.pop("options", {}), sync=False, **keywords
    )


def bare(folder):
    """Only the GGUF files are left, as people download them."""
    for path in folder.iterdir():
        if path.suffix != ".gguf":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return folder


def edit_text_config(folder, **changes):
    text = read_json(folder / "config.json").get("text_config")
    edit_json(folder / "config.json", **({"text_config": text | changes} if text else changes))


@pytest.mark.parametrize("name", SPECIMENS)
def test_a_family_gives_the_confirmed_files_and_so_does_what_is_read_from_them(name, specimen, tmp_path):
    expected = read_json(REFERENCES)[name]
    report = to_gguf(specimen(name), tmp_path / "out", verify=True)
    assert digests(tmp_path / "out") == expected
    assert [warning for warning in report.warnings if "unknown" in warning] == []

    fastconv.convert(bare(tmp_path / "out"), tmp_path / "back", "hf", sync=False)
    to_gguf(tmp_path / "back", tmp_path / "again")

    again = digests(tmp_path / "again")
    if name == "qwen2.5-vl":  # Without its tower it is a Qwen2.
        tensors = [key for key in expected["model.gguf"] if key.endswith(("weight", "bias"))]
        again, expected = ([files["model.gguf"][key] for key in tensors] for files in (again, expected))
    assert again == expected


@pytest.mark.parametrize(("name", "layout"), [("qwen3.5-moe", {"tp": 2}), ("deepseek-v3", {"tp": 2, "pp": 3})])
def test_shards_give_the_same_files(name, layout, specimen, tmp_path):
    fastconv.convert(specimen(name), tmp_path / "shards", "vllm", sync=False, **layout)
    to_gguf(tmp_path / "shards", tmp_path / "out")
    assert digests(tmp_path / "out") == read_json(REFERENCES)[name]


@pytest.mark.parametrize("name", ["gemma3", "qwen3-vl"])
def test_a_tower_is_named_in_the_serving_line_and_is_not_quantized(name, specimen, tmp_path):
    report = to_gguf(specimen(name), tmp_path / "out", quant="q8_0")

    assert report.usage == f"llama-server -m {tmp_path}/out/model.gguf --mmproj {tmp_path}/out/mmproj-model.gguf"
    assert digests(tmp_path / "out")["mmproj-model.gguf"] == read_json(REFERENCES)[name]["mmproj-model.gguf"]
    assert not report.warnings


@pytest.mark.parametrize("name", WITH_MMPROJ)
def test_a_tower_can_be_left_out(name, specimen, tmp_path):
    report = to_gguf(specimen(name), tmp_path / "out", options={"mmproj": False}, verify=True)

    assert digests(tmp_path / "out") == {"model.gguf": read_json(REFERENCES)[name]["model.gguf"]}
    assert "--mmproj" not in report.usage
    fastconv.convert(tmp_path / "out", tmp_path / "back", "hf")
    assert read_json(tmp_path / "back/config.json")["architectures"][0].endswith("ForCausalLM")


def test_a_named_part_is_converted_again_with_its_tower(specimen, tmp_path):
    to_gguf(specimen("gemma3"), tmp_path / "tiny.gguf", max_shard_size=500_000)
    to_gguf(min(tmp_path.glob("tiny-00002-*")), tmp_path / "out")
    assert digests(tmp_path / "out") == read_json(REFERENCES)["gemma3"]


def test_a_flag_that_cures_llama_cpp_is_in_the_serving_line(specimen, tmp_path):
    report = to_gguf(specimen("kimi-k2.5"), tmp_path / "out")
    assert report.usage.endswith("model.gguf --yarn-beta-fast 1")
    assert any("--yarn-beta-fast 1" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("glm5", {"index_topk": 8}, "index_topk=8"),
        ("deepseek-v3", {"rms_norm_eps": 1e-5}, "inside latent attention"),
        ("qwen2.5-vl", {"rms_norm_eps": 1e-4}, "ignores rms_norm_eps"),
        ("gpt-oss", {}, "truncate=false"),
        ("qwen3-vl", {"rope_parameters": {"rope_theta": 1e3, "mrope_section": [8, 4, 4]}}, "mrope_section"),
    ],
)
def test_where_llama_cpp_departs_from_a_true_file_there_is_a_warning(name, changes, named, specimen, tmp_path):
    source = specimen(name, tmp_path)
    edit_text_config(source, **changes)
    assert any(named in warning for warning in to_gguf(source, tmp_path / "out").warnings)


PLAIN_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", {"rope_parameters": PLAIN_YARN}, "mscale"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}, "sliding_window"),
        ("llama4", {"use_qk_norm": False}, "use_qk_norm"),
        ("llama4", {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("llama4", {"attn_temperature_tuning": False}, "attn_temperature_tuning"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "rope_theta"),
        ("qwen2-moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "is_causal"),
        ("olmo3", {"layer_types": ["sliding_attention", "full_attention"] * 2}, "sliding_window"),
        ("bert", {"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_what_no_file_can_state_is_refused(name, changes, named, specimen, tmp_path):
    source = specimen(name, tmp_path)
    edit_text_config(source, **changes)
    assert named in refusal(source, "gguf", options=NO_VOCAB)


def test_gemma_4s_unused_keys_stay_in_hf_and_are_left_out_of_gguf(specimen, tmp_path):
    tensors = read_hf(specimen("gemma4-small"))
    keys = [key for key in tensors if "language_model" in key and (".k_" in key or ".v_" in key)]
    tensors |= {key.replace(".1.", ".3.").replace(".0.", ".2."): -tensors[key] for key in keys}
    save_hf(tmp_path / "hf", read_json(specimen("gemma4-small") / "config.json"), tensors)

    assert not fastconv.convert(tmp_path / "hf", tmp_path / "copy", "hf").warnings
    to_gguf(tmp_path / "hf", tmp_path / "out")

    assert_same_tensors(read_hf(tmp_path / "copy"), tensors)
    assert digests(tmp_path / "out") == read_json(REFERENCES)["gemma4-small"]


def test_a_file_with_a_prediction_layer_and_flattened_vectors_is_read(specimen, tmp_path):
    """llama.cpp's converter keeps the first, and llama-quantize makes the second."""
    to_gguf(specimen("qwen3-next"), tmp_path / "ours")
    ours, writer = reader(tmp_path / "ours"), gguf.GGUFWriter(tmp_path / "theirs.gguf", "qwen3next")
    for name, field in ours.fields.items():
        if name.startswith("qwen3next."):
            writer.add_key_value(name, field.contents() + name.endswith("block_count"), field.types[0])
    writer.add_nextn_predict_layers(1)
    for tensor in ours.tensors:
        writer.add_tensor(tensor.name, tensor.data.squeeze())
    writer.add_tensor("blk.2.nextn.enorm.weight", torch.ones(64).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    report = fastconv.convert(tmp_path / "theirs.gguf", tmp_path / "back", "hf")

    assert_same_tensors(read_hf(tmp_path / "back"), read_hf(specimen("qwen3-next")))
    assert "blk.2.nextn.enorm.weight" in report.dropped


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_gpt_osss_mxfp4_moves_over_with_every_code_and_scale(quant, tmp_path):
    source = DATA / "low-bit/mxfp4-gpt-oss/mxfp4"
    to_gguf(source, tmp_path / "out", quant=quant, verify=True)

    released, stored = read_hf(source), {tensor.name: tensor for tensor in reader(tmp_path / "out").tensors}
    for name, key, rows in (
        ("gate", "gate_up", slice(0, None, 2)),
        ("up", "gate_up", slice(1, None, 2)),
        ("down", "down", slice(None)),
    ):
        pairs, scales = (
            released[f"model.layers.0.mlp.experts.{key}_proj_{kind}"][:, rows] for kind in ("blocks", "scales")
        )
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        blocks = torch.cat([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
        tensor = stored[f"blk.0.ffn_{name}_exps.weight"]
        assert tensor.tensor_type == gguf.GGMLQuantizationType.MXFP4
        assert (
            gguf.dequantize(tensor.data, tensor.tensor_type)
            == gguf.dequantize(blocks.flatten(-2).numpy(), tensor.tensor_type)
        ).all()
        # A block whose largest code is below 4 gets a smaller scale, for the same values.
        is_full = (codes & 7).amax(-1) >= 6
        assert is_full.any() and torch.equal(torch.tensor(tensor.data).view(blocks.shape)[is_full], blocks[is_full])


def test_a_dtype_dequantizes_gpt_oss(tmp_path):
    to_gguf(DATA / "low-bit/mxfp4-gpt-oss/mxfp4", tmp_path / "out", dtype="bf16")
    assert {tensor.tensor_type.name for tensor in reader(tmp_path / "out").tensors} == {"BF16", "F32"}


def write_modules(folder, pooling, *more):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{kind}": kind for kind in more}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, gguf.PoolingType.MEAN),
        ({"pooling_mode_cls_token": True}, gguf.PoolingType.CLS),
        ({"pooling_mode": "lasttoken"}, gguf.PoolingType.LAST),
    ],
)
def test_the_pooling_goes_into_the_file_and_comes_back(pooling, expected, specimen, tmp_path):
    source = specimen("bert", tmp_path)
    write_modules(source, pooling, "Normalize")

    report = to_gguf(source, tmp_path / "out")
    fastconv.convert(bare(tmp_path / "out"), tmp_path / "back", "hf")
    to_gguf(tmp_path / "back", tmp_path / "again")
    to_gguf(tmp_path / "out", tmp_path / "direct")

    assert [settings_of(tmp_path / name)["bert.pooling_type"] for name in ("out", "again", "direct")] == [expected] * 3
    assert report.usage.endswith(" --embeddings")


@pytest.mark.parametrize(
    ("pooling", "more", "named"),
    [({"pooling_mode_max_tokens": True}, (), "pooling"), ({"pooling_mode_cls_token": True}, ("Dense",), "Dense")],
)
def test_an_embedding_that_llama_cpp_cannot_make_is_refused(pooling, more, named, specimen, tmp_path):
    source = specimen("bert", tmp_path)
    write_modules(source, pooling, *more)
    assert named in refusal(source, "gguf", options=NO_VOCAB)


def test_an_embedding_model_needs_no_head(tmp_path):
    """As Qwen3-Embedding-8B is released."""
    source = DATA / "rtp-qwen3/hf"
    tensors = {key.removeprefix("model."): tensor for key, tensor in read_hf(source).items() if "lm_head" not in key}
    save_hf(tmp_path / "hf", read_json(source / "config.json") | {"tie_word_embeddings": False}, tensors)
    write_modules(tmp_path / "hf", {"pooling_mode_lasttoken": True})

    to_gguf(tmp_path / "hf", tmp_path / "out", verify=True)

    assert settings_of(tmp_path / "out")["qwen3.pooling_type"] == gguf.PoolingType.LAST
    assert len(reader(tmp_path / "out").tensors) == len(tensors)
