"""The manual agrees with the code, and its links lead somewhere."""

import re

import pytest

from fastconv.notes import Risk
from tests.doc_tables import DOCS, TABLES, up_to_date

PAGES = [DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("name", TABLES)
def test_the_generated_tables_are_current(name):
    assert (DOCS / name).read_text() == up_to_date(name), "Run `make tables`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    linked = {DOCS.parent / link.partition("#")[0] for link in links(DOCS.parent / "README.md")}
    assert set(DOCS.glob("*.md")) <= linked


def test_the_guide_explains_every_name_that_accept_takes():
    guide = (DOCS / "guide.md").read_text()
    assert [risk.value for risk in Risk if f"`{risk.value}`" not in guide] == []
