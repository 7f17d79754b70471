"""A file for each FSDP rank: those that verl saved, and DTensors that torch makes for one rank at a time."""

import copy
import random
import shutil
import zipfile

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import fastconv
from fastconv.io.pickle_reader import Global, Instance, read_pickle
from fastconv.io.pickle_writer import pickle_bytes
from tests.support.checkpoints import read_hf
from tests.support.command import refusal
from tests.support.golden import assert_reads_as
from tests.support.models import logits, write_with_transformers
from tests.support.mutations import in_pickle
from tests.support.sources import rezip
from tests.support.training import (
    assert_gives,
    copied_run,
    llama_run,
    name_of,
    placed_as,
    references,
    save_dcp,
    save_ranks,
    save_zero,
    sharded,
    write_json,
)

EMBED, NORM = "model.embed_tokens.weight", "model.norm.weight"
HYBRID = (Replicate(), Shard(0))


def rewrite_pickles(folder, edit):
    """`edit` changes a rank's state dict as inert data, which can hold what this torch no longer can."""

    def change(_, data):
        root = read_pickle(data, "sample").value
        edit(root)
        return pickle_bytes(root)

    for path in folder.glob("*.pt"):
        path.write_bytes(in_pickle(change)(random.Random(), path.read_bytes()))


def spec_of(tensor):
    return tensor.args[3][1]["_spec"].state


@pytest.mark.parametrize("run", references("fsdp"), ids=name_of)
def test_what_verl_saved_is_its_model(run, tmp_path):
    report = assert_reads_as(run, run.parent / "hf", tmp_path / "out")
    assert (report.source_format, report.warnings, report.dropped) == ("fsdp", [], {})


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [((11,), [Shard(0)]), ((3,), [Shard(-1)]), ((2, 3), HYBRID), ((2, 3), [Shard(0), Shard(0)])],
)
def test_uneven_and_empty_shards_are_joined(mesh, placements, tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)
    save_ranks(run, mesh, sharded(tensors, placements))
    assert_gives(run, tensors, tmp_path / "out")


def test_fsdp_over_tensor_parallelism_is_not_in_rank_order(tmp_path):
    model = write_with_transformers(tmp_path / "hf", "llama", torch.float32, num_hidden_layers=1)

    def state_of(mesh):
        own = copy.deepcopy(model)
        plan = {"mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        parallelize_module(own.model.layers[0], mesh["tp"], plan, src_data_rank=None)
        state = fully_shard(own, mesh=mesh["dp"]).state_dict()
        assert isinstance(state["model.layers.0.mlp.up_proj.weight"].placements[0], _StridedShard)
        return state

    save_ranks(tmp_path / "run", (3, 2), state_of)
    assert_gives(tmp_path / "run", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")


def test_a_stated_order_of_cuts_is_followed(tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)

    def state_of(mesh):
        dp, tp = mesh.get_coordinate()
        norm = placed_as(tensors[NORM].chunk(2)[tp].chunk(2)[dp], mesh, [Shard(0), Shard(0)], tensors[NORM])
        norm._spec = copy.copy(norm._spec)
        norm._spec.shard_order = (norm._spec.shard_order[0]._replace(mesh_dims=(1, 0)),)
        return tensors | {NORM: norm}

    save_ranks(run, (2, 2), state_of)
    assert_gives(run, tensors, tmp_path / "out")


@pytest.mark.parametrize("age", ["layout", "mesh", "mesh alone", "mesh alone, deflated"])
def test_the_pickles_of_older_releases_of_torch(age, tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)
    ranks = torch.arange(7, dtype=torch.int32)[1:].sub_(1).view(3, 2).T.contiguous().T
    save_ranks(run, (3, 2), lambda mesh: sharded(tensors, HYBRID)(mesh) | {"ranks": ranks})

    def as_of_old(root):
        held, mesh = root.pop("ranks"), spec_of(root[EMBED])["mesh"].state
        place = {"_coordinate_on_dim": list(mesh["_coordinate_on_dim"])}
        layout = Instance(Global("torch.distributed._mesh_layout", "_MeshLayout"), state={"shape": (3, (2, 1))})
        for key, tensor in root.items():
            old = Global("torch.distributed._tensor.api", "DTensor")
            tensor.args = (tensor.args[0], old, (old, *tensor.args[2][1:]), tensor.args[3])
            spec_of(root[key]).pop("shard_order")
            state = {"_layout": layout} if age == "layout" else {"mesh": held, "mesh_dim_names": ("ddp", "fsdp")}
            spec_of(root[key])["mesh"].state = state if "alone" in age else state | place

    rewrite_pickles(run, as_of_old)
    for path in run.glob("*.pt") if "deflated" in age else ():
        rezip(path, zipfile.ZIP_DEFLATED)
    assert_gives(run, tensors, tmp_path / "out")


@pytest.mark.parametrize("plain", [True, False])
def test_replicas_are_compared_and_never_concatenated(plain, tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)

    def state_of(mesh):
        own = tensors | {NORM: tensors[NORM] + (mesh.get_rank() == 3)}
        return own if plain else sharded(own, HYBRID)(mesh)

    save_ranks(run, (2, 2), state_of)
    assert f"rank_3.pt: {NORM}" in refusal(run)
    assert_gives(run, tensors, tmp_path / "out", src_options={"replicas": "first"})


@pytest.mark.parametrize(
    ("placement", "length", "message"),
    [
        (Partial(), 24, "is placed as torch.distributed.tensor.placement_types.Partial"),
        (_StridedShard(0, split_factor=3), 12, "is a _StridedShard whose pieces are not boxes"),
        (Shard(0), 11, "holds [11] on this rank, but its sharding calls for [12]"),
    ],
)
def test_a_piece_that_is_no_box_of_the_weight_is_refused(placement, length, message, tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)
    norm = tensors[NORM]
    save_ranks(run, (2,), lambda mesh: tensors | {NORM: placed_as(norm[:length], mesh, [placement], norm)})
    assert f"rank_0.pt: {NORM} {message}" in refusal(run)


def test_a_mesh_beyond_the_limit_is_refused(tmp_path):
    run = copied_run("train-mixtral/verl-anydim", tmp_path)

    def enlarged(root):
        spec_of(next(iter((root if isinstance(root, dict) else root.items).values())))["mesh"].state[
            "_layout"
        ].state = {"shape": (2**40,)}

    rewrite_pickles(run, enlarged)
    assert "limit of 65,536 ranks" in refusal(run)


@pytest.mark.parametrize("case", ["train-tied/verl-shardedtensor", "train-mixtral/verl-anydim"])
def test_a_rank_that_is_missing_doubled_or_left_over_is_named(case, tmp_path):
    run = copied_run(case, tmp_path)
    first, *_, last = sorted(run.glob("*.pt"))
    extra = shutil.copy(first, run / first.name.replace("rank_0", "rank_7"))
    assert f"{extra}: the run had" in refusal(run)
    extra.replace(last)
    assert "leave gaps" in refusal(run)
    last.unlink()
    assert f"{last}: this shard is missing" in refusal(run)


def test_of_two_saves_in_one_folder_the_recorded_one_is_read(tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)
    save_ranks(run, (2,), sharded({key: -tensor for key, tensor in tensors.items()}))
    save_ranks(run, (3,), sharded(tensors))
    assert "are from different saves" in refusal(run)
    write_json(run / "fsdp_config.json", world_size=3)
    assert_gives(run, tensors, tmp_path / "out")


def test_accelerates_files_for_each_rank_and_its_whole_one(tmp_path):
    run, tensors = llama_run(tmp_path, num_hidden_layers=1)
    save_ranks(run, (3,), sharded(tensors), "pytorch_model_fsdp_0_rank{rank}.bin")
    assert_gives(run / "pytorch_model_fsdp_0_rank1.bin", tensors, tmp_path / "out")
    (run / "pytorch_model_fsdp_0_rank2.bin").unlink()
    assert "pytorch_model_fsdp_0_rank2.bin: this shard is missing" in refusal(run)
    (run / "checkpoint-1").mkdir()
    torch.save(tensors, run / "checkpoint-1/pytorch_model_fsdp.bin")
    assert_gives(run / "checkpoint-1", tensors, tmp_path / "out")
    torch.save({"model._flat_param": torch.ones(5)}, run / "checkpoint-1/pytorch_model_fsdp.bin")
    assert "SHARDED_STATE_DICT" in refusal(run / "checkpoint-1")


def adapted(tmp_path, family="qwen2", sizes=None, **settings):
    """A peft model whose adapter is far from zero, and its logits. Its base is in `tmp_path / "hf"`."""
    base = write_with_transformers(tmp_path / "hf", family, torch.float32, num_hidden_layers=1, **sizes or {})
    (tmp_path / "run").mkdir()
    shutil.copy(tmp_path / "hf/config.json", tmp_path / "run")
    model = peft.get_peft_model(
        base, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | settings)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    with torch.no_grad():
        return model, model.eval()(torch.arange(3, 20)[None]).logits


def assert_computes(source, want, tmp_path, **keywords):
    report = fastconv.convert(source, tmp_path / "out", "hf", overwrite=True, verify=True, **keywords)
    torch.testing.assert_close(logits(tmp_path / "out"), want, atol=1e-4, rtol=1e-4)
    assert report.warnings == []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {
            "family": "qwen3_moe",
            "sizes": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
            "target_modules": ["q_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        },
    ],
)
def test_a_lora_inside_is_merged(settings, tmp_path):
    model, want = adapted(tmp_path, **settings)
    run = save_ranks(tmp_path / "run", (3,), sharded(model.state_dict()))
    write_json(run / "lora_train_meta.json", r=2, lora_alpha=3, task_type="CAUSAL_LM")
    assert_computes(run, want, tmp_path)


def test_an_unknown_alpha_is_asked_for_and_pefts_own_settings_win(tmp_path):
    model, want = adapted(tmp_path, use_rslora=True)
    run = save_ranks(tmp_path / "run", (2,), sharded(model.state_dict()))
    assert "--lora-alpha" in refusal(run)
    write_json(run / "lora_train_meta.json", r=2, lora_alpha=0)
    assert "--lora-alpha" in refusal(run)
    assert_computes(run, want, tmp_path, lora_alpha=3 * 2**0.5)
    model.peft_config["default"].save_pretrained(run / "lora_adapter")
    assert_computes(run, want, tmp_path)


def test_differing_copies_of_an_adapter_are_refused(tmp_path):
    state = adapted(tmp_path)[0].state_dict()
    key = next(key for key in state if "lora_B" in key)
    run = save_ranks(tmp_path / "run", (2,), lambda mesh: state | {key: state[key] + mesh.get_rank()})
    assert f"copies of {key} differ" in refusal(run, lora_alpha=3)


@pytest.mark.parametrize("format", ["fsdp", "dcp", "deepspeed"])
def test_a_run_that_saved_only_its_adapter_needs_its_base(format, tmp_path):
    model, want = adapted(tmp_path)
    run, factors = tmp_path / "run", {key: t for key, t in model.state_dict().items() if "lora_" in key}
    if format == "fsdp":
        save_ranks(run, (2,), sharded(factors))
    elif format == "dcp":
        save_dcp(run / "pytorch_model_fsdp_0", {"model": peft.get_peft_model_state_dict(model)})
    else:
        save_zero(run / "global_step2", factors, 3, 2)
    assert "an adapter without its base" in refusal(run)
    assert_computes(tmp_path / "hf", want, tmp_path, lora=run, lora_alpha=3)
