"""What the newer families need of Megatron's formats, beyond the reference checkpoints and the logits."""

import re

import pytest
import torch
from safetensors.torch import save_file

import fastconv
from fastconv import families
from fastconv.families.blocks import Block, attention, experts, mlp, norms
from fastconv.families.decoder import decoder
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_same_tensors,
    edit_json,
    load_torch,
    read_hf,
    read_json,
)
from tests.support.command import refusal
from tests.support.golden import assert_reads_as, copied
from tests.support.models import write_llama, write_with_transformers

DEEPSEEK, NEXT = DATA / "deepseek-v3-mtp/hf", DATA / "qwen3-next/hf"
RANK_FILE = "release/mp_rank_00/model_optim_rng.pt"
DELTA_NORM, OUT_NORM = "model.layers.0.linear_attn.norm.weight", "decoder.layers.0.self_attention.out_norm.weight"


def written(source, folder, to="megatron", **keywords):
    """Without the record, as if Megatron had saved it."""
    fastconv.convert(source, folder, to, sync=False, **keywords)
    (folder / "fastconv.json").unlink()
    return folder


def edited(file, change):
    saved = load_torch(file)
    change(saved)
    torch.save(saved, file)


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
@pytest.mark.parametrize(
    ("source", "spec", "layout"),
    [
        (DEEPSEEK, "te", {"tp": 2, "pp": 2, "ep": 3}),
        (DEEPSEEK, "local", {"tp": 2, "pp_layers": [[0, 1], [1, 0]], "ep": 2}),
        (NEXT, "te", {"tp": 2, "pp": 2, "ep": 2}),
    ],
)
def test_every_kind_of_parallelism_together_reads_back_with_no_hints(source, spec, layout, to, tmp_path):
    folder = written(source, tmp_path / "run", to, **layout, options={"norm_names": spec}, verify=True)

    assert_reads_as(folder, source, tmp_path / "back")


def test_the_prediction_layer_is_read_under_its_newer_name_and_may_be_absent(tmp_path):
    folder = written(DEEPSEEK, tmp_path / "run")

    def renamed(saved):
        saved["model"] = {k.replace("transformer_layer", "mtp_model_layer"): t for k, t in saved["model"].items()}

    edited(folder / RANK_FILE, renamed)
    assert_reads_as(folder, DEEPSEEK, tmp_path / "back")

    edited(folder / RANK_FILE, lambda saved: [saved["model"].pop(k) for k in list(saved["model"]) if "mtp." in k])
    again = written(folder, tmp_path / "again", pp=2)
    assert load_torch(max(again.rglob("*.pt")))["args"].mtp_num_layers is None
    fastconv.convert(again, tmp_path / "main", "hf")
    assert_same_tensors(
        read_hf(tmp_path / "main"), {k: t for k, t in read_hf(DEEPSEEK).items() if "layers.2." not in k}
    )


def test_a_small_delta_norm_weight_is_widened_instead_of_rounded(tmp_path):
    folder, tensors = copied(NEXT, tmp_path), read_hf(NEXT)
    tensors[DELTA_NORM][0] = 0.01
    save_file(tensors, folder / "model.safetensors")

    report = fastconv.convert(folder, tmp_path / "wide", "megatron", verify=True)

    assert not report.warnings and f"{OUT_NORM} is fp32" in " ".join(report.remarks)
    assert_same_bits(load_torch(tmp_path / "wide" / RANK_FILE)["model"][OUT_NORM], tensors[DELTA_NORM].float() - 1)
    assert_same_tensors(fastconv.load(tmp_path / "wide"), tensors)
    fastconv.convert(folder, tmp_path / "narrow", "megatron", dtype="bf16", verify=True)
    assert_same_bits(load_torch(tmp_path / "narrow" / RANK_FILE)["model"][OUT_NORM], tensors[DELTA_NORM] - 1)


def test_a_trained_delta_norm_survives_resharding_and_the_way_to_hf(tmp_path):
    folder = written(NEXT, tmp_path / "run")
    trained = torch.tensor([0.01, 1e-9, -0.0, -0.3, 2], dtype=torch.bfloat16)
    edited(folder / RANK_FILE, lambda saved: saved["model"].update({OUT_NORM: trained}))

    fastconv.convert(folder, tmp_path / "tp2", "megatron", tp=2, verify=True)
    assert_same_bits(load_torch(tmp_path / "tp2" / RANK_FILE)["model"][OUT_NORM], trained)
    fastconv.convert(folder, tmp_path / "wide", "hf", verify=True)
    assert_same_bits(read_hf(tmp_path / "wide")[DELTA_NORM], trained.float() + 1)


def test_only_the_layers_that_have_a_window_get_it(tmp_path):
    kinds = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
    write_llama(tmp_path / "hf", model_type="mistral", num_hidden_layers=4, sliding_window=4, layer_types=kinds)

    args = load_torch(written(tmp_path / "hf", tmp_path / "run") / RANK_FILE)["args"]

    assert (args.window_size, args.window_attn_skip_freq) == ((3, 0), [1, 0, 0, 1])
    fastconv.convert(tmp_path / "run", tmp_path / "back", "hf")
    assert read_json(tmp_path / "back/config.json")["layer_types"] == kinds


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_more_rows_than_padding_explains_are_not_dropped_in_silence(to, tmp_path):
    write_llama(tmp_path / "hf", vocab_size=300)
    folder = written(tmp_path / "hf", tmp_path / "run", to)
    edited(min(folder.rglob("*.pt")), lambda saved: vars(saved["args"]).update(vocab_size=None))
    (folder / "release/run_config.yaml").unlink(missing_ok=True)

    assert not fastconv.plan(folder, "hf", config=tmp_path / "hf/config.json").notes.warnings
    assert "has 384 rows" in refusal(folder, src_options={"vocab_size": 96})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("moe_router_score_function", "softmax"),
        ("moe_layer_freq", [1, 0]),
        ("moe_router_load_balancing_type", "sinkhorn"),
        ("experimental_attention_variant", "kda"),
        ("qk_layernorm", False),
        ("moe_layer_freq", "([0]*1+[1]*1)"),
    ],
)
def test_a_variation_that_no_family_has_is_refused(name, value, tmp_path):
    folder = written(DEEPSEEK, tmp_path / "run")
    edited(folder / RANK_FILE, lambda saved: vars(saved["args"]).update({name: value}))

    assert f"{name} is" in refusal(folder)


def test_a_family_from_outside_needs_no_settings_but_its_layers_must_be_megatrons(tmp_path, monkeypatch):
    def blocks(config):
        plain, normed = attention(config), attention(config, qk_norm=True)
        mlps = [mlp(config).on([0]), experts(config).on([1])]
        return [norms(), plain, Block(normed.rows[len(plain.rows) :]).on(config["normed"]), *mlps]

    monkeypatch.setattr(families, "REGISTERED", [decoder("own", "OwnForCausalLM", blocks)])
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}
    write_with_transformers(hf := tmp_path / "hf", "qwen3_moe", **sizes)
    edit_json(hf / "config.json", model_type="own", normed=[0, 1])

    args = load_torch(written(hf, tmp_path / "run", "megatron-dist") / "release/common.pt")["args"]
    assert (args.moe_layer_freq, args.moe_router_topk, args.moe_router_pre_softmax) == ([0, 1], 2, True)

    edit_json(hf / "config.json", normed=[1])
    save_file(
        {k: t for k, t in read_hf(hf).items() if not re.search(r"0.self_attn.._norm", k)}, hf / "model.safetensors"
    )
    assert "q_norm.weight, k_norm.weight in only some layers" in refusal(hf, "megatron")


def test_what_megatron_cannot_build_is_refused(tmp_path):
    assert "only with Transformer Engine" in refusal(NEXT, "megatron", options={"norm_names": "local"})
    write_with_transformers(tmp_path / "oss", "gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    assert "--ep instead of --tp" in refusal(tmp_path / "oss", "megatron", tp=2)
    write_with_transformers(tmp_path / "gemma", "gemma2")
    assert "post_feedforward_layernorm.weight of this gemma2 model" in refusal(tmp_path / "gemma", "megatron-dist")
