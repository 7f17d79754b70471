"""Names a byte-level tokenizer's pre-tokenizer. llama.cpp has the rules built in, and a file only selects them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(number: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_BYTES, _GPT2, _DIGITS = "bytes", "bytes, split as in GPT-2", "single digits"

# By the steps, and by whether a word that is in the vocabulary skips the merges.
_NAMES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_by_words(_THREE_DIGITS), _BYTES), True): "llama-bpe",
    ((_by_words(_THREE_DIGITS), _BYTES), False): "dbrx",
    ((_by_words(_DIGIT), _BYTES), False): "qwen2",
    ((_by_case("", _DIGIT), _BYTES), True): "tekken",
    ((_by_case(f"{_CONTRACTION}?", _THREE_DIGITS), _BYTES), False): "gpt-4o",
}
KNOWN = tuple(_NAMES.values())


def steps_of(component: Mapping[str, Any] | None, members: str) -> list[Mapping[str, Any]]:
    """A component of tokenizer.json as a flat list. `members` is the field in which a Sequence lists its own."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for member in component[members] for step in steps_of(member, members)]


def pre_tokenizer_name(tokenizer: Mapping[str, Any]) -> str | None:
    """None unless llama.cpp has exactly these rules."""
    steps = tuple(map(_rule, steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    return _NAMES.get((steps, bool(tokenizer["model"].get("ignore_merges"))))


def _rule(step: Mapping[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return _GPT2 if step.get("use_regex", True) else _BYTES
    if step["type"] == "Digits" and step.get("individual_digits"):
        return _DIGITS
    # The known patterns match every character, so keeping only the matches is the same as isolating them.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return str(step["pattern"].get("Regex"))
    return None
