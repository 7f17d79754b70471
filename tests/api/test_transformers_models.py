"""Whatever transformers loads goes from hf to hf, and into its models."""

import pytest
import torch
import transformers
from transformers import conversion_mapping
from transformers import core_model_loading as rules

import fastconv
from fastconv.lazy_tensors.reader import Reader
from tests.support.checkpoints import assert_same_tensors, read_hf, read_json
from tests.support.command import refusal
from tests.support.models import save_hf, write_llama, write_with_transformers

MANY_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2}  # Expert 10 sorts before expert 2.


@pytest.mark.parametrize(
    ("architecture", "head"),
    [("LlamaForCausalLM", "v_head.summary"), ("LlamaForRewardModel", "score.0"), ("LlamaWithTower", "tower")],
)
def test_another_head_on_a_known_decoder_comes_along(architecture, head, tmp_path):
    tensors = write_llama(hf := tmp_path / "hf", architectures=[architecture]) | {f"{head}.weight": torch.ones(1, 48)}
    save_hf(hf, read_json(hf / "config.json"), tensors)

    fastconv.convert(hf, tmp_path / "out", "hf", dtype="fp32")

    assert_same_tensors(read_hf(tmp_path / "out"), {key: tensor.float() for key, tensor in tensors.items()})
    assert f"{head}.weight" in refusal(hf, "meta")


def test_buffers_that_follow_from_the_config_are_left_behind(tmp_path):
    tensors = write_llama(hf := tmp_path / "hf")
    names = ("rotary_emb.cos_cached", "rotary_emb.sin_cached", "masked_bias")
    buffers = {f"model.layers.0.self_attn.{name}": torch.ones(4) for name in names}
    save_hf(hf, read_json(hf / "config.json"), tensors | buffers)

    report = fastconv.convert(hf, tmp_path / "out", "hf")

    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert report.dropped.keys() == buffers.keys()


@pytest.mark.parametrize("family", ["qwen2_moe", "olmoe", "hrm_text"])
def test_load_into_makes_the_stacked_and_split_parameters_of_a_model_on_meta(family, tmp_path):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_key_value_heads": 8, "head_dim": 6}
    want = write_with_transformers(tmp_path, family, tie_word_embeddings=True, **MANY_EXPERTS, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(want.config, dtype=torch.float32)

    fastconv.load_into(model, tmp_path)

    assert_same_tensors(model.state_dict(), {name: tensor.float() for name, tensor in want.state_dict().items()})


class Negate(rules.ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        [[tensor]] = input_dict.values()
        return {target_patterns[0]: -tensor}


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (rules.Transpose(0, 1), lambda weight: weight.T),
        (rules.Interleave(dim=0), lambda weight: torch.cat([weight[0::2], weight[1::2]])),
        (Negate(), lambda weight: -weight),
    ],
)
def test_load_into_reads_ahead_only_for_a_rule_that_computes(operation, expected, tmp_path, monkeypatch):
    model = write_with_transformers(tmp_path, "olmoe", **MANY_EXPERTS).float()
    want = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    want |= {name: expected(tensor) for name, tensor in want.items() if name.endswith("o_proj.weight")}
    rule = rules.WeightConverter("o_proj.weight", "o_proj.weight", [operation])
    all_rules = [rule, *conversion_mapping.get_model_conversion_mapping(model)]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: all_rules)
    if not isinstance(operation, Negate):
        monkeypatch.delattr(Reader, "fill")

    fastconv.load_into(model, tmp_path)

    assert_same_tensors(model.state_dict(), want)


@pytest.mark.parametrize("family", ["bert", "llama", "gemma3_text"])
def test_a_model_that_was_built_on_meta_computes_what_from_pretrained_gives(family, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, num_hidden_layers=1, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    want = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()

    fastconv.load_into(model, tmp_path)

    assert_same_tensors(dict(model.named_buffers()), dict(want.named_buffers()))
    ids = torch.tensor([[1, 5, 9, 2]])
    assert torch.equal(model(ids).last_hidden_state, want(ids).last_hidden_state)


def test_a_buffer_that_nothing_can_make_is_not_left_on_meta(tmp_path):
    save_hf(tmp_path, {"model_type": "unknown"}, {"weight": torch.ones(2, 2)})
    model = torch.nn.Linear(2, 2, bias=False, device="meta")
    model.register_buffer("angles", torch.empty(2, device="meta"), persistent=False)

    with pytest.raises(fastconv.FastconvError, match="angles would stay on the meta device"):
        fastconv.load_into(model, tmp_path)
    assert model.weight.is_meta

    fastconv.load_into(model, tmp_path, accept="unloadable")
    assert model.weight.all()


def test_load_into_fills_a_base_model_from_a_checkpoint_with_a_head_in_any_format(tmp_path, caplog):
    want = write_with_transformers(tmp_path / "hf", "mixtral", num_local_experts=4)
    fastconv.convert(tmp_path / "hf", tmp_path / "megatron", "megatron", tp=2, ep=2)
    base = transformers.AutoModel.from_config(want.config, dtype=torch.bfloat16)

    with caplog.at_level("INFO", "fastconv"):
        fastconv.load_into(base, tmp_path / "megatron")

    assert_same_tensors(base.state_dict(), want.model.state_dict())
    assert "no place for lm_head.weight" in caplog.text


@pytest.mark.parametrize("change", [{"num_experts": 11}, {"intermediate_size": 40}, {"num_hidden_layers": 1}])
def test_load_into_writes_nothing_into_a_model_of_other_sizes(change, tmp_path):
    write_with_transformers(tmp_path, "olmoe", **MANY_EXPERTS)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path, **change))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    with pytest.raises(fastconv.FastconvError, match=r"model\.layers"):
        fastconv.load_into(model, tmp_path)

    assert_same_tensors(model.state_dict(), before)
