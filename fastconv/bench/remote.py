"""Loads from S3, and conversions within it, on a server on this machine. Each is a process of its own."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastconv.api import convert
from fastconv.bench import system
from fastconv.bench.light_server import LightServer
from fastconv.bench.s3_server import HOST, KEY, SECRET, Relay, seaweedfs
from fastconv.bench.timing import OURS, Contender, NotRun, Sample, Section, race
from fastconv.bench.workload import BenchOptions, Workload

BUCKET = "models"
_NEAR, _FAR = 0.02, 0.1  # Seconds that a relay adds to each request.

# It times the load alone. Given a local folder too, it then compares the result with that.
_SCRIPT = f"""
import sys, time, torch, fastconv.loading
from fastconv.bench import plain, system
tool, files, (tp, threads, size), local = sys.argv[1], sys.argv[2].split(), map(int, sys.argv[3:6]), sys.argv[6:]
if tool == {OURS!r}:
    import obstore
    load = lambda folder: fastconv.load(folder, "vllm", tp=tp, threads=threads)
else:
    from fastconv.bench.loads import runai
    import runai_model_streamer
    load = lambda folder: runai([f"{{folder}}/{{name}}" for name in files], "cpu")
system.touch_free_memory(3 * size)
started = time.perf_counter()
tensors = load("s3://{BUCKET}/model")
print({system.WORK_SECONDS!r}, time.perf_counter() - started)
sys.exit(bool(local) and not plain.same_tensors(tensors, load(local[0])))
"""

# What one does without a bucket as the destination, at boto3's defaults, with all files at once.
_BY_WAY_OF_DISK = f"""
import boto3, fastconv, pathlib, shutil, sys
from boto3.s3.transfer import TransferConfig, create_transfer_manager
folder, threads, client = pathlib.Path(sys.argv[1]), int(sys.argv[2]), boto3.client("s3")
def transfer(start, items):
    with create_transfer_manager(client, TransferConfig()) as manager:
        for started in [start(manager, item) for item in items]:
            started.result()
keys = [found["Key"] for found in client.list_objects_v2(Bucket={BUCKET!r}, Prefix="model/")["Contents"]]
for key in keys:
    (folder / key).parent.mkdir(parents=True, exist_ok=True)
transfer(lambda manager, key: manager.download({BUCKET!r}, key, str(folder / key)), keys)
report = fastconv.convert(folder / "model", folder / "fp8", "hf", quant="fp8", threads=threads, sync=False)
transfer(lambda manager, name: manager.upload(str(folder / "fp8" / name), {BUCKET!r}, f"fp8/{{name}}"), report.files)
shutil.rmtree(folder)
"""


def s3_loads(settings: BenchOptions) -> Section:
    title = f"Loading {settings.model} from SeaweedFS on {HOST}; fastconv also converts to vllm"
    need_seaweedfs()
    model = settings.model
    settings.need_space(model.size)
    with serving(settings) as port, Relay(port, _NEAR) as near, Relay(port, _FAR) as far:
        contenders = [
            _contender(settings, "whole model", "runai-model-streamer", port),
            _contender(settings, "whole model", OURS, port),
            _contender(settings, "whole model, 20 ms a request", "runai-model-streamer", near.port),
            _contender(settings, "whole model, 20 ms a request", OURS, near.port),
            _contender(settings, "whole model, 100 ms a request", "runai-model-streamer", far.port),
            _contender(settings, "whole model, 100 ms a request", OURS, far.port),
            rank := _contender(settings, "one rank of TP 4, 20 ms a request", OURS, near.port, tp=4),
        ]
        section = race(title, _able(contenders, model), settings.effort())
        near.answers.clear()
        rank.run()
        section.notes.append(f"One rank of TP 4 fetched {sum(near.answers) / model.size:.2f} of the model's bytes.")
    return section


def light_loads(settings: BenchOptions) -> Section:
    title = f"Loading {settings.model} from a server on {HOST} that leaves the cores to its client"
    if not find_spec("obstore"):
        raise NotRun("it needs obstore.")
    files = _objects(settings.model)
    system.preload(files.values())
    with LightServer(files, _FAR) as server:
        work = "whole model, 100 ms a request"
        contenders = [_contender(settings, work, tool, server.server_port) for tool in ("runai-model-streamer", OURS)]
        return race(title, _able(contenders, settings.model), settings.effort())


def _able(contenders: list[Contender], model: Workload) -> list[Contender]:
    if find_spec("runai_model_streamer_s3") and model.safetensors:
        return contenders
    return [contender for contender in contenders if contender.tool == OURS]


def s3_conversions(settings: BenchOptions) -> Section:
    title = f"Quantizing {settings.model} to fp8 from bucket to bucket, in SeaweedFS on {HOST}"
    need_seaweedfs()
    model, expected = settings.model, settings.scratch / "expected"
    settings.need_space(6 * model.size)
    convert(model.path, expected, "hf", quant="fp8", sync=False)
    command = ("convert", f"s3://{BUCKET}/model", f"s3://{BUCKET}/fp8", "--to", "hf", "--quant", "fp8")
    ways = {
        "download, convert and upload": ("-c", _BY_WAY_OF_DISK, settings.scratch / "disk", settings.threads),
        OURS: ("-m", "fastconv", *command, "--threads", settings.threads),
    }
    with serving(settings) as port, Relay(port, _NEAR) as near:
        client = _client(port)

        def run(words: tuple[object, ...]) -> Sample:
            for found in client.list_objects_v2(Bucket=BUCKET, Prefix="fp8/").get("Contents", []):
                client.delete_object(Bucket=BUCKET, Key=found["Key"])
            return system.run_process("env", *variables(near.port), sys.executable, *words)

        def check(words: tuple[object, ...]) -> bool:
            run(words)
            return all(_holds(client, f"fp8/{path.name}", path) for path in expected.glob("*.safetensors"))

        contenders = [
            Contender("20 ms a request", tool, partial(run, words), partial(check, words), model.size)
            for tool, words in ways.items()
        ]
        section = race(title, contenders, settings.effort())
    shutil.rmtree(expected)
    return section


def need_seaweedfs() -> None:
    if not (shutil.which("weed") and find_spec("obstore") and find_spec("boto3")):
        raise NotRun("it needs SeaweedFS's `weed` on PATH, obstore and boto3.")


@contextmanager
def serving(settings: BenchOptions) -> Iterator[int]:
    """Gives the port of a SeaweedFS that holds the model."""
    with tempfile.TemporaryDirectory(dir=settings.scratch) as folder, seaweedfs(Path(folder, "s3")) as port:
        client = _client(port)
        client.create_bucket(Bucket=BUCKET)
        for key, path in _objects(settings.model).items():
            client.upload_file(str(path), BUCKET, key)
        yield port


def _holds(client: Any, key: str, path: Path) -> bool:
    chunks = client.get_object(Bucket=BUCKET, Key=key)["Body"].iter_chunks(1 << 20)
    with path.open("rb") as stream:
        return all(chunk == stream.read(len(chunk)) for chunk in chunks) and not stream.read(1)


def _client(port: int) -> Any:
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    return import_module("boto3").client("s3", endpoint_url=f"http://{HOST}:{port}", **keys)


def variables(port: int) -> list[str]:
    """They leave a client nothing to look for elsewhere."""
    endpoints = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_METADATA_ENDPOINT")
    return [
        *(f"{name}=http://{HOST}:{port}" for name in endpoints),
        *(f"AWS_ACCESS_KEY_ID={KEY}", f"AWS_SECRET_ACCESS_KEY={SECRET}", "AWS_REGION=us-east-1"),
        *("AWS_EC2_METADATA_DISABLED=true", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING=0"),
    ]


def _objects(model: Workload) -> dict[str, Path]:
    return {f"model/{path.relative_to(model.path)}": path for path in (*model.files, *model.path.glob("*.json"))}


def _contender(settings: BenchOptions, work: str, tool: str, port: int, tp: int = 1) -> Contender:
    model = settings.model
    names = " ".join(file.name for file in model.safetensors)
    script = (sys.executable, "-c", _SCRIPT, tool, names, tp, settings.threads, model.size)
    process = partial(system.run_process, "env", *variables(port), *script)

    def run() -> Sample:
        sample = process()
        return Sample(sample.seconds - (sample.start_up or 0))

    return Contender(work, tool, run, lambda: bool(process(model.path)), model.size if tp == 1 else None)
