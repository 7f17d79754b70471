"""Adapters that were trained on a base which bitsandbytes quantized, judged by bitsandbytes and peft."""

from importlib import import_module

import peft
import pytest
import torch
import transformers

import fastconv
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, edit_json
from tests.support.command import refusal
from tests.support.models import write_adapter, write_llama, write_with_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

IDS = torch.arange(3, 20)[None]


def as_in_training(folder, scheme, dtype):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=scheme == "nf4-double",
        bnb_4bit_compute_dtype=dtype,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=dtype, device_map="cpu"
    )


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("llama", "nf4"), ("llama", "nf4-double"), ("phi3", "nf4-double"), ("gpt2", "nf4")]
)
def test_the_merged_model_computes_what_was_trained(model_type, scheme, tmp_path):
    import bitsandbytes

    write_with_transformers(base := tmp_path / "hf", model_type, torch.float32, hidden_size=64, intermediate_size=128)
    targets = ["c_fc"] if model_type == "gpt2" else ["down_proj"]
    settings = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    trained = peft.get_peft_model(as_in_training(base, scheme, torch.float32), settings)
    trained.save_pretrained(adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", init_lora_weights=True)
    for module in trained.modules():  # In eval mode, bitsandbytes may switch to a coarser kernel.
        module.training = isinstance(module, bitsandbytes.nn.Linear4bit)

    fastconv.convert(base, tmp_path / "out", "hf", lora=adapter, src_options={"qlora": scheme}, verify=True)
    fastconv.convert(base, tmp_path / "plain", "hf", lora=adapter)

    with torch.no_grad():
        want = trained(IDS).logits
        got, plain = (
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)(IDS).logits for name in ("out", "plain")
        )
    assert (got - want).norm() < (plain - want).norm() / 200


def test_the_base_has_the_bits_of_bitsandbytes_in_any_layout(tmp_path, backend):
    """Its rows of 48 and 80 weights are no whole blocks, and training rounded it to bf16 first."""
    load = pytest.importorskip if backend.name == "cuda" else import_module  # A GPU's machine may lack it.
    bitsandbytes = load("bitsandbytes")
    tensors = write_llama(tmp_path / "hf", torch.float32)
    keywords = {"lora": write_adapter(tmp_path / "adapter"), "src_options": {"qlora": "nf4"}, "dtype": "bf16"}
    fastconv.convert(tmp_path / "hf", tmp_path / "source", "megatron", tp=2)

    fastconv.convert(tmp_path / "source", tmp_path / "out", "vllm", tp=2, device=backend.device, **keywords)

    got = fastconv.load(tmp_path / "out")
    assert_same_tensors(got, fastconv.load(tmp_path / "hf", **keywords))
    del got["model.layers.0.self_attn.o_proj.weight"]  # The adapter's.
    for key, tensor in got.items():
        want = tensors[key].bfloat16()
        if "_proj" in key:
            # As one row, since the library's AVX-512 kernel takes every row to begin a block.
            stored = bitsandbytes.functional.quantize_nf4(want.reshape(1, -1), blocksize=64)
            want = bitsandbytes.functional.dequantize_4bit(*stored).view_as(want)
        assert_same_bits(tensor, want)


def test_it_needs_an_adapter_and_a_plain_base(tmp_path):
    write_llama(tmp_path / "hf")
    options = {"qlora": "nf4"}
    assert "needs an adapter" in refusal(tmp_path / "hf", src_options=options)
    fastconv.convert(tmp_path / "hf", tmp_path / "int8", "hf", quant="int8")
    adapter = write_adapter(tmp_path / "adapter")
    assert "quantized already" in refusal(tmp_path / "int8", lora=adapter, dtype="bf16", src_options=options)
