"""A model in a server: which checkpoint it starts from, and what a reload may put in its place."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fastconv.arguments import Origin, as_list
from fastconv.calls import settle
from fastconv.errors import FastconvError, NotAccepted, translated_os_errors
from fastconv.families import families_named_by
from fastconv.formats.folders import CONFIG
from fastconv.formats.meta.params import PARAMS
from fastconv.integrations.checkpoint import ServedCheckpoint
from fastconv.integrations.stored import MISTRAL_FILES
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.remote.path import RemotePath
from fastconv.lora.folders import holds_adapter
from fastconv.notes import Notes, risks_named
from fastconv.pipeline.contradictions import Expected
from fastconv.pipeline.locate import downloading_to, is_url, locate
from fastconv.pipeline.pointer import read_pointer
from fastconv.planning.model import Config
from fastconv.quant.quantization_config import QUANTIZATION

FLAG = "--model-loader-extra-config"
ALLOW_UNFILLED = "allow_unfilled"
_SHARE_READS = "share_reads"
# These describe the checkpoint that the server's main model starts with, and no other.
_STARTING_SETTINGS = ("src", "source", "src_options", "lora", "lora_alpha")
_LASTING_SETTINGS = ("threads", "max_memory", "accept")
_SETTINGS = (*_STARTING_SETTINGS, *_LASTING_SETTINGS, ALLOW_UNFILLED, _SHARE_READS)
_ADVICE = "Start a server from that checkpoint, or from a new stub of it."


class Served:
    """Made at the start, since a reload changes the server's own record of what it started from.

    name, revision: The model that the server was given.
    config: The server's own, with whatever it was told to override.
    patterns: The files that its default loader would read, if not the usual ones.
    reads_mistral: Whether that loader prefers Mistral's own files.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        config: Config,
        settings: Mapping[str, Any],
        *,
        is_draft: bool,
        download_dir: str | None,
        patterns: Sequence[str] | None = None,
        reads_mistral: bool = False,
    ) -> None:
        if unknown := [key for key in settings if key not in _SETTINGS]:
            raise FastconvError(f"{FLAG}: fastconv has no setting {unknown[0]}. It has: {', '.join(_SETTINGS)}.")
        self.allows_unfilled = settings.get(ALLOW_UNFILLED) is True
        self._shares_reads = settings.get(_SHARE_READS)
        if not isinstance(self._shares_reads, bool | None):
            raise FastconvError(f"{FLAG}: {_SHARE_READS} must be true or false, not {self._shares_reads!r}.")
        if is_draft:  # Not every rank need load one.
            self._shares_reads = False
        self.name, self._revision, self._live = name, revision, config
        self._download_dir, self._patterns, self._reads_mistral = download_dir, patterns, reads_mistral
        self._always = {key: value for key, value in settings.items() if key in _LASTING_SETTINGS}
        self._starting = {key: value for key, value in settings.items() if key in _STARTING_SETTINGS and not is_draft}
        with self.loading():
            self._folder = locate(name, revision)
            self._stub = read_pointer(self._folder)
            self._stated = _config_in(self._folder) or config

    @contextmanager
    def loading(self) -> Iterator[None]:
        """For all that opens a checkpoint."""
        try:
            with translated_os_errors(), downloading_to(self._download_dir):
                yield
        except NotAccepted as error:
            setting = json.dumps({"accept": list(error.accept)})
            error.args = (f"{error}\n  For a server, that is {FLAG} '{setting}'.",)
            raise

    def download(self) -> None:
        with self.loading():
            self.at_start().reader().close()

    def at_start(self) -> ServedCheckpoint:
        return self._starting_checkpoint(self._folder)

    def for_reload(self, name: str | None) -> ServedCheckpoint:
        """A path that the server started from is a roll-back, and keeps its adapter. So is none."""
        started_from = self._starting.get("src") or (self._stub.src if self._stub else self.name)
        if name is None or _is_same(name, started_from) or (_is_same(name, self.name) and self._has_no_other_use()):
            return self._starting_checkpoint(locate(self.name, self._revision))  # Its files may be others by now.
        return self._checkpoint(locate(name), {}, is_converted_alike=True)

    def _has_no_other_use(self) -> bool:
        """Whether the server's own folder can only stand for what the server started with."""
        if "src" not in self._starting:
            return True
        if self._stub is None and self._checkpoint(self._folder, {}, is_converted_alike=False).as_stored() is None:
            return True
        if "lora" in self._starting:
            raise FastconvError(
                f"{self.name} may mean its own weights, or what the server started with: {self._starting['src']} and "
                "its adapter. Reload the latter by that path, or the former through a stub of it."
            )
        return False

    def _starting_checkpoint(self, folder: Location) -> ServedCheckpoint:
        keywords = dict(self._starting)
        if "src" not in keywords:
            return self._checkpoint(folder, keywords, is_converted_alike=False)
        return self._checkpoint(locate(keywords.pop("src")), keywords, is_converted_alike=True, may_be_plain=False)

    def _checkpoint(
        self, path: Location, keywords: dict[str, Any], is_converted_alike: bool, may_be_plain: bool = True
    ) -> ServedCheckpoint:
        """`is_converted_alike`: It takes the place of the source of the server's stub, if that has one."""
        own, stub = _config_in(path), read_pointer(path)
        packed, wanted = _quantization(own or {}), _quantization(self._stated)
        if own is None and not is_converted_alike:  # The server found its config elsewhere, as beside a download.
            packed = wanted
        if is_converted_alike and self._stub and not (packed and packed == wanted):
            conversion = {"dtype": self._stub.dtype, "quant": self._stub.quant, "skip": self._stub.skip}
            keywords = keywords | {key: value for key, value in conversion.items() if value is not None}
        if "quant" not in keywords and (None if "dtype" in keywords else packed) != wanted:
            raise FastconvError(self._misfit(path, packed, wanted))
        has_adapter = path.is_dir() and holds_adapter(path)
        is_plain = may_be_plain and path.is_dir() and not (keywords or stub or has_adapter)
        keywords = keywords | self._always
        if is_converted_alike and self._stub and self._stub.accept:
            keywords["accept"] = [*self._stub.accept, *as_list(keywords.get("accept"))]
        notes = Notes()
        self._expected(self._stated, self._live).check(own, path, notes)
        settle(notes, risks_named(keywords.get("accept")))
        if stub is None:
            keywords["config"] = own if own and (path / CONFIG).exists() else self._for_one_without_config()
        weights = stub.src if stub else path
        return ServedCheckpoint(
            path,
            keywords,
            is_plain,
            self._files_in(path) if is_plain else (),
            weights=weights,
            adapters=[*(stub.lora if stub else ()), *([path] if has_adapter else ()), *as_list(keywords.get("lora"))],
            scheme=keywords.get("quant") or (stub and stub.quant) or (wanted or {}).get("quant_method"),
            shares_reads=_is_remote(weights) if self._shares_reads is None else self._shares_reads,
        )

    def _files_in(self, folder: Location) -> Sequence[str]:
        if self._reads_mistral and not self._patterns and any(folder.glob(MISTRAL_FILES)):
            return [MISTRAL_FILES]
        return self._patterns or ()

    def _expected(self, config: Config, alternative: Config) -> Expected:
        return Expected(config, "the server's config", _ADVICE, alternatives=[alternative])

    def _for_one_without_config(self) -> Expected:
        """The server's own config describes the model that it built, unless it is in a form of the server's own."""
        config, other = self._live, self._stated
        if self._stub or not any(families_named_by(config)):
            config, other = other, config
        return self._expected({name: value for name, value in config.items() if name != QUANTIZATION}, other)

    def _misfit(self, path: Location, packed: Config | None, wanted: Config | None) -> str:
        if packed is None:  # The server would take unquantized weights for codes.
            return (
                f"{path} is not quantized, so it needs a model with an unquantized config. To quantize on the way, "
                "serve a stub that `fastconv stub --quant` wrote."
            )
        if wanted is None:
            return f"{path} is quantized, and the server's model is not. `fastconv stub --dtype bf16` dequantizes it."
        return f"{path} has another {QUANTIZATION} than the server's model. {_ADVICE}"


def _is_remote(weights: object) -> bool:
    """The files of a model id are read from the hub's cache."""
    if isinstance(weights, RemotePath):
        return not getattr(weights.store, "download", False)
    return is_url(weights)


def _config_in(path: Location) -> Config | None:
    """What a server would build its model from, as a Hugging Face config where fastconv can make one."""
    folder = path if path.is_dir() else path.parent
    if (folder / CONFIG).exists() and "model_type" in (config := read_json(folder / CONFIG)):
        return config
    if not ((folder / PARAMS).exists() and any(folder.glob(MISTRAL_FILES))):
        return None
    with suppress(FastconvError):
        return Origin(path).open(None, None).weights.model.config
    return read_json(folder / PARAMS)


def _quantization(config: Config) -> Config | None:
    """Apart from the release of the tool that wrote it."""
    found = config.get(QUANTIZATION)
    if not isinstance(found, dict):
        return None
    return {name: value for name, value in found.items() if not name.endswith("version")} or None


def _is_same(first: object, second: object) -> bool:
    def spelled(name: object) -> str:
        return str(name).rstrip("/") if is_url(name) else os.path.realpath(os.path.expanduser(str(name)))

    return spelled(first) == spelled(second)
