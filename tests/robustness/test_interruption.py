"""Kills, signals, full disks and I/O errors: the destination is absent or whole, and a rerun succeeds."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import fastconv
from fastconv.run.to_files import files
from fastconv.run.to_files.local import disk
from tests.support.checkpoints import assert_same_tensors, contents, edit_json, read_hf
from tests.support.command import hooked, run
from tests.support.models import write_adapter, write_llama, write_sparse_llama

SHARDS = {"max_shard_size": "24K", "threads": 2}
LARGE_FLAGS = ("--to", "hf", "--max-shard-size", "4M", "--threads", 2)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Small, but written in several waves."""
    monkeypatch.setattr(files, "_SMALLEST_WAVE", 1)
    write_llama(tmp_path / "source", num_hidden_layers=4)
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "parent").mkdir()
    return tmp_path / "parent/out"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough for several waves of the real size."""
    folder = tmp_path_factory.mktemp("large")
    write_llama(folder, hidden_size=512, intermediate_size=1024, num_hidden_layers=7)
    return folder


def beside(out):
    return [path.name for path in out.parent.iterdir() if path != out]


def killed_at(step, *args, **keywords):
    """Converts in a process that dies just before its `step`th change to a file system. False if it got to the end."""

    def child():
        steps = itertools.count()

        def hook(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            changes = writes or event in ("os.rename", "os.mkdir", "os.rmdir", "os.remove", "ctypes.dlopen")
            if changes and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        fastconv.convert(*args, **keywords)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def interrupt(source, out, **keywords):
    """Stops a conversion once all its files are written."""

    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fastconv.convert(source, out, "hf", progress=stop, **SHARDS, **keywords)
    assert not out.exists()


@pytest.mark.parametrize("resume", [False, True])
def test_a_kill_at_any_step_leaves_nothing_or_all(source, out, tmp_path, resume):
    fastconv.convert(source, tmp_path / "whole", "hf", **SHARDS)
    assert_same_tensors(read_hf(tmp_path / "whole"), read_hf(source))
    whole, before, kept = contents(tmp_path / "whole"), contents(source), set()
    for step in itertools.count(resume, 2):  # The two cases share the steps.
        if not killed_at(step, source, out, "hf", **SHARDS):
            break
        assert not out.exists() or contents(out) == whole
        report = fastconv.convert(source, out, "hf", resume=resume, overwrite=out.exists(), **SHARDS)
        kept.add(len(report.resumed))
        assert contents(out) == whole and not beside(out)
        shutil.rmtree(out)
    assert step > 20 and contents(source) == before
    assert len(kept) > 2 if resume else kept == {0}


@pytest.mark.parametrize("atomic", [True, False])
def test_a_kill_at_any_step_of_overwriting_keeps_one_whole_checkpoint(source, out, tmp_path, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(disk, "exchange", lambda first, second: False)
    fastconv.convert(source, tmp_path / "old", "meta")
    fastconv.convert(source, tmp_path / "new", "hf")
    if atomic and not all(disk.exchange(tmp_path / "old", tmp_path / "new") for _ in range(2)):
        pytest.skip("this file system cannot exchange two folders")
    old, new, seen = contents(tmp_path / "old"), contents(tmp_path / "new"), []
    for step in itertools.count():
        shutil.copytree(tmp_path / "old", out)
        if not killed_at(step, source, out, "hf", overwrite=True):
            break
        seen.append([old, new].index(contents(out)) if out.exists() else "absent")
        with pytest.raises(fastconv.FastconvError, match="already exists"):  # Any run puts the old one back.
            fastconv.convert(source, out, "hf")
        assert contents(out) in (old, new)
        fastconv.convert(source, out, "hf", overwrite=True)
        assert contents(out) == new and not beside(out)
        shutil.rmtree(out)
    assert list(dict.fromkeys(seen)) == ([0, 1] if atomic else [0, "absent", 1])


@pytest.fixture
def ctrl_c():
    """A shell's background job ignores SIGINT, and so would the commands that it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_the_command_is_stopped_and_resumed(large, out, number):
    program = hooked("config.json", f"os.kill(os.getpid(), {int(number)})")
    stopped = run("convert", large, out, *LARGE_FLAGS, program=program)
    assert not out.exists() and "Traceback" not in stopped.stderr
    if number != signal.SIGKILL:
        assert stopped.returncode == 128 + number
        assert stopped.stderr.startswith(f"stopped by {number.name}") and "--resume" in stopped.stderr
    first = next(out.parent.rglob("model-00001-*")).stat()
    assert "files resumed" in run("convert", large, out, *LARGE_FLAGS, "--resume").stdout
    kept = next(out.glob("model-00001-*")).stat()
    assert kept.st_ino == first.st_ino and kept.st_mtime_ns < first.st_mtime_ns  # All get the earliest time.
    assert_same_tensors(read_hf(out), read_hf(large))
    assert not beside(out)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_the_kernels_in_the_middle_of_a_file(tmp_path, out):
    write_sparse_llama(tmp_path / "source", hidden_size=4096, intermediate_size=16384, num_hidden_layers=8)
    command = [sys.executable, "-m", "fastconv", "convert", tmp_path / "source", out, "--to", "meta"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(file.stat().st_blocks for file in out.parent.rglob("*.pth")):
            pass
        with next(out.parent.rglob("*.pth")).open("rb") as file:
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130 and "Traceback" not in process.stderr.read()
            status = os.fstat(file.fileno())
    assert status.st_blocks * 512 < status.st_size and not out.exists()


def _rewrite_keeping_times(source):
    status = (source / "model.safetensors").stat()
    with (source / "model.safetensors").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x80\x3f")
    os.utime(source / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "keywords"),
    [
        (lambda source: write_llama(source, num_hidden_layers=4, seed=1), {}),
        (_rewrite_keeping_times, {}),
        (lambda source: edit_json(source / "config.json", rope_theta=5.0), {}),
        (lambda source: None, {"dtype": "fp16"}),  # The same names and sizes.
    ],
    ids=["weights", "weights-with-old-times", "config", "dtype"],
)
def test_resume_starts_again_after_a_change(source, out, tmp_path, change, keywords):
    interrupt(source, out)
    change(source)
    report = fastconv.convert(source, out, "hf", resume=True, **SHARDS, **keywords)
    assert not report.resumed and "another source or other options" in report.warnings[0]
    fastconv.convert(source, tmp_path / "fresh", "hf", **SHARDS, **keywords)
    assert contents(out) == contents(tmp_path / "fresh") and not beside(out)


@pytest.mark.parametrize("change", [None, "adapter", "alpha"])
def test_resume_follows_inputs_through_quantizers_and_adapters(source, out, tmp_path, change):
    keywords = {"quant": "int8", "lora": write_adapter(tmp_path / "adapter")}
    interrupt(source, out, **keywords)
    if change == "adapter":
        write_adapter(tmp_path / "adapter", seed=1)
    keywords["lora_alpha"] = 3.0 if change == "alpha" else None
    assert bool(fastconv.convert(source, out, "hf", resume=True, **SHARDS, **keywords).resumed) == (change is None)
    fastconv.convert(source, tmp_path / "fresh", "hf", sync=False, **SHARDS, **keywords)
    assert contents(out) == contents(tmp_path / "fresh")


def test_resume_rewrites_damaged_files_and_ignores_how_the_work_is_done(source, out, monkeypatch):
    interrupt(source, out)
    shards = sorted(out.parent.rglob("*.safetensors"))
    os.truncate(shards[0], 10)
    shards[1].unlink()
    (shards[0].parent / "stray").touch()
    with next(out.parent.rglob("journal-*")).open("ab") as journal:
        journal.write(b'\n["torn\xff\0')
    with pytest.raises(fastconv.FastconvError):  # A slip in the options costs nothing.
        fastconv.convert(source, out, "meta", tp=7, resume=True)
    monkeypatch.chdir(source.parent)
    report = fastconv.convert("source", out, "hf", resume=True, max_shard_size="24K", threads=1, sync=False)
    assert report.resumed == [shard.name for shard in shards[2:]]
    assert_same_tensors(read_hf(out), read_hf(source))
    assert sorted(os.listdir(out)) == sorted(report.files)


def test_no_sync_flushes_nothing_and_so_finishes_nothing(source, out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: pytest.fail("flushed"))
    interrupt(source, out, sync=False)
    assert not beside(out)
    assert not fastconv.convert(source, out, "hf", sync=False, resume=True).resumed


def test_everything_is_flushed_before_it_appears(source, out, monkeypatch):
    flushed = {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.update({os.fstat(descriptor).st_ino: out.exists()}))
    fastconv.convert(source, out, "megatron", tp=2, pp=2)
    assert flushed == {path.stat().st_ino: False for path in (out, *out.rglob("*"))} | {out.parent.stat().st_ino: True}


def test_a_file_that_did_not_reach_the_disk_is_not_kept(source, out, monkeypatch):
    fastconv.convert(source, out, "meta")
    old, calls = contents(out), itertools.count()

    def failing(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(calls) == 3:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(fastconv.SystemFailure, match=r"00004-of.*Input/output error"):
        patch.setattr(os, "fsync", failing)
        fastconv.convert(source, out, "hf", overwrite=True, **SHARDS)
    assert contents(out) == old
    report = fastconv.convert(source, out, "hf", overwrite=True, resume=True, **SHARDS)
    assert [name[:11] for name in report.resumed] == ["model-00001", "model-00002"]
    assert_same_tensors(read_hf(out), read_hf(source))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 9000), "cut short"),
        (lambda path: write_llama(path.parent, num_hidden_layers=4, seed=1), "changed while it was being read"),
        (lambda path: path.unlink(), "No such file"),
    ],
    ids=["cut", "rewritten", "removed"],
)
def test_a_source_that_changes_during_the_run(source, out, damage, message):
    pending = [source / "model.safetensors"]
    with pytest.raises(fastconv.FastconvError, match=rf"model\.safetensors.*{message}") as caught:
        fastconv.convert(source, out, "hf", progress=lambda done, total: pending and damage(pending.pop()), **SHARDS)
    assert caught.value.exit_status == 2 and not list(out.parent.iterdir())


def test_inflated_records_do_not_survive_a_kill(source, out, tmp_path):
    tensors = read_hf(source)
    (source / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "plain.bin")
    with (
        zipfile.ZipFile(tmp_path / "plain.bin") as plain,
        zipfile.ZipFile(source / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    (tmp_path / "tmp").mkdir()
    program, env = hooked("config.json", "os.kill(os.getpid(), 9)"), os.environ | {"TMPDIR": f"{tmp_path}/tmp"}
    assert run("convert", source, out, "--to", "hf", program=program, env=env).returncode == -9
    assert not list((tmp_path / "tmp").iterdir())
    fastconv.convert(source, out, "hf", **SHARDS)
    assert_same_tensors(read_hf(out), tensors)
    assert run("verify", source, out).returncode == 0


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 40 MB. It lives in a helper's private mount namespace, and is reached through /proc."""
    folder = tmp_path / "disk"
    folder.mkdir()
    script = 'mount -t tmpfs -o size=40m tmpfs "$0" && echo mounted && read _'
    if not shutil.which("unshare"):
        pytest.skip("needs unshare, to mount a small file system")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, folder], text=True, **pipes) as helper:
        if (answer := helper.stdout.readline().strip()) != "mounted":
            pytest.skip(f"mounting a small file system is not permitted here: {answer}")
        enter = ["nsenter", f"--target={helper.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        yield folder, Path(f"/proc/{helper.pid}/root{folder}"), enter


def test_too_little_space_is_refused_before_writing(large, small_disk):
    inside, outside, enter = small_disk
    program = [*enter, sys.executable, "-m", "fastconv"]
    refused = run("convert", large, inside / "new/out", "--to", "hf", "--dtype", "fp32", program=program)
    assert refused.returncode == 3 and "it needs" in refused.stderr and "is free" in refused.stderr
    assert not list(outside.iterdir())


@pytest.mark.parametrize(("when", "flags"), [("model-00007", ()), ("model-00007", ("--no-sync",)), ("config.json", ())])
def test_the_disk_fills_up_during_the_run(large, small_disk, when, flags):
    inside, outside, enter = small_disk
    out = outside / "out"
    fill = f"os.system('cat /dev/zero > {inside}/filler 2> /dev/null')"
    command = ("convert", large, inside / "out", *LARGE_FLAGS, *flags)
    failed = run(*command, program=[*enter, *hooked(when, fill)])
    assert failed.returncode == 3 and "No space left" in failed.stderr and "Traceback" not in failed.stderr
    assert not out.exists()
    (outside / "filler").unlink()
    resumed = run(*command, "--resume", program=[*enter, sys.executable, "-m", "fastconv"])
    assert resumed.returncode == 0 and ("files resumed" in resumed.stdout) == (not flags)
    assert_same_tensors(read_hf(out), read_hf(large))
    assert not beside(out)
