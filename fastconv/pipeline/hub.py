"""Finds a source on disk, or fetches it from the Hugging Face hub."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.folders import CONFIG, SIDE_FILES
from fastconv.formats.record import RECORD

# The first kind of weights that a repository has is the only one that is downloaded.
_WEIGHTS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
    ("consolidated.*.pth", "params.json"),
    ("diffusion_pytorch_model*.safetensors", "diffusion_pytorch_model.safetensors.index.json"),
    ("transformer/diffusion_pytorch_model*.safetensors", "transformer/*.json"),
)


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Text of the form `owner/name` that is not a local path is a model id."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    if not is_id or path.parent.exists():
        raise FastconvError(f"{source}: no such file or folder. A model id has the form owner/name.")
    return _download(str(source), revision)


def _download(model_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class OnlyOnATerminal(tqdm):
        def __init__(self, *args: Any, **keywords: Any) -> None:
            keywords["disable"] = keywords.get("disable") or None  # With None, it looks at its stream.
            super().__init__(*args, **keywords)  # type: ignore[no-untyped-call]

    try:
        for weights in _WEIGHTS:
            patterns = [CONFIG, RECORD, *SIDE_FILES, *weights]
            folder = Path(
                snapshot_download(model_id, revision=revision, allow_patterns=patterns, tqdm_class=OnlyOnATerminal)
            )
            if any(folder.glob(weights[0])):
                break
    except Exception as error:  # The hub's client raises its own errors, and those of whichever HTTP library it uses.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise FastconvError(
            f"{model_id}: no such folder, and it could not be downloaded from the hub: {reason}"
        ) from error
    return folder
