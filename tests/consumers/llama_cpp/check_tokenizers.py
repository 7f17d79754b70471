"""Tokenizers, stop tokens, sampling defaults and parts in the real llama.cpp."""

import json

import pytest

import fastconv
from tests.consumers.llama_cpp.server import serving
from tests.support.tokenizers import PATTERNS, TEXT, tokenizer_of, write_kimi, write_model, write_tekken


def assert_tokens(folder, encode, text):
    fastconv.convert(folder, folder.with_name("out"), "gguf", sync=False)
    with serving(folder.with_name("out")) as server:
        assert server.tokens(text) == encode(text)


@pytest.mark.parametrize("kind", [*PATTERNS, "llama", "gemma", "bert"])
def test_a_tokenizer_json_gives_transformers_ids(kind, tmp_path):
    tokenizer = tokenizer_of(kind)
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    assert_tokens(write_model(tmp_path / "hf", tokenizer), tokenizer.encode, f"{TEXT}<|done|>")


@pytest.mark.parametrize("write", [write_kimi, write_tekken])
def test_the_makers_own_files_give_their_ids(write, tmp_path):
    assert_tokens(tmp_path / "hf", write(tmp_path / "hf"), TEXT)


def test_a_model_in_parts_stops_and_samples_as_its_generation_config_says(tmp_path):
    tokenizer = tokenizer_of("qwen35")
    *stops, other = tokenizer.convert_tokens_to_ids(list("abcd"))
    generation = {"eos_token_id": stops, "temperature": 0.5, "top_k": 7, "repetition_penalty": 1.25}
    (write_model(tmp_path / "hf", tokenizer) / "generation_config.json").write_text(json.dumps(generation))
    report = fastconv.convert(tmp_path / "hf", tmp_path / "tuned.gguf", "gguf", max_shard_size=40_000)

    assert len(report.files) > 1
    with serving(tmp_path / report.files[0]) as server:
        defaults = server.ask("/props")["default_generation_settings"]["params"]
        answers = [server.ask("/completion", prompt=[9], n_predict=2, logit_bias=[[id, 999]]) for id in [*stops, other]]
    assert [defaults[name] for name in ("temperature", "top_k", "repeat_penalty")] == [0.5, 7, 1.25]
    assert [answer["stop_type"] for answer in answers] == ["eos", "eos", "eos", "limit"]
