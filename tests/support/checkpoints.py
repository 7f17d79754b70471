"""Reads and compares checkpoints with torch and safetensors alone, so that no answer depends on fastconv."""

import json
import pickle
import types
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file

DATA = Path(__file__).resolve().parents[1] / "data"


class _Absent:
    """Stands in for a class of a framework that is not installed."""

    def __init__(self, *args, **kwargs): ...
    def __setstate__(self, state): ...


class LenientUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return (
            super().find_class(module, name)
            if module.split(".")[0] in ("torch", "collections", "argparse")
            else _Absent
        )


def load_torch(file):
    module = types.SimpleNamespace(__name__="pickle", Unpickler=LenientUnpickler, load=pickle.load)
    return torch.load(file, map_location="cpu", pickle_module=module, weights_only=False)


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    """A value of `...` removes the field."""
    content = read_json(path) | changes
    Path(path).write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))


def read_hf(folder):
    return {key: t for file in sorted(Path(folder).glob("*.safetensors")) for key, t in load_file(file).items()}


def read_files(folder):
    """Every tensor of every file, as `file:key`."""
    tensors = {}
    for file in sorted(Path(folder).rglob("*")):
        if file.suffix in (".safetensors", ".pt", ".pth", ".bin"):
            content = load_file(file) if file.suffix == ".safetensors" else load_torch(file)
            tensors |= _flattened(content, str(file.relative_to(folder)))
    return tensors


def contents(folder):
    """The bytes of every file below a folder, hidden ones included."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def _flattened(value, name):
    if isinstance(value, dict):
        return {k: t for key, item in value.items() for k, t in _flattened(item, f"{name}:{key}").items()}
    return {name: value} if isinstance(value, torch.Tensor) else {}


def bits(tensor):
    """The same shape as integers, which compare -0.0 and NaN exactly."""
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().cpu().view(kinds[tensor.element_size()])


def assert_same_bits(got, want, name="tensor"):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    if not torch.equal(bits(got), bits(want)):
        at = tuple((bits(got) != bits(want)).nonzero()[0].tolist())
        raise AssertionError(f"{name} differs at {at}: {got[at].item()} instead of {want[at].item()}")


def assert_same_tensors(got, want):
    assert want, "there is nothing to compare with"
    assert sorted(got) == sorted(want)
    for key in want:
        assert_same_bits(got[key], want[key], key)


def assert_valid_zips(folder):
    """torch never checks a CRC32, so ask zipfile."""
    for file in Path(folder).rglob("*"):
        if file.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(file) as archive:
                assert archive.testzip() is None, file


def downloaded(model_id):
    """A small model's folder in the hub's cache. File by file, since some mirrors cannot list a commit."""
    from huggingface_hub import hf_hub_download, list_repo_files

    wanted = [name for name in list_repo_files(model_id) if name.endswith((".json", ".txt", "model.safetensors"))]
    paths = [Path(hf_hub_download(model_id, name)) for name in wanted if "/" not in name]
    return paths[0].parent
