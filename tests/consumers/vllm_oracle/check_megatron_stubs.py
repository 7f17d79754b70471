"""Today's families start vLLM from a stub of a Megatron checkpoint, at TP 2. Run it with `make test-vllm`."""

import traceback

import pytest
import torch

import fastconv
from tests.consumers.vllm_oracle import building, kernels, ranks
from tests.consumers.vllm_zoo import specimens
from tests.support.checkpoints import assert_same_tensors
from tests.support.command import run

NAMES = ("qwen3_5_moe", "nemotron_h", "glm_moe_dsa", "gemma4_text/moe")


def values(number, shape):
    """Multiples of 1/64, so that a norm which is stored less 1 needs no wider dtype."""
    return torch.randint(-63, 64, shape, generator=torch.Generator().manual_seed(number)) / 64


def configs(name, folder):
    """For the default loader on the original, and for the plug-in on a stub whose config comes from Megatron's."""
    specimens.write(name, folder / "hf", values)
    fastconv.convert(folder / "hf", folder / "run", "megatron-dist", tp=2, ep=2, sync=False)
    (folder / "run/fastconv.json").unlink()
    done = run("stub", folder / "run", folder / "stub")
    assert done.returncode == 0, done.stderr
    starts = {"hf": "auto", "stub": "fastconv"}
    return [
        ranks._config(2, 1, folder / own, load_format=how, enable_prefix_caching=False) for own, how in starts.items()
    ]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    kernels.accept_any_model()
    specimens.SETTINGS["nemotron_h"] |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
    root = tmp_path_factory.mktemp("stubs")
    jobs = {root / str(number): configs(name, root / str(number)) for number, name in enumerate(NAMES)}

    def work(rank):
        for folder, (default, plug_in) in jobs.items():
            try:
                assert_same_tensors(building.loaded(plug_in).state_dict(), building.loaded(default).state_dict())
                (folder / f"verdict-{rank}").write_text("")
            except Exception:
                (folder / f"verdict-{rank}").write_text(traceback.format_exc())

    building.in_ranks(work, jobs[root / "0"][0], root)
    return {
        name: [path.read_text() for path in folder.glob("verdict-*")] for name, folder in zip(NAMES, jobs, strict=True)
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_stub_gives_the_parameters_of_the_default_loader(name, errors):
    assert errors[name] == ["", ""]
