"""An objection stops every function until it is accepted. Each format tests its own objections."""

import json
import logging
import sys

import pytest
import torch
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from fastconv.notes import Risk
from fastconv.pipeline import source as opening
from tests.support.checkpoints import read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import write_llama


@pytest.fixture
def doubtful(tmp_path, monkeypatch):
    """A checkpoint whose opening raises two objections and a remark."""
    settle = opening._settle_ties

    def objecting(weights, widened, source):
        source.notes.refuse_unless_accepted(Risk.GUESSES, "the order is guessed.")
        source.notes.refuse_unless_accepted(Risk.LOST_WEIGHTS, "a norm is left out.")
        source.notes.remarks.append("it is small.")
        settle(weights, widened, source)

    monkeypatch.setattr(opening, "_settle_ties", objecting)
    write_llama(tmp_path / "source")
    return tmp_path / "source"


def command(*args):
    return CliRunner().invoke(app, list(map(str, args)))


def test_a_refusal_lists_every_open_objection_and_ends_with_the_flags(doubtful):
    assert refusal(doubtful).splitlines() == [
        "the order is guessed.",
        "  a norm is left out.",
        "  To take the result all the same, pass --accept guesses --accept lost-weights",
    ]
    assert "guess" not in refusal(doubtful, accept="guesses")


def test_accepted_objections_are_warned_of_and_recorded(doubtful, tmp_path):
    report = fastconv.convert(doubtful, tmp_path / "out", "hf", accept=["lost-weights", "guesses", "unloadable"])
    assert report.warnings == ["the order is guessed.", "a norm is left out."]
    assert report.remarks == ["it is small."]
    assert report.accepted == read_json(tmp_path / "out/fastconv.json")["accepted"] == ["guesses", "lost-weights"]
    with pytest.raises(fastconv.FastconvError):
        fastconv.convert(doubtful, tmp_path / "out", "hf", if_needed=True)


def test_every_function_refuses_before_it_fills_anything(doubtful, caplog):
    stored = read_hf(doubtful)
    target = {key: torch.zeros_like(tensor) for key, tensor in stored.items()}

    def lazily(**keywords):
        with fastconv.lazy(doubtful, **keywords):
            pass

    calls = [
        lambda **keywords: fastconv.load_into(target, doubtful, **keywords),
        lambda **keywords: fastconv.load(doubtful, **keywords),
        lambda **keywords: fastconv.stream(doubtful, **keywords),
        lambda **keywords: fastconv.convert_state_dict(stored, doubtful / "config.json", **keywords),
        lazily,
    ]
    for call in [*calls, lambda: fastconv.plan(doubtful, "hf")]:
        with pytest.raises(fastconv.FastconvError, match="--accept guesses --accept lost-weights"):
            call()
    assert not any(tensor.any() for tensor in target.values())
    with caplog.at_level(logging.WARNING):
        for call in calls:
            call(accept=["guesses", "lost-weights"])
    assert caplog.messages.count("the order is guessed.") == len(calls)


@pytest.mark.parametrize("name", ["everything", True])
def test_an_unknown_name_is_an_error(name, doubtful):
    assert f"--accept {name}: there is no such name. Choose from lost-settings" in refusal(doubtful, accept=name)


def test_inspect_shows_objections_and_verify_does_not_pass_over_them(doubtful):
    assert "needs --accept guesses: the order is guessed." in command("inspect", doubtful).stdout
    [first, _] = json.loads(command("inspect", doubtful, "--json").stdout)["objections"]
    assert first == {"accept": "guesses", "message": "the order is guessed."}
    refused = command("verify", doubtful, doubtful)
    assert "--accept guesses" in str(refused.exception) and not refused.stdout
    assert command("verify", doubtful, doubtful, "--accept", "guesses", "--accept", "lost-weights").exit_code == 0


def test_a_refusal_in_json_lists_the_names(doubtful, tmp_path):
    refused = command("convert", doubtful, tmp_path / "out", "--to", "hf", "--json")
    assert json.loads(refused.stdout)["accept"] == ["guesses", "lost-weights"]


def test_the_report_shows_remarks(doubtful, tmp_path):
    done = command(
        "convert", doubtful, tmp_path / "out", "--to", "hf", "--accept", "guesses", "--accept", "lost-weights"
    )
    assert "note: it is small.\n" in done.stdout


def test_a_warning_is_printed_once_with_or_without_the_command(tmp_path):
    write_llama(tmp_path / "source", novel_gain=2)
    assert run("convert", "source", "a", "--to", "meta", cwd=tmp_path).stderr.count("novel_gain") == 1
    program = "import fastconv; fastconv.convert('source', 'b', 'meta')"
    assert run("-c", program, program=[sys.executable], cwd=tmp_path).stderr.count("novel_gain") == 1
