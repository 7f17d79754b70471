"""Files as people really have them. Untidy ones give the clean result; broken ones, one message and no output."""

import argparse
import fractions
import json
import os
import shutil
import struct
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fastconv
from tests.support.checkpoints import assert_same_tensors, edit_json, load_torch, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import write_llama
from tests.support.sources import FORMATS, as_bin, rezip, write_source

WEIGHTS, INDEX, NORM = "model.safetensors", "model.safetensors.index.json", "model.norm.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"


def stale(tensors):
    return {key: -tensor for key, tensor in tensors.items()}


def transposed(tensors):
    return {key: tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor for key, tensor in tensors.items()}


def in_one_storage(tensors):
    """At odd offsets, as trainers with flat parameters save them."""
    views = {}
    for dtype in {tensor.dtype for tensor in tensors.values()}:
        like = {key: tensor for key, tensor in tensors.items() if tensor.dtype == dtype}
        flat, at = torch.ones(sum(tensor.numel() + 2 for tensor in like.values()), dtype=dtype), 1
        for key, tensor in like.items():
            views[key] = flat[at : at + tensor.numel()].view(tensor.shape).copy_(tensor)
            at += tensor.numel() + 2
    return views


def prefixed(prefix):
    return lambda tensors: {prefix + key: tensor for key, tensor in tensors.items()}


def wrapped_layers(tensors):
    """As compiling and checkpointing each layer names them."""
    return {key.replace(".0.", ".0._checkpoint_wrapped_module._orig_mod.", 1): t for key, t in tensors.items()}


def parameters(tensors):
    return OrderedDict((key, torch.nn.Parameter(tensor)) for key, tensor in tensors.items())


def in_wrapper(tensors):
    extras = {"epoch": 3, "seen": {1, 2}, "args": argparse.Namespace(lr=0.1), "loss": np.float64(0.5)}
    return {**extras, "optimizer": {"state": stale(tensors)}, "state_dict": tensors}


def state_dict(tensors):
    ordered = OrderedDict(tensors)
    ordered._metadata = OrderedDict({"": {"version": 1}})
    return ordered


def bin_file(edit=dict, **keywords):
    return lambda folder: as_bin(folder, edit, **keywords)


def edited(edit):
    return lambda folder: save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def without(key):
    return edited(lambda tensors: {name: tensor for name, tensor in tensors.items() if name != key})


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def shard(number):
    return f"model-{number:05d}-of-00003.safetensors"


def sharded(folder, name=shard, save=save_file, index=INDEX):
    tensors = load_file(folder / WEIGHTS)
    places = {key: name(number % 3 + 1) for number, key in enumerate(tensors)}
    for file in set(places.values()):
        save({key: tensors[key] for key in places if places[key] == file}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()
    return folder


def stray_shard(folder):
    save_file(stale(load_file(folder / WEIGHTS)), folder / "model-00004-of-00004.safetensors")
    sharded(folder)


def duplicate_across_shards(folder):
    sharded(folder)
    first, last = (load_file(folder / shard(n)) for n in (1, 3))
    save_file(last | stale(first), folder / shard(3))


def duplicate_that_the_index_forgot(folder):
    duplicate_across_shards(folder)
    places = read_json(folder / INDEX)["weight_map"]
    del places[next(key for key in places if places[key] == shard(1))]
    edit_json(folder / INDEX, weight_map=places)


def zip64(folder):
    path = as_bin(folder)
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        rezip(path)


def no_checksums(folder):
    torch.serialization.set_crc32_options(False)
    try:
        as_bin(folder)
    finally:
        torch.serialization.set_crc32_options(True)


def from_gpu(folder):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:1"):
        assert b"cuda:1" in as_bin(folder, parameters).read_bytes()


def edit_header(folder, edit):
    data = (folder / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)  # The data starts at an odd offset.
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text + data[end:])


def overlapping(header):
    header["model.layers.0.post_attention_layernorm.weight"] = header["model.layers.0.input_layernorm.weight"]


def clutter(folder):
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / "optimizer.pt")
    torch.save(argparse.Namespace(lr=0.1), folder / "training_args.bin")
    apple_doubles(folder)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def apple_doubles(folder):
    for path in list(folder.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X" + bytes(100))
        path.with_name(".DS_Store").write_bytes(bytes(10))


def windows_text(encoding):
    def save_again(folder):
        for path in files_in(folder):
            if path.suffix in (".json", ".txt"):
                path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))

    return save_again


def cut(path, keep=0.5):
    os.truncate(path, int(path.stat().st_size * keep))


def index_outside(folder):
    shutil.copytree(folder, folder.parent / "clean")
    places = dict.fromkeys(load_file(folder / WEIGHTS), f"../clean/{WEIGHTS}")
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()


UNTIDY = {
    "sharded": sharded,
    "bin": bin_file(state_dict),
    "bin-sharded": lambda f: sharded(f, "pytorch_model-{}.bin".format, torch.save, "pytorch_model.bin.index.json"),
    "bin-legacy": bin_file(_use_new_zipfile_serialization=False),
    "bin-and-safetensors": lambda f: torch.save(stale(load_file(f / WEIGHTS)), f / "pytorch_model.bin"),
    "stray-shard": stray_shard,
    "duplicate-across-shards": duplicate_across_shards,
    "bin-transposed": bin_file(transposed),
    "bin-shared-storage": bin_file(in_one_storage),
    "bin-wrapper": bin_file(in_wrapper),
    "bin-nested-wrappers": bin_file(lambda tensors: {"model": {"module": tensors}, "step": 1}),
    "bin-cuda-parameters": from_gpu,
    "bin-protocol-4": bin_file(pickle_protocol=4),
    "bin-deflated": lambda f: rezip(as_bin(f), zipfile.ZIP_DEFLATED),
    "bin-zip64": zip64,
    "bin-no-crc": no_checksums,
    "bin-misnamed": lambda f: as_bin(f).rename(f / WEIGHTS),
    "prefix-module": edited(prefixed("module.")),
    "prefix-orig-mod": edited(prefixed("_orig_mod.module._orig_mod.")),
    "wrapped-layers": edited(wrapped_layers),
    "rotary-inv-freq": edited(lambda t: t | {"model.layers.1.self_attn.rotary_emb.inv_freq": torch.ones(3)}),
    "config-4x": config(torch_dtype="float32", rope_theta=10000, rope_scaling=None),
    "config-5x": config(dtype="bfloat16", head_dim=6, rope_parameters={"rope_type": "default", "rope_theta": 1e4}),
    "config-nan": config(training_loss=float("nan")),
    "unaligned-data": lambda f: edit_header(f, lambda header: header.pop("__metadata__")),
    "trainer-clutter": clutter,
}
BROKEN = {
    "lfs-pointer": (lambda f: (f / WEIGHTS).write_bytes(LFS_POINTER), WEIGHTS, "LFS"),
    "truncated-shard": (lambda f: cut(sharded(f) / shard(2)), shard(2), "cut short"),
    "missing-shard": (lambda f: (sharded(f) / shard(3)).unlink(), shard(3), "missing"),
    "unlisted-duplicate": (duplicate_that_the_index_forgot, shard(1), shard(3)),
    "broken-record-link": (lambda f: (f / "fastconv.json").symlink_to("gone"), "fastconv.json", "link"),
    "bin-truncated": (lambda f: cut(as_bin(f)), "pytorch_model.bin", "cut short"),
    "legacy-truncated": (lambda f: cut(as_bin(f, _use_new_zipfile_serialization=False)), "model.bin", "cut short"),
    "missing-tensor": (without("model.layers.1.mlp.up_proj.weight"), "model.layers.1.mlp.up_proj.weight"),
    "missing-untied-head": (without("lm_head.weight"), "lm_head.weight"),
    "extra-tensor": (
        edited(lambda t: t | {"model.layers.0.mlp.extra.weight": torch.ones(1, 48)}),
        "model.layers.0.mlp.extra.weight",
    ),
    "two-spellings": (edited(lambda t: t | {f"module.{NORM}": -t[NORM]}), NORM, "Keep one"),
    "config-wrong-size": (config(intermediate_size=96), "mlp", "96"),
    "config-too-few-layers": (config(num_hidden_layers=1), "model.layers.1"),
    "config-truncated": (lambda f: cut(f / "config.json"), "config.json", "not valid JSON"),
    "config-empty": (lambda f: cut(f / "config.json", 0), "config.json", "empty"),
    "config-comma": (lambda f: (f / "config.json").write_text('{\n"a": 1,\n}'), "config.json", "comma"),
    "config-comment": (lambda f: (f / "config.json").write_text('{// Mine\n"a": 1}'), "line 1", "comments"),
    "config-number-as-text": (config(hidden_size="48"), "config.json", "hidden_size is '48'"),
    "empty-folder": (lambda f: [path.unlink() for path in files_in(f)], "source", "no checkpoint"),
    "empty-file": (lambda f: cut(f / WEIGHTS, 0), WEIGHTS, "empty"),
    "index-outside-folder": (index_outside, f"../clean/{WEIGHTS}"),
    "header-beyond-file": (lambda f: os.truncate(f / WEIGHTS, 100), WEIGHTS, "cut short"),
    "overlapping-offsets": (lambda f: edit_header(f, overlapping), WEIGHTS, "layernorm.weight"),
    "pickle-foreign-global": (bin_file(lambda t: t | {NORM: fractions.Fraction(1, 2)}), NORM, "Fraction"),
    "named-pipe": (lambda f: ((f / WEIGHTS).unlink(), os.mkfifo(f / WEIGHTS)), WEIGHTS, "expected a file"),
}


@pytest.mark.parametrize("case", UNTIDY)
def test_an_untidy_hf_folder_gives_the_clean_result(case, tmp_path):
    tensors = write_llama(tmp_path / "source")
    UNTIDY[case](tmp_path / "source")
    fastconv.convert(tmp_path / "source", tmp_path / "out", "hf", sync=False)
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    written = read_json(tmp_path / "out/config.json")
    assert (written["rope_theta"], written["head_dim"], written["dtype"]) == (10000, 6, "bfloat16")


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_hf_folder_is_refused_by_name(case, tmp_path):
    damage, *names = BROKEN[case]
    write_llama(tmp_path / "source")
    damage(tmp_path / "source")
    message = refusal(tmp_path / "source")
    assert all(name in message for name in names), message


def test_counts_written_with_a_point_come_out_as_integers(tmp_path):
    write_llama(tmp_path / "source")
    edit_json(
        tmp_path / "source/config.json", hidden_size=48.0, num_hidden_layers=2.0, eos_token_id=2.0, rope_theta=5.0
    )
    fastconv.convert(tmp_path / "source", tmp_path / "out", "hf", sync=False)
    written = read_json(tmp_path / "out/config.json")
    names = ("hidden_size", "num_hidden_layers", "eos_token_id", "rope_theta")
    assert [repr(written[name]) for name in names] == ["48", "2", "2", "5.0"]


def test_a_record_of_an_unknown_format_is_not_ignored(tmp_path):
    """Without it, q and k would be read in the wrong order."""
    write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "tune", "torchtune", options={"triton_kernel": True}, sync=False)
    edit_json(tmp_path / "tune/fastconv.json", format="Torchtune")
    assert "fastconv.json: format Torchtune" in refusal(tmp_path / "tune")


def test_the_command_gives_one_message_and_status_2(tmp_path):
    write_llama(tmp_path / "source")
    cut(tmp_path / "source" / WEIGHTS)
    result = run("convert", tmp_path / "source", tmp_path / "out", "--to", "meta")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert os.listdir(tmp_path) == ["source"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {format: tmp_path_factory.mktemp(format) / "source" for format in FORMATS}
    return {format: (folder, write_source(format, folder)) for format, folder in folders.items()}


@pytest.fixture
def source(format, originals, tmp_path):
    return shutil.copytree(originals[format][0], tmp_path / "modèles d'été [v2] 模型" / "my model*")


@pytest.fixture
def assert_clean(format, originals, source):
    def check():
        out = source.parent / "sortie é"
        assert fastconv.convert(source, out, "hf", sync=False).source_format == format
        assert_same_tensors(read_hf(out), originals[format][1])
        assert all(not path.is_symlink() and path.stat().st_mode & 0o200 for path in out.iterdir())

    return check


def hub_cache(folder):
    (folder / "tokenizer.json").write_text("{}")
    blobs = folder.parent / "blobs"
    blobs.mkdir()
    for number, path in enumerate(files_in(folder)):
        path.symlink_to(os.path.relpath(path.rename(blobs / f"{number:064x}"), path.parent))


HABITS = {
    "bom-crlf": windows_text("utf-8-sig"),
    "utf-16": windows_text("utf-16"),
    "hub-cache": hub_cache,
    "copied-through-macos": apple_doubles,
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_survives_how_folders_are_kept(habit, source, assert_clean):
    HABITS[habit](source)
    assert_clean()


@pytest.mark.parametrize("format", FORMATS)
def test_a_read_only_source_is_left_untouched(source, assert_clean):
    """Permissions do not stop root, so the times are compared too."""
    (source / "tokenizer.json").write_text("{}")
    paths = [source, *source.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = [(path, path.stat().st_ctime_ns) for path in paths]
    assert_clean()
    assert [(path, path.stat().st_ctime_ns) for path in (source, *source.rglob("*"))] == before


def resaved(edit=dict, **keywords):
    def save_again(path):
        content = load_torch(path)
        content = content | {"model": edit(content["model"])} if "model" in content else edit(content)
        torch.save(content, path, **keywords)

    return save_again


SAVES = {
    "transposed": resaved(transposed),
    "shared-storage": resaved(in_one_storage),
    "parameters": resaved(parameters, pickle_protocol=4),
    "prefix": resaved(prefixed("module._orig_mod.module.")),
    "wrapped-layers": resaved(wrapped_layers),
    "legacy": resaved(_use_new_zipfile_serialization=False),
    "deflated": lambda path: rezip(path, zipfile.ZIP_DEFLATED),
}


def torch_files(folder):
    found = [path for path in files_in(folder) if path.suffix in (".pt", ".pth", ".bin")]
    assert found
    return found


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("format", ["meta", "torchtune", "megatron", "mindspeed-mm"])
def test_every_torch_format_survives_how_tensors_are_saved(save, source, assert_clean):
    for path in torch_files(source):
        SAVES[save](path)
    assert_clean()


@pytest.mark.parametrize("format", ["meta", "torchtune"])
def test_flat_state_dicts_may_be_wrapped(source, assert_clean):
    for path in torch_files(source):
        resaved(in_wrapper)(path)
    assert_clean()


DAMAGE = {
    "cut": (cut, ""),
    "empty": (lambda path: cut(path, 0), ""),
    "lfs-pointer": (lambda path: path.write_bytes(LFS_POINTER), "LFS"),
    "dangling-link": (lambda path: (path.unlink(), path.symlink_to("../blobs/gone")), "missing"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_names_its_damaged_file(damage, source):
    path = max(files_in(source), key=lambda path: (path.suffix != "", path.stat().st_size))
    DAMAGE[damage][0](path)
    message = refusal(source)
    assert path.name in message and DAMAGE[damage][1] in message, message
