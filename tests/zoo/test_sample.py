"""A few jobs of the sweep, on the models whose structure names alone get wrong. `make test-zoo` runs them all."""

from functools import partial

import pytest

import fastconv
from tests.zoo import jobs, models


def quantize(scheme, skip=None):
    return partial(jobs.quantize, scheme=scheme, skip=skip)


SAMPLE = {
    "qwen2_5_vl": [quantize("fp8"), jobs.fill],  # The merger's layers have numbers, but lie in no block.
    "llava": [quantize("int4", "vision_tower"), jobs.fill],  # Its modules have other names in memory.
    "gemma3": [quantize("nf4", "vision_tower")],
    "granitemoe": [quantize("fp8", "experts")],  # Its router is called `layer`.
    "phimoe": [quantize("fp8"), jobs.fill],
    "gpt_oss": [quantize("fp8-block")],
    "llama4_text": [quantize("int8"), quantize("nf4")],  # Its experts are stacked, unless they are quantized.
    "qwen3_moe": [quantize("nf4")],
    "mamba": [quantize("nf4")],  # It reads the weights of its layers directly.
    "falcon": [quantize("nf4")],  # Its linear layers have a class of their own.
    "flint": [jobs.cast],  # Some tensors stay in fp32, and have other names in memory.
    "hrm_text": [jobs.fill, quantize("fp8")],  # Its projections are split as they are loaded.
    "sarvam_moe": [quantize("fp8-block")],  # So are these, by a rule that leaves scales alone.
    "cohere": [partial(jobs.merge, embedding=True)],  # Tied, and without a table.
}


def test_an_update_that_follows_the_embeddings_own_norm_is_refused(tmp_path):
    specimen = models.build("inkling_text")
    jobs.save(specimen, tmp_path / "source")
    with pytest.raises(fastconv.FastconvError, match="embed_tokens normalizes its result"):
        jobs.merge(specimen, tmp_path / "source", tmp_path / "out", embedding=True)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_transformers_gets_the_right_model(model_type, tmp_path):
    specimen = models.build(model_type)
    assert specimen.sees_images == (model_type in models.IMAGE_TEXT)
    jobs.save(specimen, tmp_path / "source")
    for number, job in enumerate(SAMPLE[model_type]):
        job(specimen, tmp_path / "source", tmp_path / str(number))
