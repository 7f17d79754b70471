"""Hugging Face folders, as transformers and diffusers save them. The table is the family's own."""

from __future__ import annotations

from collections.abc import Collection

from fastconv.errors import FastconvError
from fastconv.families.untabled import is_base_model
from fastconv.formats.base import Checkpoint, Format, Option, Source, Target, one_of
from fastconv.formats.folders import (
    CONFIG,
    config_file,
    inside,
    optional_config,
    read_shard,
    safetensors_files,
    with_variant,
)
from fastconv.formats.record import POINTER
from fastconv.formats.spellings import with_base_prefix
from fastconv.io.location import Location, is_listed
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HF, Config, Model
from fastconv.planning.plan import OutputFile

# The first that exists wins, as in transformers. Folders are never globbed: they hold stale shards.
WEIGHT_FILES = tuple(
    name + index
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
)
# The component that a pipeline stands for is the first of these. Its siblings are the VAE and the text encoders.
_PIPELINE_MODELS = ("transformer", "unet", "prior", "decoder")
PIPELINE_INDEX = "model_index.json"
VARIANTS = ("fp16", "bf16")  # Weights may be saved under such a name too, or only so.
DEFAULT_SHARD_SIZE = 5 * 10**9


class HuggingFace(Format):
    name = HF
    summary = "transformers and diffusers folders: safetensors or torch files, and config.json"
    family_table = HF
    quantized = ("files", "memory")
    shards_by_size = True
    own_files = ("*.index.json", "*.index.*.json")
    options = (Option("variant", None, "fp16 or bf16: a part of the files' names", one_of(*VARIANTS), reading=False),)

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        return file is not None or any((self.model_folder(folder) / name).exists() for name in (CONFIG, *WEIGHT_FILES))

    def model_folder(self, folder: Location) -> Location:
        if weights_file(folder):
            return folder
        names = _PIPELINE_MODELS if (folder / PIPELINE_INDEX).exists() else _PIPELINE_MODELS[:1]
        return next((folder / name for name in names if (folder / name).is_dir()), folder)

    def open(self, source: Source) -> Checkpoint:
        config = optional_config(source)
        shard = read_shard(source.file or _file_to_read(source.folder, config))
        return Checkpoint(Layout(), [shard], config, str(source.folder / CONFIG))

    def canonical_keys(self, model: Model, keys: Collection[str]) -> dict[str, str]:
        return with_base_prefix(model, keys)

    def files(self, target: Target) -> list[OutputFile]:
        outputs, config = target.outputs[Rank()], target.config or _inferred_config(target)
        stem = "diffusion_pytorch_model" if target.model.is_diffusers else "model"
        # A drop may match parts that only other formats store.
        for drop in self.table(target.model, target.layout, target.options).drops:
            target.notes.dropped |= {row.key: drop.why for row in target.model.table.rows if drop.matches(row.key)}
        if is_base_model(target.config):
            outputs = [output._replace(key=output.key.removeprefix(target.model.prefix)) for output in outputs]
        variant = target.options.get("variant")
        files = safetensors_files(stem, outputs, target.max_shard_size or DEFAULT_SHARD_SIZE, variant)
        return [*files, config_file(config)]


def _inferred_config(target: Target) -> Config:
    model = target.model
    if model.inferred_config is None:
        raise FastconvError(
            f"the source has no config, and a {model.family} model has settings that its tensors do not reveal. "
            "Pass its config.json with --config."
        )
    target.notes.remarks.append(f"the source has no config, so {CONFIG} holds only the sizes of its tensors.")
    return model.inferred_config


def only_variant(folder: Location) -> str | None:
    """The variant that stands in for a folder's weights, if it has no plain ones."""
    if weights_file(folder):
        return None
    found = [variant for variant in VARIANTS if weights_file(folder, variant)]
    if len(found) > 1:
        raise FastconvError(f"{folder}: it has only the variants {' and '.join(found)}. Pass the file of one as SRC.")
    return found[0] if found else None


def weights_file(folder: Location, variant: str | None = None) -> Location | None:
    """The one that transformers or diffusers would load by its name."""
    paths = (folder / with_variant(name, variant) for name in WEIGHT_FILES)
    return next((path for path in paths if path.exists()), None)


def _file_to_read(folder: Location, config: Config) -> Location:
    if named := config.get("transformers_weights"):
        return inside(folder, named, folder / CONFIG)
    for name in WEIGHT_FILES:
        if is_listed(folder / name):
            return folder / name
    if variant := weights_file(folder, only_variant(folder)):
        return variant
    if (folder / POINTER).exists():
        raise FastconvError(f"{folder}: this is a stub, without weights. Pass the src that its {POINTER} names.")
    raise FastconvError(
        f"{folder}: none of {', '.join(WEIGHT_FILES[::2])} is here, nor an index of one.\n"
        "  If the weights have another name, pass that file as SRC."
    )
