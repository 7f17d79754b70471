"""torch's distributed checkpoints, written by torch itself."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastconv
from tests.support.checkpoints import read_hf
from tests.support.command import refusal, run_two_ranks
from tests.support.models import logits, write_with_transformers
from tests.support.training import assert_gives, llama_run, save_dcp

EMBED = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A Mixtral, since its experts are stacked and renamed in memory. No size divides evenly."""
    root = tmp_path_factory.mktemp("fsdp2")
    write_with_transformers(root / "start", "mixtral", torch.float32, num_local_experts=3, vocab_size=101)
    run_two_ranks("tests.support.fsdp_rank", root)
    return root


def own_copy(trained, name, tmp_path):
    folder = shutil.copytree(trained / name, tmp_path / "run")
    shutil.copy(trained / "start/config.json", folder)
    return folder


@pytest.mark.parametrize("name", ["nested", "index-per-rank", "pieces", "file-per-rank"])
def test_a_model_trained_with_fsdp2_on_two_ranks_gives_its_logits(trained, name, tmp_path):
    report = fastconv.convert(trained / name, tmp_path / "out", "hf", config=trained / "start/config.json", verify=True)

    want = torch.load(trained / "logits-0.pt")
    assert not torch.allclose(logits(trained / "start"), want, atol=0.01)
    torch.testing.assert_close(logits(tmp_path / "out"), want, atol=1e-5, rtol=1e-5)
    assert read_hf(tmp_path / "out").keys() == read_hf(trained / "start").keys()
    assert (report.source_format, report.warnings) == ("fsdp" if name == "file-per-rank" else "dcp", [])


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("nested", "__1_0.distcp", "__1_0.distcp: this file is missing"),
        ("nested", ".metadata", ".metadata: this file is missing"),
        ("index-per-rank", "__1.metadata", "__1.metadata: this shard is missing"),
        ("index-per-rank", "__0*", "__0.metadata: this shard is missing"),
        ("index-per-rank", "__1*", "in __0_0.distcp, leave gaps"),
        ("pieces", "shard-00001-*", "shard-00001-model-00001-of-00001.safetensors: this shard is missing"),
        ("pieces", "shard-00002-*", "has shape [51, 48]"),
    ],
)
def test_a_missing_rank_is_refused(trained, name, lost, message, tmp_path):
    folder = own_copy(trained, name, tmp_path)
    for path in folder.glob(lost):
        path.unlink()
    assert message in refusal(folder)


def test_chunks_that_overlap_are_refused_even_if_their_volume_is_right(trained, tmp_path):
    folder = own_copy(trained, "index-per-rank", tmp_path)
    index = pickle.loads((folder / "__1.metadata").read_bytes())
    (chunk,) = index.state_dict_metadata[f"model.{EMBED}"].chunks
    chunk.offsets = torch.Size([50, 0])
    (key,) = (key for key in index.storage_data if key.fqn == f"model.{EMBED}")
    index.storage_data[type(key)(key.fqn, chunk.offsets)] = index.storage_data.pop(key)
    (folder / "__1.metadata").write_bytes(pickle.dumps(index))

    assert f"{EMBED}, in __0_0.distcp, __1_0.distcp, overlap" in refusal(folder)


def test_one_ranks_safetensors_stand_for_the_whole_and_need_their_offsets(trained, tmp_path):
    folder = own_copy(trained, "pieces", tmp_path)
    first, second = sorted(folder.glob("shard-*"))
    assert fastconv.load(first)[EMBED].shape == (101, 48)
    save_file({key: tensor.clone() for key, tensor in load_file(second).items()}, second)
    assert f"{second}: its DCP_SHARDING_INFO does not say" in refusal(folder)


def test_optimizer_state_is_not_read_even_by_verify(tmp_path):
    run, tensors = llama_run(tmp_path)
    moments = {key: {"exp_avg": torch.full_like(tensor, 7.0)} for key, tensor in tensors.items()}
    save_dcp(run, {"app": {"model": tensors, "optim": {"state": moments, "param_groups": [{"lr": 1.0}]}}})
    index, data = pickle.loads((run / ".metadata").read_bytes()), bytearray((run / "__0_0.distcp").read_bytes())
    for key, place in index.storage_data.items():
        if key.fqn.startswith("app.optim"):
            data[place.offset : place.offset + place.length] = bytes(place.length)
    (run / "__0_0.distcp").write_bytes(data)

    report = assert_gives(run, tensors, tmp_path / "out", verify=True)

    assert report.dropped == {"app.optim": "optimizer state, which is not converted"}


@pytest.mark.parametrize(
    "nested",
    [
        lambda own, other: own,
        lambda own, other: own | {"ema": other, "train_state": {"step": torch.tensor(3)}},
        lambda own, other: {"net.v2": [own], "optimizer": {"exp_avg": other}},
        lambda own, other: {"model": own, "reference": other},
        lambda own, other: {"ema": {"model": other}, "student": own},
    ],
)
def test_the_model_is_found_among_dicts_with_the_same_keys(nested, tmp_path):
    run, tensors = llama_run(tmp_path)
    save_dcp(run, nested(tensors, {key: -tensor for key, tensor in tensors.items()}))
    assert_gives(run, tensors, tmp_path / "out")


def test_of_two_models_the_user_chooses(tmp_path):
    run, tensors = llama_run(tmp_path)
    save_dcp(run, {"actor": {"model": {key: -t for key, t in tensors.items()}}, "critic": {"model": tensors}})
    assert "weights=NAME. These hold weights: actor.model, critic.model" in refusal(run)
    report = assert_gives(run, tensors, tmp_path / "out", src_options={"weights": "critic.model"})
    assert list(report.dropped) == ["actor"]


def test_an_index_may_be_as_long_as_its_data_justifies(tmp_path, monkeypatch):
    monkeypatch.setattr("fastconv.io.distcp.MAX_PICKLE_STEPS", 100)
    run, tensors = llama_run(tmp_path)
    assert_gives(save_dcp(run, tensors), tensors, tmp_path / "out")
    (run / "__0_0.distcp").write_bytes(bytes(2000))
    assert ".metadata: cannot read the pickle: it has more than the limit of 200 steps" in refusal(run)


def test_an_optimizers_own_folder_is_refused(tmp_path):
    run, tensors = llama_run(tmp_path)
    save_dcp(run, {"optimizer": {"state": {key: {"exp_avg": tensor} for key, tensor in tensors.items()}}})
    assert "holds no model's weights" in refusal(run)


def test_the_wrappers_of_compiling_and_checkpointing_are_removed(tmp_path):
    run, tensors = llama_run(tmp_path)
    wrapped = {key.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."): t for key, t in tensors.items()}
    save_dcp(run, {"model": {f"_orig_mod.{key}": tensor for key, tensor in wrapped.items()}})
    assert_gives(run, tensors, tmp_path / "out")


@pytest.mark.parametrize("equal", [True, False])
def test_a_tied_head_is_compared_before_it_is_dropped(equal, tmp_path):
    run, tensors = llama_run(tmp_path, tie_word_embeddings=True)
    state = tensors | {"lm_head.weight": tensors[EMBED] + (not equal)}
    save_dcp(run, state)
    assert_gives(run, tensors if equal else state, tmp_path / "out", None if equal else "they differ")
