"""JSON files, as editors on any system save them."""

from __future__ import annotations

import json
from typing import Any

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.view import File, read_whole, refuse_lfs_pointer
from fastconv.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_JSON_VALUES

_CONTAINERS = {dict, list}


def parse_object(data: bytes, subject: object, equal_repeats: bool = True) -> dict[str, Any]:
    """`equal_repeats`: whether a name may appear twice if both values are equal."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            seen: dict[str, Any] = {}
            for key, value in pairs:
                if key in seen and not (equal_repeats and seen[key] == value):
                    raise FastconvError(f"{subject}: {key!r} appears twice. Keep one.")
                seen[key] = value
        return found

    check_value_count(data, subject)
    try:
        # It detects a byte order mark, and UTF-16.
        value = json.loads(data, object_pairs_hook=without_repeats)
    except RecursionError:
        raise _too_deep(subject) from None
    except UnicodeError:
        raise FastconvError(f"{subject}: not valid JSON: it is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        refuse_lfs_pointer(data, subject)
        raise FastconvError(f"{subject}: not valid JSON: {_fault(error)}") from None
    if not isinstance(value, dict):
        raise FastconvError(f"{subject}: expected a JSON object, found {type(value).__name__}.")
    return value


def check_value_count(data: bytes, subject: object) -> None:
    """Parsing can take thirty times the text's size in memory, so count first."""
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise FastconvError(f"{subject}: it holds more than the limit of {MAX_JSON_VALUES:,} values.")


def _fault(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number in it is absurdly long."
    if not error.doc.strip():
        return "it is empty. Copy or download it again."
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 40]
    if not after:
        return "it ends early. Copy or download it again."
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return f"remove the comma at the end of the list or object that closes on line {error.lineno}."
    advice = "JSON has no comments." if after.startswith(("/", "#")) else "Correct it there."
    return f"{error.msg} at line {error.lineno}, column {error.colno}, before {after!r}. {advice}"


def _too_deep(subject: object) -> FastconvError:
    return FastconvError(f"{subject}: it is nested deeper than the limit of {MAX_JSON_DEPTH}.")


def read_json(path: Location) -> dict[str, Any]:
    found = parse_object(read_whole(path, MAX_JSON_BYTES, "a JSON file"), path)
    # Settings are later compared, printed and written, all of which recurse.
    level: list[Any] = [found]
    for _ in range(MAX_JSON_DEPTH):
        level = [v for c in level for v in (c.values() if type(c) is dict else c) if type(v) in _CONTAINERS]
    if level:
        raise _too_deep(path)
    return found


def read_marker(path: Location) -> str:
    """The one word in a file that names the latest checkpoint, or a version."""
    start = File.at(path).first_bytes()
    return start.decode(json.detect_encoding(start), "replace").strip()  # PowerShell's `>` writes UTF-16.


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
