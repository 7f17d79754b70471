"""The benchmark's own logic. Nothing here asserts a speed."""

import json
import os
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fastconv
from fastconv.bench import conversions, kernels, models, remote, system
from fastconv.bench.report import section_text
from fastconv.bench.suite import SECTIONS
from fastconv.bench.timing import Contender, Effort, Sample, race
from fastconv.bench.workload import BenchOptions
from fastconv.cli.bench import _SECTIONS as SECTION_NAMES
from tests.support.checkpoints import DATA
from tests.support.command import run


def scripted(tool, times, log=None, check=lambda: True, **keywords):
    times = iter(times)

    def take():
        if log is not None:
            log.append(tool)
        return Sample(next(times))

    return Contender("work", tool, take, check, **keywords)


@pytest.fixture
def settings(tmp_path):
    models.write_model(tmp_path / "tiny", models.TINY)
    (tmp_path / "scratch").mkdir()
    return BenchOptions(tmp_path / "scratch", str(tmp_path / "tiny"), threads=2, quick=True)


def test_runs_are_interleaved_and_reported_as_medians():
    log = []
    contenders = [scripted("cp", [2, 9, 4], log), scripted("fastconv", [1, 3, 2], log, size=6e9)]
    section = race("Title", contenders, Effort(rounds=3, patience=100))
    assert log == ["cp", "fastconv", "fastconv", "cp", "cp", "fastconv"]
    ours = section.rows[1]
    assert (ours.seconds, ours.fastest, ours.slowest, ours.ratio, ours.gb_per_second) == (2, 1, 3, 0.5, 3)
    assert section_text(section).splitlines()[-1].split() == ["work", "fastconv", "2", "s", "100%", "3", "3", "0.50"]


def test_a_slow_peer_sits_out_later_rounds_but_the_baseline_never_does():
    section = race("Title", [scripted("cp", [9] * 3), scripted("peer", [9])], Effort(rounds=3, patience=5))
    assert [row.runs for row in section.rows] == [3, 1]


def test_a_peer_that_is_absent_broken_or_wrong_gets_a_note_and_no_row():
    contenders = [
        scripted("cp", [1]),
        scripted("absent", [], needs="no_such_module"),
        scripted("broken", [], check=lambda: 1 / 0),
        scripted("wrong", [], check=lambda: False),
    ]
    section = race("Title", contenders, Effort(1, 1))
    assert [row.tool for row in section.rows] == ["cp"]
    for word, note in zip(("no_such_module", "zero", "wrong result"), section.notes, strict=True):
        assert word in note


def test_a_kernel_that_writes_nothing_is_not_timed(settings, monkeypatch):
    real = fastconv.ops.transpose
    monkeypatch.setattr("fastconv.ops.transpose", lambda x, out=None, threads=None: real(x) if out is None else out)
    with pytest.raises(fastconv.SystemFailure, match="wrong result for transpose"):
        kernels.cpu_kernels(settings)


def test_a_wrong_conversion_is_not_timed(settings, tmp_path, monkeypatch):
    other = tmp_path / "other"
    models.write_model(other, models.TINY)
    with (other / "model.safetensors").open("r+b") as stream:
        stream.seek(-2, 2)
        stream.write(b"\x12\x34")
    real = system.run_process
    monkeypatch.setattr(system, "run_process", lambda *c: real(*(other if w == settings.model.path else w for w in c)))
    with pytest.raises(fastconv.SystemFailure, match="wrong result for to meta"):
        conversions.warm_conversions(settings)


def test_a_wrong_load_is_not_timed(settings, monkeypatch):
    real = fastconv.load
    monkeypatch.setattr("fastconv.loading.load", lambda *a, **k: real(*a, **k) | {"lm_head.weight": torch.ones(1)})
    with pytest.raises(fastconv.SystemFailure, match="wrong result for whole model"):
        SECTIONS["load"](settings)


@pytest.fixture
def stand_in_gpu(settings, monkeypatch):
    """The CPU, with just enough of torch.cuda around it."""

    class Event:
        def __init__(self, enable_timing):
            self.record = self.synchronize = lambda: None
            self.elapsed_time = lambda end: 1.0

    launch = SimpleNamespace(name="void fastconv::cuda::merge<4>", time_range=SimpleNamespace(elapsed_us=lambda: 1000))
    profile = SimpleNamespace(events=lambda: [launch, SimpleNamespace(name="Memcpy DtoH")])
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: nullcontext(profile))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr("fastconv.bench.events._BALLAST", 16)
    return replace(settings, gpu="cpu")


def test_the_gpu_sections_run_and_count_the_bytes_that_move(stand_in_gpu, tmp_path):
    whole_blocks = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8}
    models.write_model(tmp_path / "wide", models.TINY | whole_blocks)  # For fp8-block.
    stand_in_gpu = replace(stand_in_gpu, source=str(tmp_path / "wide"))
    loading = (SECTIONS[name] for name in ("gpu-load", "gpu-computed", "gpu-lazy"))
    sections = [measure(stand_in_gpu) for measure in (kernels.gpu_kernels, kernels.gpu_calls, *loading)]
    assert [sum(row.tool.startswith("fastconv") for row in section.rows) for section in sections] == [36, 13, 5, 5, 1]
    assert not any(section.failures for section in sections)
    rates = {(row.work, row.tool): row.gb_per_second for row in sections[0].rows}
    assert rates["fp8", "fastconv, kernel alone"] / rates["copy", "device to device"] == pytest.approx(0.75, abs=0.01)
    assert rates["merge rank 16", "fastconv, kernel alone"] == rates["copy", "device to device"]


@pytest.mark.parametrize(("asked", "used"), [(None, {None, 4, 8, 16}), (3, {3})])
def test_loads_onto_a_gpu_get_the_threads_that_a_user_would(asked, used, stand_in_gpu, monkeypatch):
    real, seen = fastconv.load, set()
    monkeypatch.setattr("fastconv.loading.load", lambda *a, **k: seen.add(k["threads"]) or real(*a, **k))
    SECTIONS["gpu-load"](replace(stand_in_gpu, asked_threads=asked))
    assert seen == used


def test_on_a_gpu_a_wrong_kernel_costs_only_its_own_row(stand_in_gpu, monkeypatch):
    real = fastconv.ops.transpose
    monkeypatch.setattr("fastconv.ops.transpose", lambda x, out=None, threads=None: real(x) if out is None else out)
    section = kernels.gpu_kernels(stand_in_gpu)
    assert [failure.partition(":")[0] for failure in section.failures] == ["transpose"]
    assert sum(row.tool == "fastconv" for row in section.rows) == 12


@pytest.mark.slow
def test_the_light_server_gives_a_loader_the_model(settings):
    assert remote.light_loads(settings).rows[-1].tool == "fastconv"  # A wrong result gets no row.


def test_a_process_is_charged_its_own_memory_and_not_its_parents():
    small, large = (system.run_process(sys.executable, "-S", "-c", f"b'x' * {n}").memory for n in (1, 100 << 20))
    assert small < 40 << 20 < 100 << 20 < large < 140 << 20


@pytest.mark.slow
def test_the_scripts_of_other_tools_agree_with_fastconv(settings, tmp_path):
    track = conversions.CommandTrack(settings, tmp_path, cold=False)
    entries = (entry for case in (*conversions._CASES, *conversions._MORE_CASES) for entry in track.entries(case, True))
    peers = [entry for entry in entries if entry.tool in ("torch script", "peft")]
    assert [entry.check() for entry in peers] == [True] * 6


@pytest.mark.slow
def test_the_command_gives_json_and_a_chart_and_leaves_nothing_behind(tmp_path):
    saved = tmp_path / "figures.json"
    result = run("bench", "--quick", "--json", "--plot", tmp_path / "chart.svg", "--save", saved, "--dir", tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert json.loads(saved.read_text()) == report
    sections = {section["name"]: section for section in report["sections"]}
    assert ("gpu-kernels" in sections) == (report["no_gpu"] is None) == torch.cuda.is_available()
    for name, count in (
        ("kernels", 19),
        ("convert", 8),
        ("experts", 1),
        ("hybrid", 1),
        ("load", 2),
        ("start", 2),
        ("plan", 3),
    ):
        assert sum(row["tool"] == "fastconv" for row in sections[name]["rows"]) == count
        assert not [note for note in sections[name]["notes"] if "Left out" in note]
    assert [row["tool"] for row in sections["model"]["rows"]] == ["fastconv", "transformers"]
    assert [row["tool"] for row in sections["training"]["rows"]] == ["cp -r", "fastconv", "accelerate"]
    assert "megatron to nanotron: fastconv" in (tmp_path / "chart.svg").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"chart.svg", "figures.json"}


def test_a_users_model_gets_the_rows_that_fit_it_and_reasons_for_the_rest():
    result = run("bench", DATA / "rtp-qwen3/hf", "--quick", "--only", "convert", "--only", "cold-load")
    assert result.returncode == 0, result.stderr
    assert any(line.startswith("to rtp-llm") for line in result.stdout.splitlines())
    assert "Left out to meta, TP 2: " in result.stdout
    assert "from a cold cache" in result.stdout
    assert ("No CUDA rows" in result.stdout) != torch.cuda.is_available()


def test_a_section_that_cannot_run_says_why_and_the_help_names_every_section():
    result = run("bench", "--quick", "--json", "--only", "s3-load", env=os.environ | {"PATH": ""})
    (section,) = json.loads(result.stdout)["sections"]
    assert (section["name"], section["rows"]) == ("s3-load", [])
    assert "Not run: it needs SeaweedFS" in section["notes"][0]
    assert set(SECTIONS) == set(re.split(", | or ", SECTION_NAMES))


@pytest.mark.parametrize(
    "flags", [("--only", "nothing"), ("--plot", "chart.xyz"), ("--plot", "absent/chart.png"), ("--dir", "absent")]
)
def test_bad_flags_are_refused_before_anything_is_measured(flags, tmp_path):
    result = run("bench", *flags, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert " ".join(flags) in result.stderr
