"""The files beside the weights: those that a model needs, which come along, and the rest, which are reported."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from fastconv.io.json_files import read_json
from fastconv.io.location import Location, matches, name_within
from fastconv.limits import MAX_CODE_BYTES, MAX_JSON_BYTES
from fastconv.planning.plan import Document

TOKENIZER_FILES = (
    "tokenizer*.json", "tokenizer*.model*", "tekken.json", "vocab*.json", "vocab*.txt", "*_vocab.json", "merges.txt",
    "*.tiktoken", "*.model", "*.spm", "*.tokenizer", "bpe.codes", "dict.txt", "emoji.json", "normalizer.json",
    "word_pronunciation.json", "word_shape.json", "byte_maps.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*", "tokenization_*.py",
)  # fmt: skip
PAPERS = ("README.md", "LICENSE*", "NOTICE*", "USE_POLICY*")
SIDE_FILES = (
    *TOKENIZER_FILES, "generation_config.json", "*processor_config.json", "configuration_*.py", "modeling_*.py",
    "modules.json", "sentence_*_config.json", "config_sentence_transformers.json", *PAPERS,
)  # fmt: skip

_NAMING_CODE = ("config.json", "tokenizer_config.json", "*processor_config.json")  # In their `auto_map`.
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*(?:from +\.([\w.]*) +import +(\([^)]*|.*)|import +\.([\w.]+))", re.MULTILINE)
_MODULE_FOLDER = re.compile(rb'"path"\s*:\s*"([^"]+)"')
_MODULE_NAME = re.compile(r"\w+(\.\w+)*", re.ASCII)


def side_files(folder: Location) -> list[Document]:
    """Copied as they are, by content, so links into a hub cache do not come along."""
    paths = [*folder.iterdir(), *(folder / "additional_chat_templates").glob("*")]
    named = {name_within(path, folder): path for path in paths if not path.name.startswith(".")}
    found = {name for name in named if matches(name, SIDE_FILES)}
    modules = [module for name in named if matches(name, _NAMING_CODE) for module in _auto_modules(named[name])]
    found |= _with_imports(folder, [*modules, *(name.removesuffix(".py") for name in found if name.endswith(".py"))])
    found |= _sentence_transformers_modules(folder)
    return [Document(name, folder / name) for name in sorted(found) if (folder / name).is_file()]


def _auto_modules(config: Location) -> list[str]:
    """The modules of the model's own code that a config names, as `module.Class`."""
    if not config.is_file() or config.stat().st_size > MAX_JSON_BYTES or b'"auto_map"' not in config.read_bytes():
        return []
    classes = read_json(config).get("auto_map")
    values = classes.values() if isinstance(classes, dict) else [classes]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    return [name.rpartition(".")[0] for name in names if isinstance(name, str)]


def _start_of(path: Location) -> bytes:
    with path.open("rb") as stream:
        return stream.read(MAX_CODE_BYTES)


def _with_imports(folder: Location, modules: Sequence[str]) -> set[str]:
    """The files of these modules and of all that they import relatively. The code is searched as text, never run."""
    found: set[str] = set()
    pending = list(modules)
    while pending:
        module = pending.pop()
        if not _MODULE_NAME.fullmatch(module):
            continue
        stem = module.replace(".", "/")
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if name not in found and (folder / name).is_file():
                found.add(name)
                package = name.split("/")[:-1]
                pending += [".".join([*package, other]) for other in _imports(_start_of(folder / name))]
    return found


def _imports(code: bytes) -> Iterator[str]:
    """What may be modules: in `from .a import b`, both `a` and `a.b`."""
    for source, names, plain in _RELATIVE_IMPORT.findall(code):
        module = (source or plain).decode()
        yield module
        for name in re.findall(rb"\w+", names):
            yield f"{module}.{name.decode()}".removeprefix(".")


def _sentence_transformers_modules(folder: Location) -> set[str]:
    """Without its pooling and projection folders, an embedding model silently falls back to mean pooling."""
    if not (folder / "modules.json").is_file():
        return set()
    names = [name.decode(errors="replace") for name in _MODULE_FOLDER.findall(_start_of(folder / "modules.json"))]
    folders = [path for path in folder.iterdir() if path.name in names]
    return {name_within(path, folder) for place in folders for path in place.glob("*")}


def other_files(root: Location, used: Collection[Location], own: Sequence[str]) -> list[str]:
    """What lies below `root` beside the `used` files and those whose names match `own`. Hidden files do not count."""
    folders = {parent for folder in {path.parent for path in used} for parent in (folder, *folder.parents)}

    def below(folder: Location) -> Iterator[Location]:
        for path in sorted(folder.iterdir()):
            if path in folders:
                yield from below(path)
            elif path not in used and not path.name.startswith(".") and not matches(path.name, own):
                yield path

    return [name_within(path, root) for path in below(root)]
