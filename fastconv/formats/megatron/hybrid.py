"""`HybridModel` and `GPTModel` are two spellings of one model. This translates between their arguments.

A `HybridModel` names each block by a letter of its pattern, and counts an attention and the MLP after it as two layers.
In the pattern, `|` ends a pipeline stage, and `/` begins a prediction layer.
"""

from __future__ import annotations

import re
from itertools import accumulate, pairwise

from fastconv.errors import FastconvError
from fastconv.limits import MAX_LAYERS
from fastconv.planning.layout import Layout
from fastconv.settings.checks import Config, Entries

PATTERN, PREDICTION_PATTERN = "hybrid_layer_pattern", "mtp_hybrid_override_pattern"
_OLDER_PATTERN = "hybrid_override_pattern"
_VARIANT, _RATIOS = "experimental_attention_variant", "csa_compress_ratios"
_PAIRS = re.compile(r"(?:[*G+DWCH][-E])+")
_COMPRESSED = {0: "W", 4: "C", 128: "H"}  # Each ratio's letter.
_BY_LAYER = ("window_attn_skip_freq", "no_rope_freq")


def is_hybrid(args: Entries) -> bool:
    return bool(args.get(PATTERN) or args.get(_OLDER_PATTERN))


def unpaired(args: Entries) -> Config:
    """Those of a `GPTModel` if the pattern is one of pairs. Otherwise with a pattern that has only letters."""
    if not is_hybrid(args):
        return {name: value for name, value in args.items() if name != PREDICTION_PATTERN}
    pattern = args.get(PATTERN) or args[_OLDER_PATTERN]
    if not isinstance(pattern, str) or len(pattern) > 4 * MAX_LAYERS:
        raise FastconvError(f"{PATTERN} must be text, with a letter for each layer.")
    letters, *predictions = pattern.replace("|", "").split("/")
    if args.get("num_layers") not in (None, len(letters)):
        raise FastconvError(f"num_layers is {args['num_layers']!r}, but {PATTERN} has {len(letters)} layers.")
    count = args.get("mtp_num_layers")
    if count is None:
        count = sum(map(bool, predictions))
    if count and args.get("mtp_use_repeated_layer"):
        count = 1  # It is run several times, and stored once.
    found = {**args, _OLDER_PATTERN: None, "mtp_num_layers": count}
    if args.get("squared_relu") or not _PAIRS.fullmatch(letters):  # No GPTModel here has such an MLP.
        prediction = next(filter(None, predictions), args.get(PREDICTION_PATTERN))
        found |= {PATTERN: letters, PREDICTION_PATTERN: prediction if count else None, "is_hybrid_model": True}
        return found | {"num_layers": len(letters), "moe_layer_freq": _flags(letters, "E")}
    mixers, mlps = letters[::2], letters[1::2]
    found |= {PATTERN: None, PREDICTION_PATTERN: None, "is_hybrid_model": False}
    found |= {"num_layers": len(mixers), "moe_layer_freq": _flags(mlps, "E")}
    if "G" in mixers:
        found |= {_VARIANT: "gated_delta_net", "linear_attention_freq": _flags(mixers, "G")}
    elif "D" in mixers:
        found[_VARIANT] = "dsa"
    elif set(mixers) <= set(_COMPRESSED.values()):
        ratios = {letter: ratio for ratio, letter in _COMPRESSED.items()}
        found |= {_VARIANT: "dsv4_hybrid", _RATIOS: tuple(ratios[letter] for letter in mixers)}
    for name in _BY_LAYER:
        if args.get(name) is not None:
            raise FastconvError(f"{name} is {args[name]!r}, which fastconv cannot place in a HybridModel's layers.")
    return found


def _flags(letters: str, wanted: str) -> tuple[int, ...]:
    return tuple(int(letter == wanted) for letter in letters)


def paired(args: Entries, stated: Entries) -> Config:
    """A `GPTModel`'s arguments as a `HybridModel`'s. `stated` are the same ones, spelled out."""
    for name in _BY_LAYER:
        if stated[name] is not None:
            raise FastconvError(f"a HybridModel has no {name}. Leave out --opt model_class.")
    count = stated["num_layers"]
    usual = "+" if stated["multi_latent_attention"] else "*"
    if stated[_VARIANT] == "dsa":
        usual = "D"
    mixers = ["G" if flag else usual for flag in stated["linear_attention_freq"] or [0] * count]
    if _RATIOS in args:
        usual, mixers = _COMPRESSED[0], [_COMPRESSED[ratio] for ratio in args[_RATIOS]]
    mlps = ["E" if flag else "-" for flag in stated["moe_layer_freq"] or [0] * count]
    letters = "".join(mixer + mlp for mixer, mlp in zip(mixers, mlps, strict=True))
    found = {**args, PATTERN: letters, "num_layers": len(letters), "is_hybrid_model": True}
    if stated["mtp_num_layers"]:
        found[PREDICTION_PATTERN] = usual + mlps[-1]
    if stated["num_experts"]:
        found["moe_layer_freq"] = list(_flags(letters, "E"))
    if stated["linear_attention_freq"]:
        found |= {_VARIANT: "gdn", "linear_attention_freq": list(_flags(letters, "G"))}
    if _RATIOS in args:
        found[_RATIOS] = [ratio for own in args[_RATIOS] for ratio in (own, 0)] + [0, 0] * (args["mtp_num_layers"] or 0)
    return found


def staged(args: Entries, layout: Layout) -> str:
    """The whole pattern, with its stages and its prediction layers."""
    letters = args[PATTERN]
    counts = layout.layers or (1,)
    ends = [0, *(end * len(letters) // sum(counts) for end in accumulate(counts))]
    stages = "|".join(letters[begin:end] for begin, end in pairwise(ends))
    return "/".join([stages, *[args.get(PREDICTION_PATTERN, "")] * (args["mtp_num_layers"] or 0)])
