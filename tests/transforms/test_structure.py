"""Who is asked about a model's structure, and what a quantization_config then says."""

import sys

import pytest
import torch
import transformers

import fastconv
from fastconv.families import describe
from fastconv.pipeline.source import open_checkpoint
from fastconv.structure import Kind, structure_of
from fastconv.structure.from_names import in_block
from fastconv.structure.weight_uses import read_directly
from fastconv.verify.consumers import misreadings
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import run
from tests.support.families import FAMILIES, tiny_model
from tests.support.models import save_hf, write_llama, write_with_transformers

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 8}
EXPERTS = {**WIDE, "num_local_experts": 3}


def settings(folder):
    return read_json(folder / "config.json")["quantization_config"]


def write_t5(folder):
    sizes = {"vocab_size": 64, "d_model": 128, "d_ff": 128, "d_kv": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)


def quantized(folder):
    return {key.partition(".weight")[0] for key in read_hf(folder) if "weight_scale" in key or "absmax" in key}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_table_gives_the_answer_that_transformers_gives(family):
    with torch.device("meta"):
        model = describe(tiny_model(family).config.to_dict(), family)
    ours, theirs = (structure_of(model, ask=ask) for ask in (False, True))

    assert (ours.basis, theirs.basis) == ("table", "transformers")
    used = [key for key, kind in theirs.kinds.items() if kind is not Kind.UNUSED]
    assert len(used) > len(theirs.kinds) / 2
    for key in used:
        assert (ours.kinds[key], ours.names_of(key)) == (theirs.kinds[key], theirs.names_of(key)), key
    for special in ("needed_to_load", "subclassed", "read_directly"):
        inside = [{name for name in getattr(answer, special) if in_block(name)} for answer in (ours, theirs)]
        assert inside[0] == inside[1] & ours.linears, special
    assert theirs.ties.items() <= ours.ties.items()


def test_neither_a_table_nor_a_cast_between_16_bit_types_needs_torch(tmp_path):
    write_llama(tmp_path / "llama")
    save_hf(tmp_path / "t5", {"model_type": "t5"}, {"block.0.wo.weight": torch.ones(2, 2).bfloat16()})
    code = """
import sys, fastconv
fastconv.convert("llama", "quantized", "hf", quant="fp8")
fastconv.convert("t5", "fp16", "hf", dtype="fp16")
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    result = run(program=(sys.executable, "-c", code), cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_spares_what_transformers_keeps_in_fp32(dtype, tmp_path):
    write_t5(tmp_path / "t5")
    fastconv.convert(tmp_path / "t5", tmp_path / "out", "hf", dtype=dtype)

    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "t5", dtype=dtype).state_dict()
    written = read_hf(tmp_path / "out")
    assert_same_tensors(written, {key: loaded[key] for key in written})
    assert any(tensor.dtype == torch.float32 for tensor in written.values()) == (dtype == torch.float16)


def test_weights_that_other_modules_compute_with_are_found():
    """T5 looks at the dtype of `wo`, but allows for codes."""
    with torch.device("meta"):
        mamba = transformers.MambaModel(transformers.MambaConfig(num_hidden_layers=1))
        t5 = transformers.T5Model(transformers.T5Config(num_layers=1))
    found = [read_directly(dict(model.named_modules())) for model in (mamba, t5)]
    assert found == [{f"layers.0.mixer.{name}_proj" for name in ("x", "dt", "out")}, set()]


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"model_type": "homemade"}, "does not know the model type 'homemade'"),
        ({"model_type": "bert", "num_hidden_layers": 1}, "has no model with these tensors"),
        ({"model_type": "olmo", "num_hidden_layers": 10**9}, "more than the limit"),
        ({"model_type": "olmo", "hidden_size": "wide"}, "cannot build it"),
    ],
)
def test_names_are_the_last_resort_and_a_folders_own_code_is_never_run(config, why, tmp_path, capfd):
    layers = ("blocks.0.fc", "blocks.0.moe.router.layer", "blocks.0.pos_embed", "merger.mlp.0")
    auto_map = {"AutoConfig": "modeling_own.Own", "AutoModel": "modeling_own.Own"}
    save_hf(tmp_path / "hf", config | {"auto_map": auto_map}, {f"{name}.weight": torch.ones(4, 4) for name in layers})
    (tmp_path / "hf/modeling_own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    with pytest.raises(fastconv.FastconvError, match="--accept guesses"):
        fastconv.plan(tmp_path / "hf", "hf", quant="fp8")
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8", accept="guesses")

    assert quantized(tmp_path / "out") == {"blocks.0.fc"}
    assert why in report.warnings[-1]
    assert "a guess" in report.warnings[-1]
    assert not (tmp_path / "ran").exists()
    assert capfd.readouterr() == ("", "")


def test_the_share_of_bytes_is_reported_and_stacked_experts_that_stay(tmp_path):
    write_with_transformers(tmp_path / "hf", "gpt_oss", **EXPERTS, num_experts_per_tok=2)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8-block")

    sizes = {key: tensor.nbytes for key, tensor in read_hf(tmp_path / "hf").items()}
    share = sum(size for key, size in sizes.items() if key.endswith("_proj.weight")) / sum(sizes.values())
    assert report.quantized_share == share
    assert f"{share:.0%} of the bytes quantized" in str(report)
    assert "model.layers.1.mlp.experts" in settings(tmp_path / "out")["modules_to_not_convert"]
    assert "experts" in report.remarks[0]


def test_skipping_one_expert_skips_its_layers_experts(tmp_path):
    write_with_transformers(tmp_path / "hf", "mixtral", **EXPERTS)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8", skip=r"layers\.0\..*experts\.1\.w2")

    assert {name.split(".")[2] for name in quantized(tmp_path / "out") if "experts" in name} == {"1"}
    assert "joined with" in report.unquantized["model.layers.0.block_sparse_moe.experts.0.w1.weight"]


def test_skipping_part_of_a_fused_layer_skips_all_of_it(tmp_path):
    write_llama(tmp_path / "hf", num_hidden_layers=1)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="fp8", skip="k_proj|up_proj")
    assert quantized(tmp_path / "out") == {"model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"}
    assert not report.warnings


def test_a_skip_that_matches_nothing_is_reported(tmp_path):
    write_llama(tmp_path / "hf")
    assert "matches nothing" in fastconv.plan(tmp_path / "hf", "hf", quant="fp8", skip="vision").notes.remarks[0]


def test_an_entry_that_would_cover_a_second_module_leaves_that_alone_too(tmp_path):
    layers = ("encoder.0.fc", "text_encoder.0.fc", "text_encoder.1.fc")
    save_hf(tmp_path / "hf", {"model_type": "homemade"}, {f"{name}.weight": torch.ones(4, 64) for name in layers})
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="nf4", skip="^encoder", accept="guesses")
    assert quantized(tmp_path / "out") == {"text_encoder.1.fc"}


def test_a_skipped_layer_is_also_listed_for_the_base_model(tmp_path):
    model = write_with_transformers(tmp_path / "hf", "llama", **WIDE)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant="int8", skip="down_proj")

    base, info = transformers.AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not info["missing_keys"]
    assert torch.equal(base.layers[0].mlp.down_proj.weight, model.model.layers[0].mlp.down_proj.weight)


@pytest.mark.parametrize(
    ("family", "scheme", "skip"),
    [("mixtral", "int8", None), ("mixtral", "int4", r"layers\.0")],
)
def test_what_transformers_cannot_load_is_warned_of_with_a_way_that_works(family, scheme, skip, tmp_path):
    write_with_transformers(tmp_path / "hf", family, **EXPERTS)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", quant=scheme, skip=skip)

    with pytest.raises((RuntimeError, AttributeError)):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    (warning,) = report.warnings
    assert warning.startswith("transformers")
    assert "--quant fp8" in warning
    assert not fastconv.plan(tmp_path / "hf", "hf", quant="fp8", skip=skip).notes.warnings


@pytest.mark.parametrize(
    ("scheme", "field"), [("fp8", "ignore"), ("fp8-block", "modules_to_not_convert"), ("nf4", "llm_int8_skip_modules")]
)
@pytest.mark.parametrize("module", ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"])
def test_a_module_on_the_wrong_side_of_the_list_is_found(scheme, field, module, tmp_path):
    write_llama(tmp_path / "hf", **WIDE)
    fastconv.convert(tmp_path / "hf", out := tmp_path / "out", "hf", quant=scheme, skip=r"0\.mlp\.down")
    assert list(misreadings(open_checkpoint(out, None, None, {}, None))) == []

    others = [entry for entry in settings(out)[field] if not module.endswith(entry)]
    toggled = others if module in settings(out)[field] else [*others, module]
    edit_json(out / "config.json", quantization_config=settings(out) | {field: toggled})
    assert module in next(misreadings(open_checkpoint(out, None, None, {}, None)))


@pytest.mark.parametrize("family", ["qwen3_next", "llama4_text", "gpt_oss", "gemma3", "gemma4_text", "qwen3_vl_moe"])
def test_a_quantized_model_verifies_and_is_copied_as_it_is(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "int8", "hf", quant="int8", skip=r"layers\.2", verify=True)
    fastconv.convert(tmp_path / "int8", tmp_path / "copy", "hf")
    assert_same_tensors(read_hf(tmp_path / "copy"), read_hf(tmp_path / "int8"))
    assert read_json(tmp_path / "copy/config.json") == read_json(tmp_path / "int8/config.json")

    fastconv.convert(tmp_path / "int8", tmp_path / "plain", "hf", dtype="fp32")
    _, info = type(tiny_model(family)).from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(info.values())
