"""Whole diffusers pipelines, judged by what diffusers loads."""

import json
import shutil

import diffusers
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from tests.support.command import refusal
from tests.zoo.jobs import check_same_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

WAN = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "ffn_dim": 64, "num_layers": 1}


def unet_pipeline():
    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(8, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], **blocks)
    return diffusers.LDMPipeline(diffusers.VQModel(**blocks), unet, diffusers.DDIMScheduler())


def assert_loads_alike(got, want, **keywords):
    got, want = (diffusers.DiffusionPipeline.from_pretrained(folder, **keywords) for folder in (got, want))
    assert got.scheduler.config == want.scheduler.config
    for name in ("unet", "vqvae"):
        check_same_model(getattr(got, name), getattr(want, name))


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_cast_reaches_every_component_and_variants_come_along(tmp_path):
    unet_pipeline().save_pretrained(source := tmp_path / "source")
    unet_pipeline().to(torch.float16).save_pretrained(source, variant="fp16")
    (source / "whole.ckpt").touch()

    report = fastconv.convert(source, out := tmp_path / "out", "hf", dtype="bf16", verify=True)

    assert files_in(out) == files_in(source) - {"whole.ckpt"} | {"fastconv.json"}
    assert list(report.dropped) == ["whole.ckpt"]
    assert {tensor.dtype for tensor in fastconv.load(out / "vqvae").values()} == {torch.bfloat16}
    assert_loads_alike(out, source, torch_dtype=torch.bfloat16)
    assert_loads_alike(out, source, variant="fp16")
    assert fastconv.convert(source, out, "hf", dtype="bf16", if_needed=True).skipped


@pytest.mark.parametrize("size", [None, "10KB"])
def test_a_pipeline_with_only_a_variant_keeps_its_name(size, tmp_path):
    unet_pipeline().to(torch.float16).save_pretrained(source := tmp_path / "source", variant="fp16")
    fastconv.convert(source, tmp_path / "out", "hf", max_shard_size=size, verify=True)
    assert_loads_alike(tmp_path / "out", source, variant="fp16")


def test_verify_compares_every_component(tmp_path):
    pipeline = unet_pipeline()
    pipeline.save_pretrained(tmp_path / "a")
    pipeline.vqvae.quant_conv.bias.data += 1
    pipeline.save_pretrained(tmp_path / "b")
    done = CliRunner().invoke(app, ["verify", str(tmp_path / "a"), str(tmp_path / "b")])
    assert done.exit_code == 1 and "vqvae/quant_conv.bias" in done.stdout


def test_a_component_does_not_bring_in_files_from_outside(tmp_path):
    unet_pipeline().save_pretrained(source := tmp_path / "source")
    (tmp_path / "private").write_text("secret")
    (source / "scheduler/notes").symlink_to(tmp_path / "private")
    assert "outside the source" in refusal(source)


def test_a_missing_component_is_named(tmp_path):
    unet_pipeline().save_pretrained(source := tmp_path / "source")
    shutil.rmtree(source / "vqvae")
    assert "vqvae" in refusal(source)


@pytest.fixture
def two_transformers(tmp_path):
    """The second is of a class that fastconv has no table for."""
    source = tmp_path / "source"
    models = {
        "transformer": diffusers.WanTransformer3DModel(**WAN, rope_max_seq_len=8),
        "transformer_2": diffusers.WanVACETransformer3DModel(**WAN, rope_max_seq_len=8, vace_layers=[0]),
    }
    for name, model in models.items():
        model.save_pretrained(source / name)
    index = {name: ["diffusers", type(model).__name__] for name, model in models.items()}
    (source / "model_index.json").write_text(json.dumps(index | {"image_encoder": [None, None]}))
    return source, {name: type(model) for name, model in models.items()}


def test_what_diffusers_keeps_in_fp32_stays_so(two_transformers, tmp_path):
    source, classes = two_transformers
    fastconv.convert(source, tmp_path / "out", "hf", dtype="bf16")
    for name, kind in classes.items():
        got, want = (
            kind.from_pretrained(root / name, torch_dtype=torch.bfloat16) for root in (tmp_path / "out", source)
        )
        check_same_model(got, want)


def test_both_transformers_are_quantized_in_a_scheme_that_diffusers_loads(two_transformers, tmp_path, monkeypatch):
    # diffusers demands a GPU, although bitsandbytes does not.
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *_, **__: None)
    source, classes = two_transformers
    assert "--quant nf4" in refusal(source, quant="fp8")

    fastconv.convert(source, tmp_path / "out", "hf", quant="nf4")

    for name, kind in classes.items():
        got, want = (kind.from_pretrained(root / name, device_map="cpu") for root in (tmp_path / "out", source))
        packed = {key for key, weight in got.named_parameters() if hasattr(weight, "quant_state")}
        assert "blocks.0.ffn.net.2.weight" in packed
        for key, weight in got.named_parameters():
            values = dequantize_4bit(weight.data, weight.quant_state) if key in packed else weight
            assert (values - want.get_parameter(key)).norm() <= 0.15 * want.get_parameter(key).norm(), key
