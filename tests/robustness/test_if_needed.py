"""`--if-needed` does nothing exactly when the destination already is the conversion."""

import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

import fastconv
from fastconv.io.watch import watching
from fastconv.pipeline.source import open_checkpoint
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_hf
from tests.support.golden import variants
from tests.support.models import write_adapter, write_llama


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "source")
    (tmp_path / "source/tokenizer.model").write_text("old")
    return tmp_path / "source"


def test_the_same_conversion_is_skipped_and_its_report_repeated(source, tmp_path):
    edit_json(source / "config.json", hidden_act="gelu")
    keywords = {"tp": 2, "accept": "lost-settings"}
    first = fastconv.convert(source, tmp_path / "out", "meta", **keywords)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}

    second = fastconv.convert(source, tmp_path / "out", "meta", threads=1, if_needed=True, overwrite=True, **keywords)

    assert second.skipped and not first.skipped and first.warnings
    assert (second.files, second.bytes, second.warnings) == (first.files, first.bytes, first.warnings)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()} == before


def test_what_changes_no_result_is_no_change(source, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    out = adapter / "merged"
    fastconv.convert(source, out, "hf", lora=adapter)
    (out / "model.safetensors").chmod(0o640)  # As a pod's start does.
    for folder in (source, adapter, out):
        (folder / "results.json").write_text("{}")
    moved = source.rename(tmp_path / "mounted-elsewhere")
    assert fastconv.convert(moved, out, "hf", lora=adapter, if_needed=True).skipped


def rewrite_keeping_times(path):
    before, data = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_older_file(path):
    os.utime(path, (1, 1))


CHANGES = {
    "weights": lambda root: rewrite_keeping_times(root / "source/model.safetensors"),
    "config": lambda root: edit_json(root / "config.json", rms_norm_eps=0.5),
    "new side file": lambda root: (root / "source/README.md").write_text("new"),
    "tokenizer": lambda root: (root / "tokenizer/x.tiktoken").write_text("newer"),
    "adapter": lambda root: edit_json(root / "adapter/adapter_config.json", lora_alpha=3),
    "cut short": lambda root: os.truncate(root / "out/model.safetensors", 10),
    "replaced": lambda root: replace_by_older_file(root / "out/model.safetensors"),
    "edited": lambda root: edit_json(root / "out/fastconv.json", dtype="fp16"),
    "dtype": lambda root: {"dtype": "fp32"},
    "alpha": lambda root: {"lora_alpha": 3},
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_conversion_is_noticed(change, source, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/x.tiktoken").write_text("new")
    (source / "config.json").rename(tmp_path / "config.json")
    write_adapter(tmp_path / "adapter")
    keywords = {"lora": tmp_path / "adapter", "config": tmp_path / "config.json", "tokenizer": tmp_path / "tokenizer"}
    if change == "new side file":
        del keywords["lora"]
    fastconv.convert(source, tmp_path / "out", "hf", **keywords)
    changed = CHANGES[change](tmp_path)
    keywords |= {"if_needed": True, **(changed if isinstance(changed, dict) else {})}

    with pytest.raises(fastconv.FastconvError, match="--overwrite"):
        fastconv.convert(source, tmp_path / "out", "hf", **keywords)
    assert not fastconv.convert(source, tmp_path / "out", "hf", overwrite=True, **keywords).skipped
    assert fastconv.convert(source, tmp_path / "out", "hf", **keywords).skipped


def test_an_adapter_that_was_saved_into_the_destination_is_a_change(source, tmp_path):
    fastconv.convert(source, tmp_path / "out", "hf")
    shutil.copytree(write_adapter(tmp_path / "adapter"), tmp_path / "out", dirs_exist_ok=True)
    with pytest.raises(fastconv.FastconvError, match="already exists"):
        fastconv.convert(source, tmp_path / "out", "hf", if_needed=True)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model"])
def test_verify_finds_what_times_cannot_show(name, source, tmp_path):
    out, keywords = tmp_path / "out", {"if_needed": True, "verify": True}
    fastconv.convert(source, out, "hf")
    report = fastconv.convert(source, out, "hf", **keywords)
    assert report.skipped and report.verified
    rewrite_keeping_times(out / name)

    with pytest.raises(fastconv.FastconvError, match="differs from the source") as caught:
        fastconv.convert(source, out, "hf", **keywords)
    assert caught.value.exit_status == 1
    assert not fastconv.convert(source, out, "hf", overwrite=True, **keywords).skipped
    assert_same_tensors(read_hf(out), read_hf(source))


def test_a_second_run_waits_for_the_first_and_then_has_nothing_to_do(source, tmp_path, caplog):
    reports = []
    second = threading.Thread(
        target=lambda: reports.append(fastconv.convert(source, tmp_path / "out", "hf", if_needed=True))
    )

    def compete(done, total):
        if second.ident is None:
            second.start()
        while second.is_alive() and "waiting for another" not in caplog.text:
            second.join(0.01)

    fastconv.convert(source, tmp_path / "out", "hf", if_needed=True, progress=compete)
    second.join()
    assert reports[0].skipped and "waiting for another" in caplog.text


@pytest.fixture(scope="module")
def really_opened():
    paths, is_on = set(), [True]
    sys.addaudithook(lambda event, args: is_on and event == "open" and paths.add(str(args[0])))
    yield paths
    is_on.clear()  # A hook cannot be removed.


@pytest.mark.parametrize("variant", variants("meta", "rtp-llm", "megatron", "megatron-dist", "nanotron", "vllm"))
def test_no_reader_opens_a_file_unwatched(variant, really_opened):
    really_opened.clear()
    with watching() as watched:
        open_checkpoint(variant.folder, None, variant.hf / "config.json", {}, None)
    assert {Path(path) for path in really_opened if path.startswith(str(DATA))} == set(watched)
