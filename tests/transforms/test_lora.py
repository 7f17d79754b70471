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
from tests.support.models import save_hf, write_llama
from tests.support.quantizers import dequantize, quantize, quantize_model

CASE = DATA / "peft-llama"


def test_the_merge_is_pefts(tmp_path, backend):
    fastconv.convert(CASE / "hf", tmp_path, "hf", lora=CASE / "adapter", device=backend.device)
    assert_same_tensors(read_hf(tmp_path), read_hf(CASE / "merged"))


def write_adapter(folder, tensors, rank, alpha):
    """Small multiples of 1/64, so that every order of summation gives the same sum. Returns the updates."""
    generator, factors, updates = torch.Generator().manual_seed(1), {}, {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors[key].shape
        b, a = (torch.randint(-9, 10, shape, generator=generator) / 64 for shape in ((rows, rank), (rank, columns)))
        module = f"base_model.model.{key.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.half()}
        updates[key] = b @ a * (alpha / rank)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(f'{{"peft_type": "LORA", "r": {rank}, "lora_alpha": {alpha}}}')
    return updates


@pytest.mark.parametrize(
    ("source", "target", "dtype"), [("meta", "rtp-llm", None), ("rtp-llm", "megatron", torch.float32)]
)
def test_merging_between_any_layouts_rounds_once_at_any_tile_size(source, target, dtype, tmp_path, backend):
    tensors = write_llama(tmp_path / "hf", hidden_size=80, intermediate_size=300, num_hidden_layers=1)
    updates = write_adapter(tmp_path / "adapter", tensors, rank=5, alpha=7)
    merged = {key: (t.float() + updates.get(key, 0)).to(dtype or t.dtype) for key, t in tensors.items()}
    save_hf(tmp_path / "merged", read_json(tmp_path / "hf/config.json"), merged)
    fastconv.convert(tmp_path / "hf", tmp_path / "source", source, tp=4)

    keywords = {"lora": tmp_path / "adapter", "dtype": dtype, "max_memory": "64K", "device": backend.device}
    fastconv.convert(tmp_path / "source", tmp_path / "got", target, tp=2, **keywords)

    fastconv.convert(tmp_path / "merged", tmp_path / "want", target, tp=2)
    assert_same_tensors(read_files(tmp_path / "got"), read_files(tmp_path / "want"))


@pytest.mark.parametrize("rank", [6, 64, 65])
def test_the_product_is_one_chain_of_fused_multiply_adds_on_every_back_end(rank, tmp_path, backend):
    tensors = write_llama(tmp_path / "hf", torch.float32, intermediate_size=300, num_hidden_layers=1)
    write_adapter(tmp_path / "adapter", tensors, rank=rank, alpha=rank)
    file, generator = tmp_path / "adapter/adapter_model.safetensors", torch.Generator().manual_seed(2)
    factors = {key: torch.randn(t.shape, generator=generator) for key, t in load_file(file).items()}
    save_file(factors, file)

    got = fastconv.load(tmp_path / "hf", lora=tmp_path / "adapter", device=backend.tensors)

    module = "model.layers.0.mlp.down_proj"
    a, b = (factors[f"base_model.model.{module}.lora_{half}.weight"].double() for half in "AB")
    product = torch.zeros(48, 300)
    for k in range(rank):
        product = (product.double() + b[:, k, None] * a[k]).float()
    assert_same_bits(got[f"{module}.weight"], tensors[f"{module}.weight"] + product)


def test_dequantize_merge_and_quantize_in_one_pass(tmp_path, backend):
    tensors = write_llama(tmp_path / "hf", hidden_size=128, intermediate_size=64, num_hidden_layers=1)
    updates = write_adapter(tmp_path / "adapter", tensors, rank=3, alpha=16)
    fastconv.convert(tmp_path / "hf", source := tmp_path / "nf4", "hf", quant="nf4-double")

    keywords = {"lora": tmp_path / "adapter", "quant": "fp8", "device": backend.device}
    fastconv.convert(source, tmp_path / "out", "hf", dtype="bf16", **keywords)

    base = {key: dequantize(quantize(tensors[key], "nf4-double"), torch.bfloat16) for key in updates}
    merged = tensors | {key: (base[key].float() + update).bfloat16() for key, update in updates.items()}
    assert_same_tensors(read_hf(tmp_path / "out"), quantize_model(merged, "fp8"))
    assert "--dtype" in refusal(source, lora=tmp_path / "adapter")


@pytest.fixture
def adapter(tmp_path):
    shutil.copytree(CASE / "hf", tmp_path / "hf")
    return shutil.copytree(CASE / "adapter", tmp_path / "adapter")


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [1]},
        {"rank_pattern": {"(": 2}},
        {"r": 5},
    ],
)
def test_an_option_that_is_not_implemented_or_does_not_fit_is_named(option, adapter):
    edit_json(adapter / "adapter_config.json", **option)
    assert next(iter(option)) in refusal(adapter.parent / "hf", lora=adapter)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({f"{Q}.lora_B.weight": None}, "q_proj has lora_A"),
        ({f"{Q}.lora_B.weight": torch.zeros(7, 4)}, "q_proj.weight"),
        ({f"{Q}.lora_magnitude_vector": torch.zeros(7)}, "lora_magnitude_vector"),
        ({"base_model.model.score.weight": torch.zeros(2, 2)}, "score.weight"),
        ({"base_model.model.lm_head.weight": torch.zeros(999, 32)}, "all of model.embed_tokens.weight"),
    ],
)
def test_an_adapter_tensor_that_cannot_be_used_is_named(change, named, adapter):
    tensors = {key: t.clone() for key, t in load_file(adapter / "adapter_model.safetensors").items()} | change
    save_file({key: t for key, t in tensors.items() if t is not None}, adapter / "adapter_model.safetensors")
    assert named in refusal(adapter.parent / "hf", lora=adapter)


def test_mindspeed_mms_own_merge_is_reproduced(tmp_path):
    case = DATA / "mm-wan-t2v"
    fastconv.convert(case / "tp1pp1", tmp_path / "out", "mindspeed-mm", lora=case / "lora", lora_alpha=8)
    assert_same_tensors(read_files(tmp_path / "out"), read_files(case / "lora-merged"))
    with pytest.raises(fastconv.FastconvError, match="--lora-alpha"):
        fastconv.plan(case / "tp1pp1", "mindspeed-mm", lora=case / "lora")


def test_a_tensor_parallel_mindspeed_mm_adapter(tmp_path):
    source, generator = DATA / "mm-cogvideox/hf", torch.Generator().manual_seed(3)
    base = read_hf(source)
    width, dim = base["transformer_blocks.0.attn1.to_q.weight"].shape
    shapes = ((3 * width, 2), (2, dim), (dim, 2), (2, width))
    qkv_b, qkv_a, out_b, out_a = (torch.randint(-9, 10, shape, generator=generator) / 64 for shape in shapes)
    for tp in range(2):
        own_rows = torch.cat([part.chunk(2)[tp] for part in qkv_b.chunk(3)])
        factors = {
            "qkv.lora_B": own_rows,
            "qkv.lora_A": qkv_a,
            "out.lora_B": out_b,
            "out.lora_A": out_a.chunk(2, 1)[tp],
        }
        (folder := tmp_path / f"adapter/release/mp_rank_{tp:02d}").mkdir(parents=True)
        named = {f"videodit_blocks.1.self_atten.proj_{name}.default.weight": t for name, t in factors.items()}
        torch.save({"model": named}, folder / "model_optim_rng.pt")
    (tmp_path / "adapter/latest_checkpointed_iteration.txt").write_text("release")

    fastconv.convert(source, tmp_path / "out", "hf", lora=tmp_path / "adapter", lora_alpha=6)

    updates = dict(zip(("q", "k", "v", "out.0"), (*(qkv_b @ qkv_a).chunk(3), out_b @ out_a), strict=True))
    for name, update in updates.items():
        key = f"transformer_blocks.1.attn1.to_{name}.weight"
        base[key] = (base[key].float() + 3 * update).to(base[key].dtype)
    assert_same_tensors(read_hf(tmp_path / "out"), base)


def test_a_given_alpha_is_that_of_every_module(tmp_path):
    tensors = write_llama(tmp_path / "hf")
    updates = write_adapter(adapter := tmp_path / "adapter", tensors, rank=4, alpha=12)
    edit_json(adapter / "adapter_config.json", lora_alpha=1, alpha_pattern={"q_proj": 64})

    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", lora=adapter, lora_alpha=12)

    merged = {key: (t.float() + updates.get(key, 0)).bfloat16() for key, t in tensors.items()}
    assert_same_tensors(read_hf(tmp_path / "out"), merged)
    assert "alpha_pattern" in report.remarks[0]
    assert not fastconv.plan(tmp_path / "hf", "hf", lora=adapter).notes.warnings
