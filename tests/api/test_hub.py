"""Model ids and hf:// URLs, against a hub on this machine. The hub's client reads its settings at import."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from werkzeug import Response

import fastconv
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_hf
from tests.support.command import run
from tests.support.models import write_llama
from tests.support.servers import Hub


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub").running() as running:
        yield running


@pytest.fixture
def command(hub, tmp_path):
    return lambda *words, **variables: run(*words, cwd=tmp_path, env=os.environ | hub.environment() | variables)


def cached(tmp_path):
    snapshots = (tmp_path / "hub/.home").glob("hub/*/snapshots/*")
    return {str(path.relative_to(folder)) for folder in snapshots for path in folder.rglob("*") if path.is_file()}


def test_only_what_is_used_is_downloaded_and_then_works_offline(command, tmp_path):
    repository = tmp_path / "hub/main"
    tensors = write_llama(repository)
    shutil.copyfile(repository / "model.safetensors", repository / "model.fp16.safetensors")
    (tmp_path / "owner").mkdir()

    done = command("convert", "owner/name", "out", "--to", "hf", "--json")

    assert list(json.loads(done.stdout)["dropped"]) == ["model.fp16.safetensors"]
    assert cached(tmp_path) == {"config.json", "model.safetensors"}
    assert command("convert", "owner/name", "offline", "--to", "hf", HF_HUB_OFFLINE="1").returncode == 0
    assert_same_tensors(read_hf(tmp_path / "offline"), tensors)


def test_a_stub_of_an_adapters_id_has_its_weights_in_the_cache(command, tmp_path):
    shutil.copytree(DATA / "peft-llama/adapter", tmp_path / "hub/main")
    edit_json(tmp_path / "hub/main/adapter_config.json", base_model_name_or_path=str(DATA / "peft-llama/hf"))
    assert command("stub", "owner/name", "stub").returncode == 0
    assert cached(tmp_path) == {"adapter_config.json", "adapter_model.safetensors"}


def test_a_servers_download_folder_gets_the_weights_and_then_serves_offline(hub, tmp_path):
    tensors = write_llama(tmp_path / "hub/main")
    code = """
from fastconv.integrations.served import Served
served = Served("owner/name", None, {}, {}, is_draft=False, download_dir="downloads")
with served.loading():
    reader = served.at_start().reader()
    print(len(reader.outputs), reader.same(*[reader.outputs[f"model.layers.{n}.mlp.up_proj.weight"] for n in (0, 1)]))
"""
    for offline in "01":
        environment = os.environ | hub.environment() | {"HF_HUB_OFFLINE": offline}
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
        assert printed.split() == [str(len(tensors)), "False"]
    assert any((tmp_path / "downloads").glob("*/snapshots/*/model.safetensors")) and not cached(tmp_path)


def test_only_the_transformer_of_a_pipeline_is_downloaded(command, tmp_path):
    for name in ("transformer", "vae"):
        shutil.copytree(DATA / "mm-wan-i2v/hf", tmp_path / "hub/main" / name)
    assert command("convert", "owner/name", "out", "--to", "mindspeed-mm").returncode == 0
    assert {name.split("/")[0] for name in cached(tmp_path)} == {"transformer"}


def test_inspecting_a_model_id_fetches_only_headers(hub, command, tmp_path):
    tensors = write_llama(tmp_path / "hub/main", vocab_size=65536)
    assert json.loads(command("inspect", "owner/name", "--json").stdout)["family"] == "llama"
    assert hub.bytes_of(".safetensors") < 0.05 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("source", ["hf://owner/name@older", "owner/name --revision older"])
def test_a_revision_is_honoured_and_a_url_leaves_no_copy(command, source, tmp_path):
    write_llama(tmp_path / "hub/main")
    older = write_llama(tmp_path / "hub/older", seed=1, vocab_size=4096)
    assert command("convert", *source.split(), "out", "--to", "hf").returncode == 0
    assert_same_tensors(read_hf(tmp_path / "out"), older)
    assert bool(cached(tmp_path)) == ("--revision" in source)


def test_a_revision_of_a_folder_is_refused(command):
    done = command("convert", DATA / "llama-meta1/hf", "out", "--to", "hf", "--revision", "v2")
    assert done.returncode == 2 and "only a model on the hub has revisions" in done.stderr


def test_a_gated_model_is_explained(hub, command, tmp_path):
    write_llama(tmp_path / "hub/main")
    hub.fault = lambda request: 401 if "/resolve/" in request.path else None
    done = command("convert", "owner/name", "out", "--to", "hf", HF_TOKEN="hf_secret")
    assert done.returncode == 2 and "gated" in done.stderr and "hf_secret" not in done.stderr


def test_code_tokenizers_and_pooling_come_along_and_the_rest_is_reported(command, tmp_path):
    repository = tmp_path / "hub/main"
    write_llama(repository)
    edit_json(repository / "config.json", auto_map={"AutoModel": "mine.Mine"})
    needed = {
        "mine.py": "import os\nfrom .rotary import turn\nfrom . import (\n    norms,\n)\n",
        "rotary.py": "from .kernels.fast import spin\n",
        "norms.py": "",
        "kernels/fast.py": "",
        "spm.model": "x",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": ".."}]',
        "1_Pooling/config.json": "{}",
    }
    for name, text in (needed | {"train.py": ""}).items():
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(text)

    done = command("convert", "owner/name", "out", "--to", "hf", "--json")

    assert {name: (tmp_path / "out" / name).read_text() for name in needed} == needed
    assert list(json.loads(done.stdout)["dropped"]) == ["train.py"]


def test_the_cache_stands_in_for_a_hub_that_is_down_but_not_for_one_that_says_no(hub, command, tmp_path):
    write_llama(tmp_path / "hub/main")
    assert command("convert", "owner/name", "out", "--to", "hf").returncode == 0
    [snapshot] = (tmp_path / "hub/.home").glob("hub/*/snapshots/*")
    for status, exit_status, words in [
        (503, 0, f"cached commit {snapshot.name}"),
        (401, 2, "denied"),
        (404, 2, "not exist"),
    ]:
        hub.fault = lambda request, status=status: status
        done = command("inspect", "owner/name")
        assert (done.returncode, done.stderr.count(words)) == (exit_status, 1)


def test_a_private_model_that_was_renamed_is_read_through_links_that_expire(hub, command, tmp_path):
    tensors = write_llama(tmp_path / "hub/main", vocab_size=65536)
    hub.token, asked, fetched = "hf_secret", [], []

    def expire_after_the_header(request):
        if request.path.endswith(".safetensors"):
            is_hub = "/resolve/" in request.path
            (asked if is_hub else fetched).append(request.path)
            hub.era = int(len(fetched) > 1)

    hub.fault = expire_after_the_header
    done = command("convert", "hf://owner/old-name", "out", "--to", "hf", "--max-memory", "2MB", HF_TOKEN=hub.token)

    assert done.returncode == 0, done.stderr
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert sum("old-name" in path for path in asked) == 2


def test_connections_to_the_hubs_storage_stay_open(hub, command, tmp_path):
    tensors = write_llama(tmp_path / "source", vocab_size=65536, num_hidden_layers=8)
    fastconv.convert(tmp_path / "source", tmp_path / "hub/main", "hf", max_shard_size="20KB")
    ports = []
    hub.fault = lambda request: ports.append(request.environ["REMOTE_PORT"]) if "era" in request.args else None

    done = command("convert", "hf://owner/name", "out", "--to", "hf", "--max-memory", "2MB")

    assert done.returncode == 0, done.stderr
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)
    assert len(ports) > 3 * len(set(ports))


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=0'}, {"Retry-After": "1"}])
def test_a_limit_on_requests_is_waited_for_as_the_hub_says(hub, command, headers, tmp_path):
    write_llama(tmp_path / "hub/main")
    times = []

    def limit_once(request):
        if request.path.endswith(".safetensors"):
            times.append(time.monotonic())
            return Response(status=429, headers=headers) if len(times) == 1 else None

    hub.fault = limit_once
    assert command("inspect", "hf://owner/name").returncode == 0
    assert times[1] - times[0] >= 1
