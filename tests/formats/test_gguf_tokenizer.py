"""What goes into a GGUF file for tokenizers that differ from the reference cases, and which are refused."""

import json

import pytest

import fastconv
from tests.support.checkpoints import edit_json, read_json
from tests.support.command import refusal
from tests.support.gguf import CASES, settings_of, source_of

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
LLAMA3 = read_json(CASES / "llama3/hf/tokenizer.json")
SPLIT, PLAIN_BYTES = LLAMA3["pre_tokenizer"]["pretokenizers"]
MERGING = {"model": LLAMA3["model"] | {"ignore_merges": False}}


def steps(*members):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(members)}}


def template(*names):
    single = [{"Sequence": {"id": "A"}} if name == "A" else {"SpecialToken": {"id": name}} for name in names]
    ids = {token["content"]: {"ids": [token["id"]]} for token in LLAMA3["added_tokens"]}
    return {"post_processor": {"type": "TemplateProcessing", "single": single, "special_tokens": ids}}


def converted(source, **keywords):
    """The tokenizer's settings, under short names, and the warnings."""
    report = fastconv.convert(source, source.parent / "out", "gguf", sync=False, **keywords)
    settings = settings_of(source.parent / "out")
    return {name.removeprefix("tokenizer.").removeprefix("ggml."): v for name, v in settings.items()}, report.warnings


def with_tokenizer(tmp_path, changes):
    source = source_of("llama3", tmp_path)
    edit_json(source / "tokenizer.json", **changes)
    return source


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        (MERGING | {"pre_tokenizer": BYTES}, "gpt-2"),
        (MERGING | steps(DIGITS, BYTES), "smollm"),
        (MERGING | steps(SPLIT | {"behavior": "Removed", "invert": True}, PLAIN_BYTES), "dbrx"),
        ({"normalizer": {"type": "Sequence", "normalizers": []}}, "llama-bpe"),
    ],
)
def test_a_pre_tokenizer_is_recognised_by_its_structure(changes, name, tmp_path):
    assert converted(with_tokenizer(tmp_path, changes))[0]["pre"] == name


@pytest.mark.parametrize(
    "changes",
    [
        steps(SPLIT | {"pattern": {"Regex": SPLIT["pattern"]["Regex"].replace("{1,3}", "{1,2}")}}, PLAIN_BYTES),
        steps(SPLIT | {"behavior": "MergedWithNext"}, PLAIN_BYTES),
        steps(SPLIT, BYTES),
        steps(SPLIT, PLAIN_BYTES | {"add_prefix_space": True}),
        steps(DIGITS, BYTES),  # SmolLM's, but it skips merges.
    ],
)
def test_one_that_is_nearly_known_is_refused_unless_it_is_named(changes, tmp_path):
    source = with_tokenizer(tmp_path, changes)
    assert "--opt pre=NAME" in refusal(source, "gguf")
    assert converted(source, options={"pre": "falcon"})[0]["pre"] == "falcon"


def test_a_normalizer_that_the_file_cannot_hold_is_refused_even_with_a_name(tmp_path):
    source = with_tokenizer(tmp_path, {"normalizer": {"type": "NFKC"}})
    assert "--accept lost-settings" in refusal(source, "gguf", options={"pre": "llama-bpe"})
    assert "NFKC" in converted(source, accept="lost-settings")[1][0]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"post_processor": None}, {"add_bos_token": False}),
        (template("A"), {"add_bos_token": False, "add_eos_token": False}),
        (template("<|end_of_text|>", "A"), {"add_bos_token": True, "bos_token_id": 281}),
        (template("A", "<|end_of_text|>"), {"add_eos_token": True, "eos_token_id": 281, "eot_token_id": 282}),
    ],
)
def test_a_text_gets_the_tokens_that_the_post_processor_adds(changes, expected, tmp_path):
    settings, _ = converted(with_tokenizer(tmp_path, changes))
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (template("<|begin_of_text|>", "<|eot_id|>", "A"), "post_processor"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "tokenizer.model"),
        ({"model": LLAMA3["model"] | {"vocab": {"a": 283}}}, "the model has 283 tokens"),
        ({"added_tokens": [{"id": 280, "content": "a"}]}, "two ids stand for 'a'"),
        ({"model": []}, "not as transformers saves them"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(changes, named, tmp_path):
    assert named in refusal(with_tokenizer(tmp_path, changes), "gguf")


def test_a_model_without_a_tokenizer_is_refused_until_one_is_named(tmp_path):
    source = source_of("llama3", tmp_path)
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # Meta's, for tiktoken.

    assert "--tokenizer" in refusal(source, "gguf")
    assert converted(source, tokenizer=CASES / "llama3/hf")[0]["tokens"][280] == "<|begin_of_text|>"


def test_tokens_that_only_tokenizer_json_adds_to_sentencepiece_are_kept(tmp_path):
    """transformers 5 lists them nowhere else."""
    source = source_of("gemma3", tmp_path)
    declared = read_json(source / "tokenizer_config.json")["added_tokens_decoder"]
    edit_json(source / "tokenizer_config.json", added_tokens_decoder=...)
    added = [fields | {"id": int(id)} for id, fields in declared.items()] + [{"id": 320, "content": "<image>"}]
    (source / "tokenizer.json").write_text(
        json.dumps(LLAMA3 | {"added_tokens": added, "post_processor": None}, indent=2)
    )

    settings, _ = converted(source)

    assert (settings["tokens"][4], settings["token_type"][4]) == ("<start_of_turn>", 3)
    assert len(settings["tokens"]) == 320


def test_only_phi_3s_tokens_can_swallow_spaces(tmp_path):
    source = source_of("phi3", tmp_path / "phi3")
    declared = read_json(source / "tokenizer_config.json")["added_tokens_decoder"]
    declared["316"]["rstrip"] = True
    edit_json(source / "tokenizer_config.json", added_tokens_decoder=declared)
    other = with_tokenizer(tmp_path, {"added_tokens": [token | {"rstrip": True} for token in LLAMA3["added_tokens"]]})

    assert converted(source)[0]["general.name"] == "source (Phi-3)"
    settings, (warning,) = converted(other)
    assert settings["general.name"] == "source" and "<|eot_id|>" in warning


def test_every_chat_template_goes_in(tmp_path):
    source = source_of("llama3", tmp_path)
    (source / "chat_template.jinja").write_bytes("é\r\n{{ messages }}".encode())
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool-use.jinja").write_text("{{ tools }}")

    settings, _ = converted(source)

    assert settings["chat_template"] == "é\n{{ messages }}"
    assert (settings["chat_templates"], settings["chat_template.tool_use"]) == (["tool_use"], "{{ tools }}")


def test_a_unigram_model_is_refused(tmp_path):
    path = source_of("phi3", tmp_path) / "tokenizer.model"
    data = path.read_bytes()
    at = data.rindex(b"\x18\x02\x20")  # The trainer's model_type, and the start of its vocab_size.
    path.write_bytes(data[:at] + b"\x18\x01" + data[at + 2 :])
    assert "not BPE" in refusal(path.parent, "gguf")
