"""Faults that converters commonly have. Most raise no error: the model loads, and answers badly.

Each has a number, so `pytest -k test_14` finds its test.
"""

import argparse
import json
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastconv
from fastconv.bench.sparse import write_sparse
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, edit_json, load_torch, read_hf, read_json
from tests.support.command import hooked, refusal, run
from tests.support.measured import MB, measured
from tests.support.models import SIZES, llama_shapes, save_hf, write_llama
from tests.support.quantizers import dequantize, quantize_model

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ATTENTION, MLP = "model.layers.0.self_attn.", "model.layers.0.mlp."
TO_INTERLEAVED, FROM_INTERLEAVED = [0, 4, 1, 5, 2, 6, 3, 7], [0, 2, 4, 6, 1, 3, 5, 7]


def numbered(folder, biases=(), **settings):
    """Saves a model with 8 heads of size 8 in which no two elements are equal, and returns its tensors."""
    config = {"model_type": "llama", **SIZES, "hidden_size": 64, **settings}
    shapes, tensors, first = llama_shapes(config), {}, 1
    biased = tuple(f"{name}_proj.weight" for name in biases)
    shapes |= {key.replace("weight", "bias"): shape[:1] for key, shape in shapes.items() if key.endswith(biased)}
    for key, shape in shapes.items():
        tensors[key] = torch.arange(torch.Size(shape).numel()).add(first).float().reshape(shape)
        first += tensors[key].numel()
    save_hf(folder, config, tensors)
    return tensors


def converted(source, to, **keywords):
    """The new folder, without the record that would help on the way back."""
    out = source.parent / f"{to}-{len(list(source.parent.iterdir()))}"
    fastconv.convert(source, out, to, sync=False, **keywords)
    (out / "fastconv.json").unlink()
    return out


def in_order(tensor, order):
    return tensor[[8 * head + row for head in range(len(tensor) // 8) for row in order]]


def megatron_rank(folder, name):
    return load_torch(folder / f"release/mp_rank_{name}/model_optim_rng.pt")["model"]


def rtp_rank(folder, rank):
    tensors = load_file(folder / f"model-{rank:02d}-00-part-00000.safetensors")
    return {key.split(".", 1)[1]: tensor for key, tensor in tensors.items()}


@pytest.fixture
def hf(tmp_path):
    return tmp_path / "hf"


def test_01_q_is_reordered_as_8_heads_k_as_2_and_v_not_at_all(hf):
    tensors = numbered(hf)
    meta = load_torch(converted(hf, "meta") / "consolidated.00.pth")
    assert_same_bits(
        meta["layers.0.attention.wq.weight"], in_order(tensors[ATTENTION + "q_proj.weight"], TO_INTERLEAVED)
    )
    assert_same_bits(
        meta["layers.0.attention.wk.weight"], in_order(tensors[ATTENTION + "k_proj.weight"], TO_INTERLEAVED)
    )
    assert_same_bits(meta["layers.0.attention.wv.weight"], tensors[ATTENTION + "v_proj.weight"])


def with_q_and_k(tensors, order):
    return {key: in_order(t, order) if "q_proj" in key or "k_proj" in key else t for key, t in tensors.items()}


@pytest.mark.parametrize("interleaved", [True, False])
def test_02_nanotrons_own_config_decides_the_rotary_order(interleaved, hf):
    tensors = numbered(hf)
    nanotron = converted(hf, "nanotron")
    edit_json(nanotron / "model_config.json", rope_interleaved=interleaved)
    assert_same_tensors(
        read_hf(converted(nanotron, "hf", accept="guesses")),
        with_q_and_k(tensors, FROM_INTERLEAVED if interleaved else range(8)),
    )


def test_03_biases_follow_their_rows_in_each_direction_and_never_between_like_orders(hf):
    tensors = numbered(hf, biases="qkv", model_type="qwen2")

    def fused(folder, leaf):
        (path,) = folder.glob(f"model/model/decoder/0/pp_block/attn/qkv_proj/model_{leaf}*")
        return load_file(path)["data"]

    plain, interleaved = (converted(hf, "nanotron", options={"rope_interleaved": flag}) for flag in (False, True))
    again = converted(interleaved, "nanotron", options={"rope_interleaved": True})
    for folder, order in ((plain, range(8)), (interleaved, TO_INTERLEAVED), (again, TO_INTERLEAVED)):
        for leaf in ("weight", "bias"):
            parts = [with_q_and_k(tensors, order)[f"{ATTENTION}{name}_proj.{leaf}"] for name in "qkv"]
            assert_same_bits(fused(folder, leaf), torch.cat(parts))
    edit_json(plain / "model_config.json", rope_interleaved=True)
    assert_same_tensors(read_hf(converted(plain, "hf")), with_q_and_k(tensors, FROM_INTERLEAVED))


def test_04_head_dim_in_the_config_beats_hidden_size_over_heads(hf):
    tensors = numbered(hf, hidden_size=40, num_attention_heads=4, head_dim=16)
    q, k, v = (tensors[f"{ATTENTION}{name}_proj.weight"] for name in "qkv")
    assert q.shape == (64, 40)
    second = megatron_rank(converted(hf, "megatron", tp=2), "01")
    assert_same_bits(second["decoder.layers.0.self_attention.linear_qkv.weight"], torch.cat([q[32:], k[16:], v[16:]]))
    assert_same_bits(
        second["decoder.layers.0.self_attention.linear_proj.weight"], tensors[ATTENTION + "o_proj.weight"][:, 32:]
    )


@pytest.mark.parametrize(("axis", "piece"), [(0, (48, 32)), (1, (96, 16))])
def test_05_the_axis_of_metas_embedding_comes_from_its_shape(axis, piece, hf):
    embedding = numbered(hf, hidden_size=32, num_attention_heads=4, vocab_size=96)[EMBED]
    meta = converted(hf, "meta", tp=2)
    for path, part in zip(sorted(meta.glob("*.pth")), embedding.chunk(2, axis), strict=True):
        assert part.shape == piece
        torch.save(load_torch(path) | {"tok_embeddings.weight": part.clone()}, path)
    assert_same_bits(read_hf(converted(meta, "hf"))[EMBED], embedding)


def test_06_each_serving_rank_gets_a_whole_kv_head_or_the_size_is_refused(hf):
    tensors = numbered(hf)
    q, k, v = (tensors[f"{ATTENTION}{name}_proj.weight"] for name in "qkv")
    served = converted(hf, "rtp-llm", tp=4)
    for rank, kv_head in enumerate([0, 0, 1, 1]):
        want = torch.cat([q.chunk(4)[rank], k.chunk(2)[kv_head], v.chunk(2)[kv_head]]).T
        assert_same_bits(rtp_rank(served, rank)["layers.0.self_attention_weights.query_weight.kernel"], want)
    assert "1, 2, 4, 8." in refusal(hf, "rtp-llm", tp=3)


def test_07_each_rank_holds_its_gate_rows_then_its_up_rows(hf):
    tensors = numbered(hf, intermediate_size=8)
    gate, up = tensors[MLP + "gate_proj.weight"], tensors[MLP + "up_proj.weight"]
    split, key = converted(hf, "megatron", tp=2), "decoder.layers.0.mlp.linear_fc1.weight"
    assert_same_bits(megatron_rank(split, "00")[key], torch.cat([gate[:4], up[:4]]))
    assert_same_bits(megatron_rank(split, "01")[key], torch.cat([gate[4:], up[4:]]))
    assert_same_bits(megatron_rank(converted(split, "megatron"), "00")[key], torch.cat([gate, up]))


def test_08_a_row_parallel_bias_is_neither_split_nor_summed(hf):
    """Megatron adds it after the ranks' results are summed, so each rank holds all of it."""
    tensors = numbered(hf, biases=("q", "k", "v", "o", "gate", "up", "down"), attention_bias=True, mlp_bias=True)
    tensors |= {ATTENTION + "o_proj.bias": torch.ones(64), MLP + "down_proj.bias": torch.ones(64)}
    save_file(tensors, hf / "model.safetensors")
    split = converted(hf, "megatron", tp=2)
    for rank in ("00", "01"):
        for module in ("self_attention.linear_proj", "mlp.linear_fc2"):
            assert_same_bits(megatron_rank(split, rank)[f"decoder.layers.0.{module}.bias"], torch.ones(64))
    assert_same_tensors(read_hf(converted(split, "hf")), tensors)


def test_09_seven_layers_on_3_stages_are_all_placed_or_refused(hf):
    tensors = numbered(hf, num_hidden_layers=7)
    assert "--pp-layers" in refusal(hf, "megatron", pp=3)
    staged = converted(hf, "megatron", pp_layers=[2, 3, 2])
    found = [t for stage in range(3) for key, t in megatron_rank(staged, f"00_{stage:03d}").items() if "fc2.w" in key]
    assert_same_bits(
        torch.stack(found), torch.stack([tensors[f"model.layers.{n}.mlp.down_proj.weight"] for n in range(7)])
    )
    assert_same_tensors(read_hf(converted(converted(hf, "nanotron", pp=3), "hf", accept="guesses")), tensors)


def test_10_a_missing_head_is_an_error_unless_it_is_tied(hf):
    embedding = numbered(hf, tie_word_embeddings=True)[EMBED]
    assert_same_bits(load_torch(converted(hf, "meta") / "consolidated.00.pth")["output.weight"], embedding)
    assert_same_bits(megatron_rank(converted(hf, "megatron", pp=2), "00_001")["output_layer.weight"][:104], embedding)
    edit_json(hf / "config.json", tie_word_embeddings=False)
    assert HEAD in refusal(hf, "meta")


def test_11_vocabulary_padding_is_added_and_taken_off_again(hf):
    tensors = numbered(hf, vocab_size=100)
    padded = converted(hf, "megatron", tp=2)
    for stored, key in (("embedding.word_embeddings.weight", EMBED), ("output_layer.weight", HEAD)):
        assert_same_bits(megatron_rank(padded, "00")[stored], torch.cat([tensors[key], torch.zeros(28, 64)]))
        assert_same_bits(megatron_rank(padded, "01")[stored], torch.zeros(128, 64))
    back = converted(padded, "hf")
    assert_same_tensors(read_hf(back), tensors)
    assert read_json(back / "config.json")["vocab_size"] == 100


@pytest.mark.parametrize("to", ["meta", "nanotron", "megatron"])
def test_12_both_rope_spellings_give_one_result_and_a_lost_setting_is_reported(to, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    spellings = {
        "old": {"rope_theta": 5e5, "rope_scaling": scaling},
        "new": {"rope_parameters": {"rope_theta": 5e5, **scaling}},
    }
    results = []
    for name, settings in spellings.items():
        numbered(tmp_path / name, **settings)
        out = tmp_path / f"{name}-out"
        report = fastconv.convert(tmp_path / name, out, to, sync=False, accept="lost-settings")
        assert any("yarn" in warning for warning in report.warnings)
        (out / "fastconv.json").unlink()
        results.append({file: (out / file).read_bytes() for file in report.files if file != "fastconv.json"})
        assert read_json(converted(out, "hf", accept="guesses") / "config.json")["rope_theta"] == 5e5
    assert results[0] == results[1]


@pytest.mark.parametrize("to", ["hf", "meta", "torchtune", "nanotron", "megatron", "megatron-dist", "rtp-llm"])
def test_13_one_fp32_tensor_in_a_bf16_model_keeps_every_bit(to, hf):
    tensors = {key: tensor.bfloat16() for key, tensor in numbered(hf).items()}
    tensors["model.norm.weight"] = torch.tensor([7.001, 7.002] * 32)
    save_file(tensors, hf / "model.safetensors")
    there = converted(hf, to, accept="unloadable" if to == "rtp-llm" else None)
    back = converted(there, "hf", accept="guesses" if to in ("torchtune", "nanotron") else None)
    assert_same_tensors(read_hf(back), tensors)


def test_14_fp8_blocks_are_split_exactly_or_refused_with_the_sizes_that_fit(hf):
    plain = write_llama(hf, hidden_size=512, intermediate_size=1024, num_key_value_heads=8, num_hidden_layers=1)
    tensors, settings = quantize_model(plain, "fp8-block"), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_hf(hf, read_json(hf / "config.json") | {"quantization_config": settings}, tensors)

    def values(held, module):
        return dequantize({name: held[f"{module}.{name}"] for name in ("weight", "weight_scale_inv")}, torch.float32)

    for rank in range(8):
        with pytest.raises(fastconv.FastconvError, match=r"would work: 1, 2, 4\."):
            fastconv.load(hf, "vllm", tp=8, tp_rank=rank)
    for tp, rank in [(size, at) for size in (1, 2, 4) for at in range(size)]:
        got = fastconv.load(hf, "vllm", tp=tp, tp_rank=rank)
        for block, fused, names, axis in (
            (ATTENTION, "qkv", ("q", "k", "v"), 0),
            (ATTENTION, "o", ("o",), 1),
            (MLP, "gate_up", ("gate", "up"), 0),
            (MLP, "down", ("down",), 1),
        ):
            want = torch.cat([values(tensors, f"{block}{name}_proj").chunk(tp, axis)[rank] for name in names])
            assert_same_bits(values(got, f"{block}{fused}_proj"), want)


def test_15_a_promised_layer_must_exist_and_the_index_lists_what_the_files_hold(hf):
    tensors = numbered(hf)
    out = converted(hf, "hf", max_shard_size="100KB")
    held = {key: path.name for path in out.glob("*.safetensors") for key in load_file(path)}
    assert read_json(out / "model.safetensors.index.json")["weight_map"] == held and held.keys() == tensors.keys()
    edit_json(hf / "config.json", num_hidden_layers=3)
    assert "model.layers.2." in refusal(hf)


def test_16_a_conversion_stopped_after_its_first_file_leaves_nothing_and_can_be_run_again(hf):
    tensors, out = numbered(hf), hf.with_name("out")
    command = ("convert", hf, out, "--to", "hf", "--max-shard-size", "110KB", "--threads", 1)
    killed = run(*command, program=hooked("00002-of-00003", "os.kill(os.getpid(), signal.SIGKILL)"))
    assert killed.returncode == -signal.SIGKILL
    assert list(hf.parent.glob(".out.*/**/model-00001-of-00003.safetensors")) and not out.exists()
    assert run(*command).returncode == 0
    assert_same_tensors(read_hf(out), tensors)
    assert sorted(path.name for path in hf.parent.iterdir()) == ["hf", "out"]


def test_17_an_absent_shard_is_named_before_any_work(hf):
    places = dict.fromkeys(numbered(hf), "first.safetensors") | {HEAD: "second.safetensors"}
    (hf / "model.safetensors").rename(hf / "first.safetensors")
    (hf / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert "second.safetensors" in refusal(hf, progress=lambda *_: pytest.fail("work began"))


def test_18_megatrons_args_are_read_without_megatron_and_without_running_them(hf):
    tensors, ran = numbered(hf, rope_theta=12345.0), hf / "ran"

    class Hook:
        def __reduce__(self):
            return exec, (f"open({str(ran)!r}, 'w')",)

    megatron = converted(hf, "megatron")
    path = megatron / "release/mp_rank_00/model_optim_rng.pt"
    content = load_torch(path)
    torch.save(content | {"args": argparse.Namespace(**vars(content["args"]), hook=Hook())}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "megatron", None)
        back = converted(megatron, "hf")
    assert_same_tensors(read_hf(back), tensors)
    assert read_json(back / "config.json")["rope_theta"] == 12345
    assert not ran.exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_19_a_merge_stays_within_its_budget_however_many_layers_there_are(tmp_path):
    sizes = SIZES | {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 8000}

    def peak(layers, budget):
        source, out = tmp_path / f"meta-{layers}-{budget}", tmp_path / f"hf-{layers}-{budget}"
        write_sparse(source, {"model_type": "llama", **sizes, "num_hidden_layers": layers}, "meta", tp=4)
        outcome = measured("convert", source, out, "hf", max_memory=budget * MB, sync=False, threads=64)
        assert outcome.error is None
        assert (out / "model.safetensors").stat().st_size > layers * 128 * MB
        (out / "model.safetensors").unlink()
        return outcome.peak

    gigabyte = peak(8, 256)
    assert gigabyte < 256 * MB
    assert peak(8, 16) < peak(1, 16) + 8 * MB < measured("plan", tmp_path / "meta-1-16", "hf").peak + (16 + 16) * MB


def test_20_every_tensor_kept_from_a_stream_is_still_right_at_the_end(hf):
    tensors, budget = numbered(hf, num_hidden_layers=6), 64 * 1024
    assert sum(tensor.nbytes for tensor in tensors.values()) > 8 * budget
    assert_same_tensors(dict(fastconv.stream(hf, max_memory=budget)), tensors)
