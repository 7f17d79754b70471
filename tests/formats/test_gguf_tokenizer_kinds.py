"""Each kind of tokenizer on its way into a GGUF file and back. check_tokenizers.py asks llama.cpp about the same."""

import json
import shutil
from itertools import pairwise

import pytest
import transformers
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from tests.support.checkpoints import edit_json, read_json
from tests.support.command import refusal
from tests.support.gguf import CASES, settings_of, source_of
from tests.support.tokenizers import PATTERNS, TEXT, tokenizer_of, write_kimi, write_model, write_tekken


def converted(source, **keywords):
    """The file, alone in its folder, its settings under short names, and the warnings."""
    file = source.parent / "alone/model.gguf"
    report = fastconv.convert(source, file, "gguf", sync=False, **keywords)
    return file, {name.removeprefix("tokenizer.ggml."): v for name, v in settings_of(file).items()}, report.warnings


def rebuilt(file, **keywords):
    fastconv.convert(file, file.parent.parent / "back", "hf", sync=False, **keywords)
    return transformers.AutoTokenizer.from_pretrained(file.parent.parent / "back")


def assert_alike(got, wanted):
    for text in (TEXT, f" {TEXT}", f"the{wanted.eos_token or wanted.sep_token}the mill <|done|> e\u0301"):
        ids = wanted.encode(text)
        assert got.encode(text) == ids
        assert got.decode(ids) == wanted.decode(ids)
    assert (got.eos_token_id, got.chat_template) == (wanted.eos_token_id, wanted.chat_template)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_releases_pre_tokenizer_is_named_and_comes_back(name, tmp_path):
    tokenizer = tokenizer_of(name)
    file, settings, warnings = converted(write_model(tmp_path / "hf", tokenizer))

    assert settings["pre"] == name
    assert len(warnings) == (name in ("gpt-4o", "tekken", "kimi-k2"))
    assert_alike(rebuilt(file), tokenizer)


@pytest.mark.parametrize(
    ("kind", "keywords"), [("llama", {}), ("llama", {"legacy": False}), ("gemma", {}), ("bert", {})]
)
def test_a_tuned_tokenizer_json_comes_back_with_its_added_tokens(kind, keywords, tmp_path):
    tokenizer = tokenizer_of(kind, **keywords)
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    tokenizer.chat_template = "tuned {{ messages }}"
    file, settings, _ = converted(write_model(tmp_path / "hf", tokenizer))

    assert settings["tokens"][len(tokenizer) - 1] == "<|done|>"
    assert_alike(rebuilt(file), tokenizer)


def test_the_bases_tokenizer_does_not_cost_a_tuned_model_its_added_tokens(tmp_path):
    tokenizer = tokenizer_of("gemma")
    tokenizer.save_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<tool>"])
    assert "lacks <tool>" in refusal(write_model(tmp_path / "hf", tokenizer), "gguf", tokenizer=tmp_path / "base")


def test_the_order_of_the_merges_gives_the_scores(tmp_path):
    source = write_model(tmp_path / "hf", tokenizer_of("llama"))
    model = read_json(source / "tokenizer.json")["model"]
    model["merges"].reverse()  # So that it is not the order of the ids.
    edit_json(source / "tokenizer.json", model=model)

    _, settings, _ = converted(source)

    scores = [settings["scores"][model["vocab"][text]] for text in dict.fromkeys(map("".join, model["merges"]))]
    assert all(earlier > later for earlier, later in pairwise(scores))
    assert (settings["model"], settings["add_space_prefix"], settings["token_type"][:4]) == (
        "llama",
        True,
        [2, 3, 3, 6],
    )


@pytest.mark.parametrize(("legacy", "count"), [(True, 0), (False, 1)])
def test_the_space_that_llama_cpp_adds_after_special_tokens_is_named(legacy, count, tmp_path):
    source = source_of("phi3", tmp_path)
    edit_json(source / "tokenizer_config.json", legacy=legacy, add_prefix_space=True)
    assert sum("space after every special token" in text for text in converted(source)[2]) == count


def test_word_pieces_are_marked_where_a_word_begins(tmp_path):
    tokenizer = tokenizer_of("bert")
    _, settings, _ = converted(write_model(tmp_path / "hf", tokenizer))

    listed = [settings["tokens"][id] for id in tokenizer.convert_tokens_to_ids(["[CLS]", "o", "##o"])]
    assert (settings["model"], listed) == ("bert", ["[CLS]", "\u2581o", "o"])
    assert (settings["bos_token_id"], settings["seperator_token_id"], settings["unknown_token_id"]) == (2, 1, 3)


def test_word_pieces_that_keep_capitals_are_refused(tmp_path):
    assert "capitals" in refusal(write_model(tmp_path / "hf", tokenizer_of("bert", do_lower_case=False)), "gguf")


def test_a_vocab_txt_gives_what_its_tokenizer_json_does(tmp_path):
    tokenizer = tokenizer_of("bert")
    words = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    (write_model(tmp_path / "old/hf") / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")

    old, new = converted(tmp_path / "old/hf")[1], converted(write_model(tmp_path / "hf", tokenizer))[1]

    for name in ("tokens", "token_type", "bos_token_id", "seperator_token_id", "unknown_token_id"):
        assert old[name] == new[name]


@pytest.mark.parametrize(("write", "pre", "end"), [(write_kimi, "kimi-k2", "[EOS]"), (write_tekken, "tekken", "</s>")])
def test_the_makers_own_files_are_read(write, pre, end, tmp_path):
    encode = write(tmp_path / "hf")
    file, settings, warnings = converted(tmp_path / "hf")

    assert any("no chat template" in text for text in warnings) == (pre == "tekken")
    assert (settings["pre"], settings["tokens"][settings["eos_token_id"]]) == (pre, end)
    assert rebuilt(file).encode(TEXT) == encode(TEXT)


def test_a_tiktoken_file_whose_code_has_another_pattern_is_not_taken_for_kimis(tmp_path):
    write_kimi(tmp_path / "hf")
    (tmp_path / "hf/tokenization_other.py").write_text(r'pat_str = r"\p{L}+|\p{N}"')
    assert "--opt pre=NAME" in refusal(tmp_path / "hf", "gguf")


@pytest.mark.parametrize("case", ["llama3/q8_0.gguf", "phi3/q4_k_m.gguf"])
def test_the_tokenizer_in_llama_cpps_own_file_is_rebuilt(case, tmp_path):
    (tmp_path / "alone").mkdir()
    probe = read_json((CASES / case).with_name("expected.json"))["probe"]
    shutil.copy(CASES / case, tmp_path / "alone/model.gguf")
    assert rebuilt(tmp_path / "alone/model.gguf", dtype="bf16").encode(probe["text"]) == probe["ids"]


def test_files_beside_a_gguf_file_come_along_only_if_they_are_its_own(tmp_path):
    tokenizer = tokenizer_of("qwen35")
    file, _, _ = converted(write_model(tmp_path / "hf", tokenizer))
    shutil.copy(CASES / "llama3/hf/tokenizer.json", file.parent)
    assert_alike(rebuilt(file), tokenizer)

    shutil.copy(tmp_path / "hf/tokenizer.json", file.parent)
    fastconv.convert(file, tmp_path / "own", "hf", sync=False)
    assert (tmp_path / "own/tokenizer.json").read_bytes() == (tmp_path / "hf/tokenizer.json").read_bytes()


def test_verify_takes_a_rebuilt_tokenizer_for_the_original_but_not_for_another(tmp_path):
    def differences():
        result = CliRunner().invoke(app, ["verify", str(source), str(tmp_path / "back"), "--json"])
        return json.loads(result.stdout)["differences"]

    source = source_of("llama3", tmp_path)
    rebuilt(converted(source)[0])
    assert differences() == []

    for path in source.glob("tokenizer*.json"):
        path.write_bytes(path.read_bytes().replace(b"<|end_of_text|>", b"<|other|>"))
    assert "the tokens" in str(differences())


def test_a_tokenizer_that_cannot_be_rebuilt_must_be_named(tmp_path):
    file, _, _ = converted(source_of("llama3", tmp_path), options={"pre": "falcon"})
    assert "--tokenizer" in refusal(file)
    assert rebuilt(file, tokenizer=CASES / "llama3/hf").convert_ids_to_tokens(280) == "<|begin_of_text|>"


def test_a_new_template_replaces_the_one_in_a_gguf_source(tmp_path):
    file, old, _ = converted(source_of("qwen3", tmp_path))
    (tmp_path / "fix").mkdir()
    (tmp_path / "fix/chat_template.jinja").write_text("new")

    fastconv.convert(file, tmp_path / "new.gguf", "gguf", tokenizer=tmp_path / "fix", sync=False)

    new = settings_of(tmp_path / "new.gguf")
    assert (new["tokenizer.chat_template"], new["tokenizer.ggml.tokens"]) == ("new", old["tokens"])
    assert rebuilt(file, tokenizer=tmp_path / "fix").chat_template == "new"
