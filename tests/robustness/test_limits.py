"""Input beyond a stated limit is refused in little memory and processor time."""

import io
import json
import struct
import sys
import zipfile

import pytest
import torch

from fastconv import FastconvError, limits
from fastconv.io import torch_files
from fastconv.io.allowance import STEPS
from fastconv.io.view import File
from tests.support.checkpoints import edit_json
from tests.support.measured import MB, measured
from tests.support.models import write_llama
from tests.support.sources import as_bin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def weights(data, size=0):
    def damage(folder):
        with (folder / "model.safetensors").open("wb") as stream:
            stream.write(data() if callable(data) else data)
            stream.truncate(size or None)

    return damage


def header(make):
    return weights(lambda: struct.pack("<Q", len(text := make())) + text)


def archive(make, method=zipfile.ZIP_STORED):
    def damage(folder):
        with zipfile.ZipFile(folder / "model.safetensors", "w", method, compresslevel=1) as file:
            for name, data in make().items():
                file.writestr(f"archive/{name}", data)

    return damage


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def huge_config(folder):
    with (folder / "config.json").open("r+b") as stream:
        stream.truncate(1 << 34)


def huge_pickle(folder):
    """A stored record of holes."""
    size, name = limits.MAX_PICKLE_BYTES + 1, b"archive/data.pkl"
    with (folder / "model.safetensors").open("wb") as stream:
        stream.write(struct.pack("<4s22xHH", b"PK\3\4", len(name), 0) + name)
        start = stream.seek(size, 1)
        stream.write(struct.pack("<4s16xIIH16x", b"PK\1\2", size, size, len(name)) + name)
        stream.write(struct.pack("<4s4xHHII2x", b"PK\5\6", 1, 1, 46 + len(name), start))


def many_records(folder):
    rows = struct.pack("<4s42x", b"PK\1\2") * (limits.MAX_TENSORS + 1)
    end = struct.pack("<4s4xHHII2x", b"PK\5\6", 0xFFFF, 0xFFFF, len(rows), 4)
    (folder / "model.safetensors").write_bytes(b"PK\3\4" + rows + end)


def many_tensors():
    return b"{%s}" % b",".join(b'"%d":0' % n for n in range(limits.MAX_TENSORS + 1))


def expanded(folder):
    as_bin(folder, lambda tensors: tensors | {"lm_head.weight": torch.zeros(1).expand(2**24, 2**24)})


def many_expanded(folder):
    """Each is within the limit."""
    as_bin(folder, lambda tensors: tensors | {str(n): torch.zeros(1).expand(2**23) for n in range(100)})


CASES = {
    "header-size": (weights(struct.pack("<Q", 1 << 33) + b"{", 1 << 34), limits.MAX_JSON_BYTES),
    "header-values": (header(lambda: b'{"a":[' + b"[]," * 30_000_000 + b"0]}"), limits.MAX_JSON_VALUES),
    "header-depth": (header(lambda: b'{"a":' + b"[" * 1_000_000), limits.MAX_JSON_DEPTH),
    "header-tensors": (header(many_tensors), limits.MAX_TENSORS),
    "config-size": (huge_config, limits.MAX_JSON_BYTES),
    "config-depth": (config(notes=json.loads("[" * 200 + "]" * 200)), limits.MAX_JSON_DEPTH),
    "zip-records": (many_records, limits.MAX_TENSORS),
    "inflated-size": (
        archive(lambda: {"data.pkl": b"}.", "data/0": bytes(160 * MB)}, zipfile.ZIP_DEFLATED),
        limits.MAX_INFLATION,
    ),
    "expanded-view": (expanded, limits.MAX_INFLATION),
    "expanded-views": (many_expanded, limits.MAX_INFLATION),
    "pickle-size": (huge_pickle, limits.MAX_PICKLE_BYTES),
    "pickle-steps": (archive(lambda: {"data.pkl": b"K\0" * limits.MAX_PICKLE_STEPS + b"."}), limits.MAX_PICKLE_STEPS),
    "pickle-depth": (archive(lambda: {"data.pkl": b"(" * 1_000_000}), limits.MAX_PICKLE_DEPTH),
    "layers": (config(num_hidden_layers=10**9), limits.MAX_LAYERS),
    "experts": (config(model_type="mixtral", num_local_experts=10**9), limits.MAX_EXPERTS),
    "model-tensors": (config(model_type="mixtral", num_local_experts=9999, num_hidden_layers=9999), limits.MAX_TENSORS),
    "hidden-size": (config(hidden_size=2**30), limits.MAX_HIDDEN_SIZE),
    "other-sizes": (config(vocab_size=2**40), limits.MAX_SIZE),
}
CAPS = {"AS": 600 * MB, "CPU": 30}


@pytest.mark.parametrize("case", CASES)
def test_refuses_beyond_the_limit(case, tmp_path):
    damage, limit = CASES[case]
    write_llama(tmp_path / "source")
    damage(tmp_path / "source")
    error = measured("convert", tmp_path / "source", tmp_path / "out", "hf", limits=CAPS, threads=1).error
    assert f" {limit:,}" in error and str(tmp_path / "source") in error
    assert not (tmp_path / "out").exists()


def test_refuses_too_many_ranks(tmp_path):
    write_llama(tmp_path)
    assert f"{limits.MAX_RANKS:,}" in measured("plan", tmp_path, "megatron", tp=10**9, limits=CAPS).error


@pytest.mark.parametrize("use", [b".", b"Ns."], ids=["value", "key"])
def test_endless_nesting_without_marks_does_not_overflow_the_stack(use, tmp_path):
    write_llama(tmp_path)
    archive(lambda: {"data.pkl": b"\x80\x02})" + b"\x85" * 300_000 + use})(tmp_path)
    assert "expected a dict of named tensors" in measured("plan", tmp_path, "hf", limits=CAPS).error


@pytest.mark.parametrize(
    ("records", "fault"),
    [({"data.pkl": b"}.", "data/0": bytes(40 * MB)}, "inflate"), ({"data.pkl": b"N" * 60_000 + b"."}, "steps")],
    ids=["inflated", "steps"],
)
def test_the_archives_of_one_file_share_its_limits(records, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_files, "STEPS", STEPS._replace(always=100_000))
    with zipfile.ZipFile(one := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in records.items():
            zipped.writestr(f"archive/{name}", data)
    (tmp_path / "__0_0.distcp").write_bytes(one.getvalue() * 2)
    file, size = File.at(tmp_path / "__0_0.distcp"), len(one.getvalue())
    torch_files.read_torch_zip(file, 0, size)
    with pytest.raises(FastconvError, match=fault):
        torch_files.read_torch_zip(file, size, size)
