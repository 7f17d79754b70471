"""The containers, against the safetensors library, torch.load, zipfile and zlib."""

import json
import os
import pickle
import random
import shutil
import struct
import zipfile
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import fastconv
from fastconv.bench.sparse import write_sparse
from fastconv.formats.folders import safetensors_file, torch_file
from fastconv.io import safetensors
from fastconv.io.dtypes import BY_TORCH, UINT8
from fastconv.io.pickle_reader import Global, Instance, read_pickle
from fastconv.io.pickle_writer import Template, pickle_bytes
from fastconv.io.view import Constant, File, dense_view
from fastconv.io.weights import read_weights
from fastconv.planning.plan import Output
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.to_files.files import write_files
from tests.support.checkpoints import assert_same_tensors, assert_valid_zips, read_hf
from tests.support.command import refusal
from tests.support.models import SIZES, write_llama
from tests.support.sources import as_bin, rezip

SHAPES = ((), (0,), (3, 0, 2), (1,), (7,), (5, 3), (2, 3, 1, 4))


def every_kind():
    generator, tensors = torch.Generator().manual_seed(0), {}
    for dtype in BY_TORCH.values():
        for shape in SHAPES[1:] if dtype.bits else SHAPES:  # A pair of 4-bit numbers needs an axis.
            size, most = torch.Size(shape).numel(), 2 if dtype.name == "bool" else 256
            data = torch.randint(most, (max(size, 1) * dtype.size,), dtype=torch.uint8, generator=generator)
            tensors[f"{dtype} {shape} é"] = data.view(getattr(torch, dtype.torch))[:size].reshape(shape).clone()
    return tensors


def write(file, folder, device="cpu", max_memory=None):
    with Runner(Machine.choose(device, 3, max_memory)) as runner:
        write_files([file], folder, runner, lambda done: None, None)
    return folder / file.name


def rewritten(path, name):
    """Reads a file and writes its tensors to another, both by fastconv."""
    outputs = [Output.of(key, view) for key, view in read_weights(path).items()]
    if name.endswith(".safetensors"):
        return write(safetensors_file(name, outputs, {"format": "pt"}), path.parent)
    return write(torch_file(name, [outputs], lambda dicts: dicts[0]), path.parent)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_reads_every_dtype_and_shape_from_torch(protocol, tmp_path):
    torch.save(every_kind(), tmp_path / "in.pt", pickle_protocol=protocol)
    assert_same_tensors(load_file(rewritten(tmp_path / "in.pt", "out.safetensors")), every_kind())


@pytest.mark.parametrize("protocol", [2, 4])
def test_reads_every_dtype_and_shape_from_the_legacy_format(protocol, tmp_path):
    torch.save(every_kind(), tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    assert_same_tensors(load_file(rewritten(tmp_path / "in.pt", "out.safetensors")), every_kind())


def test_a_packed_scalar_is_refused_by_name(tmp_path):
    torch.save({"pair": torch.zeros((), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, tmp_path / "in.pt")
    with pytest.raises(fastconv.FastconvError, match="pair is fp4"):
        rewritten(tmp_path / "in.pt", "out.safetensors")


def test_reads_a_legacy_file_with_a_long_pickle(tmp_path):
    content = {"notes": "x" * 5_000_000, "state_dict": {"a": torch.arange(5)}}
    torch.save(content, tmp_path / "in.pt", _use_new_zipfile_serialization=False)
    assert_same_tensors(load_file(rewritten(tmp_path / "in.pt", "out.safetensors")), content["state_dict"])


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_dtype_and_shape_read_from_safetensors(mmap, tmp_path):
    save_file(every_kind(), tmp_path / "in.safetensors")
    path = rewritten(tmp_path / "in.safetensors", "out.pt")
    assert_same_tensors(torch.load(path, weights_only=True, mmap=mmap), every_kind())
    assert_valid_zips(tmp_path)
    assert all(view.offset % 64 == 0 for view in read_weights(path).values())


def test_safetensors_are_laid_out_as_the_library_does(tmp_path):
    def parts(data):
        end = 8 + int.from_bytes(data[:8], "little")
        return list(json.loads(data[8:end]).items()), data[end:]

    torch.save(every_kind(), tmp_path / "in.pt")
    assert parts(rewritten(tmp_path / "in.pt", "out.safetensors").read_bytes()) == parts(
        save(every_kind(), {"format": "pt"})
    )


@pytest.mark.parametrize("container", ["zip", "legacy", "stored", "deflated"])
def test_reads_views_as_torch_does(container, tmp_path):
    base = torch.arange(360.0).reshape(6, 5, 12)
    views = {
        "whole": base,
        "again": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:5:2, 2:, 3::4],
        "element": base[3, 2, 7],
        "nothing": base[6:],
        "expanded": base[2, :, 1:2].expand(3, 5, 4),
        "windows": base.flatten()[7:40].unfold(0, 5, 2),
        "parameter": torch.nn.Parameter(base[4].T),
        "annotated": base[5].clone(),
    }
    views["annotated"].tensor_model_parallel = True
    torch.save(views, tmp_path / "in.pt", _use_new_zipfile_serialization=container != "legacy")
    if container in ("stored", "deflated"):
        rezip(tmp_path / "in.pt", zipfile.ZIP_STORED if container == "stored" else zipfile.ZIP_DEFLATED)
    assert_same_tensors(load_file(rewritten(tmp_path / "in.pt", "out.safetensors")), views)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: torch.ones(2, device="meta"), "_rebuild_meta_tensor"),
        (lambda: torch.ones(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: torch.ones(2, dtype=torch.complex128), "dtype"),
    ],
)
def test_refuses_tensors_whose_bytes_are_not_their_values(value, complaint, tmp_path):
    torch.save({"odd": value()}, tmp_path / "in.pt")
    with pytest.raises(fastconv.FastconvError, match=f"in.pt: odd .*{complaint}"):
        read_weights(tmp_path / "in.pt")


@pytest.mark.parametrize("max_memory", [None, "64K"])
def test_checksums_equal_zlibs_at_any_length(max_memory, backend, tmp_path):
    rng = random.Random(0)
    lengths = [*range(200), *(2**power + step for power in range(8, 19, 2) for step in (-1, 0, 1, 63))]
    data = rng.randbytes(max(lengths) + 16)
    outputs = [Output.of(str(n), dense_view(Constant(data), n % 16, UINT8, (n,))) for n in lengths]
    path = write(torch_file("out.pt", [outputs], lambda dicts: dicts[0]), tmp_path, backend.device, max_memory)
    with zipfile.ZipFile(path) as archive:
        recorded = [archive.getinfo(f"archive/data/{index}").CRC for index in range(len(lengths))]
        assert recorded == [zlib.crc32(data[n % 16 : n % 16 + n]) for n in lengths]
        assert archive.testzip() is None


@pytest.mark.parametrize(
    ("header", "data", "complaint"),
    [
        ('{"a":ENTRY,"a":ENTRY}', 4, "twice"),
        ('{"a":{"dtype":"I32","dtype":"F32","shape":[1],"data_offsets":[0,4]}}', 4, "twice"),
        ('{"__metadata__":{"b":"1","b":"2"},"a":ENTRY}', 4, "twice"),
        ('{"a":ENTRY}', 5, "describes"),
        ('{"a":ENTRY}', 3, "cut short"),
        ('{"a":ENTRY,"b":ENTRY}', 8, "overlaps"),
        ('{"a":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}}', 4, "gap"),
        ('{"a":{"dtype":"F16","shape":[1],"data_offsets":[0,4]}}', 4, "takes 2"),
        ('{"a":{"dtype":"F24","shape":[1],"data_offsets":[0,3]}}', 3, "F24"),
        ('{"a":ENTRY,"__metadata__":{"step":1}}', 4, "__metadata__"),
        ('{"__metadata__":{},"a":ENTRY,"__metadata__":{}}', 4, "twice"),
        ('{"a":ENTRY,"\\u0061":ENTRY}', 4, "twice"),
        ('{"a":{"dtype":"U8","shape":[04],"data_offsets":[0,4]}}', 4, "not valid JSON"),
        ('{"a":{"dtype":"U8","shape":[4.0],"data_offsets":[0,4]}}', 4, "malformed"),
        ('{"a":{"dtype":"U8","shape":[4],"data_offsets":[18446744073709551616,4]}}', 4, "malformed"),
        ('{"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}}', 0, "takes 18,446"),
        ('{"a":ENTRY}}', 4, "not valid JSON"),
    ],
)
def test_refuses_malformed_safetensors(header, data, complaint, tmp_path):
    text = header.replace("ENTRY", '{"dtype":"F32","shape":[1],"data_offsets":[0,4]}').encode()
    (tmp_path / "in").write_bytes(struct.pack("<Q", len(text)) + text + bytes(data))
    with pytest.raises(fastconv.FastconvError, match=complaint):
        read_weights(tmp_path / "in")


def test_the_native_scan_of_a_header_agrees_with_general_json_however_it_is_edited(tmp_path, monkeypatch):
    data = save({"a": torch.zeros(2, 5), "é": torch.zeros(0), "b": torch.zeros(()).half()}, {"k": 'v"\\'})
    end, rng, path = 8 + int.from_bytes(data[:8], "little"), random.Random(0), tmp_path / "in"

    def outcome(file):
        try:
            return safetensors.read_safetensors(file)
        except fastconv.FastconvError:
            return None

    outcomes = []
    for _ in range(1500):
        text, at = bytearray(data[8:end]), rng.randrange(end - 8)
        text[at : at + rng.randrange(2)] = bytes(rng.choices(b' \n\0\xff"\\,:{}[]012-.ab', k=rng.randrange(2)))
        path.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
        outcomes.append(outcome(file := File.at(path)))
        with monkeypatch.context() as patch:
            patch.setattr(safetensors, "scan_header", lambda *args, **keywords: None)
            assert outcome(file) == outcomes[-1], text
    assert 200 < outcomes.count(None) < 1300

    monkeypatch.setattr(safetensors, "_parse_unusual", None)  # The library's own header does not need it.
    path.write_bytes(data)
    assert read_weights(path).keys() == {"a", "é", "b"}


def test_a_flipped_bit_in_the_pickle_fails_its_checksum(tmp_path):
    """Here it would silently turn one tensor into another of the same shape."""
    torch.save({"a": torch.zeros(4), "b": torch.ones(4)}, tmp_path / "in.pt")
    data = (tmp_path / "in.pt").read_bytes()
    (tmp_path / "in.pt").write_bytes(data.replace(b"X\1\0\0\0001", b"X\1\0\0\0000", 1))
    assert not torch.load(tmp_path / "in.pt")["b"].any()
    with pytest.raises(fastconv.FastconvError, match=r"data\.pkl is damaged"):
        read_weights(tmp_path / "in.pt")


def test_a_record_that_points_at_another_is_refused(tmp_path):
    torch.save({"a": torch.zeros(4), "b": torch.ones(4)}, tmp_path / "in.pt")
    data = bytearray((tmp_path / "in.pt").read_bytes())
    first, second = (data.rindex(name) for name in (b"in/data/0", b"in/data/1"))
    data[second - 4 : second] = data[first - 4 : first]
    (tmp_path / "in.pt").write_bytes(data)
    with pytest.raises(fastconv.FastconvError, match="damaged"):
        read_weights(tmp_path / "in.pt")


def test_a_big_endian_archive_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.pt", "w") as archive:
        archive.writestr("in/data.pkl", pickle.dumps({}, 2))
        archive.writestr("in/byteorder", "big")
    with pytest.raises(fastconv.FastconvError, match="big-endian"):
        read_weights(tmp_path / "in.pt")


PLAIN = {
    "é": [None, True, 0, 255, 256, -1, 2**31, -(2**70), 1.5],
    3: ((), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)),
    "": {},
}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_plain_data_agree_with_pythons(protocol):
    value = {"plain": PLAIN, "same": PLAIN, "many": [str(n % 300) for n in range(1500)]}
    assert read_pickle(pickle.dumps(value, protocol), "sample").value == value
    assert pickle.loads(pickle_bytes(value)) == value


def test_a_template_is_written_as_its_filled_value():
    template = Template({"size": Instance(Global("torch", "Size"), (...,)), "name": ...})
    values = [Instance(template, ((n, 2), f"n{n % 2}")) for n in range(3)]
    assert pickle.loads(pickle_bytes(values)) == [{"size": torch.Size((n, 2)), "name": f"n{n % 2}"} for n in range(3)]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_does_not(zipped, tmp_path):
    trap, keywords = MakesFolder(tmp_path / "ran"), {"_use_new_zipfile_serialization": zipped}
    tensors = write_llama(tmp_path / "beside")
    as_bin(tmp_path / "beside", lambda weights: {"state_dict": weights, "hook": trap}, **keywords)
    fastconv.convert(tmp_path / "beside", tmp_path / "out", "hf")
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)

    write_llama(tmp_path / "instead")
    path = as_bin(tmp_path / "instead", lambda weights: weights | {"model.norm.weight": trap}, **keywords)
    assert "mkdir" in refusal(tmp_path / "instead")
    assert not trap.path.exists()
    torch.load(path, weights_only=False)
    assert trap.path.exists()


@pytest.mark.slow
def test_a_tensor_and_offsets_beyond_4_gib_in_both_directions(tmp_path):
    """The embedding alone exceeds 4 GiB, and the other tensors lie after it."""
    dim, vocab = 48, 2**32 // 96 + 8
    if shutil.disk_usage(tmp_path).free < 10 << 30:
        pytest.skip("needs 10 GiB of disk")
    write_sparse(tmp_path / "hf", {"model_type": "llama", **SIZES, "vocab_size": vocab, "tie_word_embeddings": True})
    embedding, norm = "model.embed_tokens.weight", "model.norm.weight"
    marks = {(embedding, 0): 1.0, (embedding, 2**30): 2.0, (embedding, vocab * dim - 1): 3.0, (norm, 5): 4.0}
    path = tmp_path / "hf/model.safetensors"
    with path.open("r+b") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
        for (key, index), value in marks.items():
            stream.seek(8 + length + header[key]["data_offsets"][0] + 2 * index)
            stream.write(struct.pack("<f", value)[2:])
    try:
        fastconv.convert(tmp_path / "hf", tmp_path / "tune", "torchtune", sync=False)
        assert_valid_zips(tmp_path / "tune")
        loaded = torch.load(tmp_path / "tune/model-00001-of-00001.bin", weights_only=True, mmap=True)
        names = {embedding: "tok_embeddings.weight", norm: "norm.scale"}
        assert {(key, index): loaded[names[key]].flatten()[index].item() for key, index in marks} == marks
        del loaded
        fastconv.convert(tmp_path / "tune", tmp_path / "back", "hf", sync=False)
        with safe_open(tmp_path / "back/model.safetensors", "pt") as file:
            assert {(key, index): file.get_tensor(key).flatten()[index].item() for key, index in marks} == marks
    finally:
        shutil.rmtree(tmp_path)
