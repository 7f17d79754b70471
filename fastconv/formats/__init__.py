"""One module per format: its folder layout, its config mapping and its table. Each is imported on first use."""

from __future__ import annotations

import re
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from fastconv.errors import FastconvError
from fastconv.formats.base import Format
from fastconv.io.location import Location

if TYPE_CHECKING:
    from fastconv.formats.training.format import TrainingFormat

# Each format's name, and its class in this package, in the order of detection.
# Hugging Face is last, because other formats also keep a config.json.
FORMATS = {
    "mindspeed-mm": "mindspeed.format:MindSpeedMM",
    "layerzero": "mindspeed.layerzero:LayerZero",
    "mistral": "mistral.format:Mistral",
    "meta": "meta.format:Meta",
    "nanotron": "nanotron.format:Nanotron",
    "torchtitan": "training.torchtitan:Torchtitan",
    "dcp": "training.dcp:Dcp",
    "fsdp": "training.fsdp:Fsdp",
    "deepspeed": "training.deepspeed:DeepSpeed",
    "megatron-dist": "megatron.dist:MegatronDist",
    "megatron": "megatron.format:Megatron",
    "rtp-llm": "rtp_llm:RtpLlm",
    "vllm": "vllm.format:VllmFormat",
    "torchtune": "torchtune:Torchtune",
    "gguf": "gguf.format:Gguf",
    "hf": "hf:HuggingFace",
}

# Most folders hold only what transformers saves. Only these formats name their files so, and the others are not asked.
_NAMED_LIKE_HF = ("torchtune", "hf")
_PLAIN_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_PLAIN_SIDE_FILE = re.compile(
    r"model\.safetensors\.index\.json|(\w*config|special_tokens_map|added_tokens|vocab|fastconv)\.json"
    r"|tokenizer\.\w+|chat_template\.\w+|merges\.txt|\w+\.md|LICENSE|\.gitattributes"
)


def format_named(name: str, flag: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise FastconvError(f"{flag} {name}: no such format. Choose from {', '.join(sorted(FORMATS))}.")
    return _imported(name)


def all_formats() -> list[Format]:
    """Importing them takes time, so ask only when a name does not suffice."""
    return [_imported(name) for name in FORMATS]


@cache
def _imported(name: str) -> Format:
    format: Format = resolve_name(f"{__name__}.{FORMATS[name]}")()
    return format


def detect(folder: Location, file: Location | None) -> Format:
    """Weights in the folder itself come before those of a training run below it, and a bare config after both."""
    if file is None and _is_plain(folder):
        for format in map(_imported, _NAMED_LIKE_HF):
            if format.recognizes(folder, file):
                return format
    *particular, hugging_face = FORMATS
    for format in map(_imported, particular):
        if format.recognizes(folder, file):
            return format
    if run := training_format(folder, file):
        return run
    if _imported(hugging_face).recognizes(folder, file):
        return _imported(hugging_face)
    raise FastconvError(f"{folder}: no checkpoint was found here. Pass the folder that holds the weights, or --from.")


def _is_plain(folder: Location) -> bool:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    others = [name for name in names if not _PLAIN_SIDE_FILE.fullmatch(name)]
    return bool(others) and all(map(_PLAIN_WEIGHTS.fullmatch, others))


def training_format(folder: Location, file: Location | None) -> TrainingFormat | None:
    """That of a step or a whole run, if this is one."""
    from fastconv.formats.training.format import TrainingFormat

    formats = (format for format in all_formats() if isinstance(format, TrainingFormat))
    return next((f for f in formats if (f.recognizes(folder, file) if file else f.recognizes_run(folder))), None)
