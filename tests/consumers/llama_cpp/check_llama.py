"""GGUF files in the real llama.cpp. `make test-llama` runs this, with llama-server and llama-quantize on PATH."""

import base64
import json
import os
import shlex
import shutil
import subprocess

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, pre_tokenizers

import fastconv
from tests.consumers.llama_cpp import record_blocks
from tests.consumers.llama_cpp.server import IMAGE, serving
from tests.support.checkpoints import downloaded, read_json
from tests.support.gguf import CASES, NO_VOCAB, settings_of, tensor_digests, write_imatrix
from tests.support.gguf_families import (
    IMAGE_TOKEN,
    PIXELS,
    REFERENCES,
    SPECIMENS,
    VOCABULARY,
    WITH_MMPROJ,
    digests,
    write_specimen,
)
from tests.support.models import write_llama, write_with_transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "The miller's 12345 naïve stones,  they're\n\nhere 🙂",
    "def f(x):\n\treturn x**2  # 3.14159\r\n",
    "   Ünïcödé 東京 ПРИВЕТ I'LL can't JavaScript a//b",
)


@pytest.fixture(scope="module", autouse=True)
def _needs_llama_cpp():
    for program in ("llama-server", "llama-quantize"):
        assert shutil.which(program), f"{program} is not on PATH. docs/gguf.md says how to install it."


@pytest.fixture(scope="module")
def smol():
    return downloaded(SMOL)


@pytest.fixture(scope="module")
def shards(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol") / "megatron"
    fastconv.convert(smol, folder, "megatron", tp=3, pp=2, sync=False)
    yield folder
    shutil.rmtree(folder)


def assert_same_predictions(server, folder, ids, tolerance):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        want = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    got = server.log_probabilities(ids, 10)
    assert len(got) == 10
    assert max(abs(value - want[token].item()) for token, value in got.items()) < tolerance


def test_smollm_from_megatron_shards_tokenizes_and_predicts_as_in_transformers(smol, shards, tmp_path):
    report = fastconv.convert(shards, tmp_path / "out", "gguf", sync=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    assert not report.warnings
    with serving(tmp_path / "out") as server:
        assert server.ask("/apply-template", messages=chat)["prompt"] == prompt
        for text in (*TEXTS, prompt):
            assert server.tokens(text) == tokenizer.encode(text)
        # llama.cpp rounds activations to bf16 too.
        assert_same_predictions(server, smol, tokenizer.encode(prompt), tolerance=0.1)


def test_smollm_in_q4_k_m_names_the_capital_of_france(shards, tmp_path):
    fastconv.convert(shards, tmp_path / "out", "gguf", quant="q4_k_m", sync=False)
    chat = [{"role": "user", "content": "What is the capital of France?"}]

    with serving(tmp_path / "out") as server:
        answer = server.ask("/v1/chat/completions", messages=chat, max_tokens=12, temperature=0)

    assert "Paris" in answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASES.glob("*/hf")))
def test_each_kind_of_tokenizer_gives_its_own_librarys_ids(case, tmp_path):
    fastconv.convert(CASES / case / "hf", tmp_path / "out", "gguf")
    probe = read_json(CASES / case / "expected.json")["probe"]

    with serving(tmp_path / "out") as server:
        assert server.tokens(probe["text"]) == probe["ids"]


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
)
PATTERNS = {
    "gpt-2": None,
    "dbrx": _WORDS,
    "tekken": _CASED.replace("END", ""),
    "gpt-4o": _CASED.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_other_pre_tokenizers_split_as_in_their_library(name, smol, tmp_path):
    """On SmolLM2's vocabulary, which is large enough to merge across a wrong split."""
    tokenizer = Tokenizer.from_file(f"{smol}/tokenizer.json")
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=PATTERNS[name] is None)]
    if PATTERNS[name]:
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[name] + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.model.ignore_merges = name == "tekken"
    write_llama(tmp_path / "hf", vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(tmp_path / "hf/tokenizer.json"))

    fastconv.convert(tmp_path / "hf", tmp_path / "out", "gguf")

    assert settings_of(tmp_path / "out")["tokenizer.ggml.pre"] == name
    with serving(tmp_path / "out") as server:
        for text in TEXTS:
            assert server.tokens(text) == tokenizer.encode(text).ids


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


_ORIGINAL = {"original_max_position_embeddings": 32}
_LONGROPE = {"long_factor": [1.0, 2, 3, 5], "short_factor": [1.0, 1.1, 1.2, 1.3], "partial_rotary_factor": 0.5}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
_GEMMA = {"num_hidden_layers": 7, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
_TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
VARIANTS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama-3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL)),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=8.0, **_ORIGINAL)),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS),
    "phi3-longrope": ("phi3", rope("longrope", **_LONGROPE) | _ORIGINAL),
    "gemma3": ("gemma3_text", _GEMMA | {"final_logit_softcapping": 2.0}),
    "gemma3-linear": ("gemma3_text", _GEMMA | {"rope_parameters": _TWO_ROPES}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_and_setting_predicts_as_in_transformers(variant, tmp_path):
    model_type, settings = VARIANTS[variant]
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 283, "max_position_embeddings": 256}
    write_with_transformers(tmp_path / "hf", model_type, torch.float32, **sizes, **settings)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "gguf", tokenizer=CASES / "llama3/hf")

    with serving(tmp_path / "out") as server:
        assert_same_predictions(server, tmp_path / "hf", list(range(20, 68)), tolerance=0.01)


EXACTLY = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")


def confirmed(name, folder):
    """The files that llama-server has just run are those that `make test` expects. UPDATE_REFERENCES=1 makes it so."""
    references = read_json(REFERENCES)
    if os.environ.get("UPDATE_REFERENCES"):
        references[name] = digests(folder)
        REFERENCES.write_text(json.dumps(references, indent=0) + "\n")
    return digests(folder) == references[name]


def specimen_in_gguf(name, tmp_path):
    """The model, and the flags of the line that serves it."""
    model = write_specimen(name, tmp_path / "hf")
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "gguf", tokenizer=CASES / "llama3/hf")
    return model, shlex.split(report.usage)[3:]


def relative_error(server, prompt, logits):
    got = server.log_probabilities(prompt, VOCABULARY)
    difference = torch.tensor([got[token] for token in range(VOCABULARY)]) - logits
    return float(difference.std() / logits.std())


@pytest.mark.parametrize("name", [name for name in SPECIMENS if name != "bert"])
@torch.no_grad()
def test_each_specimen_predicts_as_in_transformers_and_so_does_what_is_read_back(name, tmp_path):
    model, flags = specimen_in_gguf(name, tmp_path)
    ids = torch.arange(20, 20 + 5 * 45, 5)[None]
    logits = model(input_ids=ids, use_cache=False).logits[0]

    with serving(tmp_path / "out", *flags, *EXACTLY) as server:
        errors = [relative_error(server, ids[0, :end].tolist(), logits[end - 1]) for end in (9, 30, 45)]

    assert max(errors) < (0.005 if "gemma" in name else 0.001)  # llama.cpp's GELU is a table in fp16.
    assert confirmed(name, tmp_path / "out")
    (tmp_path / "out/fastconv.json").unlink()
    fastconv.convert(tmp_path / "out", tmp_path / "back", "hf")
    kind = transformers.AutoModelForImageTextToText if name in WITH_MMPROJ else transformers.AutoModelForCausalLM
    back, loading = kind.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(back(input_ids=ids, use_cache=False).logits[0], logits)


@torch.no_grad()
def test_bert_embeds_as_in_transformers(tmp_path):
    model, ids = write_specimen("bert", tmp_path / "hf"), list(range(20, 60))
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "gguf", tokenizer=CASES / "llama3/hf")

    with serving(tmp_path / "out", "--embeddings", "--pooling", "mean", *EXACTLY) as server:
        got = server.ask("/v1/embeddings", input=ids)["data"][0]["embedding"]

    want = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
    assert (torch.tensor(got) - want / want.norm()).norm() < 0.001
    assert confirmed("bert", tmp_path / "out")


def image_inputs(name, pixels, is_image):
    if name == "gemma3":
        return {"pixel_values": pixels[None], "token_type_ids": is_image}
    # Qwen takes patches in squares of four, and a still image as two equal frames.
    squares = pixels.expand(2, 3, 24, 24).reshape(2, 3, 3, 2, 4, 3, 2, 4).permute(2, 5, 3, 6, 1, 0, 4, 7)
    grid = torch.tensor([[1, 6, 6]])
    return {"pixel_values": squares.reshape(36, -1), "image_grid_thw": grid, "mm_token_type_ids": is_image}


@pytest.mark.parametrize("name", WITH_MMPROJ)
@torch.no_grad()
def test_an_image_is_seen_as_in_transformers(name, tmp_path):
    model, flags = specimen_in_gguf(name, tmp_path)
    image = torch.randint(256, (24, 24, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    encoded = base64.b64encode(b"P6 24 24 255 " + image.numpy().tobytes()).decode()
    pixels = (image / 255 - torch.tensor(PIXELS["image_mean"])) / torch.tensor(PIXELS["image_std"])
    start, end = ("<start_of_image>", "<end_of_image>") if name == "gemma3" else ("<|vision_start|>", "<|vision_end|>")

    with serving(tmp_path / "out", *flags, *EXACTLY) as server:
        # This tokenizer spells out the marks that llama.cpp puts around an image.
        before = server.tokens("a") + server.tokens(start, special=False)
        after = server.tokens(end, special=False) + server.tokens("b", special=False)
        ids = torch.tensor([before + [IMAGE_TOKEN] * 9 + after])
        inputs = image_inputs(name, pixels.permute(2, 0, 1), (ids == IMAGE_TOKEN).int())
        logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, -1]
        error = relative_error(server, {"prompt_string": f"a{IMAGE}b", "multimodal_data": [encoded]}, logits)

    assert error < 0.01


def assert_quantizes_alike(source, mix, tmp_path):
    fastconv.convert(source, tmp_path / "plain", "gguf", options=NO_VOCAB)
    fastconv.convert(source, tmp_path / "ours", "gguf", options=NO_VOCAB, quant=mix)
    command = ["llama-quantize", tmp_path / "plain/model.gguf", tmp_path / "theirs.gguf", mix, "1"]
    subprocess.run(command, check=True, capture_output=True)
    assert tensor_digests(tmp_path / "ours") == tensor_digests(tmp_path / "theirs.gguf")


def test_the_stored_digests_are_llama_quantizes(tmp_path):
    """A build of llama.cpp that contracts to FMA, as on Arm, gives other bytes."""
    assert record_blocks.answers(tmp_path) == read_json(CASES / "blocks.json")


def test_a_70b_model_gets_llama_quantizes_types(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_llama(tmp_path / "hf", **sizes, head_dim=16, num_hidden_layers=80)
    assert_quantizes_alike(tmp_path / "hf", "q4_k_m", tmp_path)


@pytest.mark.parametrize("mix", ["q4_0", "q4_k_m", "q5_k_m"])
def test_eight_experts_get_llama_quantizes_types(mix, tmp_path):
    write_with_transformers(tmp_path / "hf", "mixtral", hidden_size=256, intermediate_size=32, num_hidden_layers=3)
    assert_quantizes_alike(tmp_path / "hf", mix, tmp_path)


# llama-quantize refuses the small Gemma 4, whose embeddings for each layer have rows of 48.
@pytest.mark.parametrize("name", [name for name in SPECIMENS if name != "gemma4-small"])
def test_each_family_gets_llama_quantizes_types(name, tmp_path):
    write_specimen(name, tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "plain", "gguf", options=NO_VOCAB, sync=False)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", tmp_path / "hf")

    for mix, given in (("q4_k_m", None), ("q3_k_m", imatrix)):
        fastconv.convert(tmp_path / "hf", tmp_path / mix, "gguf", options=NO_VOCAB, quant=mix, imatrix=given)

        theirs = record_blocks.llama_quantize(tmp_path / "plain", tmp_path / "theirs", mix, given)
        # It writes a matrix of one row as a vector.
        assert {key: digest.replace(", 1]", "]") for key, digest in tensor_digests(tmp_path / mix).items()} == theirs
