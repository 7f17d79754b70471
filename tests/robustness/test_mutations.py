"""Whatever is done to a file, a conversion succeeds or raises FastconvError. Set FASTCONV_FUZZ_ROUNDS to try harder."""

import os
import random
import shutil
import zipfile

import pytest
import torch

import fastconv
from fastconv.io.pickle_reader import read_pickle
from fastconv.io.pickle_writer import pickle_bytes
from tests.support import mutations as m
from tests.support.checkpoints import DATA, assert_same_tensors, read_hf
from tests.support.models import write_llama
from tests.support.sources import LAYOUTS, as_bin, rezip, write_source

ROUNDS = int(os.environ.get("FASTCONV_FUZZ_ROUNDS", "25"))


def with_record(folder):
    write_llama(folder.parent / "original")
    fastconv.convert(folder.parent / "original", folder, "megatron", sync=False)


def copy_of(case):
    return lambda folder: shutil.copytree(DATA / case, folder)


def training_run(case):
    def build(folder):
        shutil.copytree(DATA / "training" / case, folder)
        shutil.copy((DATA / "training" / case).parent / "hf/config.json", folder)

    return build


def saved(format):
    return lambda folder: write_source(format, folder)


def dist_with_only_args(folder):
    write_source("megatron-dist", folder)
    next(folder.glob("*/run_config.yaml")).unlink()


def torch_saved(method=None, **keywords):
    def build(folder):
        write_llama(folder)
        path = as_bin(folder, **keywords)
        if method is not None:
            rezip(path, method)

    return build


PICKLE_BYTES, PICKLE_VALUES = m.in_pickle(m.scrambled), m.in_pickle(m.pickle_values)
# The checkpoint, the files to choose from, and what to do to one.
CASES = {
    "safetensors-bytes": (write_llama, "*.safetensors", m.safetensors_bytes),
    "safetensors-values": (write_llama, "*.safetensors", m.safetensors_values),
    "zip": (torch_saved(), "*.bin", m.zip_bytes),
    "zip-deflated": (torch_saved(zipfile.ZIP_DEFLATED), "*.bin", m.scrambled),
    "pickle-bytes": (torch_saved(), "*.bin", PICKLE_BYTES),
    "pickle-protocol-4": (torch_saved(pickle_protocol=4), "*.bin", PICKLE_BYTES),
    "pickle-values": (torch_saved(), "*.bin", PICKLE_VALUES),
    "legacy": (torch_saved(_use_new_zipfile_serialization=False), "*.bin", m.head_bytes),
    "config-bytes": (write_llama, "config.json", m.scrambled),
    "config-llama": (copy_of("llama-meta31/hf"), "config.json", m.json_settings),
    "config-qwen2": (copy_of("rtp-qwen2-tied/hf"), "config.json", m.json_settings),
    "config-mixtral": (copy_of("megatron-mixtral/hf"), "config.json", m.json_settings),
    "config-bloom": (copy_of("rtp-bloom-noprefix/rtp-llm-tp2"), "config.json", m.json_settings),
    "config-video": (copy_of("mm-cogvideox/hf"), "config.json", m.json_settings),
    "video-shapes": (copy_of("mm-cogvideox/tp2pp2"), "*/*/*.pt", PICKLE_VALUES),
    "index": (saved("hf"), "*.index.json", m.json_values),
    "record": (with_record, "fastconv.json", m.json_values),
    "meta-params": (saved("meta"), "params.json", m.json_settings),
    "meta-shards": (saved("meta"), "*.pth", PICKLE_VALUES),
    "torchtune": (saved("torchtune"), "*.bin", PICKLE_VALUES),
    "nanotron-config": (saved("nanotron"), "model_config.json", m.json_settings),
    "nanotron-metadata": (saved("nanotron"), "**/*.safetensors", m.safetensors_values),
    "nanotron-bytes": (saved("nanotron"), "**/*.safetensors", m.safetensors_bytes),
    "megatron": (saved("megatron"), "*/*/*.pt", PICKLE_VALUES),
    "megatron-tracker": (saved("megatron"), "*.txt", m.scrambled),
    "dist-index-bytes": (copy_of("megatron-mixtral/dist-tp1pp2ep2"), "*/.metadata", m.scrambled),
    "dist-index-values": (saved("megatron-dist"), "*/.metadata", m.pickle_values),
    "dist-chunks": (saved("megatron-dist"), "*/__?_0.distcp", m.zip_bytes),
    "dist-args": (dist_with_only_args, "*/common.pt", PICKLE_VALUES),
    "rtp-index": (saved("rtp-llm"), "*.index.json", m.json_values),
    "layerzero": (saved("layerzero"), "*/*.pt", PICKLE_VALUES),
    "dcp-index": (training_run("titan-qwen3-moe/v0.2.2"), "*/.metadata", m.pickle_values),
    "dtensors": (training_run("train-mixtral/verl-anydim"), "*.pt", PICKLE_VALUES),
    "sharded-tensors": (training_run("train-tied/verl-shardedtensor"), "*.pt", PICKLE_VALUES),
    "zero-2": (training_run("zero2-aligned/zero2"), "*/*.pt", PICKLE_VALUES),
    "zero-3": (training_run("zero3-tied/zero3"), "*/*.pt", PICKLE_VALUES),
    "zero-tag": (training_run("zero3-tied/zero3"), "latest", m.scrambled),
}
# Their structure is redundant or checksummed, so damage to it must never change a weight.
SELF_CHECKING = ("zip", "zip-deflated", "index", "dist-chunks", "rtp-index", "nanotron-metadata")


def fuzz(case, tmp_path, rounds):
    build, pattern, mutate = CASES[case]
    source, out = tmp_path / "source", tmp_path / "out"
    build(source)
    is_video = case in ("config-video", "video-shapes", "layerzero")
    targets = ["hf"] if case in SELF_CHECKING else ["mindspeed-mm"] if is_video else [*LAYOUTS]
    fastconv.convert(source, tmp_path / "clean", targets[0], sync=False)
    files, refused = sorted(source.glob(pattern)), 0
    for seed in range(rounds):
        rng = random.Random(f"{case} {seed}")
        with m.mutated(rng.choice(files), mutate, rng):
            try:
                fastconv.convert(source, out, rng.choice(targets), sync=False, threads=1)
            except fastconv.FastconvError as error:
                assert error.exit_status == 2 and not out.exists(), f"seed {seed}"
                refused += 1
                continue
            except Exception as error:
                raise AssertionError(f"seed {seed} raised {type(error).__name__}") from error
        if case in SELF_CHECKING:
            assert_same_tensors(read_hf(out), read_hf(tmp_path / "clean"))
        shutil.rmtree(out)
    assert refused


@pytest.mark.parametrize("case", CASES)
def test_only_fastconv_errors_come_out(case, tmp_path):
    fuzz(case, tmp_path, ROUNDS)


def test_kernels_stay_inside_their_buffers_whatever_the_strides(backend, tmp_path):
    """Any offset and strides that fit their storage give what torch gives, and any that do not are refused."""
    key, source, rng = "model.layers.0.mlp.down_proj.weight", tmp_path / "source", random.Random(0)
    tensors = write_llama(source, num_hidden_layers=1)
    path, outcomes = as_bin(source), set()
    for round in range(12):
        offset, strides = rng.choice([0, 0, 1, 5]), (rng.choice([0, 1, 2, 79, 80, 81]), rng.choice([0, 1, 1, 48, 49]))

        def restride(_, data, offset=offset, strides=strides):
            root = read_pickle(data, "sample").value
            storage, _, shape, _, *rest = root[key].args
            root[key].args = (storage, offset, shape, strides, *rest)
            return pickle_bytes(root)

        fits = offset + 47 * strides[0] + 79 * strides[1] < tensors[key].numel()
        outcomes.add(fits)
        with m.mutated(path, m.in_pickle(restride), rng):
            out, keywords = tmp_path / str(round), {"dtype": "fp32", "device": backend.device, "sync": False}
            if fits:
                fastconv.convert(source, out, "hf", **keywords)
                assert torch.equal(read_hf(out)[key], tensors[key].as_strided((48, 80), strides, offset).float())
            else:
                with pytest.raises(fastconv.FastconvError, match="reaches beyond"):
                    fastconv.convert(source, out, "hf", **keywords)
    assert outcomes == {True, False}
