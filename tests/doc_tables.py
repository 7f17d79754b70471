"""Rewrites the manual's tables of families and formats from the code: `make tables`."""

import re
from collections import defaultdict
from pathlib import Path

from fastconv.families import FAMILIES, family_named
from fastconv.formats import all_formats
from fastconv.pipeline.target import holds

DOCS = Path(__file__).resolve().parents[1] / "docs"
GENERATED = re.compile(r"(?<=<!-- make tables -->\n).*?(?=<!-- end -->)", re.DOTALL)


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def formats_by_name():
    return sorted(all_formats(), key=lambda format: format.name)


def families_table():
    """A row for each set of formats, with the families that have exactly those."""
    families = [family_named(name) for name in FAMILIES]
    holders = {family.name: [f.name for f in formats_by_name() if holds(f, family)] for family in families}
    universal = set.intersection(*map(set, holders.values()))
    groups = defaultdict(list)
    for family, formats in holders.items():
        groups[listed(name for name in formats if name not in universal)].append(family)
    rows = [[listed(group), formats] for formats, group in groups.items()]
    return f"These formats hold every family: {listed(sorted(universal))}.\n\n" + table(["Families", "Also in"], rows)


def formats_table():
    rows = []
    for format in formats_by_name():
        rows.append([f"`{format.name}`", format.summary.replace("*", r"\*"), ", ".join(format.axes).upper()])
    return table(["Format", "What it is", "Splits"], rows)


TABLES = {"families.md": families_table, "formats.md": formats_table}


def up_to_date(name):
    """The page's text as it should be."""
    before, after = GENERATED.split((DOCS / name).read_text())
    return before + TABLES[name]() + after


if __name__ == "__main__":
    for name in TABLES:
        (DOCS / name).write_text(up_to_date(name))
