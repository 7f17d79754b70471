import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from fastconv.run.jobs import Job
from tests.support.checkpoints import DATA, edit_json, load_torch, read_hf, read_json
from tests.support.command import run
from tests.support.golden import variants
from tests.support.models import save_hf, write_llama
from tests.support.quantizers import SCHEMES

QWEN = DATA / "quant-qwen2-tied/hf"
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("fastconv.verify.torch_executor.TILE_ELEMENTS", 12000)


def verify(*args):
    result = CliRunner().invoke(app, ["verify", *map(str, args), "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["same"])
    return report


def altered(folder, change):
    tensors = {key: tensor.clone() for key, tensor in read_hf(folder).items()}
    change(tensors)
    save_hf(folder.with_name("altered"), read_json(folder / "config.json"), tensors)
    return folder.with_name("altered")


@pytest.mark.parametrize("variant", variants("meta", "rtp-llm", "megatron", "megatron-dist", "nanotron"))
def test_a_frameworks_own_checkpoint_is_the_same_model_as_its_original(variant, monkeypatch):
    monkeypatch.delattr("fastconv._native.Job")  # The kernels have no part in this.
    report = verify(variant.hf, variant.folder)
    assert report["exact"], report
    copies = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)")  # Within a layer for multi-token prediction.
    assert report["tensors"] == sum(not copies.search(key) for key in read_hf(variant.hf))


def test_one_wrong_bit_in_one_shard_is_found_with_its_position_and_values(tmp_path):
    tensors = write_llama(tmp_path / "hf", hidden_size=192)
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=2)
    shard = load_torch(file := tmp_path / "meta/consolidated.01.pth")
    shard["layers.1.attention.wq.weight"].view(torch.int16)[25, 150] ^= 1
    torch.save(shard, file)

    (difference,) = verify(tmp_path / "hf", tmp_path / "meta")["differences"]
    result = run("verify", tmp_path / "hf", tmp_path / "meta")

    key, row = "model.layers.1.self_attn.q_proj.weight", 96 + 24 + 12
    assert (difference["tensor"], difference["position"]) == (key, [row, 150])
    assert (difference["a"], difference["b"]) == (
        tensors[key][row, 150],
        shard["layers.1.attention.wq.weight"][25, 150],
    )
    assert result.returncode == 1
    assert f"{key}: 1 values differ; at [{row}, 150]" in result.stdout


def test_a_replica_that_differs_is_a_difference(tmp_path):
    shutil.copytree(DATA / "llama-meta1/meta-tp2", tmp_path / "meta")
    shard = load_torch(file := tmp_path / "meta/consolidated.01.pth")
    shard["norm.weight"][3] += 1
    torch.save(shard, file)
    (difference,) = verify(DATA / "llama-meta1/hf", tmp_path / "meta")["differences"]
    assert "consolidated.01.pth: norm.weight" in difference["tensor"]


def test_config_fields_missing_tensors_and_shapes(tmp_path):
    write_llama(tmp_path / "a")
    write_llama(tmp_path / "b", rope_theta=5e5, num_hidden_layers=3, vocab_size=100, use_cache=False)
    report = verify(tmp_path / "a", tmp_path / "b")
    assert {entry["field"] for entry in report["config"]} == {"rope_theta", "num_hidden_layers", "vocab_size"}
    reasons = {entry["tensor"]: entry["reason"] for entry in report["differences"]}
    assert (reasons["lm_head.weight"], reasons["model.layers.2.mlp.up_proj.weight"]) == (
        "the shapes differ",
        "only in B",
    )


def test_a_setting_alone_makes_two_models_different(tmp_path):
    write_llama(tmp_path / "a")
    edit_json(shutil.copytree(tmp_path / "a", tmp_path / "b") / "config.json", model_type="mistral")
    report = verify(tmp_path / "a", tmp_path / "b")
    assert not report["differences"]
    assert {"field": "sliding_window", "a": None, "b": 4096} in report["config"]


@pytest.mark.parametrize(("old", "new"), [(torch.float32, "bf16"), (torch.bfloat16, "fp16"), (torch.float16, "bf16")])
def test_a_cast_must_be_the_nearest_value(old, new, tmp_path):
    write_llama(tmp_path / "a", old)
    fastconv.convert(tmp_path / "a", tmp_path / "b", "hf", dtype=new)
    for pair in ((tmp_path / "a", tmp_path / "b"), (tmp_path / "b", tmp_path / "a")):
        report = verify(*pair)
        assert report["same"]
        assert all(0 < entry["relative_error"] < 0.004 for entry in report["approximations"])
    wrong = altered(tmp_path / "b", lambda tensors: tensors[DOWN].view(torch.int16)[3, 4].add_(9))
    assert [entry["position"] for entry in verify(tmp_path / "a", wrong)["differences"]] == [[3, 4]]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_copy_is_checked_against_its_schemes_bound(scheme, tmp_path):
    fastconv.convert(QWEN, copy := tmp_path / "copy", "hf", quant=scheme)
    report = verify(QWEN, copy)
    assert report["same"]
    assert len(report["approximations"]) == 14
    assert all(0.001 < entry["relative_error"] < 0.2 for entry in report["approximations"])
    assert verify(copy, copy)["exact"]

    def swap_two_rows(tensors):
        values = tensors.get(DOWN, tensors.get(f"{DOWN}_packed")).view(torch.uint8).view(128, -1)
        values[[70, 71]] = values[[71, 70]]

    (difference,) = verify(QWEN, altered(copy, swap_two_rows))["differences"]
    assert (difference["tensor"], difference["position"][0]) == (DOWN, 70)


def test_a_box_that_takes_too_many_copies_is_cut_out_of_the_whole(tmp_path, monkeypatch):
    write_llama(tmp_path / "hf", hidden_size=128, intermediate_size=256)
    fastconv.convert(tmp_path / "hf", tmp_path / "int4", "hf", quant="int4")
    usual = verify(tmp_path / "hf", tmp_path / "int4")
    monkeypatch.setattr("fastconv.planning.slicing._MOST_AXES", 0)
    assert usual["approximations"]
    assert verify(tmp_path / "hf", tmp_path / "int4") == usual


def test_huge_scales_cannot_buy_a_loose_bound(tmp_path):
    fastconv.convert(QWEN, tmp_path / "copy", "hf", quant="int8")
    wrong = altered(tmp_path / "copy", lambda tensors: (tensors[DOWN].zero_(), tensors[f"{DOWN}_scale"].fill_(1e4)))
    assert [entry["tensor"] for entry in verify(QWEN, wrong)["differences"]] == [DOWN]


@pytest.mark.parametrize(
    ("source", "to", "keywords"),
    [
        ("llama-meta31/meta-tp4-dupkv", "megatron", {"tp": 2, "pp": 2, "dtype": "fp16"}),
        ("rtp-qwen2-tied/hf", "rtp-llm", {"tp": 4, "dtype": "fp16"}),
        ("peft-llama/hf", "torchtune", {"lora": DATA / "peft-llama/adapter", "options": {"triton_kernel": True}}),
        ("peft-llama/hf", "hf", {"lora": DATA / "peft-llama/adapter", "quant": "fp8"}),
        ("mm-wan-t2v/tp1pp1", "mindspeed-mm", {"lora": DATA / "mm-wan-t2v/lora", "lora_alpha": 8, "pp": 2}),
    ],
)
def test_convert_verifies_its_output_and_keeps_nothing_from_a_faulty_kernel(
    source, to, keywords, tmp_path, monkeypatch
):
    assert fastconv.convert(DATA / source, tmp_path / "good", to, verify=True, **keywords).verified

    def reads_from_the_wrong_place(job, output, reads=Job._reads):
        return [
            (buffer, start, *rest[:2], [(n, 0, to) for n, _, to in rest[2]])
            for buffer, start, *rest in reads(job, output)
        ]

    monkeypatch.setattr(Job, "_reads", reads_from_the_wrong_place)
    with pytest.raises(fastconv.FastconvError, match="differs from the source") as caught:
        fastconv.convert(DATA / source, tmp_path / "bad", to, verify=True, **keywords)
    assert caught.value.exit_status == 1
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_convert_verifies_a_quantized_source(dtype, tmp_path):
    fastconv.convert(QWEN, tmp_path / "int4", "hf", quant="int4")
    result = run(
        "convert", tmp_path / "int4", tmp_path / "out", "--to", "hf", "--verify", *(("--dtype", dtype) if dtype else ())
    )
    assert result.stdout.endswith(", verified\n"), result.stderr


@pytest.mark.parametrize("schemes", [("fp8", "fp8-block"), ("nf4", "nf4-double")])
def test_two_schemes_with_one_kind_of_code_are_told_apart(schemes, tmp_path):
    for scheme in schemes:
        fastconv.convert(QWEN, tmp_path / scheme, "hf", quant=scheme)
        inspected = CliRunner().invoke(app, ["inspect", str(tmp_path / scheme), "--json"])
        assert json.loads(inspected.stdout)["dtypes"][scheme] == 14
    first, second = (tmp_path / scheme for scheme in schemes)
    report = verify(first, second)
    assert report["same"] and not report["exact"]
    assert {entry["kind"] for entry in report["approximations"]} == {" and ".join(schemes)}

    wrong = altered(second, lambda tensors: tensors[DOWN].view(torch.uint8).view(128, -1)[70].zero_())
    (difference,) = verify(first, wrong)["differences"]
    assert (difference["tensor"], difference["position"][0]) == (DOWN, 70)


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8", "nf4"])
def test_an_outlier_does_not_hide_other_blocks_that_were_rounded_to_zero(scheme, tmp_path):
    tensors = write_llama(tmp_path / "a", hidden_size=128, intermediate_size=256)
    tensors[DOWN][0, 0] = 1e6
    save_hf(tmp_path / "a", read_json(tmp_path / "a/config.json"), tensors)
    fastconv.convert(tmp_path / "a", tmp_path / "b", "hf", quant=scheme, verify=True)

    def flatten_row_5(tensors):
        codes = tensors.get(DOWN, tensors.get(f"{DOWN}_packed")).view(torch.uint8).view(128, -1)
        codes[5] = {"int4": 0x88, "nf4": 0x77}.get(scheme, 0)
        tensors.get(f"{DOWN}_scale", tensors.get(f"{DOWN}.absmax")).view(128, -1)[5] = 1e4

    (difference,) = verify(tmp_path / "a", altered(tmp_path / "b", flatten_row_5))["differences"]
    assert (difference["tensor"], difference["position"][0]) == (DOWN, 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_of_any_magnitude_are_within_the_bounds(scheme, dtype, tmp_path):
    tensors = write_llama(tmp_path / "a", dtype, hidden_size=128, intermediate_size=128, num_key_value_heads=8)
    smallest = -134 if dtype == torch.bfloat16 else -26
    tensors[DOWN] = (tensors[DOWN] * 2 ** torch.linspace(smallest, 10, 128).double()[:, None]).to(dtype)
    tensors[DOWN.replace("down", "up")] *= 2.0 ** (smallest + 8)
    tensors[DOWN.replace("down", "gate")].zero_()
    save_hf(tmp_path / "a", read_json(tmp_path / "a/config.json"), tensors)
    assert fastconv.convert(tmp_path / "a", tmp_path / "b", "hf", quant=scheme, verify=True).verified


@pytest.mark.parametrize(
    ("to", "file", "field"), [("vllm", "config.json", "rms_norm_eps"), ("meta", "params.json", "norm_eps")]
)
def test_the_settings_that_count_are_those_that_the_consumer_reads(to, file, field, tmp_path):
    write_llama(tmp_path / "a", rms_norm_eps=1e-5)
    fastconv.convert(tmp_path / "a", tmp_path / "b", to, tp=2)
    edit_json(tmp_path / "b" / file, **{field: 0.25})
    report = verify(tmp_path / "a", tmp_path / "b")
    assert report["config"] == [{"field": "rms_norm_eps", "a": 1e-5, "b": 0.25}]
    assert verify(tmp_path / "b", tmp_path / "b")["same"]
    assert fastconv.convert(tmp_path / "b", tmp_path / "c", "hf", verify=True).verified


def test_a_field_that_one_config_leaves_out_has_its_default(tmp_path):
    tensors = {"transformer.wte.weight": torch.ones(4, 4)}
    save_hf(tmp_path / "bare", {"model_type": "gpt2"}, tensors)
    save_hf(tmp_path / "usual", {"model_type": "gpt2", "scale_attn_weights": True}, tensors)
    save_hf(
        tmp_path / "odd", {"model_type": "gpt2", "scale_attn_weights": False, "tie_word_embeddings": False}, tensors
    )
    assert verify(tmp_path / "bare", tmp_path / "usual")["same"]
    fields = {entry["field"] for entry in verify(tmp_path / "bare", tmp_path / "odd")["config"]}
    assert fields == {"scale_attn_weights", "tie_word_embeddings"}


@pytest.mark.parametrize(("scheme", "field"), [("int8", "ignore"), ("nf4", "llm_int8_skip_modules")])
def test_a_quantization_config_must_select_what_is_quantized(scheme, field, tmp_path):
    fastconv.convert(QWEN, copy := tmp_path / "copy", "hf", quant=scheme)
    settings = read_json(copy / "config.json")["quantization_config"]
    settings[field].append(DOWN.removesuffix(".weight"))
    edit_json(copy / "config.json", quantization_config=settings)
    differences = verify(QWEN, copy)["differences"]
    assert {difference["tensor"] for difference in differences} == {"quantization_config"}
    assert "down_proj" in differences[0]["reason"]
    with pytest.raises(fastconv.FastconvError, match="the source is faulty"):
        fastconv.convert(copy, tmp_path / "again", "hf", verify=True)


def test_codes_that_cannot_be_dequantized_need_equal_settings(tmp_path):
    for bits in (4, 8):
        config = {"model_type": "opt", "quantization_config": {"quant_method": "gptq", "bits": bits}}
        save_hf(tmp_path / str(bits), config, {"fc.qweight": torch.ones(4, 4, dtype=torch.int32)})
    assert verify(tmp_path / "4", tmp_path / "8")["config"] == [{"field": "quantization_config.bits", "a": 4, "b": 8}]


@pytest.mark.parametrize(("to", "pattern"), [("meta", "*.pth"), ("megatron-dist", "*.distcp")])
def test_a_source_that_fails_its_own_checksum_is_not_verified(to, pattern, tmp_path):
    tensors = write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", source := tmp_path / "source", to)
    row = tensors[DOWN][3].view(torch.uint8).numpy().tobytes()
    (file,) = [path for path in source.rglob(pattern) if row in path.read_bytes()]
    file.write_bytes(file.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))

    with pytest.raises(fastconv.FastconvError, match=f"{file.name}: archive/data/.*CRC32"):
        fastconv.convert(source, tmp_path / "out", "hf", verify=True)
    assert not (tmp_path / "out").exists()
    assert not verify(source, source)["same"]


def test_progress_shows_on_a_terminal(tmp_path):
    write_llama(tmp_path / "a")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "fastconv", "convert", tmp_path / "a", tmp_path / "b", "--to", "hf", "--verify"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # Reading fails once the command is done.
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 0
    assert b"writing" in shown and b"verifying" in shown


def test_text_from_files_cannot_forge_a_line(tmp_path, caplog):
    forged = "x\x1b[2J\nverified: the same model"
    tensors = write_llama(tmp_path / "a", hidden_act=forged)
    (tmp_path / "a" / forged).touch()
    save_hf(tmp_path / "b", read_json(tmp_path / "a/config.json"), tensors | {forged: torch.ones(1)})
    save_hf(tmp_path / "c", {"model_type": forged}, tensors)
    results = [
        run("convert", tmp_path / "a", tmp_path / "out", "--to", "meta"),
        run("convert", tmp_path / "b", tmp_path / "refused", "--to", "meta"),
        run("convert", tmp_path / "c", tmp_path / "planned", "--to", "hf", "--dry-run"),
    ]
    fastconv.convert(tmp_path / "a", tmp_path / "logged", "meta", accept="lost-settings")
    for text in [*(result.stdout + result.stderr for result in results), "\n".join(caplog.messages)]:
        assert "x\\x1b[2J\\nverified" in text
        assert "\x1b" not in text and "\nverified" not in text
