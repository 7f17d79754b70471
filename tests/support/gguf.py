"""Reads GGUF files with the `gguf` package, and makes the models that tests/data/gguf has llama.cpp's answers for."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch

from fastconv.io.gguf import read_gguf
from fastconv.io.view import File
from tests.support.checkpoints import DATA
from tests.support.models import llama_shapes, save_hf

CASES = DATA / "gguf"
MIXES = ("q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k")
NO_VOCAB = {"no_vocab": True}

_COMPARED_LABELS = ("general.architecture", "general.file_type", "general.quantization_version")


def source_of(case, tmp_path):
    """A copy that the test may edit."""
    return shutil.copytree(CASES / case / "hf", tmp_path / "source")


def reader(path):
    from gguf import GGUFReader  # Not at the top, since the GPU's tests must run without it.

    return GGUFReader(path / "model.gguf" if Path(path).is_dir() else path)


def settings_of(path):
    return {name: field.contents() for name, field in reader(path).fields.items()}


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def tensor_digests(path):
    """Each tensor's type, shape and a digest of its bytes."""
    return {
        t.name: f"{t.tensor_type.name} {t.shape.tolist()} {_digest(t.data.tobytes())}" for t in reader(path).tensors
    }


def tensor_digests_by_own_reader(folder):
    """The same, where the `gguf` package may be missing."""
    data, found = (folder / "model.gguf").read_bytes(), {}
    for entry, view in read_gguf(File.at(folder / "model.gguf")).tensors.items():
        digest = _digest(data[view.offset : view.offset + entry.size])
        found[entry.name] = f"{entry.type.name.upper()} {list(entry.shape[::-1])} {digest}"
    return found


def setting_digests(path):
    """Each setting's type and value, or a digest of a long one. The other `general` keys are labels."""
    found = {}
    for name, field in reader(path).fields.items():
        if name in _COMPARED_LABELS or not name.startswith(("general.", "GGUF.")):
            text = json.dumps(field.contents())
            found[name] = f"{field.types[-1].name} {text if len(text) < 40 else _digest(text.encode())}"
    return found


def values_of(path):
    from gguf import dequantize

    return {t.name: torch.from_numpy(dequantize(t.data, t.tensor_type).copy()) for t in reader(path).tensors}


def _awkward_rows(random):
    """Makers of rows for each branch of the quantizers: zeros, ties, one sign, flat runs, and scales that underflow."""

    def normal(size):
        return random.standard_normal(size)

    def among(*values):
        return lambda size: random.choice(values, size)

    return [
        *[lambda size: normal(size) * 0.02] * 6,
        lambda size: random.standard_cauchy(size).clip(-1e3, 1e3),
        lambda size: np.abs(normal(size)),
        lambda size: -np.abs(normal(size)),
        lambda size: normal(size) * (random.random_sample(size) < 0.05),
        lambda size: normal(size) * np.repeat(10.0 ** random.randint(-42, 2, size // 16), 16),
        lambda size: normal(size) * np.repeat(10.0 ** random.randint(-9, 0, size // 32), 32),
        lambda size: np.where(np.arange(size) % 32, random.randint(-254, 255, size) / 2, 127),
        *(lambda size, power=power: normal(size) * 10.0**power for power in (-40, -37, -20, -15, -7, -5, 3)),
        *(among(*values) for values in ([0.0], [0.0, -0.0], [0.0, -0.0, 1], [-1, 1], [0.5], [-0.5], [-1, 2**-23 - 1])),
    ]


def write_awkward_llama(folder, dtype=torch.float32):
    """Rows of 256 and of 96 weights, in two layers, meet every type that a mix can choose."""
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 37}
    config = {"model_type": "llama", **sizes, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    makers, tensors = _awkward_rows(np.random.RandomState(0)), {}
    for key, shape in llama_shapes(config).items():
        rows = [makers[row % len(makers)](shape[1]) for row in range(shape[0])] if shape[1:] else np.ones(shape)
        tensors[key] = torch.from_numpy(np.array(rows, dtype=np.float32)).to(dtype)
    save_hf(folder, config, tensors)
    return tensors
