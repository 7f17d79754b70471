"""Ready models, against those that their libraries load."""

import diffusers
import pytest
import torch
import transformers

import fastconv
from tests.support.checkpoints import DATA, edit_json, read_hf
from tests.support.models import write_adapter, write_llama, write_with_transformers
from tests.zoo.jobs import check_same_model

IDS = torch.arange(3, 20)[None]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def assert_is_as_loaded(got, folder, **keywords):
    want = type(got).from_pretrained(folder, **keywords)
    check_same_model(got, want)
    assert not got.training
    assert torch.equal(got(IDS).logits, want(IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "settings", "source"),
    [("llama", {"tie_word_embeddings": True}, "megatron"), ("qwen3_moe", EXPERTS, "vllm"), ("gpt2", {}, "hf")],
)
def test_any_source_gives_the_model_that_transformers_loads(model_type, settings, source, tmp_path):
    saved = write_with_transformers(tmp_path / "hf", model_type, **settings)
    edit_json(tmp_path / "hf/generation_config.json", eos_token_id=[2, 9])
    fastconv.convert(tmp_path / "hf", tmp_path / "source", source, tp=1 if source == "hf" else 2, sync=False)

    got = fastconv.from_pretrained(tmp_path / "source")

    assert type(got) is type(saved)
    assert got.generation_config.eos_token_id == [2, 9]
    assert_is_as_loaded(got, tmp_path / "hf")


@pytest.mark.parametrize("keywords", [{"dtype": "fp32"}, {"quant": "int8"}])
def test_it_takes_the_keywords_of_load(keywords, tmp_path):
    write_llama(tmp_path / "hf")
    keywords = keywords | {"lora": write_adapter(tmp_path / "adapter")}
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", **keywords, sync=False)
    assert_is_as_loaded(fastconv.from_pretrained(tmp_path / "hf", **keywords), tmp_path / "out")
    assert_is_as_loaded(fastconv.from_pretrained(tmp_path / "out"), tmp_path / "out")


def test_a_gguf_file_is_dequantized():
    path = DATA / "gguf/llama3/q8_0.gguf"
    got = fastconv.from_pretrained(path)
    torch.testing.assert_close(dict(got.state_dict()), fastconv.load(path, dtype=got.dtype), rtol=0, atol=0)


def test_a_folders_code_is_never_run_but_its_class_may_be_passed(tmp_path):
    class OwnConfig(transformers.LlamaConfig):
        model_type = "own"

    class OwnModel(transformers.LlamaForCausalLM):
        config_class = OwnConfig

    write_llama(tmp_path, model_type="own", auto_map={"AutoModelForCausalLM": "modeling_own.OwnModel"})
    (tmp_path / "modeling_own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(fastconv.FastconvError, match="model_class"):
        fastconv.from_pretrained(tmp_path)

    got = fastconv.from_pretrained(tmp_path, model_class=OwnModel)

    assert type(got) is OwnModel and torch.equal(got.lm_head.weight, read_hf(tmp_path)["lm_head.weight"])
    assert not (tmp_path / "ran").exists()


def test_an_auto_class_chooses_the_kind_of_model(tmp_path):
    write_llama(tmp_path)
    assert type(fastconv.from_pretrained(tmp_path, model_class=transformers.AutoModel)) is transformers.LlamaModel


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_video_model_is_the_one_that_diffusers_loads(dtype):
    case = DATA / "mm-wan-t2v"
    got = fastconv.from_pretrained(case / "tp1pp1", config=case / "hf/config.json", dtype=dtype)
    check_same_model(got, diffusers.WanTransformer3DModel.from_pretrained(case / "hf", torch_dtype=dtype))
