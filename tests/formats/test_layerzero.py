import shutil

import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, assert_same_tensors, read_hf
from tests.support.command import refusal
from tests.support.video import load_rank, save_layerzero

MM = "mindspeed-mm"
NAME = "head.head.weight"


@pytest.fixture(scope="module")
def wan():
    return {key: tensor.float() for key, tensor in load_rank(DATA / "mm-wan-t2v/tp1pp1")["model"].items()}


def converted(folder, **options):
    out = folder.parent / f"out-{len(list(folder.parent.iterdir()))}"
    fastconv.convert(folder, out, MM, src_options=options)
    return load_rank(out)["model"]


@pytest.mark.parametrize("ranks", [1, 3, 11])
def test_joins_ranges_that_begin_and_end_anywhere(ranks, wan, tmp_path):
    save_layerzero(tmp_path / "zero/iter_0000020", wan, ranks)
    assert_same_tensors(converted(tmp_path / "zero"), wan)
    assert_same_tensors(converted(tmp_path / "zero", ema=True), {key: tensor / 2 for key, tensor in wan.items()})


def test_ranges_cross_fused_and_interleaved_tensors(tmp_path):
    release = DATA / "mm-stepvideo/hf"
    fastconv.convert(release, tmp_path / "mm", MM)
    save_layerzero(tmp_path / "zero/iter_0000001", load_rank(tmp_path / "mm")["model"], 29)
    fastconv.convert(tmp_path / "zero", tmp_path / "hf", "hf", dtype="bf16")
    assert_same_tensors(read_hf(tmp_path / "hf"), read_hf(release))


def test_takes_the_highest_iteration_unless_one_is_named(wan, tmp_path):
    older = {key: -tensor for key, tensor in wan.items()}
    save_layerzero(tmp_path / "zero/iter_0000009", older, 2)
    save_layerzero(tmp_path / "zero/iter_0000010", wan, 2)
    assert_same_tensors(converted(tmp_path / "zero"), wan)
    assert_same_tensors(converted(tmp_path / "zero", iteration=9), older)
    assert_same_tensors(converted(tmp_path / "zero/iter_0000009"), older)
    assert "iter_0000010" in refusal(tmp_path / "zero", MM, src_options={"iteration": 8})


def test_the_prefix_is_an_option_and_may_be_left_off_the_weights(wan, tmp_path):
    def edit(rank, content):
        content["model"] = {key.replace("dit.", ""): piece for key, piece in content["model"].items()}

    save_layerzero(tmp_path / "zero/iter_0000001", wan, 2, prefix="dit.", edit=edit)
    assert_same_tensors(converted(tmp_path / "zero", prefix="dit"), wan)


def test_a_buffer_is_whole_on_every_rank_and_has_no_average(wan, tmp_path):
    def edit(rank, content):
        content["model"][f"predictor.{NAME}"] = wan[NAME]

    save_layerzero(tmp_path / "zero/iter_0000001", {key: wan[key] for key in wan if key != NAME}, 2, edit=edit)
    halved = {key: tensor / 2 for key, tensor in wan.items()}
    assert_same_tensors(converted(tmp_path / "zero", ema=True), halved | {NAME: wan[NAME]})


def test_ranks_are_known_by_their_state_and_replicas_are_compared(wan, tmp_path):
    folder = tmp_path / "zero/iter_0000001"
    for group, values in enumerate([wan, wan | {NAME: wan[NAME] + 1}]):

        def edit(rank, content, group=group):
            content["parallel_state"] |= {"global_rank": 2 * group + rank, "dp_degree": 4}

        save_layerzero(tmp_path / f"group{group}", values, 2, edit=edit)
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(2):
            shutil.move(tmp_path / f"group{group}/model_{rank}.pt", folder / f"model_{3 - 2 * group - rank}.pt")
    assert NAME in refusal(tmp_path / "zero", MM)
    assert_same_tensors(converted(tmp_path / "zero", replicas="first"), wan)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_names_a_missing_rank(rank, wan, tmp_path):
    save_layerzero(tmp_path / "zero/iter_0000001", wan, 3)
    (tmp_path / f"zero/iter_0000001/model_{rank}.pt").unlink()
    assert f"model_{rank}.pt: this shard is missing" in refusal(tmp_path / "zero", MM)


def _info(content):
    return content["shard_state_dict"][f"predictor.{NAME}"]


def _lose_piece(content):
    content["ema_model"][f"_zero3_wrapped_module.predictor.{NAME}"], _info(content).in_shard = torch.zeros(0), False


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda content: content["parallel_state"].update(tp_degree=2), "tp_degree 2"),
        (lambda content: content["parallel_state"].update(pp_degree=2), "pp_degree 2"),
        (lambda content: content["parallel_state"].update(global_rank="0"), "parallel_state"),
        (lambda content: content.pop("ema_model"), "no ema_model"),
        (lambda content: setattr(_info(content), "intra_param_end_idx", 5), NAME),
        (lambda content: setattr(_info(content), "shape", None), NAME),
        (_lose_piece, "proj_out.weight is missing"),
    ],
)
def test_refuses_what_it_cannot_join(damage, text, wan, tmp_path):
    save_layerzero(tmp_path / "zero/iter_0000001", wan, 1, edit=lambda rank, content: damage(content))
    assert text in refusal(tmp_path / "zero", MM, src_options={"ema": True})
