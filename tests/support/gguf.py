"""Reads GGUF files with the `gguf` package, and makes the models that tests/data/gguf has llama.cpp's answers for."""

import hashlib
import json
import shutil
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import fastconv
from fastconv.io.gguf import read_gguf
from fastconv.io.view import File
from tests.support.checkpoints import DATA
from tests.support.models import llama_shapes, save_hf

CASES = DATA / "gguf"
MIXES = ("q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k")
ALL_MIXES = (*MIXES, "q2_k", "q3_k_m", "q4_k_s", "iq4_xs", "iq4_nl")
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


def write_awkward_llama(folder, dtype=torch.float32, **changes):
    """Rows of 256 and of 96 weights, in two layers, meet nearly every type that a mix can choose."""
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 37}
    config = {"model_type": "llama", **sizes, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config |= changes
    makers, tensors = _awkward_rows(np.random.RandomState(0)), {}
    for key, shape in _with_experts(llama_shapes(config), config.get("num_local_experts")).items():
        rows = [makers[row % len(makers)](shape[1]) for row in range(shape[0])] if shape[1:] else np.ones(shape)
        tensors[key] = torch.from_numpy(np.array(rows, dtype=np.float32)).to(dtype)
    save_hf(folder, config, tensors)
    return tensors


def _with_experts(shapes, count):
    """As Mixtral has them."""
    if not count:
        return shapes
    result = {key: shape for key, shape in shapes.items() if ".mlp." not in key}
    for key, shape in shapes.items():
        layer, _, name = key.partition(".mlp.")
        if number := {"gate_proj.weight": 1, "down_proj.weight": 2, "up_proj.weight": 3}.get(name):
            result |= {f"{layer}.block_sparse_moe.experts.{expert}.w{number}.weight": shape for expert in range(count)}
            result[f"{layer}.block_sparse_moe.gate.weight"] = (count, shapes["model.norm.weight"][0])
    return result


# Changes to the awkward Llama that call on the rules for mixing: for depth, for grouped heads and for experts.
_EXPERTS = {"model_type": "mixtral", "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 128}
RULE_CASES = {
    "deep": {"num_hidden_layers": 16, "intermediate_size": 32, "num_attention_heads": 4, "tie_word_embeddings": True},
    "3-experts": _EXPERTS | {"num_local_experts": 3, "num_hidden_layers": 1, "intermediate_size": 256},
    "8-experts": _EXPERTS | {"num_local_experts": 8, "num_hidden_layers": 1},
}


def summary_of(digests):
    """How many tensors have each type, and one digest of them all."""
    types = Counter(digest.split()[0] for digest in digests.values())
    counts = " ".join(f"{count}x{name}" for name, count in sorted(types.items()))
    return f"{counts} {_digest(json.dumps(digests, sort_keys=True).encode())}"


def write_imatrix(path, source, without=("token_embd", "output")):
    """Importances over many orders of magnitude, with zeros among them. The second expert is never used.

    A name that ends in .dat gets the older form.
    """
    outputs = fastconv.plan(source, "gguf", options=NO_VOCAB).tensor_files[0].outputs
    shapes = {one.key: one.shape for one in outputs if one.shape[1:] and not one.key.startswith(without)}
    random, entries = np.random.RandomState(1), {}
    for name, (*stack, _, columns) in sorted(shapes.items()):
        shape = (*(stack or [1]), columns)
        sums = 10.0 ** random.randint(-3, 4, shape) * random.randint(0, 20, shape)
        sums[:, 16:32] = 0
        counts = [[0 if matrix == 1 else 3 + matrix] for matrix in range(shape[0])]
        entries[name] = sums.astype("<f4"), np.array(counts, "<f4")
    (_write_older_imatrix if path.suffix == ".dat" else _write_gguf_imatrix)(path, entries)
    return path


def _write_older_imatrix(path, entries):
    data = struct.pack("<i", len(entries))
    for name, (sums, _) in entries.items():
        data += struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 3, sums.size) + sums.tobytes()
    path.write_bytes(data + struct.pack("<ii", 3, 4) + b"text")


def _write_gguf_imatrix(path, entries):
    from gguf import GGUFWriter

    writer = GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 8)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
