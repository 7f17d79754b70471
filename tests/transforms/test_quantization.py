import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fastconv
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import save_hf, write_llama, write_with_transformers
from tests.support.quantizers import SCHEMES, dequantize, digest, quantize_model

QWEN = DATA / "quant-qwen2-tied"
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "vocab_size": 32,
    "num_key_value_heads": 8,
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def modules(tensors):
    """What is stored for each quantized weight."""
    keys = {key[: key.index("_proj.weight")] + "_proj." for key in tensors if "_proj.weight" in key}
    return {
        f"{m}weight": {k.removeprefix(m): t for k, t in tensors.items() if k.startswith(f"{m}weight")} for m in keys
    }


UPSTREAM = {f"quant-qwen2-tied/{scheme}": entry for scheme, entry in read_json(QWEN / "digests.json").items()}
UPSTREAM |= {f"low-bit/{name}": entry for name, entry in read_json(DATA / "low-bit/digests.json")["written"].items()}


@pytest.mark.parametrize("name", UPSTREAM)
def test_the_bytes_are_those_of_the_upstream_quantizer(name, tmp_path, backend):
    case, scheme = name.rsplit("/", 1)
    fastconv.convert(DATA / case / "hf", tmp_path, "hf", quant=scheme, device=backend.device, sync=False)
    assert digest(read_hf(tmp_path)) == UPSTREAM[name]["sha256"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("source", ["meta", "rtp-llm"])
def test_rows_spread_over_shards_are_quantized_whole_at_any_tile_size(source, scheme, tmp_path):
    tensors = write_llama(tmp_path / "hf", torch.float32, **WIDE)
    fastconv.convert(tmp_path / "hf", tmp_path / "shards", source, tp=4)
    keywords = {"quant": scheme, "dtype": "fp16", "max_memory": "64K", "max_shard_size": "10KB"}
    fastconv.convert(tmp_path / "shards", tmp_path / "out", "hf", **keywords)

    assert_same_tensors(read_hf(tmp_path / "out"), quantize_model({k: t.half() for k, t in tensors.items()}, scheme))
    places = read_json(tmp_path / "out/model.safetensors.index.json")["weight_map"]
    assert len({file for key, file in places.items() if "down_proj" in key}) == 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_the_output_and_gets_the_dequantized_weights(scheme, tmp_path):
    import bitsandbytes

    fastconv.convert(QWEN / "hf", tmp_path, "hf", quant=scheme, skip=r"layers\.1\.mlp\.down")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    if not scheme.startswith("nf4"):
        model(torch.arange(4)[None])  # compressed-tensors unpacks at the first call.

    for key, stored in modules(read_hf(tmp_path)).items():
        weight = model.get_parameter(key)
        if getattr(weight, "quant_state", None) is not None:
            weight = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        assert (len(stored) == 1) == (key == "model.layers.1.mlp.down_proj.weight")
        assert torch.equal(weight, stored["weight"] if len(stored) == 1 else dequantize(stored, torch.bfloat16)), key


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dtype_dequantizes_on_the_way_to_any_layout(scheme, tmp_path, backend):
    tensors = write_llama(tmp_path / "hf", **WIDE)
    fastconv.convert(tmp_path / "hf", tmp_path / "quantized", "hf", quant=scheme)
    plain = {
        key: dequantize(stored, torch.bfloat16) for key, stored in modules(quantize_model(tensors, scheme)).items()
    }
    save_hf(tmp_path / "plain", read_json(tmp_path / "hf/config.json"), tensors | plain)

    for to, tp, memory in (("hf", 1, None), ("meta", 8, "64K"), ("rtp-llm", 4, "64K")):
        keywords = {"to": to, "tp": tp, "tp_rank": tp - 1}
        got = fastconv.load(tmp_path / "quantized", dtype="bf16", device=backend.tensors, max_memory=memory, **keywords)
        assert_same_tensors(got, fastconv.load(tmp_path / "plain", **keywords))
    fastconv.convert(tmp_path / "quantized", tmp_path / "out", "hf", dtype="bf16")
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")


def test_block_fp8_with_ragged_edges_and_every_code(tmp_path, backend):
    tensors = write_llama(tmp_path, hidden_size=144, intermediate_size=300, num_hidden_layers=1)
    want, generator = dict(tensors), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if "_proj" in key]:
        codes = torch.randint(0, 256, tensors[key].shape, generator=generator, dtype=torch.uint8)
        scales = torch.rand([-(-n // 128) for n in codes.shape], generator=generator)
        values = codes.masked_fill(codes & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fn)
        tensors |= {key: values, f"{key}_scale_inv": scales}
        want[key] = dequantize({"weight": values, "weight_scale_inv": scales}, torch.bfloat16)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_hf(tmp_path, read_json(tmp_path / "config.json") | {"quantization_config": settings}, tensors)
    assert_same_tensors(fastconv.load(tmp_path, dtype="bf16", device=backend.tensors, max_memory="64K"), want)


def test_nf4_blocks_that_run_on_into_the_next_row(tmp_path):
    import bitsandbytes

    tensors = write_llama(tmp_path, num_hidden_layers=1)
    key = "model.layers.0.mlp.down_proj.weight"
    packed, state = bitsandbytes.functional.quantize_4bit(tensors[key], quant_type="nf4", compress_statistics=True)
    stored = {key: packed} | {f"{key}.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    save_hf(tmp_path, read_json(tmp_path / "config.json") | {"quantization_config": settings}, tensors | stored)

    got = fastconv.load(tmp_path, "meta", tp=2, tp_rank=1, dtype="bf16")["layers.0.feed_forward.w2.weight"]

    # As one row, since the library's AVX-512 kernel takes every row to begin a block.
    state.shape = torch.Size([1, tensors[key].numel()])
    assert_same_bits(got, bitsandbytes.functional.dequantize_4bit(packed, state).view_as(tensors[key])[:, 40:])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_without_dtype_values_and_scales_move_together_or_the_refusal_names_the_flag(scheme, tmp_path):
    write_llama(tmp_path / "hf", **WIDE)
    fastconv.convert(tmp_path / "hf", source := tmp_path / "quantized", "hf", quant=scheme)

    fastconv.convert(source, tmp_path / "out", "hf", max_shard_size="30KB")

    assert_same_tensors(read_hf(tmp_path / "out"), read_hf(source))
    assert read_json(tmp_path / "out/config.json") == read_json(source / "config.json")
    assert "--dtype" in refusal(source, "meta")
    assert "quantized already" in refusal(source, quant="int8")
    assert "errors of both" in fastconv.convert(source, tmp_path / "again", "hf", quant="int8", dtype="bf16").remarks[0]


def test_an_unknown_method_is_copied_but_never_reinterpreted(tmp_path):
    tensors = {"model.layers.0.mlp.up_proj.qweight": torch.arange(12, dtype=torch.int32).view(3, 4)}
    config = {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}
    save_hf(tmp_path / "hf", config, tensors)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf")
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert read_json(tmp_path / "out/config.json")["quantization_config"] == {"quant_method": "hqq"}
    assert "cannot dequantize the method hqq" in refusal(tmp_path / "hf", dtype="bf16")


@pytest.mark.parametrize(
    ("scheme", "suffix", "value"),
    [
        ("fp8", "_scale", None),
        ("int8", "_scale", torch.ones(5, 1)),
        ("int4", "_shape", torch.tensor([128, 380])),
        ("nf4", ".absmax", torch.ones(7)),
        ("nf4-double", ".nested_quant_map", None),
        ("nf4", ".quant_state.bitsandbytes__nf4", torch.tensor(list(json.dumps({"shape": [1]}).encode())).byte()),
    ],
)
def test_damaged_side_tensors_are_named(scheme, suffix, value, tmp_path):
    write_llama(tmp_path / "hf", **WIDE)
    fastconv.convert(tmp_path / "hf", tmp_path / "quantized", "hf", quant=scheme)
    tensors = read_hf(tmp_path / "quantized") | {f"model.layers.0.mlp.down_proj.weight{suffix}": value}
    config = read_json(tmp_path / "quantized/config.json")
    save_hf(tmp_path / "damaged", config, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    assert "mlp.down_proj.weight" in refusal(tmp_path / "damaged", dtype="bf16")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_that_is_not_finite_is_named_and_leaves_no_output(scheme, tmp_path):
    tensors = write_llama(tmp_path / "hf", **WIDE)
    tensors["model.layers.0.mlp.up_proj.weight"][300, 5] = torch.inf
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)
    message = refusal(tmp_path / "hf", quant=scheme)
    assert "model.layers.0.mlp.up_proj.weight" in message
    assert "--skip" in message


def test_refusals(tmp_path):
    write_llama(source := tmp_path / "hf", hidden_size=192, intermediate_size=128)
    assert "rtp-llm" in refusal(source, "rtp-llm", quant="fp8")
    assert "regular expression" in refusal(source, quant="fp8", skip="(")
    assert "--quant" in refusal(source, skip="mlp")


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_an_adapter_is_merged_before_the_scales_are_found(scheme, tmp_path):
    tensors = write_llama(tmp_path / "hf", **WIDE)
    key, a, b = "model.layers.0.self_attn.k_proj", torch.ones(1, 128), torch.linspace(0, 64, 128)[:, None]
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["k_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    factors = {f"base_model.model.{key}.lora_{name}.weight": t for name, t in (("A", a), ("B", b))}
    save_file(factors, adapter / "adapter_model.safetensors")

    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme, lora=adapter, verify=True)

    tensors[f"{key}.weight"] = (tensors[f"{key}.weight"].float() + b @ a).bfloat16()
    assert_same_tensors(read_hf(tmp_path / "out"), quantize_model(tensors, scheme))


def test_nvfp4_keeps_small_fp16_weights_as_well_as_any(tmp_path):
    tensors = {key: t * 0.002 for key, t in write_llama(tmp_path / "hf", torch.float16, **WIDE).items()}
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="nvfp4", verify=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    weight = tensors[key := "model.layers.0.mlp.down_proj.weight"].float()
    assert (model.get_parameter(key) - weight).norm() < 0.11 * weight.norm()


def test_each_of_mixtrals_experts_has_a_global_scale_for_w1_and_w3(tmp_path):
    write_with_transformers(tmp_path / "hf", "mixtral", num_local_experts=2, **WIDE)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="nvfp4")
    want = quantize_model(read_hf(tmp_path / "hf"), "nvfp4", lambda key: "_proj" in key or ".experts." in key)
    assert_same_tensors(read_hf(tmp_path / "out"), want)


def test_block_fp8_is_written_with_ragged_edges(tmp_path, backend):
    """Only because no weight has whole blocks. vLLM would join q, k and v inside one."""
    tensors = write_llama(tmp_path / "hf", hidden_size=144, intermediate_size=256, num_hidden_layers=1)
    keywords = {"quant": "fp8-block", "device": backend.device, "max_memory": "64K"}
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", **keywords)
    want = quantize_model(tensors, "fp8-block", lambda key: "mlp." in key or "o_proj" in key)
    assert_same_tensors(read_hf(tmp_path / "out"), want)
    assert "ragged" in report.warnings[0]


def test_experts_are_quantized_and_routers_are_not(tmp_path):
    write_with_transformers(tmp_path / "hf", "mixtral", num_local_experts=3)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="int8")

    want = quantize_model(read_hf(tmp_path / "hf"), "int8", lambda key: "_proj" in key or ".experts." in key)
    assert_same_tensors(read_hf(tmp_path / "out"), want)
    router = "model.layers.1.block_sparse_moe.gate"
    assert report.unquantized[f"{router}.weight"] == "a router"
    assert router in read_json(tmp_path / "out/config.json")["quantization_config"]["ignore"]


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_bert_has_no_table_but_its_linear_layers_are_quantized(scheme, tmp_path):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 50,
    }
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
    model.save_pretrained(tmp_path / "hf")

    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme, skip=r"1\.output")

    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    wanted = {key for key in linear if ".layer." in key and "1.output" not in key}
    assert_same_tensors(
        read_hf(tmp_path / "out"), quantize_model(read_hf(tmp_path / "hf"), scheme, wanted.__contains__)
    )
    loaded, info = transformers.BertForMaskedLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    tokens = torch.arange(9)[None]
    assert torch.cosine_similarity(loaded(tokens).logits, model(tokens).logits, -1).min() > 0.98


def test_gpt2_is_cast_and_resharded_but_its_conv1d_weights_are_not_quantized(tmp_path):
    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=50)
    ).save_pretrained(tmp_path / "hf")

    flags = ("--to", "hf", "--quant", "fp8", "--dtype", "bf16", "--max-shard-size", "50KB")
    result = run("convert", tmp_path / "hf", tmp_path / "out", *flags)

    assert "c_attn.weight" in result.stdout
    assert "Conv1D" in result.stdout
    assert "not quantized" in result.stdout
    assert_same_tensors(read_hf(tmp_path / "out"), {key: t.bfloat16() for key, t in read_hf(tmp_path / "hf").items()})
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")
    assert "no table for gpt2" in refusal(tmp_path / "hf", "meta")


def test_a_classifier_on_a_known_decoder_goes_from_hf_to_hf_whole(tmp_path):
    tensors = write_llama(tmp_path / "hf", tie_word_embeddings=True) | {"score.weight": torch.ones(2, 48)}
    edit_json(tmp_path / "hf/config.json", architectures=["LlamaForSequenceClassification"])
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf")
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)


@pytest.mark.hub
@pytest.mark.parametrize("scheme", ["fp8", "int8", "nvfp4"])
def test_a_real_model_still_answers(scheme, tmp_path):
    fastconv.convert(SMOL, tmp_path, "hf", quant=scheme, sync=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
