"""A destination that ends in .gguf, and a model in several parts."""

import errno
import json
import os
from pathlib import Path

import pytest

import fastconv
from tests.support.checkpoints import read_json
from tests.support.command import run
from tests.support.gguf import CASES, NO_VOCAB, reader, tensor_digests
from tests.support.gguf_families import write_specimen

SOURCE, LIMIT = CASES / "llama3/hf", 20_000


def write(file, **keywords):
    return fastconv.convert(SOURCE, file, "gguf", sync=False, **keywords)


def names_in(folder):
    return sorted(name for name in os.listdir(folder) if not name.endswith(".fastconv"))


def test_it_is_the_file_that_a_folder_would_hold(tmp_path):
    write(tmp_path / "folder")
    report = write(tmp_path / "new/Tuned.gguf", verify=True)

    assert names_in(tmp_path / "new") == report.files == ["Tuned.gguf"]
    assert (tmp_path / "new/Tuned.gguf").read_bytes() == (tmp_path / "folder/model.gguf").read_bytes()
    assert report.bytes == (tmp_path / "new/Tuned.gguf").stat().st_size
    assert report.usage == f"llama-server -m {tmp_path}/new/Tuned.gguf"


@pytest.mark.parametrize(("name", "stem"), [("out", "out/model"), ("Tuned.gguf", "Tuned")])
def test_parts_are_named_and_numbered_as_llama_cpp_expects(name, stem, tmp_path):
    write(tmp_path / "whole")
    report = write(tmp_path / name, max_shard_size=LIMIT, verify=True)
    count = sum(file.endswith(".gguf") for file in report.files)
    parts = [tmp_path / f"{stem}-{number + 1:05d}-of-{count:05d}.gguf" for number in range(count)]

    assert count > 2 and report.usage == f"llama-server -m {parts[0]}"
    found, whole = {}, tensor_digests(tmp_path / "whole")
    for number, part in enumerate(parts):
        fields, own = reader(part).fields, tensor_digests(part)
        split = [(fields[key].types[0].name, fields[key].contents()) for key in fields if key.startswith("split.")]
        assert split == [("UINT16", number), ("UINT16", count), ("INT32", len(whole))]
        assert ("tokenizer.ggml.tokens" in fields) == (number == 0)
        assert part.stat().st_size <= LIMIT or len(own) == 1
        found |= own
    assert found == whole


def test_a_tower_goes_beside_the_file(tmp_path):
    write_specimen("gemma3", tmp_path / "hf")
    file, keywords = tmp_path / "out/Tuned.gguf", {"options": NO_VOCAB, "verify": True, "if_needed": True}
    report = fastconv.convert(tmp_path / "hf", file, "gguf", **keywords)

    assert names_in(file.parent) == report.files == ["Tuned.gguf", "mmproj-Tuned.gguf"]
    assert report.usage == f"llama-server -m {file} --mmproj {file.parent}/mmproj-Tuned.gguf"
    assert fastconv.convert(tmp_path / "hf", file, "gguf", **keywords).skipped


def test_a_part_is_read_with_its_models_tower(tmp_path):
    write_specimen("gemma3", tmp_path / "hf")
    report = fastconv.convert(tmp_path / "hf", tmp_path / "a.gguf", "gguf", options=NO_VOCAB, max_shard_size=10**5)
    fastconv.convert(tmp_path / report.files[1], tmp_path / "back", "hf", sync=False)
    assert len(report.files) > 2 and "vision_config" in read_json(tmp_path / "back/config.json")


def test_a_tower_whose_name_sorts_first_is_not_taken_for_the_model(tmp_path):
    write_specimen("gemma3", tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "named/a.q8_0.gguf", "gguf", options=NO_VOCAB, sync=False)
    (tmp_path / "named/mmproj-a.q8_0.gguf").rename(tmp_path / "named/a.mmproj-f16.gguf")

    fastconv.convert(tmp_path / "named", tmp_path / "back", "hf", sync=False)
    fastconv.convert(tmp_path / "named", tmp_path / "again", "gguf", sync=False)

    assert (tmp_path / "back/preprocessor_config.json").exists()
    assert reader(tmp_path / "again/model.gguf").fields["tokenizer.ggml.model"].contents() == "no_vocab"


def test_overwrite_replaces_the_whole_model_and_nothing_else(tmp_path):
    file = tmp_path / "a.gguf"
    first = tmp_path / write(file, max_shard_size=LIMIT).files[0]
    first.chmod(0o600)
    for other in ("a-Q8_0.gguf", "notes.txt", "mmproj-a.gguf"):
        (tmp_path / other).write_bytes(b"GGUF")

    with pytest.raises(fastconv.FastconvError, match="--overwrite"):
        write(file)
    write(file, overwrite=True)

    assert names_in(tmp_path) == ["a-Q8_0.gguf", "a.gguf", "notes.txt"]
    assert file.stat().st_mode & 0o777 == 0o600


def test_overwrite_spares_the_source_and_what_is_not_gguf(tmp_path):
    first = tmp_path / write(tmp_path / "a.gguf", max_shard_size=LIMIT).files[0]
    (tmp_path / "b.gguf").write_text("notes")

    with pytest.raises(fastconv.FastconvError, match="which this conversion reads"):
        fastconv.convert(first, tmp_path / "a.gguf", "gguf", overwrite=True)
    with pytest.raises(fastconv.FastconvError, match="not a GGUF file"):
        write(tmp_path / "b.gguf", overwrite=True)


def test_a_failed_run_leaves_the_old_file(tmp_path):
    def fail(done, total):
        raise ZeroDivisionError

    write(tmp_path / "a.gguf")
    before = (tmp_path / "a.gguf").read_bytes()
    with pytest.raises(ZeroDivisionError):
        write(tmp_path / "a.gguf", dtype="fp32", overwrite=True, progress=fail)
    assert (names_in(tmp_path), (tmp_path / "a.gguf").read_bytes()) == (["a.gguf"], before)


def test_the_next_run_completes_parts_that_were_half_moved(tmp_path, monkeypatch):
    def rename(path, target):
        if "-00002-" in Path(target).name:
            raise OSError(errno.EIO, "the disk is gone")
        return real(path, target)

    real = Path.rename
    with monkeypatch.context() as patch, pytest.raises(fastconv.FastconvError):
        patch.setattr(Path, "rename", rename)
        write(tmp_path / "a.gguf", max_shard_size=LIMIT)

    report = write(tmp_path / "a.gguf", max_shard_size=LIMIT, if_needed=True, verify=True)
    assert report.skipped and names_in(tmp_path) == report.files


@pytest.mark.parametrize("has_attributes", [True, False])
def test_if_needed_skips_only_the_same_conversion_of_an_untouched_file(has_attributes, tmp_path, monkeypatch):
    if not has_attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    file, again = tmp_path / "a.gguf", {"if_needed": True, "overwrite": True}

    assert not write(file, **again).skipped
    assert write(file, verify=True, **again).skipped
    assert not write(file, dtype="fp32", **again).skipped
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert not write(file, dtype="fp32", **again).skipped


def test_a_folder_of_that_name_stays_one(tmp_path):
    (tmp_path / "a.gguf").mkdir()
    assert "model.gguf" in write(tmp_path / "a.gguf").files
    assert "model.gguf" in write(f"{tmp_path}/b.gguf/").files


@pytest.mark.parametrize(
    ("name", "to", "named"), [("a.gguf", "hf", "--to gguf"), ("a-00001-of-00002.gguf", "gguf", "part")]
)
def test_a_name_that_would_mislead_is_refused(name, to, named, tmp_path):
    with pytest.raises(fastconv.FastconvError, match=named):
        fastconv.convert(SOURCE, tmp_path / name, to)
    assert not names_in(tmp_path)


def test_a_dry_run_names_the_file(tmp_path):
    done = run("convert", SOURCE, tmp_path / "Tuned.gguf", "--to", "gguf", "--dry-run")
    assert done.returncode == 0 and "model.gguf" not in done.stdout and not names_in(tmp_path)


def test_a_dry_run_lists_just_the_files_that_get_written(tmp_path):
    args = "convert", SOURCE, tmp_path / "a.gguf", "--to", "gguf", "--max-shard-size", LIMIT
    planned = json.loads(run(*args, "--dry-run", "--json").stdout)
    write(tmp_path / "a.gguf", max_shard_size=LIMIT)

    sizes = {name: (tmp_path / name).stat().st_size for name in names_in(tmp_path)}
    assert {file["name"]: file["bytes"] for file in planned["files"]} == sizes
    assert planned["disk"] == sum(sizes.values())
