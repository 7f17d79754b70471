"""Importance matrices, and files with the types that other programs write."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from fastconv.io.dtypes import FP32
from fastconv.io.gguf import MXFP4, TYPES
from fastconv.quant.ggml import READABLE, quantized
from fastconv.quant.scheme import constant
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.verify.ggml import DECODERS
from tests.support.checkpoints import assert_same_bits, read_json
from tests.support.command import refusal
from tests.support.gguf import NO_VOCAB, reader, settings_of, write_imatrix
from tests.support.models import save_hf, write_llama

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj.weight"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "hf", **SIZES)
    return tmp_path / "hf"


def with_blocks(source, kind, tmp_path):
    """A file whose up matrix is random blocks of this type. Their bytes are finite as fp16."""
    fastconv.convert(source, tmp_path / "whole", "gguf", options=NO_VOCAB, sync=False)
    whole, stored = reader(tmp_path / "whole"), gguf.GGMLQuantizationType(kind.number)
    blocks = np.random.default_rng(0).integers(0, 256, kind.stored_shape((256, 256)), dtype=np.uint8) & 0xBB
    writer = gguf.GGUFWriter(tmp_path / "other.gguf", "llama")
    for key, field in whole.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in whole.tensors:
        data, raw = (blocks, stored) if "ffn_up" in tensor.name else (tensor.data, tensor.tensor_type)
        writer.add_tensor(tensor.name, data, raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "other.gguf", blocks


def test_every_type_has_ggmls_name_and_size():
    theirs = {(kind.name.lower(), kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}

    # The package still has the size from before Q8_1's two numbers became fp16.
    assert theirs - {kind[:4] for kind in TYPES} <= {("q8_1", 9, 32, 40)}


@pytest.mark.parametrize("kind", READABLE, ids=lambda kind: kind.name)
def test_a_type_dequantizes_as_in_the_gguf_package(kind, source, tmp_path):
    file, blocks = with_blocks(source, kind, tmp_path)
    want = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.number)))

    assert_same_bits(fastconv.load(file, dtype="fp32")[UP], want)
    assert torch.equal(DECODERS[kind.name](torch.from_numpy(blocks).view(-1, kind.size)).view(256, 256), want)


def test_another_type_is_described_but_not_converted(source, tmp_path):
    file, _ = with_blocks(source, next(kind for kind in TYPES if kind.name == "iq2_xs"), tmp_path)

    described = run("inspect", file)

    assert described.exit_code == 0 and "iq2_xs" in described.stdout
    for dtype in (None, "bf16"):
        with pytest.raises(fastconv.FastconvError, match="iq2_xs"):
            fastconv.convert(file, tmp_path / "out", "hf", dtype=dtype)
    assert "iq2_xs" in str(run("verify", source, file).exception)


def test_mxfp4_has_the_gguf_packages_bytes():
    weights = np.random.default_rng(0).standard_normal((9, 96), np.float32)
    weights[0] = np.arange(-48, 48) / 8  # Ties.
    blocks = quantized(constant("w", FP32, weights.tobytes())._replace(shape=weights.shape), MXFP4)

    with Runner(Machine.choose("cpu")) as runner:
        assert runner.made_on_host([blocks])[0] == gguf.quantize(weights, gguf.GGMLQuantizationType.MXFP4).tobytes()


@pytest.mark.parametrize("mix", ["q2_k", "q3_k_m", "iq4_xs", "q4_0", "q4_k_m", "q6_k"])
def test_verify_accepts_what_an_importance_matrix_neglects_but_not_another_matrix(mix, source, tmp_path):
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", source)
    arguments = ("--to", "gguf", "--quant", mix, "--opt", "no_vocab=true", "--imatrix", imatrix)

    assert run("convert", source, tmp_path / "out", *arguments, "--verify").exit_code == 0

    assert settings_of(tmp_path / "out")["quantize.imatrix.file"] == "imatrix.gguf"
    tensors = fastconv.load(source)
    save_hf(tmp_path / "other", read_json(source / "config.json"), {**tensors, UP: tensors[UP].flip(0)})
    found = json.loads(run("verify", tmp_path / "other", tmp_path / "out", "--json").stdout)
    assert [difference["tensor"] for difference in found["differences"]] == [UP]


def test_a_matrix_without_an_importance_is_reported(source, tmp_path):
    imatrix = write_imatrix(tmp_path / "imatrix.dat", source, without=("output", "blk.0.ffn_up"))

    report = fastconv.convert(source, tmp_path / "out", "gguf", quant="q4_k_m", imatrix=imatrix, options=NO_VOCAB)

    assert any("no importance for blk.0.ffn_up.weight" in remark for remark in report.remarks)


def test_another_importance_matrix_makes_another_conversion(source, tmp_path):
    keywords = {"quant": "q4_k_m", "imatrix": tmp_path / "imatrix.dat", "options": NO_VOCAB, "if_needed": True}
    write_imatrix(tmp_path / "imatrix.dat", source)
    fastconv.convert(source, tmp_path / "out", "gguf", **keywords)
    assert fastconv.convert(source, tmp_path / "out", "gguf", **keywords).skipped

    write_imatrix(tmp_path / "imatrix.dat", source, without=("blk.0.ffn_up",))

    assert not fastconv.convert(source, tmp_path / "out", "gguf", overwrite=True, **keywords).skipped


def older(name=b"blk.0.ffn_up.weight", length=256, value=1.0):
    return struct.pack(f"<ii{len(name)}sii{length}f", 1, len(name), name, 1, length, *[value] * length)


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "not a whole importance matrix"),
        (b"<html>" * 9, "not a whole importance matrix"),
        (older()[:-1], "not a whole importance matrix"),
        (older(length=128), "128 columns for blk.0.ffn_up.weight"),
        (older(name=b"other.weight"), "none of this model's matrices"),
        (older(value=float("nan")), "not finite"),
        (older(value=-1.0), "negative"),
        (None, "no such file"),
    ],
    ids=range(8),
)
def test_a_wrong_importance_matrix_is_refused(data, fault, source, tmp_path):
    if data is not None:
        (tmp_path / "imatrix.dat").write_bytes(data)

    message = refusal(source, "gguf", quant="q4_k_m", imatrix=tmp_path / "imatrix.dat", options=NO_VOCAB)

    assert "imatrix.dat" in message and fault in message


def test_an_importance_matrix_needs_one_of_llama_cpps_types(source, tmp_path):
    assert "needs --to gguf and --quant" in refusal(source, "hf", quant="int4", imatrix=tmp_path / "imatrix.dat")
