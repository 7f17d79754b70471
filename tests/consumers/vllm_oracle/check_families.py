"""Every family against the real vLLM, whose default loader gives the answer. Run it with `make test-vllm`."""

import traceback
from functools import cache, partial
from unittest import mock

import pytest
import torch

import fastconv
from tests.consumers.vllm_oracle import ranks
from tests.consumers.vllm_oracle.building import in_ranks, loaded, loaders
from tests.support.checkpoints import assert_same_tensors, read_files, read_hf
from tests.support.families import FAMILIES, MULTIMODAL_MODELS, TEXT_MODELS, tiny_model

SETTINGS = TEXT_MODELS | {family: text for family, (text, _) in MULTIMODAL_MODELS.items()}
WITH_EXPERTS = [family for family in FAMILIES if any("experts" in name for name in SETTINGS[family])]
AS_BUILT = {"moe_backend": "triton", "version": "0.35.0"}
# Further models, as their family and what they change.
VARIANTS = {
    "nemotron_h-dense": {"hybrid_override_pattern": "M-*M-", "n_groups": 1, "mlp_bias": True},
    "nemotron_h-latent": {"moe_latent_size": 20, "use_bias": True, "use_conv_bias": False},
}
LAYOUTS = {
    "tp2": (2, 1, {}, [*FAMILIES, *VARIANTS]),
    "pp2": (1, 2, {}, [*FAMILIES, *VARIANTS]),
    "ep2": (2, 1, {"enable_expert_parallel": True}, [*WITH_EXPERTS, "nemotron_h-latent"]),
    "tp4": (4, 1, {}, ["minimax_m2", "llama4_text", "nemotron_h"]),  # More ranks than KV heads.
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@cache
def released(root, family):
    """As fastconv writes it: vLLM cannot load every folder that transformers saves."""
    tiny_model(family.partition("-")[0], **VARIANTS.get(family, {})).save_pretrained(root / f"{family}-saved")
    fastconv.convert(root / f"{family}-saved", root / family, "hf")
    return root / family


def assert_same_parameters(ours, theirs):
    """vLLM works out Mamba's `A` with torch's exponential, whose last bit differs between devices."""
    decays = [key for key in theirs if str(key).endswith("mixer.A")]
    for key in decays:
        torch.testing.assert_close(ours[key], theirs[key], rtol=2**-23, atol=0)
    assert_same_tensors(ours, theirs | {key: ours[key] for key in decays})


def _check(default, others, save_to):
    model = loaded(default)
    loaders.ShardedStateLoader.save_model(model, str(save_to))
    for config in others:
        with mock.patch("fastconv.integrations.vllm.log") as log:
            assert_same_parameters(dict(loaded(config).named_parameters()), dict(model.named_parameters()))
        # Only for these does the plug-in leave the cuts to the model's own loader, and say so.
        is_special = (
            default.parallel_config.enable_expert_parallel or default.model_config.hf_config.model_type == "phi3"
        )
        assert is_special or not log.info.call_args_list


def _check_all(jobs, folder, rank):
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
            fastconv.convert(hf, ours, "vllm", tp=tp, pp=pp, options=options | AS_BUILT)
            starts = {"auto": hf, "fastconv": hf, "sharded_state": ours}
            jobs[family] = [ranks._config(tp, pp, path, load_format=how, **options) for how, path in starts.items()]
        except Exception:
            (folder / family / "error-start").write_text(traceback.format_exc())
    with_experts = next(jobs[family][0] for family in WITH_EXPERTS if family in jobs)  # Its groups suit any model.
    in_ranks(partial(_check_all, jobs, folder), with_experts, folder)
    return folder


@pytest.mark.parametrize(("layout", "family"), [(name, f) for name, (*_, chosen) in LAYOUTS.items() for f in chosen])
def test_the_files_and_the_plug_in_match_the_default_loader(layout, family, root):
    folder = results(root, layout) / family

    assert_same_parameters(read_files(folder / "ours"), read_files(folder / "theirs"))
    assert [path.read_text() for path in folder.glob("error-*")] == []
    fastconv.convert(
        folder / "theirs", folder / "back", "hf", config=root / family / "config.json", src_options=AS_BUILT
    )
    assert_same_tensors(read_hf(folder / "back"), read_hf(root / family))
