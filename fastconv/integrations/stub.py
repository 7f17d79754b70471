"""A stub folder: the config and tokenizer that a server reads first, and a pointer to the weights."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fastconv.api import named_inputs, warn_of
from fastconv.arguments import Origin, following_stub
from fastconv.errors import FastconvError, translated_os_errors
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import RECORD
from fastconv.io.json_files import parse_object
from fastconv.lora.folders import find_source
from fastconv.notes import Notes
from fastconv.pipeline.contradictions import differences, own_config
from fastconv.pipeline.locate import lasting_name, locate
from fastconv.pipeline.pointer import Pointer
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import Plan, Request, plan_files
from fastconv.planning.model import Config
from fastconv.planning.plan import Document
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.to_files.files import write_files
from fastconv.run.to_files.local.folder import Folder
from fastconv.run.to_files.local.staging import Staging, staged_folder

_TOKENIZERS = ("tokenizer.", "vocab.", "tekken.")


def write_stub(origin: Origin, request: Request, destination: Folder, if_needed: bool) -> bool:
    """Returns False if the destination already was this stub. `request` is for `hf`.

    Weights are read only where the config depends on them, as for tied embeddings.
    """
    with translated_os_errors(), Runner(Machine.choose("cpu", None, None)) as runner:
        if not if_needed:
            destination.check()
        origin, request = following_stub(origin, request)
        files, plan = _plan(origin, request, runner)
        warn_of(plan.notes.warnings)
        # The first look takes no lock, so that a finished stub may be read-only.
        if if_needed and not destination.workspace.exists() and _holds(destination.path, files):
            return False
        named = named_inputs(origin.src, origin.config, *origin.loras, request.tokenizer)
        destination.check_spares([*named, *plan.inputs()])
        with Staging(destination, if_needed) as staging:
            if if_needed and _holds(destination.path, files):
                return False
            destination.check()
            staging.begin(None)
            folder = staged_folder(destination, staging.token)
            for file in files:
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            write_files(files, folder, runner, lambda _: None, lambda _: None)
            staging.commit(sync=True)
    warn_of(staging.warnings)
    return True


def _plan(origin: Origin, request: Request, runner: Runner) -> tuple[list[Document], Plan]:
    """The files that a conversion would write beside its weights, and a pointer in their place."""
    opened = origin.open(request.dtype, runner.same)
    model = opened.weights.model
    if model.is_diffusers:
        raise FastconvError(f"{origin.src}: a stub is for a language model, and this is {model.family}.")
    plan = plan_files(opened, request)
    documents = [file for file in plan.files if isinstance(file, Document)]
    files = {file.name: file for file in documents if file.name != RECORD and not file.name.endswith(".index.json")}
    if not any(name.startswith(_TOKENIZERS) for name in files):
        plan.notes.warnings.append(f"{origin.src} has no tokenizer. Pass --tokenizer, here or to the server.")
    opened.download()  # A model id stands for its download.
    served, earlier = parse_object(files[CONFIG].read_bytes(), CONFIG), _config_before_conversion(origin, opened)
    own = own_config(opened.folder)
    pointer = Pointer(
        src=lasting_name(locate(origin.src)),
        source=opened.format.name,
        src_options=dict(origin.options),
        lora=[lasting_name(locate(adapter)) for adapter in origin.loras],
        lora_alpha=origin.lora_alpha,
        dtype=request.dtype.name if request.dtype else None,
        quant=request.quant.name if request.quant else None,
        skip=request.skip,
        accept=sorted(risk.value for risk in request.accepted),
        source_config={name: earlier.get(name) for name in served | earlier if served.get(name) != earlier.get(name)},
        overruled=sorted(differences(own, earlier)) if own else (),
        files=sorted(files),
    )
    return [*files.values(), pointer.document()], plan


def _config_before_conversion(origin: Origin, opened: Opened) -> Config:
    if opened.adapters:  # They may have added tokens, or untied the head.
        base = find_source(locate(origin.src), Notes(), download=True).weights
        opened = origin._replace(src=base, lora=None, lora_alpha=None).open(None, opened.compare)
    model = opened.weights.model
    config = model.config_as_written(opened.weights.main_dtype())
    return opened.packing.config_for_copy(model.config, config) if opened.packing else config


def _holds(folder: Path, files: Sequence[Document]) -> bool:
    """The pointer lists the other files, so one that should no longer be there shows too."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return all((folder / file.name).read_bytes() == file.read_bytes() for file in files)
    return False
