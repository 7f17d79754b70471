"""Whatever is done to a GGUF file or to a tokenizer, a conversion succeeds or raises FastconvError."""

import math
import random
import shutil

import pytest

import fastconv
from fastconv.io.gguf import frame_gguf, read_gguf
from fastconv.io.view import File
from tests.robustness.test_mutations import ROUNDS
from tests.support import mutations as m
from tests.support.gguf import CASES, reader

ODD_SETTINGS = (
    True,
    0,
    -1,
    1,
    2,
    3,
    7,
    64,
    10_000,
    2**31,
    2**61,
    0.5,
    -2.0,
    1e38,
    1e-40,
    math.nan,
    math.inf,
    "",
    "yarn",
)
EXTRA_KEYS = (
    "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length", "rope.dimension_count",
    "expert_count", "attention.sliding_window", "attention.key_length",
)  # fmt: skip


def header_bytes(path):
    """Aims at the settings and the list of tensors, on either side of the tokenizer."""
    opened = reader(path)
    places = [
        *range(opened.fields["tokenizer.ggml.model"].offset),
        *range(opened.tensors[0].field.offset, opened.data_offset),
    ]
    return lambda rng, data: m.scrambled(rng, data, places)


def header_values(path):
    settings, tensors = read_gguf(File.at(path))
    prefix, start = f"{settings['general.architecture']}.", next(iter(tensors.values())).offset
    keys = [key for key in settings if not key.startswith("tokenizer.")] + [prefix + key for key in EXTRA_KEYS]

    def mutate(rng, data):
        key = rng.choice(keys)
        changed = settings | {key: rng.choice(ODD_SETTINGS)}
        if rng.random() < 0.2:
            del changed[key]
        frame = frame_gguf(changed, list(tensors))
        ((_, header),) = frame.records([])
        return header.ljust(frame.offsets[0], b"\0") + data[start:]

    return mutate


def assert_only_refusals(source, path, mutate, to, **keywords):
    out, refused = source.parent / "out", 0
    for seed in range(ROUNDS):
        with m.mutated(path, mutate, random.Random(f"{path.name} {seed}")):
            try:
                fastconv.convert(source, out, to, sync=False, threads=1, **keywords)
                shutil.rmtree(out)
            except fastconv.FastconvError as error:
                assert error.exit_status == 2 and not out.exists(), f"seed {seed}"
                refused += 1
            except Exception as error:
                raise AssertionError(f"seed {seed} raised {type(error).__name__}") from error
    assert refused


@pytest.mark.parametrize(
    ("case", "mutation", "to"),
    [
        ("llama3", header_bytes, "hf"),
        ("qwen3moe", header_bytes, "gguf"),
        *((case, header_values, "gguf") for case in ("llama3", "phi3", "gemma3", "qwen3moe")),
    ],
)
def test_a_damaged_header(case, mutation, to, tmp_path):
    fastconv.convert(CASES / case / "hf", tmp_path / "whole", "gguf", quant="q4_0", sync=False)
    (tmp_path / "bare").mkdir()
    path = (tmp_path / "whole/model.gguf").rename(tmp_path / "bare/model.gguf")
    assert_only_refusals(path.parent, path, mutation(path), to, dtype="bf16")


@pytest.mark.parametrize(
    ("case", "name", "mutate"),
    [
        ("llama3", "tokenizer.json", m.json_values),
        ("phi3", "added_tokens.json", m.json_values),
        ("llama3", "tokenizer_config.json", m.json_values),
        ("phi3", "tokenizer.model", m.scrambled),
        *((case, "config.json", m.json_settings) for case in ("llama3", "phi3", "gemma3")),
    ],
)
def test_a_damaged_tokenizer_or_config(case, name, mutate, tmp_path):
    source = shutil.copytree(CASES / case / "hf", tmp_path / "source")
    assert_only_refusals(source, source / name, mutate, "gguf")
