"""A section as a table of text."""

from __future__ import annotations

from fastconv.bench.timing import OURS, Figures, Section
from fastconv.text import table
from fastconv.units import format_size


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.0009995 else f"{seconds * 1e6:.3g} us"


def _cells(row: Figures, section: Section) -> dict[str, str]:
    ours = next((r for r in section.rows if (r.work, r.tool) == (row.work, OURS)), row)
    baseline = section.rows[0]
    return {
        "work": row.work,
        "tool": row.tool,
        "median": _duration(row.seconds),
        "spread": f"{(row.slowest - row.fastest) / row.seconds:.0%}" if row.runs > 1 else "",
        "runs": str(row.runs),
        "GB/s": f"{row.gb_per_second:.3g}" if row.gb_per_second else "",
        "x first row": f"{row.ratio:.2f}",
        "x fastconv": "" if ours is row or ours is baseline else f"{row.seconds / ours.seconds:.2f}",
        "x model fetched": "" if row.fetched is None else f"{row.fetched:.2f}",
        "of it start-up": "" if row.start_up is None else _duration(row.start_up),
        "extra memory" if "load" in section.name else "memory": "" if row.memory is None else format_size(row.memory),
    }


def section_text(section: Section) -> str:
    rows = [_cells(row, section) for row in section.rows]
    columns = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    lines = [table([columns, *([row[name] for name in columns] for row in rows)], range(2, len(columns)))]
    return "\n".join(filter(None, [section.title, *lines, *section.notes]))
