import pytest
import torch
import transformers

import fastconv
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, downloaded, edit_json, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import SIZES, logits, save_hf, write_llama, write_with_transformers

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 5e4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0], "rope_theta": 1e4}
MODELS = [
    ("llama", {"head_dim": 10, "attention_bias": True, "rope_parameters": YARN}),
    ("mistral", {"sliding_window": 4}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen3", {"head_dim": 14}),
    ("phi3", {"rope_parameters": LONGROPE, "max_position_embeddings": 8192}),
    ("bloom", {}),
    ("bloom", {"tie_word_embeddings": False}),
]


@pytest.mark.parametrize(("model_type", "settings"), MODELS)
def test_each_family_comes_back_from_a_server_layout_as_the_same_model(model_type, settings, tmp_path):
    write_with_transformers(tmp_path / "hf", model_type, **settings)

    fastconv.convert(tmp_path / "hf", tmp_path / "rtp", "rtp-llm", tp=2, accept="lost-settings")
    fastconv.convert(tmp_path / "rtp", tmp_path / "back", "hf", max_shard_size="20KB")

    assert_same_tensors(read_hf(tmp_path / "back"), read_hf(tmp_path / "hf"))
    assert torch.equal(logits(tmp_path / "back"), logits(tmp_path / "hf"))


def test_phi3s_fused_tensors_are_split_by_their_real_sizes(tmp_path):
    write_with_transformers(tmp_path / "phi", "phi3")
    fastconv.convert(tmp_path / "phi", tmp_path / "meta", "meta", tp=2)
    (tmp_path / "meta/fastconv.json").unlink()

    fastconv.convert(tmp_path / "meta", tmp_path / "llama", "hf")

    assert read_json(tmp_path / "llama/config.json")["model_type"] == "llama"
    torch.testing.assert_close(logits(tmp_path / "llama"), logits(tmp_path / "phi"))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "phi3", "bloom"])
def test_the_defaults_that_are_spelled_out_are_those_of_transformers(model_type):
    from fastconv.families import describe

    sizes = {name: value for name, value in SIZES.items() if name != "num_key_value_heads"} | {
        "num_attention_heads": 32,
        "hidden_size": 128,
    }
    config = describe({"model_type": model_type, **sizes}, "test").config
    reference = transformers.AutoConfig.for_model(model_type, **sizes)
    shared = [
        name
        for name in config
        if hasattr(reference, name) and name not in ("architectures", "rope_scaling", "rope_parameters")
    ]
    assert len(shared) > 7
    assert {name: config[name] for name in shared} == {name: getattr(reference, name) for name in shared}


def test_both_generations_of_config_spelling_give_the_same_result(tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    write_llama(tmp_path / "old", rope_theta=5e5, rope_scaling=scaling, torch_dtype="float32", note="kept")
    write_llama(tmp_path / "new", rope_parameters={**scaling, "rope_theta": 5e5}, dtype=torch.bfloat16, note="kept")
    for name in ("old", "new"):
        fastconv.convert(tmp_path / name, tmp_path / f"{name}-out", "hf")

    config = read_json(tmp_path / "old-out/config.json")
    assert config == read_json(tmp_path / "new-out/config.json")
    assert (config["rope_theta"], config["rope_parameters"]["factor"], config["note"]) == (5e5, 2.0, "kept")
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"


def test_the_index_lists_exactly_what_the_shards_hold(tmp_path):
    from safetensors.torch import load_file

    tensors = write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", max_shard_size=9000)

    index, files = (
        read_json(tmp_path / "out/model.safetensors.index.json"),
        sorted((tmp_path / "out").glob("*.safetensors")),
    )
    assert files[0].name == f"model-00001-of-{len(files):05d}.safetensors"
    assert index["weight_map"] == {key: file.name for file in files for key in load_file(file)}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert all(len(held := load_file(file)) == 1 or sum(t.nbytes for t in held.values()) <= 9000 for file in files)


@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.1.self_attn.k_proj.weight", "lm_head.weight"])
@pytest.mark.parametrize("via", ["meta", "rtp-llm"])
def test_dtype_belongs_to_each_tensor(key, via, tmp_path):
    tensors = write_llama(tmp_path / "hf")
    tensors[key] = tensors[key].float()
    tensors[key].view(-1)[:2] = torch.tensor([7.001, 7.002])
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)

    fastconv.convert(tmp_path / "hf", tmp_path / "via", via, tp=2, accept="unloadable" if via == "rtp-llm" else None)
    fastconv.convert(tmp_path / "via", tmp_path / "back", "hf")

    assert_same_tensors(read_hf(tmp_path / "back"), tensors)


def test_dtype_casts_every_tensor_and_updates_the_config(tmp_path, backend):
    tensors = write_llama(tmp_path / "hf", torch.float32)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", dtype=torch.float16, device=backend.device)
    assert_same_tensors(read_hf(tmp_path / "out"), {key: tensor.half() for key, tensor in tensors.items()})
    assert read_json(tmp_path / "out/config.json")["dtype"] == "float16"


def test_a_cast_that_overflows_names_the_tensor(tmp_path, backend):
    tensors = write_llama(tmp_path / "hf")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = 1e5
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)
    assert "model.layers.1.mlp.up_proj.weight" in refusal(tmp_path / "hf", dtype="fp16", device=backend.device)


@pytest.mark.parametrize("equal", [True, False])
def test_a_stored_head_of_a_tied_model_is_dropped_only_if_it_equals_the_embedding(equal, tmp_path):
    tensors = write_llama(tmp_path / "hf", tie_word_embeddings=True)
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1, -1] += not equal
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors | {"lm_head.weight": head})

    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf")

    assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] == equal
    assert bool(report.warnings) != equal and not report.dropped
    assert_same_tensors(read_hf(tmp_path / "out"), tensors if equal else tensors | {"lm_head.weight": head})


def test_bloom_keys_without_the_prefix_are_read(tmp_path):
    write_with_transformers(tmp_path / "hf", "bloom", tie_word_embeddings=False)
    tensors = read_hf(tmp_path / "hf")
    bare = {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}
    save_hf(tmp_path / "bare", read_json(tmp_path / "hf/config.json"), bare)
    fastconv.convert(tmp_path / "bare", tmp_path / "out", "hf")
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)


def test_a_folders_own_config_beats_the_record_and_a_given_one_beats_both(tmp_path):
    write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "a", "hf")
    edit_json(tmp_path / "a/config.json", rms_norm_eps=0.5)
    edit_json(tmp_path / "hf/config.json", rms_norm_eps=0.25)

    fastconv.convert(tmp_path / "a", tmp_path / "b", "hf")
    fastconv.convert(tmp_path / "a/model.safetensors", tmp_path / "c", "hf", config=tmp_path / "hf/config.json")

    assert [read_json(tmp_path / name / "config.json")["rms_norm_eps"] for name in "bc"] == [0.5, 0.25]


def test_side_files_travel_by_content_and_clutter_stays_behind(tmp_path):
    write_llama(tmp_path / "hf")
    (tmp_path / "hf/.blob").write_text("tokens")
    (tmp_path / "hf/tokenizer.json").symlink_to(".blob")
    (tmp_path / "hf/additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/tools.jinja", "generation_config.json", "optimizer.pt", "._tokenizer.json"):
        (tmp_path / "hf" / name).write_text(name)
    (tmp_path / "hf/1_Pooling").mkdir()

    dropped = fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta").dropped
    report = fastconv.convert(tmp_path / "meta", tmp_path / "out", "hf")

    assert set(dropped) == {"optimizer.pt", "1_Pooling"}
    assert not fastconv.plan(tmp_path / "hf/model.safetensors", "meta").notes.dropped
    sides = {"tokenizer.json", "generation_config.json", "additional_chat_templates/tools.jinja"}
    assert set(report.files) == sides | {"config.json", "fastconv.json", "model.safetensors"}
    assert not (tmp_path / "meta/tokenizer.json").is_symlink()
    assert (tmp_path / "out/tokenizer.json").read_text() == "tokens"


@pytest.mark.hub
def test_a_real_model_goes_to_meta_and_back_and_generates_the_same_text(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for source, target, flags in (
        (name, "out", "meta --tp 3"),
        ("out", "back", "hf"),
        ("back", "deploy", "rtp-llm --tp 3"),
    ):
        result = run("convert", source, target, "--to", *flags.split(), "--no-sync", cwd=tmp_path)
        assert result.returncode == 0, result.stderr

    def answer(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=10, do_sample=False)[0])

    original = downloaded(name)
    assert_same_tensors(read_hf(tmp_path / "back"), read_hf(original))
    assert "Paris" in (text := answer(tmp_path / "back"))
    assert text == answer(original)
    embedding = read_hf(original)["model.embed_tokens.weight"]
    assert_same_bits(read_hf(tmp_path / "deploy")["rank_02_00_02.global.lm_head"], embedding[32768:].float())


def test_an_untied_base_model_goes_from_hf_to_hf_without_a_head(tmp_path):
    write_with_transformers(tmp_path / "whole", "llama").model.save_pretrained(hf := tmp_path / "hf")
    fastconv.convert(hf, tmp_path / "out", "hf", dtype="fp32", verify=True)

    assert_same_tensors(read_hf(tmp_path / "out"), {key: t.float() for key, t in read_hf(hf).items()})
    _, info = transformers.AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert "llama models without a head" in refusal(hf, "meta")
    edit_json(hf / "config.json", architectures=["LlamaForCausalLM"])
    assert "llama models without a head" in refusal(hf, "meta")  # As embedding models are released.
    save_hf(hf, read_json(hf / "config.json"), {f"model.{key}": tensor for key, tensor in read_hf(hf).items()})
    assert "lm_head.weight is missing" in refusal(hf)


@pytest.mark.parametrize("dense", [{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}])
def test_qwen3_moe_with_dense_layers_goes_from_hf_to_hf(dense, tmp_path):
    settings = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 12}
    write_with_transformers(hf := tmp_path / "hf", "qwen3_moe", **settings, **dense)
    fastconv.convert(hf, tmp_path / "out", "hf", max_shard_size="20KB")

    assert_same_tensors(read_hf(tmp_path / "out"), read_hf(hf))
    assert torch.equal(logits(tmp_path / "out"), logits(hf))


@pytest.mark.parametrize("to", ["hf", "rtp-llm", "vllm", "meta", "torchtune", "nanotron", "megatron", "megatron-dist"])
def test_a_shard_size_either_changes_the_files_or_is_remarked_on(to, tmp_path):
    write_llama(tmp_path / "hf")
    usual = fastconv.convert(tmp_path / "hf", tmp_path / "usual", to, sync=False)
    small = fastconv.convert(tmp_path / "hf", tmp_path / "small", to, sync=False, max_shard_size="20KB")
    assert not usual.warnings
    assert ("--max-shard-size" in " ".join(small.remarks)) == (small.files == usual.files)


@pytest.mark.parametrize("recorded", [True, False])
def test_the_copy_of_a_tied_head_is_not_reported_as_left_behind(recorded, tmp_path):
    tensors = write_llama(tmp_path / "hf", tie_word_embeddings=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta")
    if not recorded:
        (tmp_path / "meta/fastconv.json").unlink()
    result = run("convert", tmp_path / "meta", tmp_path / "out", "--to", "hf")
    assert "left behind" not in result.stdout
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)


def test_other_iterations_and_files_beside_the_ranks_are_reported(tmp_path):
    write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", folder := tmp_path / "run", "megatron", tp=2)
    (folder / "iter_0000005").mkdir()
    (folder / "release/mp_rank_01/distrib_optim.pt").write_text("state")
    result = run("convert", folder, tmp_path / "out", "--to", "hf")
    assert "left behind: iter_0000005, release/mp_rank_01/distrib_optim.pt (" in result.stdout
