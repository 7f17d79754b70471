"""A stub folder: the config and tokenizer that a server reads first, and a pointer to the weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fastconv.arguments import Origin
from fastconv.errors import FastconvError, translated_os_errors
from fastconv.formats.folders import config_file
from fastconv.formats.record import POINTER
from fastconv.formats.side_files import side_files
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location
from fastconv.pipeline.locate import is_url, lasting_name, locate_revision
from fastconv.pipeline.tokenizers import files_to_copy
from fastconv.planning.plan import Document
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.to_files.destination import Destination
from fastconv.run.to_files.files import write_files
from fastconv.run.to_files.local.staging import Staging, staged_folder

_FIELDS = {"src": str, "source": str, "src_options": dict}  # Arguments of `load`.


def write_stub(origin: Origin, destination: Path, tokenizer: Path | None) -> list[str]:
    """Returns warnings. Weights are read only where the config depends on them, as for tied embeddings."""
    with translated_os_errors(), Runner(Machine.choose("cpu", None, None)) as runner:
        target = Destination.at(destination, False)
        target.check()
        path = locate_revision(origin.src, origin.revision)
        opened = origin._replace(src=path).open(None, runner.same)
        model = opened.weights.model
        if model.is_diffusers:
            raise FastconvError(f"{path}: a stub is for a language model, and this is {model.family}.")
        beside = {file.name: file for file in (side_files(tokenizer) if tokenizer else files_to_copy(opened, None))}
        if not any(name.startswith(("tokenizer.", "vocab.", "tekken.")) for name in beside):
            if tokenizer:
                raise FastconvError(f"--tokenizer {tokenizer}: there is no tokenizer.json or the like in this folder.")
            opened.notes.warnings.append(f"{path} has no tokenizer. Pass --tokenizer, here or to the server.")
        opened.download()  # A model id stands for its download.
        pointer = {
            "src": lasting_name(path),
            "source": opened.format.name,
            "src_options": dict(origin.options or {}),
        }
        config = model.config_as_written(opened.weights.main_dtype())
        if opened.packing is not None:
            config = opened.packing.config_for_copy(model.config, config)
            beside |= {file.name: Document(file.name, file) for file in opened.packing.found.files}
        files = [
            *beside.values(),
            config_file(config),
            Document(POINTER, json_bytes(pointer)),
        ]
        with Staging(target) as staging:
            staging.begin(None)
            folder = staged_folder(target, staging.token)
            for file in files:
                (folder / file.name).parent.mkdir(exist_ok=True)
            write_files(files, folder, runner, lambda _: None, lambda _: None)
            staging.commit(sync=True)
    return opened.notes.warnings


def read_pointer(folder: Location) -> dict[str, Any] | None:
    """None unless the folder is a stub."""
    path = folder / POINTER
    if not path.exists():
        return None
    with translated_os_errors():
        found = read_json(path)
    if wrong := [name for name, kind in _FIELDS.items() if not isinstance(found.get(name), kind)]:
        raise FastconvError(f"{path}: {wrong[0]} is missing or malformed. Write the stub again with `fastconv stub`.")
    source = found["src"]
    if not is_url(source):
        source = Path(source) if os.path.isabs(source) else folder / source
    return {name: found[name] for name in _FIELDS} | {"src": source}
