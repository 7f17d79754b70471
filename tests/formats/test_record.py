"""A format's own settings beat fastconv.json, which adds only what they cannot hold."""

import shutil

import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, edit_json, load_torch, read_json
from tests.support.command import refusal
from tests.support.golden import variants
from tests.support.models import write_llama

RANK_FILE = "release/mp_rank_00/model_optim_rng.pt"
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


def edited_copy(tmp_path, to, name, changes, **settings):
    write_llama(tmp_path / "hf", eos_token_id=5, **settings)
    fastconv.convert(tmp_path / "hf", tmp_path / "edited", to, sync=False)
    edit(tmp_path / "edited", name, **changes)
    return tmp_path / "edited"


@pytest.mark.parametrize(
    ("to", "name", "changes", "wanted"),
    [
        ("meta", "params.json", {"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        (
            "meta",
            "params.json",
            {"use_scaled_rope": True},
            {"rope_scaling": {"rope_type": "llama3", "factor": 8, **LLAMA3}},
        ),
        ("mistral", "params.json", {"sliding_window": 7}, {"sliding_window": 7, "eos_token_id": 5}),
        (
            "nanotron",
            "model_config.json",
            {"rms_norm_eps": 0.5, "eos_token_id": 6},
            {"rms_norm_eps": 0.5, "eos_token_id": 6},
        ),
        ("megatron", RANK_FILE, {"rotary_base": 500000}, {"rope_theta": 5e5, "eos_token_id": 5}),
        ("megatron-dist", "release/common.pt", {"window_size": (6, 0)}, {"sliding_window": 7}),
        ("rtp-llm", "config.json", {"rms_norm_eps": 0.5}, {"rms_norm_eps": 0.5}),
        ("vllm", "config.json", {"max_position_embeddings": 9}, {"max_position_embeddings": 9}),
        ("torchtune", "config.json", {"eos_token_id": 6}, {"eos_token_id": 6}),
    ],
)
def test_an_edit_reaches_the_output(to, name, changes, wanted, tmp_path):
    folder = edited_copy(tmp_path, to, name, changes, model_type="mistral", sliding_window=None)

    assert not fastconv.convert(folder, tmp_path / "out", "hf", sync=False).warnings
    assert wanted.items() <= read_json(tmp_path / "out/config.json").items()
    if name != "config.json":
        named = "run_config.yaml" if to == "megatron-dist" else name  # It stands for both files.
        assert named in refusal(folder, config=tmp_path / "hf/config.json")


@pytest.mark.parametrize(
    ("to", "name", "changes", "text"),
    [
        ("mistral", "params.json", {"sliding_window": 7}, "sliding_window=7"),
        ("megatron", RANK_FILE, {"window_size": (6, 6)}, "window_size"),
        ("megatron", RANK_FILE, {"softmax_scale": 0.3}, "softmax_scale=0.3"),
        ("megatron-dist", "release/common.pt", {"swiglu": False}, "swiglu=False"),
    ],
)
def test_an_edit_that_a_llamas_config_cannot_say_is_refused(to, name, changes, text, tmp_path):
    assert text in refusal(edited_copy(tmp_path, to, name, changes))


def assert_every_format_reads_back_in_silence(source, tmp_path):
    read = 0
    for to in FORMATS:
        for number, keywords in enumerate(({}, {"tp": 4, "dtype": "fp16"}, {"pp": 2}, {"max_shard_size": "9KB"})):
            try:
                fastconv.convert(
                    source, out := tmp_path / f"{to}-{number}", to, sync=False, accept="lost-settings", **keywords
                )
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
