"""Checkpoints as training runs save them: by torch's own writers where it has any, else with plain indexing."""

import contextlib
import json
import math
import shutil
import warnings
from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

import fastconv
from tests.support.checkpoints import DATA, assert_same_tensors, load_torch, read_hf, read_json
from tests.support.models import write_llama

CASES = DATA / "training"
SMALL = {"hidden_size": 24, "intermediate_size": 13, "num_attention_heads": 4, "vocab_size": 23}


def references(format):
    """The folder of each reference checkpoint in this format."""
    manifests = {path.parent: read_json(path)["variants"] for path in sorted(CASES.glob("*/case.json"))}
    return [
        case / name for case, variants in manifests.items() for name in variants if variants[name]["format"] == format
    ]


def name_of(reference):
    return f"{reference.parent.name}/{reference.name}"


def copied_run(name, tmp_path):
    """A reference that the test may damage, with its config."""
    folder = shutil.copytree(CASES / name, tmp_path / "run")
    shutil.copy((CASES / name).parent / "hf/config.json", folder)
    return folder


def llama_run(tmp_path, dtype=torch.float32, **settings):
    """An empty run's folder with a config, and a state dict. The same model is in `tmp_path / "hf"`."""
    tensors = write_llama(tmp_path / "hf", dtype, **SMALL | settings)
    (tmp_path / "run").mkdir()
    shutil.copy(tmp_path / "hf/config.json", tmp_path / "run")
    return tmp_path / "run", tensors


def assert_gives(src, tensors, out, warning=None, **keywords):
    """Converts to `hf`, and expects these tensors and at most this warning."""
    report = fastconv.convert(src, out, "hf", sync=False, overwrite=True, **keywords)
    assert_same_tensors(read_hf(out), tensors)
    assert [warning in text for text in report.warnings] == [True] if warning else not report.warnings
    return report


def save_dcp(folder, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That this is a single process.
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


@contextlib.contextmanager
def as_rank(rank, shape):
    """A device mesh of a job whose other ranks do not exist. Nothing may be communicated."""
    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # Or the next rank's tensors would get this one's place in the mesh.


def save_ranks(folder, shape, state_of, name="model_world_size_{ranks}_rank_{rank}.pt"):
    """`state_of` gives a rank's state dict from its mesh."""
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(math.prod(shape)):
        with as_rank(rank, shape) as mesh:
            torch.save(state_of(mesh), folder / name.format(ranks=math.prod(shape), rank=rank))
    return folder


def sharded(tensors, placements=None):
    placements = placements or [Shard(0)]

    def state_of(mesh):
        return {key: distribute_tensor(t.detach(), mesh, placements, src_data_rank=None) for key, t in tensors.items()}

    return state_of


def placed_as(local, mesh, placements, whole):
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


def _pieces(tensor, ranks):
    """Flattened, padded and cut evenly."""
    flat = tensor.flatten()
    return torch.cat([flat, flat.new_full([-len(flat) % ranks], 99)]).view(ranks, -1).clone().unbind()


def save_zero(folder, masters, stage, ranks, frozen=None, aliases=None, buffers=None, step=2):
    """As DeepSpeed saves bf16 training, with matrices and vectors in a group each. `aliases` name their owners."""
    frozen, aliases, buffers = frozen or {}, aliases or {}, buffers or {}
    folder.mkdir(parents=True)
    groups = [{key: t for key, t in masters.items() if (t.ndim > 1) == matrices} for matrices in (True, False)]
    groups = [group for group in groups if group]
    module = {key: t.bfloat16() for key, t in masters.items()} | frozen
    if stage == 3:
        module = {key: t.new_empty(0) for key, t in module.items()}
    model = {
        "module": module | {name: module[owner] for name, owner in aliases.items()} | buffers,
        "buffer_names": list(buffers),
        "param_shapes": [OrderedDict((key, t.shape) for key, t in group.items()) for group in groups],
        "shared_params": aliases,
        "global_steps": step,
        "mp_world_size": 1,
    }
    for rank in range(ranks):
        state = {"zero_stage": stage, "base_optimizer_state": {"exp_avg": torch.full([4096], 7.0)}}
        if stage == 3:
            vectors = [torch.cat([_pieces(t, ranks)[rank] for t in group.values()]) for group in groups]
            state |= {"partition_count": ranks, "fp32_flat_groups": vectors}
            own = {
                "frozen_param_shapes": {key: t.shape for key, t in frozen.items()},
                "frozen_param_fragments": {key: _pieces(t, ranks)[rank].clone() for key, t in frozen.items()},
            }
            torch.save(model | own, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        else:
            flats = [torch.cat([t.flatten() for t in group.values()]) for group in groups]
            lengths = [2 * math.ceil(len(flat) / (2 * ranks)) for flat in flats]
            vectors = [flat[rank * n : (rank + 1) * n].clone() for flat, n in zip(flats, lengths, strict=True)]
            state |= {"partition_count": [ranks] * len(groups), "single_partition_of_fp32_groups": vectors}
        torch.save({"optimizer_state_dict": state}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    if stage < 3:
        torch.save(model, folder / "mp_rank_00_model_states.pt")
    (folder.parent / "latest").write_text(folder.name)
    return folder


@contextlib.contextmanager
def editing(path):
    content = load_torch(path)
    yield content
    torch.save(content, path)


def write_json(path, **content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
