"""`group=`: real ranks over gloo, and an S3 server that counts what they fetch."""

import pytest
import torch
from safetensors.torch import save_file

import fastconv
from fastconv.bench.ranks import RankProcesses
from fastconv.errors import FastconvError, SystemFailure
from tests.support import rank_programs as programs
from tests.support.checkpoints import DATA, edit_json, load_torch
from tests.support.models import llama_shapes, save_hf, write_llama
from tests.support.rank_programs import digests, shares_of
from tests.support.servers import S3

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_key_value_heads": 8, "vocab_size": 512}
SMALL_ROUNDS = {"max_memory": "4MB"}  # So that tensors are cut, and take many rounds.
SECONDS = 100
ONCE = 1.02


@pytest.fixture(scope="module")
def s3():
    with S3().running() as running:
        yield running


@pytest.fixture(scope="module")
def four(s3):
    with RankProcesses(4, s3.environment()) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def eight(s3):
    with RankProcesses(8, s3.environment()) as ranks:
        yield ranks


class Stored:
    def __init__(self, s3, folder, tensors=None):
        self.folder, self.tensors, self.url = folder, tensors, s3.upload(folder, folder.name)
        self.size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_dense(folder, ffn):
    return write_llama(folder, **SIZES | {"intermediate_size": 4 * ffn})


def write_experts(folder, ffn):
    config = {"model_type": "qwen3_moe", **SIZES, "num_hidden_layers": 1, "num_attention_heads": 8, "head_dim": 64}
    config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": ffn}
    shapes = {key: shape for key, shape in llama_shapes(config).items() if ".mlp." not in key}
    layer = {"mlp.gate": (8, 512), "self_attn.q_norm": (64,), "self_attn.k_norm": (64,)}
    for expert in range(8):
        parts = {"gate_proj": (ffn, 512), "up_proj": (ffn, 512), "down_proj": (512, ffn)}
        layer |= {f"mlp.experts.{expert}.{part}": shape for part, shape in parts.items()}
    shapes |= {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {key: torch.rand(shape, generator=generator).bfloat16() for key, shape in shapes.items()}
    save_hf(folder, config, tensors)
    return tensors


@pytest.fixture(scope="module")
def dense(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return Stored(s3, folder, write_llama(folder, **SIZES))


@pytest.fixture(scope="module")
def experts(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return Stored(s3, folder, write_experts(folder, ffn=256))


def results(ranks, program, *arguments):
    found = ranks.run(program, *arguments, seconds=SECONDS)
    for result in found:
        if isinstance(result, Exception):
            raise result
    return found


def alone(src, size, to="vllm", **keywords):
    return [digests(fastconv.load(src, to, tp=size, tp_rank=rank, **keywords)) for rank in range(size)]


def counted(ranks, s3, program, model, *arguments):
    """The results, and what was fetched as a multiple of the model. Without headers, which loom large in a toy."""
    s3.reset()
    found, headers = zip(*results(ranks, programs.counting_headers, program, model.url, *arguments), strict=True)
    return list(found), (s3.bytes_of("") - sum(headers)) / model.size


@pytest.mark.parametrize("write", [write_dense, write_experts])
def test_all_ranks_together_fetch_the_model_once(write, four, eight, s3, tmp_path):
    model = Stored(s3, tmp_path, write(tmp_path, ffn=1280))
    for ranks, size in ((four, 4), (eight, 8)):
        s3.reset()
        assert results(ranks, programs.by_table, model.url, {}) == alone(model.folder, size)
        assert model.size < s3.bytes_of("") <= 1.1 * model.size

        s3.reset()
        want = [digests(shares_of(model.tensors, rank, size)) for rank in range(size)]
        assert results(ranks, programs.lazily, model.url, {}) == want
        assert model.size < s3.bytes_of("") <= 1.1 * model.size


def test_stacks_of_experts_are_cut_into_rounds(four, experts, s3):
    got, fetched = counted(four, s3, programs.by_table, experts, SMALL_ROUNDS)

    assert got == alone(experts.folder, 4)
    assert fetched <= ONCE


def test_ranks_may_want_different_tensors_and_flush_at_different_times(four, experts, s3):
    got, fetched = counted(four, s3, programs.lazily, experts, {}, True, (2,))

    assert got == [digests(shares_of(experts.tensors, rank, 4, whole_experts=True)) for rank in range(4)]
    assert fetched <= ONCE


@pytest.mark.parametrize("quant", ["fp8", "fp8-block"])
def test_ranks_quantize_from_one_fetch(quant, four, dense, s3):
    got, fetched = counted(four, s3, programs.lazily, dense, {"quant": quant, **SMALL_ROUNDS})

    quantized = fastconv.load(dense.folder, quant=quant)
    assert got == [digests(shares_of(quantized, rank, 4)) for rank in range(4)]
    assert fetched <= ONCE


@pytest.mark.parametrize("quant", ["int4", "nf4-double", "nvfp4"])
def test_cutting_a_weight_changes_none_of_its_codes(quant, four, tmp_path):
    write_llama(tmp_path, hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    want = digests(fastconv.load(tmp_path, quant=quant))
    assert results(four, programs.in_tiny_rounds, tmp_path, {"quant": quant}) == [(want, 0)] * 4


@pytest.mark.parametrize(("dora", "passes"), [(False, 1), (True, 2)])
def test_ranks_merge_an_adapter_from_one_fetch(dora, passes, four, dense, s3, tmp_path):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for key in (key for key in dense.tensors if "_proj" in key):
        (rows, columns), module = dense.tensors[key].shape, f"base_model.model.{key.removesuffix('.weight')}"
        shapes = {"lora_A.weight": (2, columns), "lora_B.weight": (rows, 2)}
        shapes |= {"lora_magnitude_vector": (rows,)} if dora else {}
        tensors |= {f"{module}.{name}": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=4, use_dora=dora)

    got, fetched = counted(four, s3, programs.by_table, dense, {"lora": tmp_path, **SMALL_ROUNDS})

    assert got == alone(dense.folder, 4, lora=tmp_path)
    assert fetched <= ONCE * passes


@pytest.mark.parametrize(
    ("to", "settings"),
    [("megatron", {"tp": 2}), ("rtp-llm", {"tp": 2}), ("hf", {"quant": "fp8-block"}), ("hf", {"quant": "nf4"})],
)
def test_other_layouts_are_fetched_once_too(to, settings, four, dense, s3, tmp_path):
    fastconv.convert(dense.folder, tmp_path / tmp_path.name, to, **settings, sync=False)
    model = Stored(s3, tmp_path / tmp_path.name)

    got, fetched = counted(four, s3, programs.by_table, model, {"dtype": "bf16", **SMALL_ROUNDS})

    assert got == alone(model.folder, 4, dtype="bf16")
    assert fetched <= (1.1 if to == "rtp-llm" else ONCE)  # Its replicas are checked first.


@pytest.mark.parametrize(
    "source",
    [
        "gguf/llama3/q8_0.gguf",
        "llama-meta1/meta-tp2",
        "llama-tied/nanotron-tp2-pp2",
        "llama-tied/torchtune",
        "low-bit/awq-llama/gemm",
        "low-bit/ct-llama/int4-g-idx",
        "low-bit/gptq-llama/v1-act-order",
        "low-bit/mxfp4-gpt-oss/mxfp4",
        "megatron-mixtral/dist-tp1pp2ep2",
        "megatron-mixtral/tp2pp1ep2",
        "mistral-native/native",
        "mm-cogvideox/tp2pp2",
        "qwen3-next/tp2pp1ep1",
    ],
)
def test_every_format_gives_what_it_gives_alone(source, four):
    keywords = {"accept": "guesses", "dtype": "bf16"}
    if not source.startswith(("low-bit", "gguf")):
        keywords["config"] = (DATA / source).parent / "hf/config.json"
    want = digests(fastconv.load(DATA / source, **keywords))
    assert results(four, programs.in_tiny_rounds, DATA / source, keywords) == [(want, 0)] * 4


def test_a_first_pass_in_the_middle_of_a_delivery_does_not_wait_for_the_group(four, tmp_path):
    write_llama(tmp_path)
    assert (
        results(four, programs.beside_its_round_trip, tmp_path) == [programs.beside_its_round_trip(None, tmp_path)] * 4
    )


def test_replicas_are_read_once_for_the_group_and_a_difference_is_found(four, s3, tmp_path):
    write_llama(
        tmp_path / "tied",
        **SIZES | {"num_hidden_layers": 2, "intermediate_size": 128, "vocab_size": 2048, "tie_word_embeddings": True},
    )
    fastconv.convert(tmp_path / "tied", tmp_path / "stages", "megatron", pp=2, sync=False)
    model, embedding = Stored(s3, tmp_path / "stages"), 2048 * 512 * 2

    got, fetched = counted(four, s3, programs.by_table, model, SMALL_ROUNDS)
    assert got == alone(model.folder, 4)
    assert fetched <= ONCE + embedding / model.size

    last = max(model.folder.rglob("*.pt"))
    saved = load_torch(last)
    saved["model"]["output_layer.weight"][-1, -1] += 1
    torch.save(saved, last)
    for error in four.run(programs.by_table, model.folder, SMALL_ROUNDS, seconds=SECONDS):
        assert isinstance(error, FastconvError)
        assert "output_layer.weight differs from" in str(error)


def test_a_damaged_record_is_noticed_by_every_rank(four, tmp_path):
    tensors = write_llama(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    data = bytearray((tmp_path / "pytorch_model.bin").read_bytes())
    data[data.index(bytes(tensors["lm_head.weight"].view(torch.uint8).numpy()))] ^= 1
    (tmp_path / "pytorch_model.bin").write_bytes(data)

    for error in four.run(programs.whole, tmp_path, {}, seconds=SECONDS):
        assert isinstance(error, FastconvError)
        assert "damaged" in str(error)


def test_load_into_fills_strided_tensors_of_another_dtype(four, dense):
    want = [fastconv.load(dense.folder, "vllm", tp=4, tp_rank=rank, dtype="fp32") for rank in range(4)]
    shapes = [{key: tuple(tensor.shape) for key, tensor in tensors.items()} for tensors in want]
    assert results(four, programs.into_strided, dense.folder, shapes, SMALL_ROUNDS) == list(map(digests, want))


def test_a_stream_bears_the_callers_collectives_and_a_rank_that_stops_early(four, dense):
    want = alone(dense.folder, 4)
    assert results(four, programs.streamed, dense.folder, SMALL_ROUNDS, None) == want

    first, *others = results(four, programs.streamed, dense.folder, SMALL_ROUNDS, 0)
    assert (len(first), others) == (1, want[1:])


def test_a_rank_reads_on_while_the_others_wait_for_it_and_tensors_outlive_the_block(four, dense):
    want = digests({"lm_head.weight": dense.tensors["lm_head.weight"]})
    got = results(four, programs.one_reads_while_others_wait_for_it, dense.folder, "lm_head.weight")
    assert got == [(want, want), ({}, want), ({}, want), ({}, want)]


def test_the_exchange_keeps_within_max_memory(four, dense):
    assert max(results(four, programs.peak_of_buffers, dense.folder, SMALL_ROUNDS)) < 0.7 * 4e6


@pytest.mark.parametrize(("fault", "message"), [("keyword", "tp_rank is 99"), ("raises", "ZeroDivisionError")])
def test_one_ranks_failure_is_raised_by_all_and_spares_the_group(fault, message, four, dense):
    errors = four.run(programs.with_a_fault, dense.folder, fault, seconds=SECONDS)

    assert message in repr(errors.pop(1))
    for error in errors:
        assert isinstance(error, FastconvError)
        assert str(error).startswith("rank 1 of the group")
        assert message in str(error)
    assert results(four, programs.by_table, dense.folder, {}) == alone(dense.folder, 4)


def test_a_refused_request_is_raised_by_all(four, dense, s3):
    s3.fault = lambda request: 403 if request.range and request.range.ranges[0][0] > 8e6 else None
    errors = four.run(programs.by_table, dense.url, SMALL_ROUNDS, seconds=SECONDS)
    s3.reset()

    assert ["access is denied" in str(error) for error in errors] == [True] * 4


def assert_all_name_rank_1(errors):
    assert isinstance(errors.pop(1), EOFError)
    for error in errors:
        assert isinstance(error, SystemFailure)
        assert str(error).startswith("rank 1 of the group has died")


@pytest.mark.parametrize("fault", ["dies", "dies first"])
def test_the_others_raise_when_a_rank_dies(fault, dense):
    with RankProcesses(4, {}) as ranks:
        assert_all_name_rank_1(ranks.run(programs.with_a_fault, dense.folder, fault, seconds=SECONDS))


@pytest.mark.parametrize("is_sender", [False, True])
def test_a_death_in_the_middle_of_a_message_is_noticed_by_all(is_sender):
    with RankProcesses(3, {}) as ranks:
        assert_all_name_rank_1(ranks.run(programs.dying_amid_a_message, is_sender, seconds=SECONDS))


def test_after_a_death_no_rank_waits_for_one_that_has_finished():
    with RankProcesses(3, {}) as ranks:
        finished, dead, left_over = ranks.run(programs.dying_in_the_last_beat, seconds=SECONDS)

    assert (finished, type(dead)) == (None, EOFError)
    assert str(left_over).startswith("rank 1 of the group has died")


def test_the_plug_in_shares_the_fetch_of_a_url_unless_told_otherwise(dense, s3):
    reloads = [digests(shares_of(dense.tensors, rank, 2)) for rank in range(2)]
    parameters = [{key: value for key, value in rank.items() if "attn._" not in key} for rank in alone(dense.folder, 2)]
    want = list(zip(parameters, reloads, strict=True))
    with RankProcesses(2, s3.environment()) as two:
        got, fetched = counted(two, s3, programs.served, dense, dense.folder, {})
        assert got == want
        assert fetched <= 2 * ONCE  # For the start, and for the reload.

        got, fetched = counted(two, s3, programs.served, dense, dense.folder, {"share_reads": False})
        assert got == want
        assert fetched > 2.4


def test_something_that_is_no_group_is_refused(dense):
    with pytest.raises(FastconvError, match="group must be a torch"):
        fastconv.load(dense.folder, group=[0, 1])
