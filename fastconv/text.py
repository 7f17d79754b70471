"""Plain text for people. Names may come from files, so nothing in them is obeyed."""

from __future__ import annotations

from collections.abc import Sequence


def inert(text: object) -> str:
    """Escapes control characters, which a terminal would obey."""
    plain = str(text)
    return (
        plain if plain.isprintable() else "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in plain)
    )


def one_line(text: object) -> str:
    """Also escapes line breaks, with which a name could forge a line of its own."""
    return inert(text).replace("\n", "\\n")


def one_message(text: object) -> str:
    """As `one_line`, but it keeps the indented lines on which a message goes on."""
    return "\n  ".join(map(one_line, str(text).split("\n  ")))


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> str:
    """`right` lists the columns to align on the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = ([c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)
