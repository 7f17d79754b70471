"""A model's structure according to its family's tables. It needs neither torch nor transformers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fastconv.io.view import Shape
from fastconv.planning.model import EMBED, Model
from fastconv.planning.placement import Slot
from fastconv.planning.table import Row
from fastconv.structure.structure import Kind, Structure, module_of


def from_table(model: Model, slots: Sequence[Slot], shapes: Mapping[str, Shape]) -> Structure:
    loaded_rows: dict[str, list[Row]] = defaultdict(list)
    for row in model.spellings.loaded.rows if model.spellings else model.table.rows:
        for part in row.parts:
            loaded_rows[part].append(row)
    kind_of: dict[Row, Kind] = {}
    kinds, renamed, rearranged = {}, {}, set()
    for slot in slots:
        if slot.row not in kind_of:
            kind_of[slot.row] = _kind(model, slot.row, len(shapes[slot.key]))
        kinds[slot.key] = kind_of[slot.row]
        rows = [row for part in slot.row.parts for row in loaded_rows[part] if _is_at(row, slot)]
        names = tuple(dict.fromkeys(row.key.format(**slot.position) for row in rows))
        if names and names != (slot.key,):
            renamed[slot.key] = names
        if any(row.pattern != slot.row.pattern for row in rows):
            rearranged.add(slot.key)

    def loaded_modules(keys: Iterable[str]) -> set[str]:
        return {module_of(name) for key in keys for name in renamed.get(key, (key,))}

    linears = loaded_modules(key for key, kind in kinds.items() if kind in (Kind.LINEAR, Kind.HEAD))
    return Structure(
        "table",
        shapes,
        kinds,
        model.tied_keys,
        renamed,
        rearranged,
        fp32={slot.key for slot in slots if slot.row.part in model.full_precision},
        linears=linears,
        read_directly=loaded_modules(slot.key for slot in slots if slot.row.read_directly),
        prefix=model.prefix and loaded_rows[EMBED][0].key.partition(".")[0] + ".",
        needed_to_load=linears & loaded_modules(slot.key for slot in slots if slot.row.needed_to_load),
    )


def _kind(model: Model, row: Row, axes: int) -> Kind:
    own = model.parts[row.parts[0]].row if row.values is None else row
    if stated := row.kind or own.kind:
        return stated
    if axes == 3 and row.pattern.startswith("expert ") and row.part.endswith(".weight"):
        return Kind.STACKED_EXPERTS
    if axes != 2 or not row.key.endswith(".weight"):
        return Kind.OTHER
    return Kind.EXPERT if "expert" in row.fields else Kind.LINEAR


def _is_at(row: Row, slot: Slot) -> bool:
    return row.layers is None or slot.position.get("layer") in row.layers
