"""Names a byte-level tokenizer's pre-tokenizer. llama.cpp has the rules built in, and a file only selects them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Step = Mapping[str, Any]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

# Other ways in which patterns are written that match the same, and the way that is used here.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    r"'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    rf"{_LEAD}+\p{{L}}+": rf"{_LEAD}\p{{L}}+",
    r"]++[\r\n]*": r"]+[\r\n]*",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    r"\p{N}{1}": _DIGIT,
}


def _by_words(number: str, letter: str = r"\p{L}", letters: str = r"\p{L}+") -> str:
    return "|".join([_CONTRACTION, _LEAD + letters, number, rf" ?[^\s{letter}\p{{N}}]+[\r\n]*", _SPACES])


def _by_case(ending: str, number: str, without: str = "", after_signs: str = r"\r\n/") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    return "|".join([*words, number, rf" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*", _SPACES])


_BYTES, _GPT2, _DIGITS = "bytes", "bytes, split as in GPT-2", "single digits"
_KIMI = r"[\p{Han}]+|" + _by_case(f"{_CONTRACTION}?", _THREE_DIGITS, r"&&[^\p{Han}]", r"\r\n")
_DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_VOWEL_SIGNS = "splits words at combining marks, such as Devanagari's vowel signs"


class Splitting(NamedTuple):
    """What llama.cpp does under one name."""

    steps: tuple[str, ...]
    skips_merges: bool = False  # Whether a word that is in the vocabulary is taken as it is.
    either_way: bool = False  # Whether the name also serves the tokenizers that differ from it in that.
    departure: str = ""  # Where it does not follow the steps.
    other_names: tuple[str, ...] = ()


SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,), other_names=("phi-2", "olmo", "exaone4")),
    "smollm": Splitting((_DIGITS, _GPT2), other_names=("starcoder", "refact", "command-r", "exaone")),
    "llama-bpe": Splitting(
        (_by_words(_THREE_DIGITS), _BYTES), skips_merges=True, other_names=("llama3", "llama-v3", "lfm2")
    ),
    "dbrx": Splitting((_by_words(_THREE_DIGITS), _BYTES), other_names=("smaug-bpe", "glm4", "chatglm-bpe")),
    "qwen2": Splitting((_by_words(_DIGIT), _BYTES), other_names=("deepseek-r1-qwen", "stablelm2")),
    "qwen35": Splitting((_by_words(_DIGIT, r"\p{L}\p{M}", r"[\p{L}\p{M}]+"), _BYTES)),
    "deepseek-v3": Splitting((*_DEEPSEEK, _BYTES)),
    # llama.cpp splits `pixtral` as Llama 3, but the tokenizers that have that name are Tekken's.
    "tekken": Splitting(
        (_by_case("", _DIGIT), _BYTES),
        skips_merges=True,
        either_way=True,
        departure=_VOWEL_SIGNS,
        other_names=("pixtral",),
    ),
    "gpt-4o": Splitting(
        (_by_case(f"{_CONTRACTION}?", _THREE_DIGITS), _BYTES),
        either_way=True,
        departure=_VOWEL_SIGNS,
        other_names=("llama4", "minimax-m2"),
    ),
    "kimi-k2": Splitting((_KIMI, _BYTES), either_way=True, departure="does not split a word where its case changes"),
}


def steps_of(component: Step | None, members: str) -> list[Step]:
    """A component of tokenizer.json as a flat list. `members` is the field in which a Sequence lists its own."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for member in component[members] for step in steps_of(member, members)]


def pre_tokenizer_name(tokenizer: Mapping[str, Any]) -> str | None:
    """None unless llama.cpp has these rules."""
    steps = tuple(map(_rule, steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    skips_merges = bool(tokenizer["model"].get("ignore_merges"))
    for name, splitting in SPLITTINGS.items():
        if splitting.steps == steps and (splitting.either_way or splitting.skips_merges == skips_merges):
            return name
    return None


def splitting_named(name: object) -> Splitting | None:
    return next((rules for own, rules in SPLITTINGS.items() if name in (own, *rules.other_names)), None)


def pre_tokenizer_of(splitting: Splitting) -> Step:
    """As tokenizer.json has it."""
    return {"type": "Sequence", "pretokenizers": [step_for(rule) for rule in splitting.steps]}


def step_for(rule: str = _BYTES) -> Step:
    if rule in (_BYTES, _GPT2):
        return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": rule == _GPT2}
    if rule == _DIGITS:
        return {"type": "Digits", "individual_digits": True}
    return {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}


def _rule(step: Step) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return _GPT2 if step.get("use_regex", True) else _BYTES
    if step["type"] == "Digits" and step.get("individual_digits"):
        return _DIGITS
    if step["type"] != "Split":
        return None
    pattern = str(step["pattern"].get("Regex"))
    for other, own in _SPELLINGS.items():
        pattern = pattern.replace(other, own)
    # Keeping only the matches is the same as isolating them, for the patterns that match every character.
    keeps_all = (step["behavior"], step["invert"]) == ("Removed", True) and pattern not in _DEEPSEEK
    return pattern if step["behavior"] == "Isolated" or keeps_all else None
