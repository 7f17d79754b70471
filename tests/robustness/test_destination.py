"""What a conversion may create and replace."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

import fastconv
from fastconv.run.to_files.local import disk
from fastconv.run.to_files.local.staging import Staging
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
    links = shutil.copytree(
        source, tmp_path / "links", copy_function=lambda a, b: os.symlink(out / os.path.basename(a), b)
    )
    assert_refused("is or contains", tmp_path, links, out, overwrite=True)
    shutil.copytree(source, out / "nested")
    (tmp_path / "alias").symlink_to(out)
    (out / "shortcut").symlink_to(source)
    for given in (out, out / "nested", out / "model.safetensors", tmp_path / "alias", out / "shortcut"):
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


def in_own_mounts(script, folder):
    """Runs a shell script in which `mount` affects nobody else."""
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    script = f'fastconv() {{ {sys.executable} -m fastconv "$@"; }}\n{script}'
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=folder, capture_output=True, text=True)
    if done.returncode == 99 or done.stderr.startswith("unshare:"):
        pytest.skip("mounting is not permitted here")
    assert done.returncode == 0, done.stderr


def test_a_mount_point_is_filled_and_overwritten_from_inside(source, tmp_path):
    for name in ("volume/lost+found", "out"):
        (tmp_path / name).mkdir(parents=True)
    convert = "fastconv convert source out --to"
    in_own_mounts(f"mount --bind volume out || exit 99\n{convert} meta && {convert} hf --overwrite", tmp_path)
    assert sorted(os.listdir(tmp_path / "volume")) == [
        "config.json",
        "fastconv.json",
        "lost+found",
        "model.safetensors",
    ]
    assert_same_tensors(read_hf(tmp_path / "volume"), read_hf(source))


def test_a_folder_of_a_containers_image_is_overwritten(source, tmp_path):
    fastconv.convert(source, tmp_path / "image/out", "meta")
    for name in ("changes", "work", "root"):
        (tmp_path / name).mkdir()
    mount = "mount -t overlay overlay -o lowerdir=image,upperdir=changes,workdir=work root || exit 99"
    in_own_mounts(f"{mount}\nfastconv convert source root/out --to hf --overwrite && cp -r root seen", tmp_path)
    assert os.listdir(tmp_path / "seen") == ["out"]
    assert sorted(os.listdir(tmp_path / "seen/out")) == ["config.json", "fastconv.json", "model.safetensors"]
    assert_same_tensors(read_hf(tmp_path / "seen/out"), read_hf(source))


def test_the_next_run_completes_a_move_into_a_mount_point(source, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "is_mount_point", lambda path: True)
    out = tmp_path / "out"
    fastconv.convert(source, out, "hf")
    moving = out / ".fastconv-partial/moving"
    moving.mkdir(parents=True)
    (out / "config.json").rename(moving / "config.json")

    fastconv.convert(source, out, "hf", if_needed=True)

    assert sorted(os.listdir(out)) == ["config.json", "fastconv.json", "model.safetensors"]


def test_a_kill_at_any_step_in_a_mount_point_costs_no_file(source, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "is_mount_point", lambda path: True)
    monkeypatch.setattr(Staging, "__exit__", lambda staging, *_: staging._release())  # A kill clears nothing up.
    (source / "generation_config.json").write_text("{}")
    left = []

    def dying(change):
        def changing(*args, **keywords):
            if left and not left.pop():
                raise KeyboardInterrupt
            return change(*args, **keywords)

        return changing

    for name in ("rename", "unlink"):
        monkeypatch.setattr(Path, name, dying(getattr(Path, name)))
    for step in range(11):
        out = tmp_path / f"out{step}"
        files = fastconv.convert(source, out, "hf", sync=False).files
        left[:] = [False] + [True] * step
        with pytest.raises(KeyboardInterrupt):
            fastconv.convert(source, out, "hf", overwrite=True, sync=False)
        assert not (out / "config.json").exists() or set(files) <= set(os.listdir(out))
        (out / "notes").write_text("mine")
        with pytest.raises(fastconv.FastconvError, match="already exists"):
            fastconv.convert(source, out, "hf")
        assert set(os.listdir(out)) - {".fastconv-partial"} == {*files, "notes"}


def test_completing_a_move_replaces_no_file_that_came_since(source, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "is_mount_point", lambda path: True)
    moving = shutil.copytree(source, tmp_path / "out/.fastconv-partial/moving")
    (tmp_path / "out/config.json").write_text("mine")
    with pytest.raises(fastconv.FastconvError, match=r"config\.json: an interrupted conversion"):
        fastconv.convert(source, tmp_path / "out", "hf", overwrite=True)
    assert (tmp_path / "out/config.json").read_text() == "mine" and (moving / "config.json").exists()


def test_the_old_checkpoint_outlives_a_kill_between_two_renames_and_a_new_folder(source, tmp_path):
    for name in ("previous", "run-1/output"):
        shutil.copytree(source, tmp_path / ".out.fastconv-partial" / name)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes").write_text("mine")
    assert_refused("left its checkpoint in", tmp_path, source, tmp_path / "out")


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("name", ["results.csv", ".git/HEAD", "other/model.safetensors", "other/config.json"])
def test_overwrite_refuses_a_folder_that_holds_more_than_its_checkpoint(name, foreign, source, tmp_path):
    out = tmp_path / "out"
    fastconv.convert(source, out, "hf")
    if foreign:
        (out / "fastconv.json").unlink()
    for added in (name, ".DS_Store", ".cache/huggingface/download/config.json.metadata"):
        (out / added).parent.mkdir(parents=True, exist_ok=True)
        (out / added).write_text("{}")
    assert_refused(f"more than a checkpoint.*: {name}.\n", tmp_path, source, out, overwrite=True)
    (out / name).unlink()
    fastconv.convert(source, out, "meta", overwrite=True)


def test_overwrite_spares_the_other_steps_of_a_run(source, tmp_path):
    out = shutil.copytree(DATA / "megatron-qwen3/te-tp2pp1", tmp_path / "out")
    shutil.copytree(out / "iter_0000010", out / "iter_0000005")
    assert_refused("more than a checkpoint.*iter_0000005", tmp_path, source, out, overwrite=True)


@pytest.mark.parametrize("may_chown", [True, False])
def test_a_destination_keeps_its_mode_owner_and_group(may_chown, source, tmp_path, monkeypatch):
    def access(folder):
        return folder.stat().st_mode, folder.stat().st_uid, folder.stat().st_gid

    out = tmp_path / "out"
    out.mkdir()
    with suppress(OSError):  # Only root may.
        os.chown(out, 1234, 4321)
    out.chmod(0o2750)
    before, staged = access(out), set()
    if not may_chown:
        monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))

    def look(done, total):
        staged.update(folder.stat().st_mode & 0o007 for folder in tmp_path.glob(".out*/run-*/output"))

    for overwrite in (False, True):
        fastconv.convert(source, out, "hf", overwrite=overwrite, progress=look)
        assert access(out) == before
        assert_same_tensors(read_hf(out), read_hf(source))
    assert staged == {0}
