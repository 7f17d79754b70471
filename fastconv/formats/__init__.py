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
from fastconv.formats.training.dcp import Dcp
from fastconv.formats.training.deepspeed import DeepSpeed
from fastconv.formats.training.format import TrainingFormat
from fastconv.formats.training.fsdp import Fsdp
from fastconv.formats.training.torchtitan import Torchtitan
from fastconv.formats.vllm.format import Vllm
from fastconv.io.location import Location

# In the order of detection. Hugging Face is last, because other formats also keep a config.json.
FORMATS: tuple[Format, ...] = (
    MindSpeedMM(),
    LayerZero(),
    Mistral(),
    Meta(),
    Nanotron(),
    Torchtitan(),
    Dcp(),
    Fsdp(),
    DeepSpeed(),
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
    """Weights in the folder itself come before those of a training run below it, and a bare config after both."""
    *particular, hugging_face = FORMATS
    for format in particular:
        if format.recognizes(folder, file):
            return format
    if run := training_format(folder, file):
        return run
    if hugging_face.recognizes(folder, file):
        return hugging_face
    raise FastconvError(f"{folder}: no checkpoint was found here. Pass the folder that holds the weights, or --from.")


def training_format(folder: Location, file: Location | None) -> TrainingFormat | None:
    """That of a step or a whole run, if this is one."""
    formats = (format for format in FORMATS if isinstance(format, TrainingFormat))
    return next((f for f in formats if (f.recognizes(folder, file) if file else f.recognizes_run(folder))), None)
