"""One module per format: its folder layout, its config mapping and its table."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.formats.base import Format
from fastconv.formats.gguf.format import Gguf
from fastconv.formats.hf import HuggingFace
from fastconv.formats.megatron.dist import MegatronDist
from fastconv.formats.megatron.format import Megatron
from fastconv.formats.meta.format import Meta
from fastconv.formats.mindspeed.format import MindSpeedMM
from fastconv.formats.mindspeed.layerzero import LayerZero
from fastconv.formats.mistral.format import Mistral
from fastconv.formats.nanotron.format import Nanotron
from fastconv.formats.rtp_llm import RtpLlm
from fastconv.formats.torchtune import Torchtune
from fastconv.formats.vllm.format import Vllm
from fastconv.io.location import Location

# In the order of detection. Hugging Face is last, because other formats also keep a config.json.
FORMATS: tuple[Format, ...] = (
    MindSpeedMM(),
    LayerZero(),
    Mistral(),
    Meta(),
    Nanotron(),
    MegatronDist(),
    Megatron(),
    RtpLlm(),
    Vllm(),
    Torchtune(),
    Gguf(),
    HuggingFace(),
)


def format_named(name: str, flag: str) -> Format:
    for format in FORMATS:
        if format.name == name:
            return format
    raise FastconvError(f"{flag} {name}: no such format. Choose from {', '.join(sorted(f.name for f in FORMATS))}.")


def detect(folder: Location, file: Location | None) -> Format:
    for format in FORMATS:
        if format.recognizes(folder, file):
            return format
    raise FastconvError(f"{folder}: no checkpoint was found here. Pass the folder that holds the weights, or --from.")
