import logging
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import fastconv
from fastconv import FastconvError
from tests.support import quantizers
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, load_torch, read_hf, read_json
from tests.support.models import logits, write_llama, write_with_transformers
from tests.support.tensors import awkward

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 32}


@pytest.mark.parametrize("rank", range(4))
def test_load_gives_a_ranks_reference_tensors(rank, backend):
    got = fastconv.load(DATA / "rtp-llama-gqa/hf", "rtp-llm", tp=4, tp_rank=rank, device=backend.tensors)
    prefix = f"rank_{rank:02d}_00_{rank:02d}."
    stored = read_hf(DATA / "rtp-llama-gqa/rtp-llm-tp4")
    assert_same_tensors(got, {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)})
    assert {tensor.device.type for tensor in got.values()} == {backend.tensors}


def test_load_gives_every_pipeline_rank_what_convert_writes(tmp_path):
    write_llama(tmp_path / "hf", tie_word_embeddings=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "megatron", tp=2, pp=2, dtype="fp32")
    for tp, pp in ((0, 0), (0, 1), (1, 0), (1, 1)):
        got = fastconv.load(tmp_path / "hf", "megatron", tp=2, tp_rank=tp, pp=2, pp_rank=pp, dtype=torch.float32)
        written = load_torch(tmp_path / f"out/release/mp_rank_{tp:02d}_{pp:03d}/model_optim_rng.pt")["model"]
        assert_same_tensors(got, {key: written[key] for key in got})
        # The file's further keys are only other names for these.
        assert {written[key].data_ptr() for key in got} == {tensor.data_ptr() for tensor in written.values()}


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def test_a_rank_reads_only_its_share(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_key_value_heads": 4, "num_hidden_layers": 1}
    total = sum(tensor.nbytes for tensor in write_llama(tmp_path, **sizes).values())
    fastconv.load(tmp_path, "meta", tp=4)
    before = bytes_read()
    fastconv.load(tmp_path, "meta", tp=4, tp_rank=2)
    assert bytes_read() - before < 0.3 * total


def test_streamed_tensors_own_their_memory_and_stay_valid(tmp_path, backend):
    tensors = write_llama(tmp_path, **WIDE)
    seen = []

    def progress(done, total):
        seen.append((done, total))

    pairs = fastconv.stream(tmp_path, device=backend.tensors, max_memory="64K", progress=progress)
    kept = dict([next(pairs)])
    assert seen[-1][0] <= 65536
    kept |= dict(pairs)

    assert_same_tensors(kept, tensors)
    assert len({tensor.untyped_storage().data_ptr() for tensor in kept.values()}) == len(kept)
    assert seen == sorted(seen)
    assert seen[-1] == (sum(t.nbytes for t in tensors.values()),) * 2


def test_stream_refuses_at_once_and_keeps_scales_with_their_values(tmp_path):
    tensors = write_llama(tmp_path, **WIDE)
    with pytest.raises(FastconvError, match="would work"):
        fastconv.stream(tmp_path, "meta", tp=3)
    got = dict(fastconv.stream(tmp_path, quant="nf4-double", max_memory=1))
    assert_same_tensors(got, quantizers.quantize_model(tensors, "nf4-double"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tp": 2, "tp_rank": 2}, "tp_rank"),
        ({"pp_rank": -1}, "pp_rank"),
        ({"device": "tpu9"}, "device"),
        ({"device": "meta"}, "CUDA"),
    ],
)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(FastconvError, match=message):
        fastconv.load(DATA / "rtp-llama-gqa/hf", "rtp-llm", **keywords)


def test_a_good_guest(capfd, caplog):
    state = torch.get_num_threads(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGBUS)
    with caplog.at_level(logging.WARNING, "fastconv"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fastconv.load(DATA / "llama-meta1/meta-tp2", threads=3), range(8)))
    for got in results:
        assert_same_tensors(got, read_hf(DATA / "llama-meta1/hf"))
    assert not caplog.records
    assert capfd.readouterr() == ("", "")
    assert state == (torch.get_num_threads(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGBUS))


def empty_model(folder, dtype=torch.float32, device="cpu"):
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=dtype
        )


def test_load_into_fills_in_place_casts_and_keeps_ties(tmp_path):
    write_with_transformers(tmp_path / "hf", "llama", tie_word_embeddings=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=2)
    model = empty_model(tmp_path / "hf")
    addresses = [parameter.data_ptr() for parameter in model.parameters()]

    fastconv.load_into(model, tmp_path / "meta")

    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(torch.arange(3, 20)[None]).logits, logits(tmp_path / "hf"))


def test_load_into_materialises_meta_parameters_and_keeps_them_tied(tmp_path):
    write_with_transformers(tmp_path, "qwen2", tie_word_embeddings=True)
    model = empty_model(tmp_path, torch.bfloat16, "meta")
    model.model.norm.weight.note = "kept"

    fastconv.load_into(model, tmp_path)

    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.norm.weight.note == "kept"
    assert all(isinstance(p, torch.nn.Parameter) and p.requires_grad for p in model.parameters())
    assert_same_tensors(dict(model.named_parameters()), read_hf(tmp_path))


def test_load_into_a_dict_of_any_dtypes_and_strides(tmp_path, backend):
    tensors, rng = write_llama(tmp_path, torch.float32, num_hidden_layers=1), random.Random(0)
    dtypes = {key: rng.choice([torch.float32, torch.bfloat16, torch.float16]) for key in tensors}
    target = {
        key: awkward(rng, torch.zeros_like(t, dtype=dtypes[key]), backend.tensors)[0] for key, t in tensors.items()
    }
    fastconv.load_into(target, tmp_path)
    assert_same_tensors(target, {key: tensor.to(dtypes[key]) for key, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "no place for model.norm.weight"),
        (lambda t: t.update(extra=torch.zeros(1)), "nothing for extra"),
        (lambda t: t.update({"lm_head.weight": torch.zeros(3, 48)}), r"lm_head.weight has shape \[3, 48\]"),
        (lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}), "tied here"),
        (lambda t: t.update({"model.norm.weight": torch.zeros(48, dtype=torch.int32)}), "cannot be cast"),
    ],
)
def test_load_into_checks_everything_before_it_writes(change, message, tmp_path):
    target = {key: torch.zeros_like(tensor) for key, tensor in write_llama(tmp_path).items()}
    change(target)
    with pytest.raises(FastconvError, match=message):
        fastconv.load_into(target, tmp_path)
    assert not any(tensor.any() for tensor in target.values())


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("start", ["meta", "cpu", "quantized", "from nf4"])
def test_load_into_fills_bitsandbytes_layers(start, double, tmp_path):
    import bitsandbytes

    write_with_transformers(tmp_path / "hf", "llama", **WIDE)
    scheme, source = "nf4-double" if double else "nf4", tmp_path / "hf"
    model = empty_model(source, torch.bfloat16)
    settings = {
        "bias": False,
        "quant_type": "nf4",
        "compress_statistics": double,
        "device": "meta" if start == "meta" else None,
    }
    layer = bitsandbytes.nn.Linear4bit(256, 128, **settings)
    model.model.layers[0].mlp.down_proj = layer.to("cpu") if start == "quantized" else layer
    if start == "from nf4":
        fastconv.convert(source, source := tmp_path / "nf4", "hf", quant=scheme, skip="attn|gate|up_")

    fastconv.load_into(model, source)

    want = quantizers.quantize(read_hf(tmp_path / "hf")["model.layers.0.mlp.down_proj.weight"], scheme)
    assert_same_tensors(dict(layer.state_dict()), want)
    x = torch.ones(3, 256)
    torch.testing.assert_close(layer(x), x @ quantizers.dequantize(want, torch.float32).T, atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    ("format", "tp", "options"),
    [
        ("meta", 2, {"llama_version": 2}),
        ("meta", 4, {}),
        ("rtp-llm", 4, {}),
        ("megatron", 2, {}),
        ("megatron-dist", 1, {}),
        ("nanotron", 2, {}),
        ("torchtune", 1, {}),
    ],
)
def test_state_dicts_convert_from_and_to_each_format(format, tp, options, tmp_path, backend):
    tensors = write_llama(tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    config, on_device = read_json(tmp_path / "config.json"), {key: t.to(backend.tensors) for key, t in tensors.items()}

    ranks = [
        fastconv.convert_state_dict(on_device, config, to=format, tp=tp, tp_rank=r, options=options) for r in range(tp)
    ]
    orders = {"nanotron": {"rope_interleaved": False}, "torchtune": {"triton_kernel": False}}
    back = fastconv.convert_state_dict(ranks, tmp_path / "config.json", source=format, src_options=orders.get(format))
    for name in orders.get(format, ()):
        with pytest.raises(fastconv.FastconvError, match=f"whether {name} is on"):
            fastconv.convert_state_dict(ranks, tmp_path / "config.json", source=format)

    assert_same_tensors(ranks[-1], fastconv.load(tmp_path, format, tp=tp, tp_rank=tp - 1, options=options))
    assert_same_tensors(back, tensors)
    assert {tensor.device.type for tensor in back.values()} == {backend.tensors}


def test_a_live_models_state_dict_and_config(tmp_path):
    model = write_with_transformers(tmp_path, "llama", tie_word_embeddings=True)
    got = fastconv.convert_state_dict(model.state_dict(), model.config, source="hf", to="torchtune")
    rows = [6 * head + row for head in range(2) for row in (0, 3, 1, 4, 2, 5)]
    assert_same_bits(got["layers.1.attn.k_proj.weight"], model.model.layers[1].self_attn.k_proj.weight[rows])
    assert "output.weight" not in got


def test_replicas_in_memory_are_compared(tmp_path, backend):
    write_llama(tmp_path, num_hidden_layers=1)
    ranks = [fastconv.load(tmp_path, "meta", tp=2, tp_rank=r, device=backend.tensors) for r in range(2)]
    ranks[1]["norm.weight"][7] += 1
    with pytest.raises(FastconvError, match=r"(?s)norm\.weight differs.*element 7"):
        fastconv.convert_state_dict(ranks, tmp_path / "config.json", source="meta")


@pytest.mark.parametrize("in_memory", [False, True])
def test_device_0_is_the_first_gpu_and_never_the_cpu(in_memory, tmp_path):
    tensors = write_llama(tmp_path)

    def devices():
        if in_memory:
            return {t.device for t in fastconv.convert_state_dict(tensors, tmp_path / "config.json", device=0).values()}
        return {t.device for t in fastconv.load(tmp_path, device=0).values()}

    if torch.cuda.is_available():
        assert devices() == {torch.device("cuda:0")}
    else:
        with pytest.raises(FastconvError, match="device 0"):
            devices()


def test_a_state_dict_of_wrappers_is_refused_as_such():
    class Sharded(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    wrapper = torch.Tensor._make_wrapper_subclass(Sharded, (4,))
    with pytest.raises(fastconv.FastconvError, match=r"norm\.weight: this Sharded is a wrapper.*full_tensor"):
        fastconv.convert_state_dict({"model.norm.weight": wrapper}, DATA / "llama-meta1/hf/config.json")
