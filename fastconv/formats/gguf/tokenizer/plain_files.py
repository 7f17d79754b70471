"""Reads the tokenizers that come without a tokenizer.json, and gives each in that file's form."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.gguf.tokenizer.splitting import SPLITTINGS, Step, pre_tokenizer_of, step_for
from fastconv.io.json_files import parse_object
from fastconv.io.location import Location
from fastconv.io.sentencepiece import read_tokenizer_file
from fastconv.limits import MAX_TOKEN_LENGTH

Json = dict[str, Any]

# Byte-level vocabularies spell the bytes that Latin-1 cannot print with the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = {byte: 0x100 + number for number, byte in enumerate(_UNPRINTABLE)}

TEKKEN = "tekken.json"

_KIMI_RESERVED = 256
_MOST_SPECIALS = 100_000
# Those of a tekken.json that lists none.
_TEKKEN_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]",
    "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_BERT_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}


def read_tiktoken(path: Location, config: Json, files: Mapping[str, Location]) -> tuple[Json, Json]:
    """Kimi's. Like the other readers, it returns the tokenizer and what its config has unless it says otherwise."""
    rows = map(bytes.split, read_tokenizer_file(path).splitlines())
    ids = {_spelled(row[0]): int(row[1]) for row in rows if row}
    # The pattern is in the model's code, which is only searched.
    code = b"".join(read_tokenizer_file(file) for name, file in files.items() if name.startswith("tokenization_"))
    is_kimi = b"pat_str" not in code or rb"[\p{Han}]+" in code
    splitting = pre_tokenizer_of(SPLITTINGS["kimi-k2"]) if is_kimi else step_for()
    reserved = {id: f"<|reserved_token_{id}|>" for id in range(len(ids), len(ids) + _KIMI_RESERVED)}
    return _ranked(ids, reserved, splitting), {}


def read_tekken(path: Location, config: Json, files: Mapping[str, Location]) -> tuple[Json, Json]:
    """Mistral's. The special tokens take the first ids, and the file lists more of the others than are used."""
    tekken = parse_object(read_tokenizer_file(path), path)
    size, first = tekken["config"]["default_vocab_size"], tekken["config"]["default_num_special_tokens"]
    ids = {_spelled(token["token_bytes"]): first + token["rank"] for token in tekken["vocab"][: size - first]}
    named = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or ()}
    if first > _MOST_SPECIALS:
        raise ValueError(f"default_num_special_tokens is {first}")
    specials = {id: f"<SPECIAL_{id}>" for id in range(first)} | (named or dict(enumerate(_TEKKEN_SPECIALS)))
    splitting = {"type": "Sequence", "pretokenizers": [step_for(tekken["config"]["pattern"]), step_for()]}
    return _ranked(ids, specials, splitting), _TEKKEN_ROLES | {"add_bos_token": True}


def read_word_list(path: Location, config: Json, files: Mapping[str, Location]) -> tuple[Json, Json]:
    """BERT's vocab.txt."""
    words = read_tokenizer_file(path).decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
    normalizer = {
        "type": "BertNormalizer",
        "lowercase": config.get("do_lower_case", True),
        "strip_accents": config.get("strip_accents"),
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
    }
    whole = {
        "added_tokens": _special({id: word for id, word in enumerate(words) if word in _BERT_ROLES.values()}),
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": {word: id for id, word in enumerate(words)}},
    }
    return whole, _BERT_ROLES


READERS = {TEKKEN: read_tekken, "tiktoken.model": read_tiktoken, "vocab.txt": read_word_list}


def merges_of(ranked: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Merges that join any two tokens into one of `ranked`, the earlier first, as tiktoken and SentencePiece do."""
    merges: list[tuple[str, str]] = []
    for token in ranked:
        if len(token) > MAX_TOKEN_LENGTH:
            raise FastconvError(f"the token {token[:20]!r}... is longer than the limit of {MAX_TOKEN_LENGTH:,}.")
        cuts = [cut for cut in range(1, len(token)) if token[:cut] in ids and token[cut:] in ids]
        merges += [(token[:cut], token[cut:]) for cut in cuts]
    return merges


def _spelled(encoded: str | bytes) -> str:
    return b64decode(encoded, validate=True).decode("latin-1").translate(_STAND_INS)


def _special(texts: Mapping[int, str]) -> list[Json]:
    return [{"id": id, "content": text, "special": True} for id, text in texts.items()]


def _ranked(ids: dict[str, int], specials: Mapping[int, str], splitting: Step) -> Json:
    merges = merges_of(sorted(ids, key=ids.__getitem__), ids)
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True}
    return {"added_tokens": _special(specials), "pre_tokenizer": splitting, "model": model}
