"""Chooses between the tokenizer inside a GGUF source and the files that lie beside it."""

from __future__ import annotations

from collections.abc import Mapping

from fastconv.errors import malformed_as
from fastconv.formats.gguf.labels import GENERATION
from fastconv.formats.gguf.parts import Metadata
from fastconv.formats.gguf.tokenizer.rebuild import Embedded
from fastconv.formats.gguf.tokenizer.saved import tokens_by_id, vocabulary_file
from fastconv.formats.gguf.tokenizer.templates import template_settings
from fastconv.formats.gguf.tokenizer.vocabulary import SPACE_MARK, UNUSED
from fastconv.formats.side_files import TOKENIZER_FILES
from fastconv.io.location import Location, matches
from fastconv.notes import Notes, Risk
from fastconv.planning.plan import Document


def with_embedded(
    first: Location, stored: Metadata, beside: Mapping[str, Document], needs_vocabulary: bool, notes: Notes
) -> dict[str, Document]:
    """The side files of the model whose `first` file has the `stored` settings."""
    embedded = Embedded(stored)
    if "tokens" not in embedded.own:
        return dict(beside)
    paths = {name: own.source for name, own in beside.items() if own.source}
    origin = vocabulary_file(paths)
    with malformed_as(f"{first}: its tokenizer is damaged", "Copy or download it again."):
        if origin is not None and _is_same(embedded, paths, origin):
            templates = [] if template_settings(paths) else embedded.template_files()
            return dict(beside) | {template.name: template for template in templates}
        made = [*embedded.template_files(), embedded.generation_file()]
        if needs_vocabulary:
            made += _tokenizer_files(embedded, first, notes)
    kept = dict(beside)
    if origin is not None:
        foreign = [name for name in beside if matches(name, (*TOKENIZER_FILES, GENERATION))]
        kept = {name: own for name, own in beside.items() if name not in foreign}
        notes.dropped |= dict.fromkeys(foreign, f"it belongs to another tokenizer than the one in {first.name}")
    if GENERATION in kept:
        made = [own for own in made if own.name != GENERATION]
    return kept | {own.name: own for own in made}


def _tokenizer_files(embedded: Embedded, file: Location, notes: Notes) -> list[Document]:
    if embedded.unknown_kind:
        notes.refuse_unless_accepted(
            Risk.UNLOADABLE,
            f"{file}: fastconv cannot rebuild its {embedded.unknown_kind}, and a model without its tokenizer gets "
            "other tokens. Name the original with --tokenizer.",
        )
        return []
    notes.remarks.append(f"the tokenizer is rebuilt from {file.name}.")
    return embedded.tokenizer_files()


def _is_same(embedded: Embedded, paths: Mapping[str, Location], origin: Location) -> bool:
    """Whether the files have each of its tokens. A folder of downloads may hold another model's."""
    texts = tokens_by_id(paths, origin)
    used = ((id, text) for id, text in enumerate(embedded.spelled) if embedded.kinds[id] != UNUSED)
    return all(texts.get(id) == text.replace(SPACE_MARK, " ") for id, text in used)
