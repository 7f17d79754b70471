"""Random models through random chains of formats and layouts come back bit for bit."""

import random
from itertools import pairwise

import pytest
import torch

import fastconv
from fastconv.families import family_of
from fastconv.formats import all_formats
from fastconv.pipeline.target import holds
from fastconv.planning.infer_sizes import Headers
from tests.support.checkpoints import assert_same_tensors, read_hf, read_json
from tests.support.models import save_hf, write_with_transformers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe")
OPTIONS = {
    "no_vocab": (True,),
    "context_length": (64,),
    "llama_version": ("2", "3"),
    "rope_interleaved": (False, True),
    "version": ("0.35.0",),
    "triton_kernel": (False, True),
    "lora_attn_modules": ([], ["k_proj", "output_proj"]),
    "apply_lora_to_mlp": (False, True),
    "make_vocab_size_divisible_by": (1, 5, 128),
    "norm_names": ("te", "local"),
    "iteration": ("release", 7),
}


def random_model(rng, family, folder):
    """Its weights are random bits, so NaNs, infinities and subnormals travel too."""
    kv_heads, head_dim = rng.choice((1, 2, 3, 4)), rng.choice((2, 6, 8))
    heads = kv_heads * rng.choice((1, 2, 4))
    settings = {
        "hidden_size": heads * rng.choice((head_dim, head_dim, head_dim, 10) if family != "phi3" else (head_dim,)),
        "head_dim": head_dim,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": rng.choice((12, 24, 40)),
        "num_hidden_layers": rng.randint(1, 6),
        "vocab_size": rng.choice((24, 37, 72, 264)),
        "tie_word_embeddings": rng.random() < 0.4,
    }
    if family in ("mixtral", "qwen3_moe"):
        settings |= {"num_local_experts": rng.choice((1, 2, 6)), "num_experts_per_tok": 1, "moe_intermediate_size": 8}
        settings |= {"norm_topk_prob": True} if family == "qwen3_moe" else {}  # As in every release.
    if family == "mistral":
        settings["sliding_window"] = None  # Several formats have none.
    write_with_transformers(folder, family, rng.choice((torch.bfloat16, torch.float16, torch.float32)), **settings)
    tensors = {key: tensor.clone() for key, tensor in read_hf(folder).items()}
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    for tensor in tensors.values():
        tensor.view(torch.uint8).random_(generator=generator)
    config = read_json(folder / "config.json")
    save_hf(folder, config, tensors)
    return config, tensors


def random_target(rng, format, layers):
    keywords = {axis: rng.choice((1, 2, 2, 3, 4, 8)) for axis in format.axes if rng.random() < 0.7}
    if "pp" in keywords and rng.random() < 0.5:
        stages, rounds = keywords.pop("pp"), min(keywords.pop("vpp", 1), 2)
        cuts = [0, *sorted(rng.randint(0, layers) for _ in range(stages * rounds - 1)), layers]
        counts = [end - begin for begin, end in pairwise(cuts)]
        keywords["pp_layers"] = [counts[n * stages : (n + 1) * stages] for n in range(rounds)]
    options = {option.name: rng.choice(OPTIONS[option.name]) for option in format.options if option.name in OPTIONS}
    return keywords | {"options": options}


def accepted_target(rng, source, format, layers):
    """Only planning may refuse: whatever it accepts must convert. The unsharded layout must always be accepted."""
    for _ in range(30):
        keywords = random_target(rng, format, layers)
        try:
            fastconv.plan(source, format.name, **keywords)
        except fastconv.FastconvError:
            continue
        return keywords
    return {}


def must_hold(format, config):
    """Some formats derive the head size, and so hold only the models that do."""
    derived = config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]
    held = format.writable and holds(format, family_of(config, Headers("")))
    return held and (derived or format.name not in ("meta", "nanotron"))


@pytest.mark.parametrize("seed", range(35))
def test_a_chain_of_formats_and_layouts_returns_the_starting_bits(seed, tmp_path):
    rng, family, start = random.Random(seed), FAMILIES[seed % len(FAMILIES)], tmp_path / "start"
    config, tensors = random_model(rng, family, start)
    # rtp-llm widens its head, and gguf its vectors and routers, which keeps every value but not the payload of a NaN.
    widened = ("lm_head.weight", "embed_tokens.weight", ".gate.weight")
    for key in [key for key, tensor in tensors.items() if tensor.ndim == 1 or key.endswith(widened)]:
        tensors[key] = tensors[key].masked_fill(tensors[key].isnan(), 0)
    save_hf(start, config, tensors)
    formats = [format for format in all_formats() if must_hold(format, config)]

    folder, previous = start, "hf"
    for format in rng.sample(formats, k=len(formats)):
        keywords = accepted_target(rng, start, format, config["num_hidden_layers"])
        print(format.name, keywords)
        report = fastconv.convert(folder, tmp_path / format.name, format.name, sync=False, **keywords)
        assert report.source_format == previous
        folder, previous = tmp_path / format.name, format.name
    fastconv.convert(folder, tmp_path / "end", "hf", sync=False)

    assert {"hf", "vllm", "megatron", "megatron-dist"} <= {format.name for format in formats}
    assert_same_tensors(read_hf(tmp_path / "end"), tensors)
    kept = read_json(tmp_path / "end/config.json")
    assert {name: kept[name] for name in config} == config
