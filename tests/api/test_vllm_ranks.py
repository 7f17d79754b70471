"""Quantized and merged weights as vLLM's ranks hold them. The answers are whole weights, cut with plain torch."""

import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, read_files, read_hf, read_json
from tests.support.command import refusal
from tests.support.models import save_hf, write_llama, write_with_transformers
from tests.support.quantizers import dequantize, quantize, quantize_model

SPLITTABLE = ("fp8", "int8", "int4", "fp8-block", "nf4", "mxfp4", "mxfp8")
WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 128}
LAYER = "model.layers.0."
# Each of vLLM's modules: the modules that it fuses, and the axis that ranks divide.
FUSED = {
    "self_attn.qkv_proj": (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], 0),
    "self_attn.o_proj": (["self_attn.o_proj"], 1),
    "mlp.gate_up_proj": (["mlp.gate_proj", "mlp.up_proj"], 0),
    "mlp.down_proj": (["mlp.down_proj"], 1),
}


def share(tensors, module, rank, kv_heads=2):
    """A rank's share, at TP 2, of the first layer's matrices."""
    names, axis = FUSED[module]
    whole = {name: tensors[f"{LAYER}{name}.weight"] for name in names}
    repeated = ("self_attn.k_proj", "self_attn.v_proj") if kv_heads == 1 else ()
    return torch.cat([t if name in repeated else t.chunk(2, axis)[rank] for name, t in whole.items()])


def stored_for(tensors, key):
    return {"weight" + name.removeprefix(key): t for name, t in tensors.items() if name.startswith(key)}


def rounded(tensors, scheme):
    """In fp32, where every code and every scale shows."""
    return {key: dequantize(quantize(t, scheme), torch.float32) for key, t in tensors.items() if "_proj.w" in key}


@pytest.fixture(params=["quant", "source"])
def quantized(request, tmp_path):
    """Loads a rank of tmp_path/hf, quantized either on the way or beforehand."""

    def load(scheme, **layout):
        if request.param == "quant":
            return fastconv.load(tmp_path / "hf", "vllm", quant=scheme, **layout)
        if not (tmp_path / scheme).exists():
            fastconv.convert(tmp_path / "hf", tmp_path / scheme, "hf", quant=scheme, sync=False)
        return fastconv.load(tmp_path / scheme, "vllm", **layout)

    return load


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("scheme", SPLITTABLE)
def test_a_rank_holds_its_share_of_the_whole_quantized_weight(scheme, kv_heads, quantized, tmp_path):
    tensors = write_llama(tmp_path / "hf", **WIDE, num_attention_heads=4, num_key_value_heads=kv_heads)
    whole = rounded(tensors, scheme)
    for rank in range(2):
        got = quantized(scheme, tp=2, tp_rank=rank)
        assert_same_bits(got["lm_head.weight"], tensors["lm_head.weight"].chunk(2)[rank])
        for module in FUSED:
            stored, want = stored_for(got, f"{LAYER}{module}.weight"), share(whole, module, rank, kv_heads)
            assert_same_bits(dequantize(stored, torch.float32), want, module)
            like = quantize(want.bfloat16(), scheme)
            assert {k: (t.dtype, t.shape) for k, t in stored.items()} == {
                k: (t.dtype, t.shape) for k, t in like.items()
            }
            assert "weight_shape" not in stored or stored["weight_shape"].tolist() == list(want.shape)


def test_every_rank_has_the_global_scale_of_the_whole_fused_group(quantized, tmp_path):
    tensors = write_llama(tmp_path / "hf", **WIDE, num_attention_heads=4, num_key_value_heads=2)
    stored = quantize_model(tensors, "nvfp4")
    whole = {key: dequantize(stored_for(stored, key), torch.float32) for key in tensors if "_proj.w" in key}
    for rank in range(2):
        got = quantized("nvfp4", tp=2, tp_rank=rank)
        for module in FUSED:
            mine = stored_for(got, f"{LAYER}{module}.weight")
            assert_same_bits(dequantize(mine, torch.float32), share(whole, module, rank, 2), module)


def test_weights_with_different_global_scales_are_not_fused(tmp_path):
    write_llama(tmp_path / "hf", **WIDE)
    fastconv.convert(tmp_path / "hf", source := tmp_path / "nvfp4", "hf", quant="nvfp4")
    tensors = read_hf(source) | {f"{LAYER}self_attn.k_proj.weight_global_scale": torch.ones(1)}
    save_hf(tmp_path / "uneven", read_json(source / "config.json"), tensors)
    with pytest.raises(fastconv.FastconvError, match="global scales differ"):
        fastconv.load(tmp_path / "uneven", "vllm")


@pytest.mark.parametrize("scheme", ["fp8", "int8", "fp8-block", "int4", "nvfp4", "mxfp4", "mxfp8"])
def test_rank_files_are_the_same_from_any_source_and_go_back_to_hf(scheme, tmp_path):
    write_llama(tmp_path / "hf", **WIDE, num_attention_heads=4, num_key_value_heads=1)
    fastconv.convert(tmp_path / "hf", tmp_path / "quantized", "hf", quant=scheme, sync=False)

    fastconv.convert(tmp_path / "hf", tmp_path / "direct", "vllm", tp=2, quant=scheme, sync=False, verify=True)
    fastconv.convert(tmp_path / "quantized", tmp_path / "moved", "vllm", tp=2, sync=False)
    fastconv.convert(tmp_path / "direct", tmp_path / "back", "hf", sync=False)

    assert_same_tensors(read_files(tmp_path / "moved"), read_files(tmp_path / "direct"))
    want = read_hf(tmp_path / "quantized")
    if scheme in ("fp8", "int8"):  # vLLM's scales are fp32.
        want |= {key: t.float() for key, t in want.items() if key.endswith("_scale")}
    assert_same_tensors(read_hf(tmp_path / "back"), want)


def test_rank_files_that_vllm_could_not_load_are_refused(tmp_path):
    write_llama(tmp_path / "hf", **WIDE)
    write_with_transformers(tmp_path / "moe", "mixtral", num_local_experts=2, **WIDE)
    assert "--to hf" in refusal(tmp_path / "hf", "vllm", quant="nf4")
    assert "0.32" in refusal(tmp_path / "hf", "vllm", quant="fp8", options={"version": "sglang"})
    assert "experts" in refusal(tmp_path / "moe", "vllm", quant="int4")


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_a_rank_with_some_columns_keeps_the_scale_of_the_whole_row(scheme, quantized, tmp_path):
    tensors, key = write_llama(tmp_path / "hf"), f"{LAYER}mlp.down_proj.weight"
    tensors[key][:, -1] = 20 + torch.arange(48)  # Each row's largest weight is on the second rank.
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)
    whole = quantize(tensors[key], scheme)
    for rank in range(2):
        want = whole | {"weight": whole["weight"].chunk(2, 1)[rank]}
        assert_same_tensors(stored_for(quantized(scheme, tp=2, tp_rank=rank), key), want)


@pytest.mark.parametrize("scheme", [scheme for scheme in SPLITTABLE if scheme != "nf4"])  # It leaves experts alone.
def test_stacked_experts_keep_their_own_scales(scheme, quantized, tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 512}
    write_with_transformers(tmp_path / "hf", "qwen3_moe", **WIDE, **experts)
    whole, got = rounded(read_hf(tmp_path / "hf"), scheme), quantized(scheme, tp=2, tp_rank=1)
    gate, up, down = (
        torch.stack([whole[f"{LAYER}mlp.experts.{n}.{name}_proj.weight"] for n in range(3)])
        for name in ("gate", "up", "down")
    )
    for name, want in (("w13", torch.cat([gate[:, 256:], up[:, 256:]], 1)), ("w2", down[..., 256:])):
        stored = stored_for(got, f"{LAYER}mlp.experts.routed_experts.{name}_weight")
        flat = {suffix: t.flatten(0, 1) if t.dim() == 3 else t for suffix, t in stored.items()}
        assert_same_bits(dequantize(flat, torch.float32).view(want.shape), want, name)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
def test_phi3s_fused_source_is_cut_by_its_parts(scheme, quantized, tmp_path):
    write_with_transformers(tmp_path / "hf", "phi3", **WIDE, num_attention_heads=2)
    whole = rounded(read_hf(tmp_path / "hf"), scheme)
    got = quantized(scheme, tp=2, tp_rank=1, options={"version": "0.34.0"})
    for module, pieces in (("self_attn.qkv_proj", 6), ("mlp.gate_up_proj", 4)):
        key = f"{LAYER}{module}.weight"
        assert_same_bits(dequantize(stored_for(got, key), torch.float32), torch.cat(whole[key].chunk(pieces)[1::2]))


@pytest.mark.parametrize(
    ("scheme", "width", "sizes"), [("int4", 384, "1"), ("nf4", 192, "1"), ("nf4", 64, "1"), ("nf4-double", 256, "none")]
)
def test_a_split_through_weights_that_share_a_scale_is_refused(scheme, width, sizes, quantized, tmp_path):
    write_llama(tmp_path / "hf", **WIDE | {"intermediate_size": width})
    with pytest.raises(fastconv.FastconvError, match=f"would work: {sizes}[.]"):
        quantized(scheme, tp=2)


def test_blocks_of_a_foreign_source_may_end_raggedly_but_not_inside_a_fused_tensor(tmp_path):
    tensors = write_llama(tmp_path, **WIDE | {"intermediate_size": 192})
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in tensors if "_proj" in key]:
        scales = torch.rand([-(-n // 128) for n in tensors[key].shape], generator=generator)
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_hf(tmp_path, read_json(tmp_path / "config.json") | {"quantization_config": settings}, tensors)
    assert_same_tensors(fastconv.load(tmp_path), tensors)
    with pytest.raises(fastconv.FastconvError, match=r"gate_up_proj\.weight would cut"):
        fastconv.load(tmp_path, "vllm")


@pytest.mark.parametrize("source", ["hf", "meta"])
def test_ranks_hold_their_share_of_pefts_merge(source, tmp_path):
    case = DATA / "peft-llama"
    fastconv.convert(case / "hf", tmp_path / "source", source, tp=2 if source == "meta" else 1)
    merged, base = read_hf(case / "merged"), read_hf(case / "hf")
    assert any(not torch.equal(share(merged, module, 0), share(base, module, 0)) for module in FUSED)
    kv_heads = read_json(case / "hf/config.json")["num_key_value_heads"]
    for rank in range(2):
        got = fastconv.load(tmp_path / "source", "vllm", tp=2, tp_rank=rank, lora=case / "adapter")
        for module in FUSED:
            assert_same_bits(got[f"{LAYER}{module}.weight"], share(merged, module, rank, kv_heads), module)


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_a_merged_weight_is_quantized_by_whole_rows(scheme):
    case = DATA / "peft-llama"
    whole = rounded(read_hf(case / "merged"), scheme)
    kv_heads = read_json(case / "hf/config.json")["num_key_value_heads"]
    got = fastconv.load(case / "hf", "vllm", tp=2, tp_rank=1, lora=case / "adapter", quant=scheme)
    for module in FUSED:
        stored = stored_for(got, f"{LAYER}{module}.weight")
        assert_same_bits(dequantize(stored, torch.float32), share(whole, module, 1, kv_heads), module)
