"""Where a model in a GGUF file stops, how it is sampled, and what it is called."""

import json

import pytest

import fastconv
from tests.support.checkpoints import edit_json, read_json
from tests.support.command import refusal
from tests.support.gguf import settings_of, source_of

EOT, END_OF_TEXT = 282, 281  # llama.cpp knows both by their names.


def generating(tmp_path, **settings):
    source = source_of("llama3", tmp_path)
    (source / "generation_config.json").write_text(json.dumps(settings))
    return source


def converted(source):
    file = source.parent / "alone" / f"{source.stem}-again.gguf"
    fastconv.convert(source, file, "gguf", sync=False)
    return file, settings_of(file)


def generation_from(file):
    fastconv.convert(file, file.parent / "back", "hf", sync=False)
    return read_json(file.parent / "back/generation_config.json")


def test_every_stop_token_goes_in_and_comes_back(tmp_path):
    file, settings = converted(generating(tmp_path, eos_token_id=[END_OF_TEXT, 40, EOT, 41, 42]))

    assert [settings[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom", "fim_pad")] == [
        EOT,
        40,
        41,
        42,
    ]
    assert sorted(generation_from(file)["eos_token_id"]) == [40, 41, 42, END_OF_TEXT, EOT]


def test_without_a_generation_config_the_models_own_stop_tokens_count(tmp_path):
    source = source_of("llama3", tmp_path)
    edit_json(source / "config.json", eos_token_id=[EOT, 40])
    assert converted(source)[1]["tokenizer.ggml.eot_token_id"] == 40


def test_more_stop_tokens_than_a_file_holds_are_refused(tmp_path):
    assert "would not stop" in refusal(generating(tmp_path, eos_token_id=[40, 41, 42, 43]), "gguf")


def test_a_tokenizer_without_the_models_stop_token_is_refused(tmp_path):
    source = generating(tmp_path, eos_token_id=EOT)
    edit_json(source / "tokenizer.json", added_tokens=read_json(source / "tokenizer.json")["added_tokens"][:-1])
    edit_json(source / "tokenizer_config.json", added_tokens_decoder={})
    assert f"stops at token {EOT}, which this tokenizer lacks" in refusal(source, "gguf")


def test_the_sampling_defaults_go_in_pass_on_and_come_back(tmp_path):
    sampling = {"do_sample": True, "temperature": 1, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.25}
    file, _ = converted(generating(tmp_path, **sampling))
    _, settings = converted(file)

    found = {key.rpartition(".")[2]: value for key, value in settings.items() if key.startswith("general.sampling.")}
    assert found == pytest.approx({"temp": 1.0, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.25})
    assert generation_from(file).items() >= sampling.items()


def test_the_name_and_licence_go_in_and_pass_on(tmp_path):
    source = source_of("llama3", tmp_path).rename(tmp_path / "Mill-1B")
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: mill\ntags: [a]\n---\n# Mill")
    _, settings = converted(converted(source)[0])

    labels = [settings[f"general.{name}"] for name in ("name", "license", "license.name")]
    assert labels == ["Mill-1B", "other", "mill"]


def test_a_name_does_not_make_llama_cpp_take_a_model_for_phi_3(tmp_path):
    source = source_of("llama3", tmp_path).rename(tmp_path / "taught-by-Phi-3")
    (source / "README.md").write_text("---\n: : [\n---")
    assert converted(source)[1]["general.name"] == "taught-by-Phi 3"
