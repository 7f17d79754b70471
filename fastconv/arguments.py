"""Checks the keywords that the public functions share, and turns them into the engine's types.

Each function hands over its arguments by name, and only this file reads those that say what to convert. So a new
keyword is added here, and to the signatures that offer it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.families.untabled import HEADLESS
from fastconv.formats import all_formats, format_named
from fastconv.formats.base import Compare, Format
from fastconv.io.dtypes import BF16, DType, castable
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.lora.apply import with_adapters
from fastconv.lora.folders import find_source
from fastconv.notes import Notes, risks_named
from fastconv.pipeline.contradictions import Expected, own_config
from fastconv.pipeline.locate import SourceName, is_url, locate, locate_revision
from fastconv.pipeline.pointer import Pointer, read_pointer
from fastconv.pipeline.source import Opened, open_checkpoint
from fastconv.pipeline.target import Request
from fastconv.pipeline.tokenizers import has_tokenizer, tokenizer_folder
from fastconv.planning.layout import Layout
from fastconv.planning.model import HF, Config
from fastconv.quant.schemes import SCHEMES, scheme_named
from fastconv.units import parse_size

StrPath = str | os.PathLike[str]
ConfigLike = StrPath | Mapping[str, Any]
Loras = StrPath | Sequence[SourceName] | None
Accept = str | Iterable[str] | None

_MOST_STUBS = 8


def given_config(config: ConfigLike | None) -> Config | Path | None:
    if config is None:
        return None
    if isinstance(config, Mapping):
        return dict(config)
    return read_json(locate(config)) if is_url(config) else Path(config).expanduser()


def as_list(given: object) -> list[Any]:
    """For a keyword that takes one value or several."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


class Origin(NamedTuple):
    """Where the weights come from."""

    src: SourceName
    format: str | None = None
    config: ConfigLike | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    lora: Loras = None
    lora_alpha: float | None = None
    revision: str | None = None
    stubs: int = 0  # How many have led here.

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Origin:
        get = arguments.get
        src, options = arguments["src"], get("src_options") or {}
        return cls(src, get("source"), get("config"), options, get("lora"), get("lora_alpha"), get("revision"))

    def open(self, dtype: DType | None, compare: Compare | None) -> Opened:
        """`dtype` is what computed weights, dequantized or merged, are rounded to."""
        path = locate_revision(self.src, self.revision, download=compare is not None)
        if pointer := read_pointer(path):
            return self._open_stub(path, pointer, dtype, compare)
        on_the_way = Notes()
        found = find_source(path, on_the_way, download=compare is not None)
        config = given_config(self.config)
        opened = open_checkpoint(found.weights, self.format, config, self.options, compare, dtype)
        opened.notes.objections += on_the_way.objections
        opened.notes.remarks += on_the_way.remarks
        if isinstance(self.config, Expected):
            self.config.check(own_config(opened.folder), found.weights, opened.notes)
        return self.adapted(opened, dtype, found.adapter)

    def open_for(self, target: Format, dtype: DType | None, compare: Compare | None) -> Opened:
        """As `open`, but a second time where the target can take more of the source than the first assumed."""
        opened = self.open(dtype, compare)
        packing, model = opened.packing, opened.weights.model
        if dtype is None and packing is not None and packing.config.get("quant_method") in target.moved_methods:
            # bf16 holds each of their values, so the target's own quantizer finds the same ones again.
            return replace(self.open(BF16, compare), packing=None, moved=True)
        is_headless = model.why_untabled == HEADLESS and packing is None and target.serves_embeddings
        if is_headless and opened.folder is not None and (opened.folder / "modules.json").is_file():
            # Nothing uses the head of an embedding model, so a tied one stands in for it.
            return self._replace(config=model.config | {"tie_word_embeddings": True}).open(dtype, compare)
        return opened

    def _open_stub(self, stub: Location, pointer: Pointer, dtype: DType | None, compare: Compare | None) -> Opened:
        """Its source with its adapters, and then this origin's. The tokenizer and the like are the stub's own."""
        if self.stubs >= _MOST_STUBS:
            raise FastconvError(f"{stub}: more than {_MOST_STUBS} stubs point at each other. Name the checkpoint.")
        source = Origin(
            pointer.src,
            self.format or pointer.source,
            pointer.config_of_source(stub, None if isinstance(self.config, Expected) else given_config(self.config)),
            {**pointer.src_options, **self.options},
            list(pointer.lora),
            pointer.lora_alpha,
            stubs=self.stubs + 1,
        )
        dtype = dtype or (castable(pointer.dtype) if pointer.dtype else None)
        opened = source.open(dtype, compare)
        if isinstance(self.config, Expected):
            self.config.check(own_config(stub), stub, opened.notes)
        opened.notes.remarks.append(f"{stub} is a stub of {pointer}.")
        if self.loras or self.lora_alpha is not None:
            opened = self.adapted(replace(opened, root=None), dtype)
        return replace(opened, folder=stub, root=None)

    @property
    def loras(self) -> list[SourceName]:
        return as_list(self.lora)

    def adapted(self, opened: Opened, dtype: DType | None, source: Location | None = None) -> Opened:
        return with_adapters(opened, self.loras, self.lora_alpha, self.options, dtype, source)


def following_stub(origin: Origin, request: Request, download: bool = True) -> tuple[Origin, Request]:
    """The same call with its source located. If that is a stub, the stub's conversion fills in what is left open.

    As for any quantized source, a dtype alone asks for plain weights.
    """
    path = locate_revision(origin.src, origin.revision, download)
    origin, pointer = origin._replace(src=path, revision=None), read_pointer(path)
    if pointer is None:
        return origin, request
    if pointer.quant and not (request.dtype or request.quant or request.mix):
        if not request.format.quantized:
            raise FastconvError(
                f"{path} is a stub that quantizes to {pointer.quant}, which {request.format.name} cannot hold. "
                "Pass --dtype bf16 for its weights as they are before that."
            )
        own = make_request({"to": HF, "quant": pointer.quant, "skip": pointer.skip})
        request = replace(request, quant=own.quant, skip=own.skip)
    if pointer.dtype and not request.dtype:
        request = replace(request, dtype=castable(pointer.dtype))
    if pointer.lora and not (request.tokenizer or origin.loras) and has_tokenizer(path):
        request = replace(request, tokenizer=path)  # It may have been given in place of the adapter's.
    return origin, replace(request, accepted=request.accepted | risks_named(pointer.accept))


def make_request(arguments: Mapping[str, Any]) -> Request:
    """`arguments` has `to`, and any of the other keywords of `plan`."""
    get = arguments.get
    layout = Layout.requested(get("tp", 1), get("pp"), get("vpp"), get("ep", 1), get("pp_layers"))
    format = format_named(arguments["to"], "--to")
    quant, skip, imatrix = get("quant"), get("skip"), get("imatrix")
    dtype, max_shard_size, tokenizer = get("dtype"), get("max_shard_size"), get("tokenizer")
    if quant is not None:
        quant = str(quant).lower()  # llama.cpp writes its types in capitals.
        _check_mix(format, quant)
    if skip is not None and quant is None:
        raise FastconvError("--skip chooses what is not quantized, so it needs --quant.")
    if imatrix is not None and (quant is None or not format.mixes):
        raise FastconvError("--imatrix guides llama.cpp's types, so it needs --to gguf and --quant.")
    try:
        re.compile(skip or "")
    except re.error as error:
        raise FastconvError(f"--skip {skip}: not a regular expression: {error}.") from None
    return Request(
        format,
        *format.requested(layout, format.parsed_options(get("options") or {}, reading=False)),
        None if dtype is None else castable(dtype),
        None if max_shard_size is None else parse_size(max_shard_size, "--max-shard-size"),
        None if quant is None or format.mixes else scheme_named(quant),
        skip,
        mix=quant if format.mixes else None,
        imatrix=None if imatrix is None else _imatrix_file(imatrix),
        tokenizer=None if tokenizer is None else tokenizer_folder(tokenizer),
        accepted=risks_named(get("accept")),
    )


def _imatrix_file(name: StrPath) -> Location:
    path = locate(name) if is_url(name) else Path(name).expanduser()
    if not path.is_file():
        raise FastconvError(f"--imatrix {name}: there is no such file.")
    return path


def _check_mix(format: Format, quant: str) -> None:
    if quant in format.mixes:
        return
    if format.mixes:
        raise FastconvError(f"--quant {quant}: for {format.name}, choose from {', '.join(format.mixes)}.")
    if quant in SCHEMES:
        return
    if owner := next((other for other in all_formats() if quant in other.mixes), None):
        raise FastconvError(f"--quant {quant}: {format.name} has no such scheme. It needs --to {owner.name}.")
