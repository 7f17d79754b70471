"""Loading from S3 on this machine, near and far, beside runai-model-streamer. Each load is a process of its own."""

from __future__ import annotations

import shutil
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from fastconv.bench import system
from fastconv.bench.s3_server import HOST, KEY, SECRET, Relay, seaweedfs
from fastconv.bench.timing import OURS, Contender, Sample, Section, race
from fastconv.bench.workload import BenchOptions, Model

_BUCKET = "models"
_DELAY_SECONDS = 0.02

# It times the load alone. Given a local folder too, it then compares the result with that.
_SCRIPT = f"""
import sys, time, torch, fastconv.loading
from fastconv.bench import plain
tool, tp, threads, files, local = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4].split(), sys.argv[5:]
if tool == {OURS!r}:
    load = lambda folder: fastconv.load(folder, "vllm", tp=tp, threads=threads)
else:
    from fastconv.bench.loads import runai
    import runai_model_streamer
    load = lambda folder: runai([f"{{folder}}/{{name}}" for name in files], "cpu")
started = time.perf_counter()
tensors = load("s3://{_BUCKET}/model")
print({system.WORK_SECONDS!r}, time.perf_counter() - started)
sys.exit(bool(local) and not plain.same_tensors(tensors, load(local[0])))
"""


def s3_loads(settings: BenchOptions) -> Section:
    title = f"Loading {settings.model} from SeaweedFS on {HOST}; fastconv also converts to vllm"
    if not shutil.which("weed") or not find_spec("obstore") or not find_spec("boto3"):
        return Section("s3-load", title, notes=["Not run: it needs SeaweedFS's `weed` on PATH, obstore and boto3."])
    model = settings.model
    settings.need_space(model.size)
    with seaweedfs(settings.scratch / "s3") as port, Relay(port, _DELAY_SECONDS) as far:
        _upload(model, port)
        contenders = [
            _contender(settings, "whole model", "runai-model-streamer", port),
            _contender(settings, "whole model", OURS, port),
            _contender(settings, "whole model, 20 ms a request", "runai-model-streamer", far.port),
            _contender(settings, "whole model, 20 ms a request", OURS, far.port),
            rank := _contender(settings, "one rank of TP 4, 20 ms a request", OURS, far.port, tp=4),
        ]
        if not find_spec("runai_model_streamer_s3") or not model.safetensors:
            contenders = [contender for contender in contenders if contender.tool == OURS]
        section = race("s3-load", title, contenders, settings.effort())
        far.answers.clear()
        rank.run()
        section.notes.append(f"One rank of TP 4 fetched {sum(far.answers) / model.size:.2f} of the model's bytes.")
    shutil.rmtree(settings.scratch / "s3")
    return section


def _upload(model: Model, port: int) -> None:
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    client = import_module("boto3").client("s3", endpoint_url=f"http://{HOST}:{port}", **keys)
    client.create_bucket(Bucket=_BUCKET)
    for path in {*model.files, *model.path.glob("*.json")}:
        client.upload_file(str(path), _BUCKET, f"model/{path.relative_to(model.path)}")


def _contender(settings: BenchOptions, work: str, tool: str, port: int, tp: int = 1) -> Contender:
    model = settings.model
    variables = [
        *(f"{name}=http://{HOST}:{port}" for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")),
        *(f"AWS_ACCESS_KEY_ID={KEY}", f"AWS_SECRET_ACCESS_KEY={SECRET}", "AWS_REGION=us-east-1"),
        *("AWS_EC2_METADATA_DISABLED=true", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING=0"),
    ]
    names = " ".join(file.name for file in model.safetensors)
    script = (sys.executable, "-c", _SCRIPT, tool, tp, settings.threads, names)
    process = partial(system.run_process, "env", *variables, *script)

    def run() -> Sample:
        system.touch_free_memory(int(1.2 * model.size))
        sample = process()
        return Sample(sample.seconds - (sample.start_up or 0))

    return Contender(work, tool, run, lambda: bool(process(model.path)), model.size if tp == 1 else None)
