"""What `save_pretrained` would make of a state dict, worked out without its values. Importing this imports torch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fastconv.errors import listed
from fastconv.io.view import Shape
from fastconv.planning.model import Config
from fastconv.structure.from_transformers import best_fit
from fastconv.structure.regions import regions_of
from fastconv.structure.routes import Route, Routes
from fastconv.structure.skeleton import asking
from fastconv.structure.structure import Region
from fastconv.structure.ties import tied_names


@dataclass
class Saving:
    """Names are those of the state dict, and keys those of the files.

    shapes: By key.
    regions: For each name, the boxes of it that go into each key.
    ties: The names that are not saved if they equal another, and that other.
    unfollowed: Names that stay as they are, although transformers would rearrange them.
    unused: Names that the model has no place for. They stay as they are.
    fault: Why this is not a whole state dict of the model, if it is not.
    """

    shapes: dict[str, Shape] = field(default_factory=dict)
    regions: dict[str, Sequence[Region]] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    unfollowed: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    fault: str = ""

    def keep_whole(self, name: str, key: str, shape: Shape) -> None:
        self.regions[name], self.shapes[key] = [Region.whole(key, shape)], shape


def saving_of(config: Config, shapes: Mapping[str, Shape]) -> Saving:
    """Raises `CannotBuild`."""
    with asking("transformers"):
        return _saving(*best_fit(config, shapes), shapes)


def _saving(routes: Routes, found: Mapping[str, Route], shapes: Mapping[str, Shape]) -> Saving:
    expected = routes.shapes
    loaded = {name: shape for name, shape in shapes.items() if expected.get(name) == shape}
    # An older transformers held a model in memory as it is in files. Such names are keys already.
    others = {key: found[key] for key in shapes if key not in loaded}
    saving = Saving(unused=[key for key, route in others.items() if not route.names])
    for key, route in others.items():
        saving.keep_whole(key, key, shapes[key])
        wanted = expected.get(route.names[0], shapes[key]) if route.names and not route.converter else shapes[key]
        if wanted != shapes[key]:
            return Saving(fault=f"{key} has shape {list(shapes[key])}, but the config calls for {list(wanted)}")
    present = {*loaded, *(name for route in others.values() for name in route.names)}
    covered = present.union(tied_names(routes.model, present))
    optional = getattr(routes.model, "_keys_to_ignore_on_load_missing", None) or ()
    missing = [name for name in expected if name not in covered and not any(re.search(p, name) for p in optional)]
    if missing:
        return Saving(fault=f"{listed(missing)} is missing; {type(routes.model).__name__} needs it")
    saving.ties = {copy: of for copy, of in tied_names(routes.model, loaded).items() if copy in loaded}
    _follow(saving, routes, loaded)
    return saving


def _follow(saving: Saving, routes: Routes, loaded: Mapping[str, Shape]) -> None:
    """transformers names the keys. What goes into each is what its loader would take from there."""
    keys = _saved_shapes(routes, loaded)
    back = {key: routes.route(key) for key in keys}
    rearranged = regions_of(back, keys, routes.shapes)
    renamed = {route.names[0]: key for key, route in back.items() if route.names and not route.converter}
    for name, shape in loaded.items():
        if name in rearranged:
            saving.regions[name] = rearranged[name]
            saving.shapes |= {region.key: keys[region.key] for region in rearranged[name]}
        elif name in renamed and keys[renamed[name]] == shape:
            saving.keep_whole(name, renamed[name], shape)
        elif routes.route(name) == Route((name,)):
            saving.keep_whole(name, name, shape)
            saving.unfollowed.append(name)
        else:
            saving.fault = f"transformers rearranges {name} as it saves and loads, in a way that fastconv cannot follow"


def _saved_shapes(routes: Routes, loaded: Mapping[str, Shape]) -> dict[str, Shape]:
    if not routes.own_rules:  # Also before version 5, when all that was saved kept its name.
        return dict(loaded)
    from transformers.core_model_loading import revert_weight_conversion

    saved = revert_weight_conversion(routes.model, {name: routes.state[name] for name in loaded})
    return {key: tuple(tensor.shape) for key, tensor in saved.items()}
