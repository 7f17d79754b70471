"""What a conversion may create and replace."""

import os
import shutil

import pytest

import fastconv
from fastconv.run.to_files import disk
from tests.support.checkpoints import DATA, assert_same_tensors, contents, read_hf
from tests.support.command import run
from tests.support.models import SIZES, save_hf, write_adapter, write_llama


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "source")
    return tmp_path / "source"


def assert_refused(message, root, source, out, **keywords):
    before = contents(root), set(root.rglob("*"))
    with pytest.raises(fastconv.FastconvError, match=message) as caught:
        fastconv.convert(source, out, keywords.pop("to", "hf"), **keywords)
    assert caught.value.exit_status == 2
    assert (contents(root), set(root.rglob("*"))) == before


def test_a_refusal_removes_the_parents_that_it_made(source, tmp_path):
    assert_refused("does not divide", tmp_path, source, tmp_path / "a/b/out", to="meta", tp=7)


def test_a_refusal_while_writing_leaves_nothing(tmp_path):
    tensors = write_llama(tmp_path / "source")
    tensors["model.norm.weight"][3] = 1e9
    save_hf(tmp_path / "source", {"model_type": "llama", **SIZES}, tensors)
    assert_refused("too large", tmp_path, tmp_path / "source", tmp_path / "a/b/out", dtype="fp16")


@pytest.mark.parametrize(
    "name", ["empty", "a/b/c", "source/inside", "é [x] *", "n" * 255, "link"], ids=lambda n: n[:20]
)
def test_destinations_that_work(source, tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    fastconv.convert(source, tmp_path / name, "hf")
    assert_same_tensors(read_hf(tmp_path / name), read_hf(source))
    assert (tmp_path / name).stat().st_mode == source.stat().st_mode
    assert (tmp_path / "link").is_symlink() and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    "old", ["llama-tied/hf", "llama-tied/nanotron-tp2-pp2", "llama-meta1/meta-tp2", "megatron-qwen3/te-tp2pp1"]
)
def test_overwrite_replaces_a_foreign_checkpoint(source, tmp_path, old):
    out = shutil.copytree(DATA / old, tmp_path / "out")
    assert_refused("already exists. Pass --overwrite", tmp_path, source, out)
    assert_refused("does not divide", tmp_path, source, out, to="meta", tp=7, overwrite=True)
    report = fastconv.convert(source, out, "hf", overwrite=True)
    assert sorted(os.listdir(out)) == sorted(report.files) and sorted(os.listdir(tmp_path)) == ["out", "source"]
    assert_same_tensors(read_hf(out), read_hf(source))


@pytest.mark.parametrize("name", ["out", "out/thesis.tex", "out/config.json", "out/fastconv.json", "out/model.pt"])
def test_overwrite_refuses_what_is_not_a_checkpoint(source, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert_refused("not a checkpoint", tmp_path, source, tmp_path / "out", overwrite=True)


def test_overwrite_refuses_a_pipeline_whose_other_models_would_be_lost(source, tmp_path):
    shutil.copytree(DATA / "mm-stepvideo/hf", tmp_path / "out/transformer")
    (tmp_path / "out/vae").mkdir()
    assert_refused("not a checkpoint", tmp_path, source, tmp_path / "out", overwrite=True)


def test_overwrite_spares_every_input(source, tmp_path):
    out = shutil.copytree(source, tmp_path / "out")
    shutil.copytree(source, out / "nested")
    (tmp_path / "alias").symlink_to(out)
    (out / "shortcut").symlink_to(source)
    links = shutil.copytree(
        source, tmp_path / "links", copy_function=lambda a, b: os.symlink(out / os.path.basename(a), b)
    )
    for given in (out, out / "nested", out / "model.safetensors", tmp_path / "alias", out / "shortcut", links):
        assert_refused("is or contains", tmp_path, given, out, overwrite=True)
    assert_refused("is or contains", tmp_path, out, tmp_path / "alias", overwrite=True)
    assert_refused("is or contains", tmp_path, source, out, overwrite=True, config=out / "config.json")
    assert_refused("is or contains", tmp_path, source, out, overwrite=True, lora=write_adapter(out / "adapter"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_appears_meanwhile_is_spared(source, tmp_path, overwrite):
    def intrude(done, total):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/notes").write_text("mine")

    with pytest.raises(fastconv.FastconvError):
        fastconv.convert(source, tmp_path / "out", "hf", overwrite=overwrite, progress=intrude)
    assert contents(tmp_path / "out") == {"notes": b"mine"}


def test_a_second_run_is_refused_while_the_first_lives(source, tmp_path):
    seconds = []

    def compete(done, total):
        if not seconds:
            seconds.append(run("convert", source, tmp_path / "out", "--to", "meta", "--overwrite", "--resume"))
            assert_refused("another fastconv", tmp_path, source, tmp_path / "out")

    fastconv.convert(source, tmp_path / "out", "hf", progress=compete, sync=False)
    assert seconds[0].returncode == 2 and "another fastconv is writing it" in seconds[0].stderr
    assert_same_tensors(read_hf(tmp_path / "out"), read_hf(source))


def test_two_runs_do_not_mix_where_there_are_no_locks(source, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "lock", lambda descriptor: False)
    seconds = []

    def compete(done, total):
        seconds[:] = seconds or [fastconv.convert(source, tmp_path / "out", "meta")]

    with pytest.raises(fastconv.FastconvError):
        fastconv.convert(source, tmp_path / "out", "hf", progress=compete, overwrite=True, sync=False)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(seconds[0].files)
    assert "no file locks" in seconds[0].warnings[0]


def test_a_link_in_place_of_the_workspace_is_not_followed(source, tmp_path):
    (tmp_path / "elsewhere/run-1").mkdir(parents=True)
    (tmp_path / ".out.fastconv-partial").symlink_to("elsewhere")
    assert_refused("it is a link", tmp_path, source, tmp_path / "out")
