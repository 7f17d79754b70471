"""fastconv.json beats a format's own settings, but never silently."""

import shutil

import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, edit_json, load_torch, read_json
from tests.support.golden import variants
from tests.support.models import write_llama

FORMATS = (
    "hf",
    "meta",
    "mistral",
    "nanotron",
    "megatron",
    "megatron-dist",
    "rtp-llm",
    "vllm",
    "torchtune",
    "mindspeed-mm",
)
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
UNUSUAL = [
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "eos_token_id": [2, 3], "note": float("nan")},
    {"rope_scaling": {"rope_type": "llama3", "factor": 32.0, **LLAMA3}, "tie_word_embeddings": True},
    {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1234.5}, "hidden_act": "gelu"},
    {"model_type": "mistral", "sliding_window": 7, "partial_rotary_factor": 0.5},
]


def edit(folder, name, **changes):
    if name.endswith(".json"):
        return edit_json(folder / name, **changes)
    content = load_torch(folder / name)
    vars(content["args"]).update(changes)
    return torch.save(content, folder / name)


@pytest.mark.parametrize(
    ("to", "name", "changes", "text"),
    [
        ("meta", "params.json", {"rope_theta": 5e5}, "rope_theta is 500000.0 instead of 10000.0"),
        ("meta", "params.json", {"use_scaled_rope": True}, "use_scaled_rope is True instead of False"),
        ("mistral", "params.json", {"sliding_window": 7}, "sliding_window is 7 instead of None"),
        ("nanotron", "model_config.json", {"rms_norm_eps": 0.5}, "rms_norm_eps is 0.5 instead of 1e-06"),
        ("megatron", "release/mp_rank_00/model_optim_rng.pt", {"rotary_base": 500000}, "rope_theta is 500000"),
        ("megatron", "release/mp_rank_00/model_optim_rng.pt", {"window_size": (6, 0)}, "window_size is (6, 0)"),
        ("megatron", "release/mp_rank_00/model_optim_rng.pt", {"window_size": (6, 6)}, "window_size"),
        ("megatron-dist", "release/common.pt", {"swiglu": False}, "swiglu is False instead of True"),
        ("rtp-llm", "config.json", {"rope_theta": 5e5}, "rope_theta is 500000.0 instead of 10000.0"),
        ("vllm", "config.json", {"max_position_embeddings": 9}, "max_position_embeddings is 9 instead of 2048"),
        ("torchtune", "config.json", {"eos_token_id": ...}, "eos_token_id is None instead of 5"),
    ],
)
def test_an_edit_that_the_record_overrules_is_named(to, name, changes, text, tmp_path):
    write_llama(tmp_path / "hf", eos_token_id=5)
    fastconv.convert(tmp_path / "hf", folder := tmp_path / "edited", to, sync=False)
    edit(folder, name, **changes)

    (warning,) = fastconv.convert(folder, tmp_path / "out", "hf", sync=False).warnings

    assert name in warning and text in warning and "--config" in warning
    assert read_json(tmp_path / "out/config.json") == read_json(folder / "fastconv.json")["config"]
    given = fastconv.plan(folder, "hf", config=tmp_path / "hf/config.json").notes.warnings
    assert [text in warning for warning in given] == ([] if name == "config.json" else [True])


def assert_every_format_reads_back_in_silence(source, tmp_path):
    read = 0
    for to in FORMATS:
        for number, keywords in enumerate(({}, {"tp": 4, "dtype": "fp16"}, {"pp": 2}, {"max_shard_size": "9KB"})):
            try:
                fastconv.convert(source, out := tmp_path / f"{to}-{number}", to, sync=False, **keywords)
            except fastconv.FastconvError:
                continue
            notes, read = fastconv.plan(out, "hf").notes, read + 1
            assert not notes.warnings, (to, keywords)
            assert not [name for name in notes.dropped if (out / name).exists()], (to, keywords)
    assert read >= 4


@pytest.mark.parametrize("settings", UNUSUAL)
def test_settings_that_a_format_cannot_hold_are_no_disagreement(settings, tmp_path):
    write_llama(tmp_path / "source", **settings)
    assert_every_format_reads_back_in_silence(tmp_path / "source", tmp_path)


@pytest.mark.parametrize(
    "case", ["megatron-mixtral", "megatron-qwen3", "rtp-qwen2-tied", "vllm-llama-bias", "mm-cogvideox"]
)
def test_unedited_output_of_any_family_is_no_disagreement(case, tmp_path):
    assert_every_format_reads_back_in_silence(DATA / case / "hf", tmp_path)


@pytest.mark.parametrize("variant", variants("megatron", "megatron-dist", "torchtune"))
def test_a_framework_that_saves_the_same_model_beside_the_record_is_no_disagreement(variant, tmp_path):
    fastconv.convert(variant.hf, tmp_path / "ours", variant.format, sync=False)
    shutil.copy(tmp_path / "ours/fastconv.json", shutil.copytree(variant.folder, tmp_path / "theirs"))
    assert not fastconv.plan(tmp_path / "theirs", "hf").notes.warnings
