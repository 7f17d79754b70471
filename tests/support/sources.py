"""A small checkpoint in every format, and ways to save its files again as other tools do."""

import shutil
import zipfile

import torch
from safetensors.torch import load_file

import fastconv
from tests.support.checkpoints import DATA, read_hf
from tests.support.models import write_llama
from tests.support.video import load_rank, save_layerzero

LAYOUTS = {
    "hf": {"max_shard_size": "40KB"},
    "meta": {"tp": 2},
    "torchtune": {},
    "nanotron": {"tp": 2, "options": {"rope_interleaved": True}},
    "megatron": {"tp": 2},
    "megatron-dist": {"tp": 2},
    "rtp-llm": {"tp": 2},
}
FORMATS = (*LAYOUTS, "mindspeed-mm", "layerzero")


def write_source(format, folder):
    """Returns the Hugging Face tensors that it holds. Formats with a config of their own get no fastconv.json."""
    if format in LAYOUTS:
        tensors = write_llama(folder.parent / "original")
        fastconv.convert(folder.parent / "original", folder, format, sync=False, **LAYOUTS[format])
        if format != "torchtune":  # Nothing else records its rotary order.
            (folder / "fastconv.json").unlink()
        return tensors
    case = DATA / "mm-wan-t2v"
    if format == "layerzero":
        save_layerzero(folder / "iter_0000001", load_rank(case / "tp1pp1")["model"], 2)
    else:
        shutil.copytree(case / "tp1pp1", folder)
    shutil.copy(case / "hf/config.json", folder)
    return {key: tensor.float() if format == "layerzero" else tensor for key, tensor in read_hf(case / "hf").items()}


def as_bin(folder, edit=lambda tensors: tensors, **keywords):
    """Replaces model.safetensors with pytorch_model.bin."""
    torch.save(edit(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin", **keywords)
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


def rezip(path, method=zipfile.ZIP_STORED):
    """As a zip tool would: reordered, unaligned, with a folder entry and a comment."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.comment = b"packed again"
        archive.writestr(next(iter(records)).split("/")[0] + "/", b"")
        for name, data in records.items():
            archive.writestr(name, data)
