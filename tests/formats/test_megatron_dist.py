import io
import pickle
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fastconv
from tests.support.checkpoints import (
    DATA,
    LenientUnpickler,
    assert_same_bits,
    assert_same_tensors,
    edit_json,
    load_torch,
    read_hf,
    read_json,
)
from tests.support.command import refusal
from tests.support.golden import assert_reads_as, copied
from tests.support.models import save_hf, write_llama

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

HF, SAVED = DATA / "megatron-mixtral/hf", DATA / "megatron-mixtral/dist-tp1pp2ep2"
STEP = "iter_0000010"
FC2 = "decoder.layers.mlp.experts.experts.linear_fc2.weight"
TE_ONLY = {
    "decoder.final_layernorm._extra_state/shard_0_1",
    *(f"decoder.layers.self_attention.core_attention._extra_state/shard_{layer}_2" for layer in range(2)),
}


def index_of(folder):
    with (folder / ".metadata").open("rb") as stream:
        return LenientUnpickler(stream).load()


def global_tensors(folder):
    """As torch's own reader assembles them."""
    entries = index_of(folder).state_dict_metadata.items()
    tensors = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries if hasattr(e, "chunks")}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


@contextmanager
def editing_index(folder):
    index = index_of(folder)
    yield index
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(index.state_dict_metadata, None, index.storage_data)))


@pytest.mark.parametrize("layout", [{}, {"tp": 4, "pp": 2, "ep": 2}, {"pp_layers": [[0, 1], [1, 0]], "ep": 4}])
def test_writes_the_tensors_that_megatron_saved_whatever_the_layout(layout, tmp_path):
    fastconv.convert(HF, tmp_path, "megatron-dist", **layout, options={"make_vocab_size_divisible_by": 8})

    assert_same_tensors(global_tensors(tmp_path / "release"), global_tensors(SAVED / STEP))
    got, want = (index_of(folder).state_dict_metadata for folder in (tmp_path / "release", SAVED / STEP))
    assert set(got) == {key for key in want if not key.startswith("rng_state")} | TE_ONLY
    assert all(chunk.sizes[:2] == (1, 1) for chunk in got[FC2].chunks)


def test_reads_what_megatron_saved_with_no_hints(tmp_path):
    assert_reads_as(SAVED, HF, tmp_path / "run")
    assert_reads_as(SAVED / STEP, HF, tmp_path / "step")


def test_reads_numbered_layers_with_the_common_state_as_an_item_and_leaves_the_optimizer(tmp_path):
    args = load_torch(SAVED / STEP / "common.pt")["args"]
    state = {
        "common_state/shard_0_1": [{"args": {k: v for k, v in vars(args).items() if isinstance(v, int | float)}}],
        "optimizer.state.exp_avg.output_layer.weight": torch.ones(3),
    }
    for key, tensor in global_tensors(SAVED / STEP).items():
        stacked = key.startswith("decoder.layers.")
        state |= {key.replace("layers.", f"layers.{n}."): t for n, t in enumerate(tensor)} if stacked else {key: tensor}
    dcp.save(
        state, checkpoint_id=tmp_path / "in", planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True
    )
    (tmp_path / "in/metadata.json").write_text('{"sharded_backend": "torch_dist"}')

    assert "optimizer state" in assert_reads_as(tmp_path / "in", HF, tmp_path / "out").dropped["optimizer"]


def test_transformer_engine_keeps_the_norm_before_the_experts_unfused(tmp_path):
    assert "norm_names=te" in fastconv.convert(HF, tmp_path / "default", "megatron-dist").warnings[0]
    assert not fastconv.convert(HF, tmp_path / "te", "megatron-dist", options={"norm_names": "te"}).warnings

    assert "decoder.layers.pre_mlp_layernorm.weight" in global_tensors(tmp_path / "te/release")
    assert_reads_as(tmp_path / "te/release", HF, tmp_path / "back")


@pytest.mark.parametrize("pp", [1, 2])
def test_one_fp32_layer_widens_its_stack_and_comes_back_alone(pp, tmp_path):
    tensors = write_llama(tmp_path / "hf")
    tensors["model.layers.1.input_layernorm.weight"] = odd = torch.linspace(7.001, 7.002, 48)
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)

    assert "fp32" in fastconv.convert(tmp_path / "hf", tmp_path / "run", "megatron-dist", pp=pp).remarks[0]
    stack = global_tensors(tmp_path / "run/release")["decoder.layers.self_attention.linear_qkv.layer_norm_weight"]
    assert_same_bits(stack, torch.stack([tensors["model.layers.0.input_layernorm.weight"].float(), odd]))
    fastconv.convert(tmp_path / "run", tmp_path / "back", "hf")
    assert_same_tensors(read_hf(tmp_path / "back"), tensors)


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("__1_0.distcp", None, "missing"),
        ("__1_0.distcp", b"PK", "shorter"),
        ("__9_0.distcp", b"PK", "left over"),
        (".metadata", None, "missing"),
        (".metadata", pickle.dumps({"state_dict_metadata": 3}), "structure"),
    ],
)
def test_a_damaged_folder_is_refused_by_file(name, content, fault, tmp_path):
    file = copied(SAVED, tmp_path) / STEP / name
    file.unlink() if content is None else file.write_bytes(content)

    message = refusal(tmp_path / "source")
    assert message.startswith(str(file)) and fault in message


@pytest.mark.parametrize("change", [lambda chunks: chunks[1:], lambda chunks: [chunks[1], *chunks[1:]]])
def test_chunks_must_tile_their_tensor(change, tmp_path):
    folder = copied(SAVED, tmp_path)
    with editing_index(folder / STEP) as index:
        index.state_dict_metadata[FC2].chunks = change(index.state_dict_metadata[FC2].chunks)

    assert f".metadata: the chunks of {FC2} overlap or leave gaps" in refusal(folder)


@pytest.mark.parametrize(
    ("field", "value", "fault"),
    [("relative_path", "../x.distcp", "outside"), ("transform_descriptors", ["zstd"], "compressed")],
)
def test_items_elsewhere_or_compressed_are_refused(field, value, fault, tmp_path):
    folder = copied(SAVED, tmp_path)
    with editing_index(folder / STEP) as index:
        setattr(next(iter(index.storage_data.values())), field, value)

    assert fault in refusal(folder)


def test_a_chunk_with_other_strides_than_its_neighbours_is_read_by_its_own(tmp_path):
    folder = copied(SAVED, tmp_path)
    with editing_index(folder / STEP) as index:
        place = [place for key, place in index.storage_data.items() if key.fqn == FC2][-1]
        file = folder / STEP / place.relative_path
        data, archive = file.read_bytes(), io.BytesIO()
        chunk = load_torch(io.BytesIO(data[place.offset :][: place.length]))
        torch.save(chunk.mT.contiguous().mT, archive)
        file.write_bytes(data + archive.getvalue())
        place.offset, place.length = len(data), len(archive.getvalue())

    assert_reads_as(folder, HF, tmp_path / "out")


def test_another_backend_is_refused(tmp_path):
    folder = copied(SAVED, tmp_path)
    edit_json(folder / STEP / "metadata.json", sharded_backend="zarr")

    assert "the backend is 'zarr'" in refusal(folder)
