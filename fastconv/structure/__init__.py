"""Which tensors are linear layers, which are tied, and what loaders call them. Files do not say.

A family's table answers first. Otherwise transformers or diffusers does, which takes seconds to import. Only if it
cannot are the tensors' names taken as a guide.
"""

from __future__ import annotations

import json
from functools import lru_cache

from fastconv.io.view import Shape
from fastconv.planning.layout import Rank
from fastconv.planning.model import Model
from fastconv.planning.placement import RankMap
from fastconv.planning.table import Table
from fastconv.structure import from_names
from fastconv.structure.from_table import from_table
from fastconv.structure.structure import Kind, Structure, module_of

__all__ = ["Kind", "Structure", "module_of", "structure_of"]


def structure_of(model: Model, ask: bool = False, table: Table | None = None) -> Structure:
    """A caller whose result depends on the answer must object if that has a `doubt`.

    ask: Prefer transformers even to a family's table.
    table: The spelling whose keys the answer is about, if not the released one.
    """
    rank_map = RankMap(model, table or model.released, model.unsharded, Rank())
    slots = list(rank_map.slots())
    shapes = {slot.key: rank_map.shape(slot.row) for slot in slots}
    answer: Structure | str = "it is not a transformers model"
    if (model.untabled and "_class_name" in model.config) or (
        (model.asks_transformers or ask) and not model.is_diffusers
    ):
        answer = _answer(json.dumps(model.config), tuple(shapes.items()))
    if isinstance(answer, Structure):
        return answer
    if not model.untabled:
        return from_table(model, slots, shapes)
    doubt = (
        f"fastconv has no table for {model.family}, and {answer}. So which of its layers are linear or tied "
        "is a guess, from their names."
    )
    return from_names.guess(model.config, shapes, doubt)


@lru_cache(maxsize=2)  # One job asks for its adapter, its quantization and its check.
def _answer(config: str, shapes: tuple[tuple[str, Shape], ...]) -> Structure | str:
    """Or why there is none."""
    from fastconv.structure import from_diffusers, from_transformers
    from fastconv.structure.skeleton import CannotBuild

    settings = json.loads(config)
    ask = from_diffusers.ask if "_class_name" in settings else from_transformers.ask
    try:
        return ask(settings, dict(shapes))
    except CannotBuild as error:
        return str(error)
