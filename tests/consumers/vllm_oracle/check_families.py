"""The newer families against the real vLLM, whose default loader gives the answer. Run it with `make test-vllm`.

Models are built and loaded but not prepared for kernels, which the CPU back end lacks for most of them. All families
of one layout share one set of ranks, since starting those takes longer than loading.
"""

import multiprocessing
import sys
import traceback
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest

import fastconv
from fastconv.integrations.vllm import register
from tests.consumers.vllm_oracle import ranks
from tests.support.checkpoints import assert_same_tensors, read_files, read_hf
from tests.support.families import MULTIMODAL_MODELS, NEWER_FAMILIES, TEXT_MODELS, tiny_model

loaders = import_module("vllm.model_executor.model_loader")
utils = import_module("vllm.model_executor.model_loader.utils")
dtypes = import_module("vllm.utils.torch_utils")

register()
ranks.CPUUnquantizedExperts._supports_grouped_gemm = lambda *_: (True, None)  # Its limits on sizes: no kernel is run.
# Multimodal models import their image processors. No image is processed, and PyPI's torchvision needs a CUDA torch.
for module in ("", ".transforms", ".transforms.v2", ".transforms.v2.functional"):
    sys.modules[f"torchvision{module}"] = mock.MagicMock(__spec__=ModuleSpec(f"torchvision{module}", None))
import_module("vllm.config.model").processor_has_attr = lambda *_: False

SETTINGS = TEXT_MODELS | {family: text for family, (text, _) in MULTIMODAL_MODELS.items()}
WITH_EXPERTS = [family for family in NEWER_FAMILIES if any("experts" in name for name in SETTINGS[family])]
LAYOUTS = {
    "tp2": (2, 1, {}, NEWER_FAMILIES),
    "pp2": (1, 2, {}, NEWER_FAMILIES),
    "ep2": (2, 1, {"enable_expert_parallel": True}, WITH_EXPERTS),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@cache
def released(root, family):
    """As fastconv writes it: vLLM cannot load every folder that transformers saves."""
    tiny_model(family).save_pretrained(root / f"{family}-saved")
    fastconv.convert(root / f"{family}-saved", root / family, "hf")
    return root / family


def _loaded(config):
    with ranks.set_current_vllm_config(config), dtypes.set_default_torch_dtype(config.model_config.dtype):
        model = utils.initialize_model(vllm_config=config)
        for parameter in model.parameters():
            parameter.data.zero_()
        loaders.get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def _check(default, others, save_to):
    model = _loaded(default)
    loaders.ShardedStateLoader.save_model(model, str(save_to))
    for config in others:
        with mock.patch("fastconv.integrations.vllm.log") as log:
            assert_same_tensors(dict(_loaded(config).named_parameters()), dict(model.named_parameters()))
        assert default.parallel_config.enable_expert_parallel or not log.warning.call_args_list


def _rank(rank, tp, pp, jobs, folder):
    with ranks.set_current_vllm_config(next(iter(jobs.values()))[0]):  # One with experts, whose groups serve all.
        ranks.distributed.init_distributed_environment(tp * pp, rank, f"file://{folder}/store", rank, "gloo")
        ranks.distributed.ensure_model_parallel_initialized(tp, pp)
    for family, (default, *others) in jobs.items():
        try:
            _check(default, others, folder / family / "theirs")
        except Exception:
            (folder / family / f"error-{rank}").write_text(traceback.format_exc())


@cache
def results(root, layout):
    """A folder in which each family has vLLM's files, fastconv's, and any rank's error."""
    (tp, pp, options, families), folder, jobs = LAYOUTS[layout], root / layout, {}
    for family in families:
        hf, ours = released(root, family), folder / family / "ours"
        (folder / family / "theirs").mkdir(parents=True)
        try:
            fastconv.convert(hf, ours, "vllm", tp=tp, pp=pp, options=options)
            starts = {"auto": hf, "fastconv": hf, "sharded_state": ours}
            jobs[family] = [ranks._config(tp, pp, path, load_format=how, **options) for how, path in starts.items()]
        except Exception:
            (folder / family / "error-start").write_text(traceback.format_exc())
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_rank, args=(n, tp, pp, jobs, folder), daemon=True) for n in range(tp * pp)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=500)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)
    return folder


@pytest.mark.parametrize(("layout", "family"), [(name, f) for name, (*_, chosen) in LAYOUTS.items() for f in chosen])
def test_the_files_and_the_plug_in_match_the_default_loader(layout, family, root):
    folder = results(root, layout) / family

    assert_same_tensors(read_files(folder / "ours"), read_files(folder / "theirs"))
    assert [path.read_text() for path in folder.glob("error-*")] == []
    fastconv.convert(folder / "theirs", folder / "back", "hf", config=root / family / "config.json")
    assert_same_tensors(read_hf(folder / "back"), read_hf(root / family))
