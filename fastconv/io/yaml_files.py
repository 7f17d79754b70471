"""YAML files, as plain data. Tags that would build objects are refused."""

from __future__ import annotations

import re
from typing import Any

import yaml

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.view import read_whole
from fastconv.limits import MAX_YAML_BYTES


class _Loader(yaml.SafeLoader):
    """The loader in Python, because deep nesting overflows the stack of the one in C."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Leaves `<<` to be refused. Merging copies, so a small file could grow exponentially."""


# YAML 1.1 takes 1e-06 for text, for want of a dot.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[0-9]+[eE][-+]?[0-9]+$"), list("0123456789"))


def read_yaml(path: Location) -> dict[Any, Any]:
    """Aliases are shared, not copied, and may form circles. So do not walk the result."""
    return parse_yaml(read_whole(path, MAX_YAML_BYTES, "a YAML file"), path)


def parse_yaml(data: bytes, path: Location) -> dict[Any, Any]:
    try:
        found = yaml.load(data, _Loader)
    except RecursionError:
        raise FastconvError(f"{path}: it is nested too deeply.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # Malformed scalars raise the others.
        raise FastconvError(f"{path}: not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(found, dict):
        raise FastconvError(f"{path}: expected a YAML mapping, found {type(found).__name__}.")
    return found
