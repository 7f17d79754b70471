"""fastconv against the real vLLM, whose default loader gives the answer. Run it with `make test-vllm`."""

import pytest
import torch

import fastconv
from tests.consumers.vllm_oracle.ranks import load
from tests.support.checkpoints import assert_same_tensors, read_files
from tests.support.command import run
from tests.support.models import write_with_transformers

# vLLM's CPU back end takes only certain head and expert sizes.
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 192, "num_hidden_layers": 3}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TIED = {"tie_word_embeddings": True}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "mistral": {},
    "qwen2": TIED,
    "qwen3": {"head_dim": 64, **TIED},
    "phi3": {},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS,
}


def plug_in(model, **arguments):
    return {"model": model, "load_format": "fastconv", **arguments}


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("family", MODELS)
def test_the_plug_in_and_sharded_state_give_the_parameters_of_the_default_loader(family, tp, pp, tmp_path):
    hf, ours, theirs = tmp_path / "hf", tmp_path / "ours", tmp_path / "theirs"
    write_with_transformers(hf, family, **SIZES, **MODELS[family])
    fastconv.convert(hf, ours, "vllm", tp=tp, pp=pp, options={"version": "0.35.0", "moe_backend": "triton"})
    theirs.mkdir()

    starts = [{"model": hf}, plug_in(hf), {"model": ours, "load_format": "sharded_state"}]
    (want, _), (direct, reasons), (sharded, _) = load(starts, tp, pp, save_to=theirs)

    assert_same_tensors(read_files(ours), read_files(theirs))
    assert_same_tensors(sharded, want)
    assert_same_tensors(direct, want)
    assert bool(reasons) == (family == "phi3" and tp > 1), reasons


@pytest.mark.parametrize("tp", [1, 2])
def test_the_plug_in_starts_from_a_stub_of_any_format_and_casts(tp, tmp_path):
    write_with_transformers(tmp_path / "hf", "llama", torch.float32, **SIZES, **TIED)
    starts = [{"model": tmp_path / "hf"}]
    for format, layout in {"meta": {"tp": 4}, "megatron": {"tp": 2, "pp": 3}, "nanotron": {"tp": 2}}.items():
        fastconv.convert(tmp_path / "hf", tmp_path / format, format, **layout)
        assert run("stub", tmp_path / format, tmp_path / f"{format}-stub", cwd=tmp_path).returncode == 0
        starts.append(plug_in(tmp_path / f"{format}-stub"))

    (want, _), *others = load([start | {"dtype": "bfloat16"} for start in starts], tp)

    for got, reasons in others:
        assert_same_tensors(got, want)
        assert not reasons


def test_a_layout_of_vllms_own_is_left_to_vllm(tmp_path):
    write_with_transformers(tmp_path / "hf", "mixtral", **SIZES, **EXPERTS)
    fastconv.convert(tmp_path / "hf", tmp_path / "megatron", "megatron", ep=2)
    extra = {"model_loader_extra_config": {"src": str(tmp_path / "megatron")}}
    starts = [{"model": tmp_path / "hf"}, plug_in(tmp_path / "hf", **extra)]

    (want, _), (got, reasons) = load([start | {"enable_expert_parallel": True} for start in starts], tp=2)

    assert_same_tensors(got, want)
    assert "_weight" in reasons[0]
