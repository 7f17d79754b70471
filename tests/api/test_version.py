"""One build never takes another's output for its own."""

import pytest

import fastconv
from fastconv import version
from tests.support.models import write_llama


@pytest.fixture
def identity_of(tmp_path, monkeypatch):
    """Of a package with one module, which is installed as that version."""
    (tmp_path / "package").mkdir()
    monkeypatch.setattr(version, "__file__", str(tmp_path / "package/version.py"))

    def identity(number, code):
        monkeypatch.setattr(version, "__version__", number)
        (tmp_path / "package/module.py").write_text(code)
        version.build_identity.cache_clear()
        return version.build_identity()

    yield identity
    version.build_identity.cache_clear()


@pytest.mark.parametrize("number", ["0.2.0", "0.2.0.dev7+g1a2b3c4"])
def test_a_commits_version_is_enough_unless_the_code_runs_from_a_clone(number, identity_of, tmp_path):
    assert identity_of(number, "old") == number
    (tmp_path / "setup.py").touch()
    assert identity_of(number, "old") != identity_of(number, "new")


@pytest.mark.parametrize("number", ["0.2.0.dev0", "0.2.0.dev7+g1a2b3c4.d20260101", "0+unbuilt"])
def test_the_code_tells_builds_apart_where_the_version_cannot(number, identity_of):
    assert identity_of(number, "old") == identity_of(number, "old") != identity_of(number, "new")


def test_if_needed_does_not_trust_another_build(identity_of, tmp_path):
    write_llama(tmp_path / "source")
    for number, is_skipped in [("0.2.0", False), ("0.2.0", True), ("0.2.1.dev1+g1a2b3c4", False)]:
        identity_of(number, "")
        report = fastconv.convert(tmp_path / "source", tmp_path / "out", "hf", if_needed=True, overwrite=True)
        assert report.skipped == is_skipped
