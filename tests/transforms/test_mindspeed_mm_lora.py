from argparse import Namespace

import pytest
import torch

import fastconv
from fastconv.lora.mindspeed import open_adapter
from fastconv.notes import Notes
from fastconv.pipeline.source import open_checkpoint
from fastconv.planning.layout import Layout, Rank
from tests.support.checkpoints import DATA, assert_same_bits
from tests.support.video import load_rank, save_rank

A, B = ".lora_A.default.weight", ".lora_B.default.weight"
QKV, OUT = "self_atten.proj_qkv", "ff.net.2"


def model_of(case):
    return open_checkpoint(DATA / case / "hf", None, None, {}, None).weights.model


def values(view):
    data = bytearray(view.storage.path.read_bytes()[view.offset :])
    flat = torch.frombuffer(data, dtype=getattr(torch, view.dtype.torch), count=len(data) // view.dtype.size)
    return flat.as_strided(view.shape, [stride // view.dtype.size for stride in view.strides])


def factors(local, block, tp):
    """A CogVideoX block's share on one of two ranks. Values tell the block and the rank."""
    shapes = {QKV + A: (3, 24), QKV + B: (36, 3), OUT + A: (5, 48), OUT + B: (24, 5)}
    return {f"videodit_blocks.{local}.{key}": torch.full(shape, 10.0 * block + tp) for key, shape in shapes.items()}


def save_adapter(folder, chunks, edit=lambda tp, tensors: None, **entries):
    """`chunks[vpp][pp]` lists the blocks that a chunk adapts."""
    for tp in range(2):
        for pp in range(len(chunks[0])):
            content = dict(entries)
            for vpp, stages in enumerate(chunks):
                tensors = {k: t for local, block in enumerate(stages[pp]) for k, t in factors(local, block, tp).items()}
                edit(tp, tensors)
                content[f"model{vpp}" if len(chunks) > 1 else "model"] = tensors
            save_rank(folder, content, f"{tp:02d}" + (f"_{pp:03d}" if len(chunks[0]) > 1 else ""))


def test_the_factors_of_pefts_adapter_give_mindspeed_mms_merged_weights():
    case = DATA / "mm-wan-t2v"
    adapter = open_adapter(case / "lora", model_of("mm-wan-t2v"), Notes())

    merged = load_rank(case / "tp1pp1")["model"]
    for name, (share,) in adapter.modules.items():
        update = 2 * (values(share.b).float() @ values(share.a).float())
        merged[f"{name}.weight"] = (merged[share.slot.key].float() + update).bfloat16()
    for key, want in load_rank(case / "lora-merged")["model"].items():
        assert_same_bits(merged[key], want, key)
    assert adapter.alpha is None


def test_shares_of_a_split_adapter_are_found_under_global_block_numbers(tmp_path):
    save_adapter(tmp_path, [[[0], []], [[1, 2], [3]]], args=Namespace(lora_alpha=32, lora_r=3))
    adapter = open_adapter(tmp_path, model_of("mm-cogvideox"), Notes())

    assert (adapter.layout, adapter.alpha) == (Layout(2, 2, 2, layers=(1, 0, 2, 1)), 32)
    assert sorted(adapter.modules) == [f"videodit_blocks.{n}.{name}" for n in range(4) for name in (OUT, QKV)]
    shares = adapter.modules[f"videodit_blocks.2.{QKV}"]
    assert [share.rank for share in shares] == [Rank(0, 0, 1), Rank(1, 0, 1)]
    assert [(share.slot.key, share.slot.position) for share in shares] == [
        (f"videodit_blocks.1.{QKV}.weight", {"layer": 2})
    ] * 2
    assert_same_bits(values(shares[1].b), torch.full((36, 3), 21.0))


def test_an_adapter_that_skips_the_end_of_a_stage_is_placed_only_by_its_base(tmp_path):
    save_adapter(tmp_path, [[[0], [3]]])
    model = model_of("mm-cogvideox")
    with pytest.raises(fastconv.FastconvError, match="same pipeline stages"):
        open_adapter(tmp_path, model, Notes(), Layout())
    adapter = open_adapter(tmp_path, model, Notes(), Layout(pp=2, layers=(3, 1)))
    assert_same_bits(values(adapter.modules[f"videodit_blocks.3.{OUT}"][0].a), torch.full((5, 48), 30.0))


BLOCK = f"videodit_blocks.0.{OUT}"


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({BLOCK + B: None}, f"{BLOCK + B} is missing"),
        ({BLOCK + A: None, BLOCK + B: None}, "not adapted alike"),
        ({BLOCK + A: torch.zeros(4, 48), BLOCK + B: torch.zeros(24, 4)}, "not adapted alike"),
        ({BLOCK + A: torch.zeros(4, 48)}, "do not multiply"),
        ({BLOCK + A: torch.zeros(5, 96)}, "do not multiply"),
        ({"nowhere" + A: torch.zeros(1, 1), "nowhere" + B: torch.zeros(1, 1)}, "adapts nowhere.weight"),
        ({"norm_final.weight": torch.zeros(24)}, "not a LoRA factor"),
    ],
)
def test_refuses_an_adapter_that_does_not_fit(changes, text, tmp_path):
    def edit(tp, tensors):
        for key, tensor in changes.items() if tp else ():
            tensors.pop(key) if tensor is None else tensors.update({key: tensor})

    save_adapter(tmp_path, [[[0]]], edit)
    with pytest.raises(fastconv.FastconvError, match=text):
        open_adapter(tmp_path, model_of("mm-cogvideox"), Notes())
