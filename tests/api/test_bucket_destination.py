"""Conversions into S3. What the same call writes to a folder is the answer, and boto3 reads the bucket."""

import json

import pytest

import fastconv
from fastconv.run.to_files.bucket import parts
from tests.support.checkpoints import DATA
from tests.support.command import run
from tests.support.models import write_llama

PART = 16 << 10
WIDE = {"hidden_size": 128, "intermediate_size": 256}


class Place:
    """A folder in the bucket."""

    def __init__(self, s3, prefix):
        self.client, self.prefix, self.url = s3.client(), prefix, f"s3://models/{prefix}"
        self.client.create_bucket(Bucket="models")

    def files(self):
        listed = self.client.list_objects_v2(Bucket="models", Prefix=f"{self.prefix}/").get("Contents", [])
        bodies = {item["Key"]: self.client.get_object(Bucket="models", Key=item["Key"])["Body"] for item in listed}
        return {key.removeprefix(f"{self.prefix}/"): body.read() for key, body in bodies.items()}

    def put(self, name, data):
        self.client.put_object(Bucket="models", Key=f"{self.prefix}/{name}", Body=data)

    def unfinished(self):
        return self.client.list_multipart_uploads(Bucket="models", Prefix=self.prefix).get("Uploads", [])


@pytest.fixture
def place(s3, tmp_path, monkeypatch):
    """Parts are small, and the server still refuses any that are smaller."""
    monkeypatch.setattr(parts, "PART_BYTES", PART)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", PART)
    return Place(s3, f"{tmp_path.name}/out")


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "source")
    (tmp_path / "source/tokenizer.json").write_text(json.dumps({"words": "x" * 3 * PART}))
    return tmp_path / "source"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changes(request):
    """Whether it alters what a reader sees."""
    is_upload = "uploads" in request.args or ("uploadId" in request.args and request.method != "POST")
    return request.method in ("PUT", "POST", "DELETE") and not is_upload


@pytest.mark.parametrize(
    ("to", "keywords"),
    [
        ("hf", {"max_shard_size": "100KB"}),
        ("hf", {"quant": "fp8", "max_memory": "256KB"}),
        ("hf", {"quant": "nvfp4"}),
        ("vllm", {"tp": 2}),
        ("mistral", {}),
    ],
)
def test_a_bucket_gets_the_bytes_that_a_folder_gets(s3, place, source, to, keywords, tmp_path):
    write_llama(source, **WIDE, num_hidden_layers=1)
    url = s3.upload(source, f"{tmp_path.name}/source")
    local = fastconv.convert(url, tmp_path / "out", to, **keywords)
    remote = fastconv.convert(url, place.url, to, **keywords)
    assert place.files() == files_in(tmp_path / "out") and not place.unfinished()
    assert (remote.files, remote.bytes) == (local.files, local.bytes)


@pytest.mark.parametrize("name", ["", "/tiny.gguf"])
def test_gguf_goes_into_a_folder_or_among_other_objects(place, name, tmp_path):
    write_llama(tmp_path / "source")
    others = {"notes.txt": b"mine"} if name else {}
    for other, data in others.items():
        place.put(other, data)
    for keywords in ({"max_shard_size": "30KB"}, {"quant": "q8_0"}, {"dtype": "fp32"}):
        keywords |= {"if_needed": True, "overwrite": True, "options": {"no_vocab": True}}
        fastconv.convert(tmp_path / "source", f"{tmp_path}/out{name}", "gguf", **keywords)
        for is_repeat in (False, True):
            assert fastconv.convert(tmp_path / "source", place.url + name, "gguf", **keywords).skipped == is_repeat
        local = {name: data for name, data in files_in(tmp_path / "out").items() if not name.startswith(".")}
        assert place.files() == local | others


def test_parts_leave_while_later_ones_are_made_and_few_are_held(place, tmp_path, monkeypatch):
    write_llama(tmp_path / "source", **WIDE, num_hidden_layers=6)
    buffers, lend = {}, parts.Requests.buffer

    def counting(requests, size):
        buffer = lend(requests, size)
        return buffers.setdefault(id(buffer), buffer)

    monkeypatch.setattr(parts.Requests, "buffer", counting)
    report = fastconv.convert(tmp_path / "source", place.url, "hf", quant="fp8", max_memory=16 * PART)
    assert report.bytes > 50 * PART and len(buffers) <= 14


def test_no_reader_finds_a_mixture_or_a_part(s3, place, source, tmp_path):
    write_llama(tmp_path / "old", seed=1)
    fastconv.convert(tmp_path / "old", place.url, "hf", max_shard_size="30KB")
    old, steps = place.files(), []
    s3.fault = lambda request: steps.append((request.method, request.path)) if changes(request) else None

    fastconv.convert(source, place.url, "hf", max_shard_size="20KB", overwrite=True)

    new, seen = place.files(), dict(old)
    for method, path in steps:
        name = path.rpartition("/")[2]
        seen = {key: data for key, data in seen.items() if key != name} | (
            {} if method == "DELETE" else {name: new[name]}
        )
        assert seen.items() <= old.items() or seen.items() <= new.items()
        assert "config.json" not in seen or seen == new
        assert "model.safetensors.index.json" in seen or not any(key.endswith(".safetensors") for key in seen)
    assert seen == new


@pytest.mark.parametrize("failing", ["part", "progress"])
def test_a_failed_run_aborts_its_uploads_and_keeps_what_was_there(s3, place, source, failing):
    fastconv.convert(source, place.url, "mistral")
    old = place.files()

    def interrupt(done, total):
        if failing == "progress":
            raise KeyboardInterrupt

    s3.fault = lambda request: 500 if request.args.get("partNumber") == "2" and failing == "part" else None
    with pytest.raises(KeyboardInterrupt if failing == "progress" else fastconv.FastconvError):
        fastconv.convert(source, place.url, "hf", overwrite=True, progress=interrupt)
    assert place.files() == old and not place.unfinished()


def test_a_commit_that_fails_leaves_nothing(s3, place, source):
    s3.fault = lambda request: 403 if request.method == "PUT" and request.path.endswith("/config.json") else None
    with pytest.raises(fastconv.FastconvError, match=r"config\.json: access is denied.*to put"):
        fastconv.convert(source, place.url, "hf")
    assert not place.files() and not place.unfinished()


def test_passing_failures_are_retried(s3, place, source, tmp_path):
    seen = set()
    s3.fault = lambda request: None if request.url in seen else seen.add(request.url) or 503
    fastconv.convert(source, place.url, "hf")
    s3.reset()
    fastconv.convert(source, tmp_path / "out", "hf")
    assert place.files() == files_in(tmp_path / "out")


def test_if_needed_trusts_only_objects_that_are_untouched(place, source):
    def is_skipped(**keywords):
        return fastconv.convert(source, place.url, "hf", if_needed=True, overwrite=True, **keywords).skipped

    assert [is_skipped(), is_skipped(), is_skipped(dtype="fp16"), is_skipped()] == [False, True, False, False]
    right = place.files()
    place.put("model.safetensors", right["model.safetensors"][:-1] + b"?")
    assert not is_skipped() and place.files() == right
    place.put("notes.txt", b"")
    assert is_skipped()
    place.put("adapter_config.json", b"{}")
    with pytest.raises(fastconv.FastconvError, match="more than a checkpoint"):
        is_skipped()


def test_overwrite_replaces_a_checkpoint_and_nothing_else(s3, place, source):
    def refusal(src, dst, **keywords):
        before = place.files()
        with pytest.raises(fastconv.FastconvError) as caught:
            fastconv.convert(src, dst, "mistral", **keywords)
        assert place.files() == before and not place.unfinished()
        return str(caught.value)

    s3.upload(source, place.prefix)
    assert "already exists" in refusal(source, place.url)
    assert "which this conversion reads" in refusal(place.url, place.url, overwrite=True)
    assert "which this conversion reads" in refusal(source, place.url, overwrite=True, tokenizer=place.url)
    assert "not a checkpoint folder" in refusal(source, place.url.removesuffix("/out"), overwrite=True)
    fastconv.convert(source, place.url, "mistral", overwrite=True)
    assert "model.safetensors" not in place.files()
    place.put("evals/scores.csv", b"")
    assert "evals/scores.csv" in refusal(source, place.url, overwrite=True)


@pytest.mark.parametrize("moment", ["while writing", "at the commit"])
def test_of_two_runs_one_wins(s3, place, source, moment):
    def rival(*_):
        if not place.files():
            s3.reset()
            fastconv.convert(source, place.url, "hf", dtype="fp16")

    if moment == "at the commit":
        s3.fault = lambda request: rival() if changes(request) else None
    with pytest.raises(fastconv.FastconvError, match="something else wrote there"):
        fastconv.convert(source, place.url, "hf", progress=rival if moment == "while writing" else None)
    assert fastconv.convert(source, place.url, "hf", dtype="fp16", if_needed=True).skipped and not place.unfinished()


@pytest.mark.parametrize("moment", ["model.safetensors", "config.json"])
def test_a_commit_that_another_run_cuts_into_leaves_nothing_loadable(s3, place, source, moment):
    def rival(request):
        if changes(request) and request.path.endswith(moment):
            s3.reset()
            place.put("tokenizer.json", b"another model's")

    s3.fault = rival
    with pytest.raises(fastconv.FastconvError, match="something else wrote there"):
        fastconv.convert(source, place.url, "hf")
    assert "config.json" not in place.files()


def test_with_if_needed_a_rival_that_wrote_the_same_is_as_good(place, source):
    def rival(*_):
        fastconv.convert(source, place.url, "hf", if_needed=True)

    assert fastconv.convert(source, place.url, "hf", if_needed=True, progress=rival).bytes and not place.unfinished()


@pytest.mark.parametrize(
    ("url", "keywords", "words"),
    [
        ("s3://models/out", {"to": "megatron"}, "megatron cannot be written to a bucket"),
        ("s3://models/out", {"to": "hf", "verify": True}, "fastconv verify"),
        ("s3://models/out", {"to": "hf", "resume": True}, "--resume"),
        ("https://example.invalid/model", {"to": "hf"}, "not to https://"),
    ],
)
def test_what_a_bucket_cannot_give_is_refused_by_name(s3, url, keywords, words):
    with pytest.raises(fastconv.FastconvError, match=words):
        fastconv.convert(DATA / "llama-meta1/hf", url, **keywords)
    assert not s3.sent


def test_the_command_plans_writes_and_verifies(place, source, tmp_path):
    planned = json.loads(run("convert", source, place.url, "--to", "hf", "--dry-run", "--json").stdout)
    assert (planned["destination"], planned["disk"], place.files()) == (place.url, 0, {})
    assert run("convert", source, place.url, "--to", "hf", cwd=tmp_path).returncode == 0
    assert run("verify", source, place.url).returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
