"""What the command imports. For a small model, that is most of its time."""

import os

from fastconv.families import FAMILIES, family_named
from fastconv.formats import FORMATS, all_formats
from tests.support.command import run
from tests.support.models import write_llama


def test_formats_and_families_are_listed_under_their_own_names():
    assert [format.name for format in all_formats()] == list(FORMATS)
    assert [family_named(name).name for name in FAMILIES] == list(FAMILIES)


def test_a_conversion_imports_only_its_own_formats_and_family(tmp_path):
    write_llama(tmp_path / "source")
    env = os.environ | {"PYTHONVERBOSE": "1"}
    done = run("convert", tmp_path / "source", tmp_path / "out", "--to", "meta", "--tp", 2, env=env)
    imported = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}

    def among(package, places):
        return {name for name, place in places.items() if f"fastconv.{package}.{place.partition(':')[0]}" in imported}

    assert done.returncode == 0
    assert among("formats", FORMATS) == {"hf", "torchtune", "meta"}
    assert among("families", FAMILIES) <= {name for name, place in FAMILIES.items() if place.startswith("llama:")}
    assert not [name for name in imported if name.startswith("pydantic")]
    assert len([name for name in imported if name.startswith("fastconv")]) <= 160
