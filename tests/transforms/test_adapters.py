"""Adapters that peft saved, judged by peft's own logits."""

import json
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fastconv
from tests.support.checkpoints import assert_same_tensors, edit_json, read_files, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import SIZES, write_adapter, write_llama, write_with_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

IDS = torch.tensor([[3, 7, 8, 9, 50, 99, 20, 4]])
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
SQUARE_EXPERTS = EXPERTS | {"moe_intermediate_size": 48, "intermediate_size": 48, "head_dim": 8}
MLP = ["gate_proj", "up_proj", "down_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]


def trained(model, folder, save_embedding_layers=False, **settings):
    """Saves an adapter with no parameter left as it began, and returns the adapted model."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **deepcopy(settings))).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted


def assert_merges(folder, adapted, auto=transformers.AutoModelForCausalLM, source="hf", **inputs):
    report = fastconv.convert(folder / source, folder / "out", "hf", lora=folder / "adapter", verify=True, sync=False)
    merged, info = auto.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(info.values()), info
    inputs = inputs or {"input_ids": IDS}
    with torch.no_grad():
        got, want = (model(**inputs) for model in (merged, adapted))
    torch.testing.assert_close(got[0], want[0], atol=1e-4, rtol=1e-4)
    return report


CASES = {
    "rslora": ("llama", {}, {"target_modules": [*VOCABULARY, "k_proj"], "use_rslora": True}),
    "patterns": (
        "phi3",
        {},
        {"target_modules": "all-linear", "rank_pattern": {"qkv_proj": 2}, "alpha_pattern": {r"1\.mlp.*": 1}},
    ),
    "bloom": ("bloom", {}, {"target_modules": ["query_key_value", "dense"]}),
    "conv1d": ("gpt2", {"n_inner": 80}, {"target_modules": ["c_attn", "c_proj"]}),
    "dora": ("llama", {}, {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_dora": True}),
    "dora, conv1d": ("gpt2", {"n_inner": 80}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "all biases": ("qwen2", {}, {"target_modules": ["q_proj"], "bias": "all"}),
    "own biases": ("gpt2", {}, {"target_modules": ["c_fc"], "bias": "lora_only"}),
    "bias of b": ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
    "tokens": ("llama", {}, {"target_modules": ["v_proj"], "trainable_token_indices": [99, 7, 8, 3]}),
    "tokens by module": (
        "llama",
        {},
        {"target_modules": ["v_proj"], "trainable_token_indices": {"embed_tokens": [7], "lm_head": [103, 0]}},
    ),
    "experts": ("qwen3_moe", EXPERTS, {"target_modules": ["q_proj", "gate", *MLP]}),
    "experts, renamed": ("mixtral", EXPERTS, {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "experts, untabled": ("phimoe", EXPERTS, {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "experts, square": ("qwen3_moe", SQUARE_EXPERTS, {"target_modules": [], "target_parameters": STACKS[1:]}),
    "experts, transposed": ("gpt_oss", SQUARE_EXPERTS, {"target_modules": [], "target_parameters": STACKS}),
    "experts, square and transposed": (
        "gpt_oss",
        SQUARE_EXPERTS,
        {"target_modules": [], "target_parameters": STACKS[1:]},
    ),
    "experts, not marked": (
        "llama4_text",
        SQUARE_EXPERTS | {"intermediate_size_mlp": 80},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_what_the_adapted_one_does(case, tmp_path):
    model_type, config, settings = CASES[case]
    base = write_with_transformers(tmp_path / "hf", model_type, torch.float32, **config)
    assert not assert_merges(tmp_path, trained(base, tmp_path / "adapter", **settings)).warnings


@pytest.mark.parametrize("model_type", ["llama", "cohere"], ids=["tabled", "untabled"])
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"], "save_embedding_layers": True}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["lm_head", "model.norm"], "save_embedding_layers": True}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": VOCABULARY, "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [7, 50], "save_embedding_layers": True}, True),
        ({"trainable_token_indices": {"lm_head": [7]}}, False),
    ],
)
def test_a_tie_is_kept_exactly_when_peft_keeps_it(model_type, settings, stays_tied, tmp_path):
    base = write_with_transformers(tmp_path / "hf", model_type, torch.float32, **TIED)
    report = assert_merges(tmp_path, trained(base, tmp_path / "adapter", **{"target_modules": ["v_proj"]} | settings))
    assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" in read_hf(tmp_path / "out")) == ("no longer tied" in str(report.remarks)) != stays_tied


@pytest.mark.parametrize("model_type", ["llama", "cohere"], ids=["tabled", "untabled"])
@pytest.mark.parametrize(
    ("size", "tied", "settings"),
    [
        (107, False, {"modules_to_save": VOCABULARY}),
        (107, True, {"save_embedding_layers": True}),
        (107, True, {"target_modules": VOCABULARY, "save_embedding_layers": True}),
        (106, True, {"trainable_token_indices": [105, 104]}),
        (101, False, {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_the_vocabulary_takes_the_adapters_size(model_type, size, tied, settings, tmp_path):
    base = write_with_transformers(tmp_path / "hf", model_type, torch.float32, tie_word_embeddings=tied)
    base.resize_token_embeddings(size, mean_resizing=False)
    adapted = trained(base, tmp_path / "adapter", **{"target_modules": ["v_proj"]} | settings)
    assert_merges(tmp_path, adapted, input_ids=torch.tensor([[3, size - 1, 9, size - 2]]))


def test_added_rows_that_were_not_saved_are_refused(tmp_path):
    base = write_with_transformers(tmp_path / "hf", "llama", torch.float32)
    base.resize_token_embeddings(107, mean_resizing=False)
    trained(base, tmp_path / "adapter", target_modules=["v_proj"], modules_to_save=["embed_tokens"])
    assert "all of lm_head.weight" in refusal(tmp_path / "hf", lora=tmp_path / "adapter")


def test_any_source_and_target_layout_gives_the_same_merge(tmp_path, backend):
    base = write_with_transformers(tmp_path / "hf", "qwen2", **TIED)
    base.resize_token_embeddings(112, mean_resizing=False)
    settings = {
        "target_modules": "all-linear",
        "use_dora": True,
        "bias": "all",
        "trainable_token_indices": [5, 60, 110],
    }
    trained(base, adapter := tmp_path / "adapter", save_embedding_layers=True, **settings)
    fastconv.convert(tmp_path / "hf", tmp_path / "merged", "hf", lora=adapter, verify=True)
    fastconv.convert(tmp_path / "merged", tmp_path / "want", "vllm", tp=2)
    fastconv.convert(tmp_path / "hf", tmp_path / "source", "megatron", tp=2, pp=2)

    keywords = {"lora": adapter, "tp": 2, "max_memory": "64K", "device": backend.device}
    fastconv.convert(tmp_path / "source", tmp_path / "got", "vllm", **keywords)

    assert_same_tensors(read_files(tmp_path / "got"), read_files(tmp_path / "want"))


def test_dora_sums_long_rows_and_columns_in_parts(tmp_path):
    sizes = {"intermediate_size": 4200, "vocab_size": 600, "num_hidden_layers": 1}
    base = write_with_transformers(tmp_path / "hf", "llama", torch.float32, **sizes)
    adapted = trained(base, tmp_path / "adapter", target_modules=["embed_tokens", *MLP], use_dora=True)
    got = fastconv.load(tmp_path / "hf", lora=tmp_path / "adapter")
    torch.testing.assert_close(got, dict(adapted.merge_and_unload().state_dict()), atol=1e-6, rtol=1e-5)


@pytest.fixture
def gemma3(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 8},
        vision_config=tower | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=100,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(tmp_path / "hf")
    return model.eval()


def test_a_multimodal_model_whose_modules_are_renamed_on_disk(gemma3, tmp_path):
    gemma3.resize_token_embeddings(106, mean_resizing=False)
    targets = ["q_proj", "fc1", "patch_embedding", "embed_tokens"]
    adapted = trained(gemma3, tmp_path / "adapter", target_modules=targets, save_embedding_layers=True)
    inputs = {"input_ids": torch.tensor([[3, 100, 100, 100, 100, 105]]), "pixel_values": torch.randn(1, 3, 28, 28)}
    assert_merges(tmp_path, adapted, transformers.AutoModelForImageTextToText, **inputs)


@pytest.mark.parametrize(
    ("text", "vision"),
    [
        ("language_model.model.", "vision_tower.vision_model."),
        ("model.language_model.", "model.vision_tower.vision_model."),
        ("model.", "model.vision_tower."),
    ],
)
def test_names_from_other_versions_and_classes_of_a_multimodal_model(text, vision, gemma3, tmp_path):
    adapted = trained(gemma3, tmp_path / "adapter", target_modules=["q_proj"])
    tensors = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    renamed = {
        key.replace("model.language_model.", text).replace("model.vision_tower.", vision): tensor.clone()
        for key, tensor in tensors.items()
    }
    save_file(renamed, file)
    assert_merges(tmp_path, adapted, transformers.AutoModelForImageTextToText)


@pytest.mark.parametrize(
    ("model_type", "auto", "task", "labels", "source"),
    [
        ("llama", "SequenceClassification", "SEQ_CLS", 1, "hf"),
        ("qwen2", "TokenClassification", "TOKEN_CLS", 5, "megatron"),
        ("bert", "SequenceClassification", "SEQ_CLS", 3, "hf"),
        ("bert", "QuestionAnswering", "QUESTION_ANS", 2, "hf"),
        ("roberta", "SequenceClassification", "SEQ_CLS", 3, "hf"),
    ],
)
def test_an_adapter_with_its_own_head_makes_a_classifier(model_type, auto, task, labels, source, tmp_path):
    if model_type.endswith(("bert", "berta")):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **SIZES)).save_pretrained(
            tmp_path / "hf"
        )
    else:
        write_with_transformers(tmp_path / "hf", model_type, torch.float32)
    if source != "hf":
        fastconv.convert(tmp_path / "hf", tmp_path / source, source, tp=2)
    auto = getattr(transformers, f"AutoModelFor{auto}")
    adapted = trained(auto.from_pretrained(tmp_path / "hf", num_labels=labels), tmp_path / "adapter", task_type=task)
    assert_merges(tmp_path, adapted, auto, source)
    assert read_json(tmp_path / "out/config.json")["architectures"] == [type(adapted.base_model.model).__name__]


@pytest.fixture
def plain(tmp_path):
    write_llama(tmp_path / "hf")
    return write_adapter(tmp_path / "adapter")


def test_an_adapter_as_the_source_names_its_base(plain, tmp_path):
    assert "--lora" in refusal(plain)
    edit_json(plain / "adapter_config.json", base_model_name_or_path="s3://bucket/model")
    assert "no folder or model id" in refusal(plain)
    edit_json(plain / "adapter_config.json", base_model_name_or_path=str(tmp_path / "hf"))
    fastconv.convert(plain, tmp_path / "got", "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "want", "hf", lora=plain)
    assert_same_tensors(read_hf(tmp_path / "got"), read_hf(tmp_path / "want"))
    assert run("verify", plain, tmp_path / "got").returncode == 0


def test_the_adapters_tokenizer_replaces_the_bases_unless_another_is_given(plain, tmp_path):
    files = {
        "hf": [
            "tokenizer.json",
            "special_tokens_map.json",
            "chat_template.jinja",
            "generation_config.json",
            "README.md",
        ],
        "adapter": ["tokenizer.model", "tokenizer_config.json", "generation_config.json", "README.md"],
        "other": ["tokenizer.json"],
    }
    for folder, names in files.items():
        (tmp_path / folder).mkdir(exist_ok=True)
        for name in names:
            (tmp_path / folder / name).write_text(json.dumps({"chat_template": folder}))

    def origins(folder):
        paths = [path for path in folder.iterdir() if any(path.name in names for names in files.values())]
        return {path.name: read_json(path)["chat_template"] for path in paths}

    result = run("convert", tmp_path / "hf", tmp_path / "a", "--to", "meta", "--lora", plain)
    assert origins(tmp_path / "a") == dict.fromkeys(files["adapter"][:-1], "adapter")
    assert f"replaced: generation_config.json, tokenizer.model and 1 more (from {plain})" in result.stdout

    report = fastconv.convert(tmp_path / "hf", tmp_path / "b", "hf", lora=plain, tokenizer=tmp_path / "other")
    assert origins(tmp_path / "b") == {"tokenizer.json": "other"} | dict.fromkeys(files["hf"][2:-1], "hf")
    assert list(report.replaced) == ["tokenizer.json"]
    assert "--tokenizer" in refusal(tmp_path / "hf", tokenizer=tmp_path)


def test_an_adapter_that_changes_nothing_gets_a_note_unless_its_alpha_was_lost(plain, tmp_path):
    assert "alpha" in fastconv.plan(tmp_path / "hf", "hf", lora=plain, lora_alpha=0).notes.remarks[0]
    tensors = load_file(file := plain / "adapter_model.safetensors")
    save_file({key: tensor * 0 + 0 if "lora_B" in key else tensor.clone() for key, tensor in tensors.items()}, file)
    assert "zero" in fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", lora=plain).remarks[0]
    edit_json(plain / "adapter_config.json", lora_alpha=0)
    assert "--lora-alpha" in refusal(tmp_path / "hf", lora=plain)


def test_bookkeeping_fields_are_ignored_and_unknown_ones_named(plain, tmp_path):
    edit_json(plain / "adapter_config.json", unsloth_fixed=True, loraplus_lr_ratio=16, next_years_variant=None)
    assert not fastconv.plan(tmp_path / "hf", "hf", lora=plain).notes.warnings
    edit_json(plain / "adapter_config.json", next_years_variant={"on": True})
    assert "next_years_variant" in fastconv.plan(tmp_path / "hf", "hf", lora=plain).notes.warnings[0]


@pytest.mark.parametrize("fields", [{"use_mora": True}, {"next_years_variant": 1, "peft_version": "1.0.0"}])
def test_an_unknown_field_that_may_select_a_variant_is_refused(fields, plain, tmp_path):
    edit_json(plain / "adapter_config.json", **fields)
    assert next(iter(fields)) in refusal(tmp_path / "hf", lora=plain)


def test_the_limit_holds_for_all_patterns_together_and_plain_names_do_not_count(plain, tmp_path):
    half = {f"(a{{999}}){number}": 2 for number in range(7)}
    edit_json(plain / "adapter_config.json", rank_pattern=half, alpha_pattern=half)
    assert "limit" in refusal(tmp_path / "hf", lora=plain)

    names = {f"model.layers.{number}.self_attn.o_proj": 6 for number in range(20_000)}
    edit_json(plain / "adapter_config.json", alpha_pattern=names | {".*": 1})
    want = fastconv.load(tmp_path / "hf", lora=plain, lora_alpha=6)
    assert_same_tensors(fastconv.load(tmp_path / "hf", lora=plain), want)


@pytest.mark.parametrize("pattern", ["(.|.|.)*[!?]", "((a{999}){999}){999}"])
def test_a_pattern_without_end_meets_a_limit(pattern, plain, tmp_path):
    edit_json(plain / "adapter_config.json", rank_pattern={pattern: 2})
    assert "limit" in refusal(tmp_path / "hf", lora=plain)


def test_a_cast_spares_an_adapted_weight_that_transformers_keeps_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=48, d_kv=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "hf")
    want = trained(model, tmp_path / "adapter", target_modules=["wi", "wo"]).merge_and_unload().state_dict()

    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", lora=tmp_path / "adapter", dtype="fp16", verify=True)

    got, mlp = read_hf(tmp_path / "out"), "encoder.block.0.layer.1.DenseReluDense"
    assert got[f"{mlp}.wi.weight"].dtype == torch.float16
    torch.testing.assert_close(got[f"{mlp}.wo.weight"], want[f"{mlp}.wo.weight"])
