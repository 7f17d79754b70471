"""Sources in S3, from a real server that is made to fail."""

import itertools
import json
import re
import shutil
import socket
import threading

import pytest
import torch
from safetensors.torch import load_file
from werkzeug import Response

import fastconv
from fastconv.bench.models import write_adapter
from fastconv.io.remote.store import HEAD_BYTES
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, contents, edit_json, read_hf
from tests.support.command import run
from tests.support.models import write_llama
from tests.support.servers import KEY, SECRET

LARGE = {"hidden_size": 512, "intermediate_size": 2048, "num_key_value_heads": 4, "vocab_size": 4096}


@pytest.fixture
def model(s3, tmp_path):
    tensors = write_llama(tmp_path / "source", **LARGE)
    return s3.upload(tmp_path / "source", tmp_path.name), tensors


def is_weights(request):
    return request.path.endswith(".safetensors") and request.range and request.range.ranges[0][0] > 0


@pytest.mark.parametrize(
    ("to", "layout"),
    [
        ("hf", {"max_shard_size": "20KB"}),
        ("meta", {"tp": 2}),
        ("mistral", {}),
        ("nanotron", {"tp": 2}),
        ("megatron", {"tp": 2, "pp": 2}),
        ("megatron-dist", {"tp": 2}),
        ("rtp-llm", {"tp": 2}),
        ("torchtune", {}),
        ("vllm", {"tp": 2}),
    ],
)
def test_every_format_is_read_in_place(s3, to, layout, tmp_path):
    tensors = write_llama(tmp_path / "source")
    (tmp_path / "source/tokenizer.json").write_text("{}")
    fastconv.convert(tmp_path / "source", tmp_path / "stored", to, **layout, sync=False)

    report = fastconv.convert(s3.upload(tmp_path / "stored", f"runs/{to}"), tmp_path / "out", "hf", verify=True)

    assert (report.source_format, report.warnings) == (to, [])
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"


def test_a_quantized_source_gives_what_it_gives_from_disk(s3, tmp_path):
    fastconv.convert(DATA / "quant-qwen2-tied/hf", tmp_path / "fp8", "hf", quant="fp8")
    url = s3.upload(tmp_path / "fp8", "fp8")
    assert_same_tensors(fastconv.load(url, dtype="bf16"), fastconv.load(tmp_path / "fp8", dtype="bf16"))


def test_a_plan_fetches_only_headers(s3, model):
    fastconv.plan(model[0], "vllm", tp=2)
    assert len(s3.sent) == 3  # The listing, the header and the config.
    assert s3.bytes_of(".safetensors") < 0.05 * sum(tensor.nbytes for tensor in model[1].values())


def test_the_config_and_the_header_are_asked_for_side_by_side(s3, model):
    both = threading.Barrier(2, timeout=20)

    def wait_for_the_other(request):
        if request.range:
            both.wait()

    s3.fault = wait_for_the_other
    assert fastconv.plan(model[0], "hf").family == "llama"


def test_a_config_that_is_not_needed_may_be_forbidden(s3, model, tmp_path):
    s3.fault = lambda request: 403 if request.path.endswith("config.json") else None
    assert_same_tensors(fastconv.load(model[0], config=tmp_path / "source/config.json"), model[1])


def test_a_rank_fetches_about_its_share_in_few_requests(s3, model, tmp_path):
    rank = {"to": "vllm", "tp": 4, "tp_rank": 1}
    assert_same_tensors(fastconv.load(model[0], **rank), fastconv.load(tmp_path / "source", **rank))
    assert s3.bytes_of(".safetensors") < 0.55 * sum(tensor.nbytes for tensor in model[1].values())
    assert len(s3.sent) < 2 * len(model[1])


def test_ranks_that_are_written_together_fetch_their_rows_once(s3, model, tmp_path):
    fastconv.convert(model[0], tmp_path / "out", "vllm", tp=4, threads=2)
    assert s3.bytes_of(".safetensors") < 1.2 * sum(tensor.nbytes for tensor in model[1].values())
    key = "model.layers.1.mlp.down_proj.weight"
    assert_same_bits(load_file(tmp_path / "out/model-rank-3-part-0.safetensors")[key], model[1][key].chunk(4, 1)[3])


@pytest.mark.parametrize("fault", [500, 503, 429, "cut", "slow"])
def test_passing_failures_are_retried(s3, model, fault):
    seen = set()

    def first_time(request):
        key = request.url, str(request.range)
        return None if key in seen else seen.add(key) or fault

    s3.fault = first_time
    assert_same_tensors(fastconv.load(model[0]), model[1])


def test_an_object_that_is_replaced_meanwhile_is_an_error(s3, model, tmp_path):
    write_llama(tmp_path / "other", seed=1, **LARGE)
    turn = itertools.count()

    def replace_once(request):
        if is_weights(request) and next(turn) == 0:
            s3.upload(tmp_path / "other", tmp_path.name)

    s3.fault = replace_once
    with pytest.raises(fastconv.FastconvError, match=r"model\.safetensors: it changed while it was being read"):
        fastconv.convert(model[0], tmp_path / "out", "meta")
    assert not (tmp_path / "out").exists()


def test_missing_denied_and_unreachable_are_told_apart_and_show_no_key(s3, model, monkeypatch):
    def message(url):
        with pytest.raises(fastconv.FastconvError) as caught:
            fastconv.load(url)
        assert caught.value.__cause__ is None and KEY not in str(caught.value) and SECRET not in str(caught.value)
        return caught.value.exit_status, str(caught.value)

    assert message("s3://models/absent") == (2, "s3://models/absent: it does not exist. Check the spelling.")
    assert "does not exist" in message("s3://absent/model")[1]
    assert "usual variables" in message(f"s3://{KEY}:{SECRET}@models/model")[1]
    s3.fault = lambda request: 403
    assert "access is denied" in message(model[0])[1]
    s3.fault = lambda request: 403 if is_weights(request) else None
    assert "model.safetensors: access is denied" in message(model[0])[1]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        status, text = message(model[0])
    assert status == 3 and "unreachable" in text


def test_the_commands_take_a_url_and_store_no_key(s3, model, tmp_path):
    url = model[0]
    assert json.loads(run("inspect", url, "--json").stdout)["family"] == "llama"
    assert run("stub", url, tmp_path / "stub").returncode == 0
    assert run("convert", f"{url}/model.safetensors", tmp_path / "out", "--to", "meta").returncode == 0
    assert run("verify", url, tmp_path / "out").returncode == 0

    assert json.loads((tmp_path / "stub/fastconv-source.json").read_text())["src"] == url
    written = [*contents(tmp_path / "stub").values(), (tmp_path / "out/fastconv.json").read_bytes()]
    assert not any(KEY.encode() in data or SECRET.encode() in data for data in written)


def test_without_etags_an_objects_time_shows_a_change(s3, tmp_path, monkeypatch):
    application, day = s3._application, 1

    def without_etags(environ, start_response):
        response = Response.from_app(application, environ, buffered=True)
        if environ["REQUEST_METHOD"] == "GET":
            response.headers.remove("ETag")
            response.headers["Last-Modified"] = f"{['Mon, 01', 'Tue, 02'][day - 1]} Jan 2024 00:00:00 GMT"
        if "list-type" in environ["QUERY_STRING"]:
            listing = re.sub("<ETag>.*?</ETag>", "", response.get_data(as_text=True))
            response.set_data(re.sub("(?<=<LastModified>)[^<]*", f"2024-01-0{day}T00:00:00.250Z", listing))
        return response(environ, start_response)

    monkeypatch.setattr(s3, "_application", without_etags)
    for day in (1, 2):
        tensors = write_llama(tmp_path / "source", seed=day)
        url = s3.upload(tmp_path / "source", tmp_path.name)
        for is_repeat in (False, True):
            assert fastconv.convert(url, tmp_path / "out", "hf", if_needed=True, overwrite=True).skipped == is_repeat
        assert_same_tensors(read_hf(tmp_path / "out"), tensors)


def test_64_requests_are_in_flight_on_connections_that_stay_open(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("fastconv.run.remote_reads._REQUEST_BYTES", 512 << 10)  # Or the model would have to be huge.
    tensors = write_llama(tmp_path / "source", hidden_size=256, vocab_size=65536)
    url = s3.upload(tmp_path / "source", tmp_path.name)
    ports, all_there = [], threading.Event()

    def answer_when_all_wait(request):
        if is_weights(request):
            ports.append(request.environ["REMOTE_PORT"])
            if len(ports) >= 64:
                all_there.set()
            return None if all_there.wait(20) else 400

    s3.fault = answer_when_all_wait
    assert_same_tensors(fastconv.load(url, max_memory="128MiB"), tensors)
    assert len(ports) > 120 and len(set(ports)) < 100


def test_a_request_is_longer_than_the_memory_and_goes_on_where_it_was_cut(s3, model):
    asked = []

    def cut_the_first(request):
        if is_weights(request):
            asked.append(request.range.ranges[0])
            return "cut" if len(asked) == 1 else None

    s3.fault = cut_the_first
    assert_same_tensors(fastconv.load(model[0], max_memory="2MiB"), model[1])
    (start, end), (restart, same_end) = asked[:2]
    assert end - start > 2 << 20
    assert same_end == end and start < restart <= (start + end) // 2


def test_an_object_that_is_replaced_in_the_middle_of_a_request_is_an_error(s3, model, tmp_path):
    write_llama(tmp_path / "other", seed=1, **LARGE)
    turn = itertools.count()

    def cut_and_then_replace(request):
        if is_weights(request):
            if next(turn) == 0:
                return "cut"
            s3.upload(tmp_path / "other", tmp_path.name)

    s3.fault = cut_and_then_replace
    with pytest.raises(fastconv.FastconvError, match="it changed while it was being read"):
        fastconv.load(model[0], max_memory="2MiB")


def test_a_config_an_adapter_and_a_tokenizer_may_be_urls(s3, tmp_path):
    shutil.copytree(DATA / "peft-llama", tmp_path / "all")
    (tmp_path / "all/words").mkdir()
    (tmp_path / "all/words/tokenizer.json").write_text("{}")
    (tmp_path / "all/hf/config.json").rename(tmp_path / "all/config.json")
    edit_json(tmp_path / "all/config.json", bos_token_id=7)
    for name, place in {"near": tmp_path / "all", "far": s3.upload(tmp_path / "all", tmp_path.name)}.items():
        given = {"config": f"{place}/config.json", "lora": f"{place}/adapter", "tokenizer": f"{place}/words"}
        fastconv.convert(f"{place}/hf", tmp_path / name, "hf", **given)
    near, far = (contents(tmp_path / name) for name in ("near", "far"))
    assert [name for name in near if near[name] != far[name] and "fastconv.json" not in str(name)] == []
    assert json.loads((tmp_path / "far/config.json").read_text())["bos_token_id"] == 7


@pytest.fixture
def adapter(s3, model, tmp_path):
    write_adapter(tmp_path / "adapter", {key: tuple(tensor.shape) for key, tensor in model[1].items()})
    return s3.upload(tmp_path / "adapter", f"{tmp_path.name}-adapter")


def test_an_adapter_is_fetched_once_though_every_tile_needs_it(s3, adapter, tmp_path):
    merged = fastconv.load(tmp_path / "source", lora=adapter, max_memory="2MiB")

    assert_same_tensors(merged, fastconv.load(tmp_path / "source", lora=tmp_path / "adapter"))
    size = (tmp_path / "adapter/adapter_model.safetensors").stat().st_size
    assert size <= s3.bytes_of("adapter_model.safetensors") <= 1.1 * size + HEAD_BYTES


def test_an_adapter_that_could_not_be_fetched_is_asked_for_again(s3, adapter, tmp_path):
    key = "model.layers.1.mlp.down_proj.weight"
    with fastconv.lazy(tmp_path / "source", lora=adapter) as weights:
        merged = torch.empty(weights[key].shape, dtype=weights[key].dtype)
        s3.fault = lambda request: 403
        with pytest.raises(fastconv.FastconvError, match="access is denied"):
            merged.copy_(weights[key])
        s3.reset()
        merged.copy_(weights[key])
    assert_same_bits(merged, fastconv.load(tmp_path / "source", lora=tmp_path / "adapter")[key])
