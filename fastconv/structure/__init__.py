"""Which tensors are linear layers, which are tied, and what loaders call them. Files do not say.

A family's table answers first. Otherwise transformers does, which takes seconds to import. Only if it cannot are the
tensors' names taken as a guide, with a warning.
"""

from __future__ import annotations

import json
from functools import lru_cache

from fastconv.io.view import Shape
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model, TensorId
from fastconv.planning.placement import RankMap
from fastconv.structure import names
from fastconv.structure.answer import Kind, Structure, module_of

__all__ = ["Kind", "Structure", "module_of", "stored_shapes", "structure_of"]


def structure_of(model: Model, warnings: list[str], ask: bool = False) -> Structure:
    """A guess is noted once in `warnings`.

    ask: Prefer transformers even to a table, which knows nothing of the names in memory.
    """
    shapes = stored_shapes(model)
    if not model.generic and not ask:
        return _from_table(model, shapes)
    answer = "it is not a transformers model" if model.is_diffusers else _ask(model, shapes)
    if isinstance(answer, Structure):
        return answer
    if not model.generic:
        return _from_table(model, shapes)
    warning = (
        f"fastconv has no table for {model.family}, and {answer}. So which of its layers are linear or tied "
        "is a guess, from their names. Check the result."
    )
    if warning not in warnings:
        warnings.append(warning)
    return names.guess(model.config, shapes)


def stored_shapes(model: Model) -> dict[str, Shape]:
    """By Hugging Face key. A family's table also has a row for a tied head."""
    rank_map = RankMap(model, model.table, Layout().fitted(model.counts), Rank())
    return {slot.key: rank_map.shape(slot.row) for slot in rank_map.slots()}


def _from_table(model: Model, shapes: dict[str, Shape]) -> Structure:
    """A table's keys are known, so their names are a sure guide."""
    kinds = {key: names.kind_by_name(key, shape) for key, shape in shapes.items()}
    ties = {model.key_of(TensorId(copy, ())): model.key_of(TensorId(of, ())) for copy, of in model.ties.items()}
    linears = {module_of(key) for key, kind in kinds.items() if kind in (Kind.LINEAR, Kind.HEAD, Kind.ROUTER)}
    return Structure("table", kinds, ties, linears=linears)


def _ask(model: Model, shapes: dict[str, Shape]) -> Structure | str:
    return _answer(json.dumps(model.config), tuple(shapes.items()))


@lru_cache(maxsize=2)  # One job asks for its adapter, its quantization and its check.
def _answer(config: str, shapes: tuple[tuple[str, Shape], ...]) -> Structure | str:
    """Or why there is none."""
    from fastconv.structure.asking import ask
    from fastconv.structure.skeleton import CannotBuild

    try:
        return ask(json.loads(config), dict(shapes))
    except CannotBuild as error:
        return str(error)
