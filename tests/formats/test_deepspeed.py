"""ZeRO checkpoints: those that DeepSpeed saved, and others laid out in the same way with plain indexing."""

import shutil

import pytest
import torch

import fastconv
from tests.support.checkpoints import assert_same_tensors, edit_json
from tests.support.command import refusal
from tests.support.golden import assert_reads_as
from tests.support.training import assert_gives, editing, llama_run, name_of, references, save_zero

EMBED, HEAD, KEYS = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.k_proj.weight"
MODEL = "mp_rank_00_model_states.pt"
STAGES = pytest.mark.parametrize("stage", [2, 3])


def masters_file(step, rank):
    return step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(step, stage, rank=0):
    return step / (f"zero_pp_rank_{rank}_{MODEL}" if stage == 3 else MODEL)


@pytest.mark.parametrize("run", references("deepspeed"), ids=name_of)
def test_what_deepspeed_saved_is_its_masters(run, tmp_path):
    hf = run.parent / "hf"
    report = assert_reads_as(run, hf, tmp_path / "out", config=hf / "config.json", verify=True)
    assert (report.source_format, report.warnings, list(report.dropped)) == ("deepspeed", [], ["optimizer"])


@STAGES
@pytest.mark.parametrize("ranks", [1, 12])
def test_masters_frozen_weights_and_buffers_keep_their_own_dtypes(stage, ranks, tmp_path):
    """Twelve ranks are sorted as numbers, and the last have nothing of a short group."""
    run, tensors = llama_run(tmp_path, num_hidden_layers=1, hidden_size=10, head_dim=6)
    frozen = {key: tensors.pop(key).bfloat16() for key in (EMBED, KEYS)}
    buffers = {"model.norm.weight": tensors.pop("model.norm.weight").half()}
    save_zero(run / "global_step2", tensors, stage, ranks, frozen, buffers=buffers)
    assert_gives(run, tensors | frozen | buffers, tmp_path / "out")


@STAGES
@pytest.mark.parametrize("recorded", [{HEAD: EMBED}, {HEAD: KEYS}, None])
def test_the_config_decides_what_is_tied(stage, recorded, tmp_path):
    run, tensors = llama_run(tmp_path, tie_word_embeddings=True)
    step = save_zero(run / "global_step2", tensors, stage, 3, aliases={HEAD: EMBED})
    with editing(model_file(step, stage)) as model:
        model["shared_params"] = recorded
    assert_gives(run, tensors, tmp_path / "out")
    edit_json(run / "config.json", tie_word_embeddings=False)
    assert f"{HEAD} is missing" in refusal(run)


@pytest.mark.parametrize("family", ["llama", "unknown_to_transformers"])
def test_frozen_weights_that_were_not_saved_are_an_error(family, tmp_path):
    run, tensors = llama_run(tmp_path)
    edit_json(run / "config.json", model_type=family)
    step = save_zero(run / "global_step2", tensors, 3, 2, {KEYS: tensors.pop(KEYS)})
    with editing(model_file(step, 3)) as model:
        del model["frozen_param_shapes"], model["frozen_param_fragments"]
    assert KEYS in refusal(run)


def test_each_ranks_frozen_weights_must_be_there_and_from_one_step(tmp_path):
    run, tensors = llama_run(tmp_path)
    path = model_file(save_zero(run / "global_step2", tensors, 3, 2, {KEYS: tensors.pop(KEYS)}), 3, rank=1)
    with editing(path) as model:
        model["frozen_param_fragments"][KEYS] = torch.ones(3)
    assert f"{path}: its 144 elements of the frozen {KEYS} are missing" in refusal(run)
    with editing(path) as model:
        model["global_steps"] = 1
    assert f"{path}: it is from another step" in refusal(run)
    path.unlink()
    assert f"{path}: this file is missing" in refusal(run)


@STAGES
def test_the_number_of_files_must_be_the_partition_count(stage, tmp_path):
    run, tensors = llama_run(tmp_path)
    step = save_zero(run / "global_step2", tensors, stage, 3)
    shutil.copy(masters_file(step, 2), masters_file(step, 3))
    assert f"{masters_file(step, 3)}: the run had 3 ranks, so this shard is left over" in refusal(run)
    masters_file(step, 3).unlink()
    for rank in (2, 0):
        masters_file(step, rank).unlink()
        assert f"{masters_file(step, rank)}: this shard is missing" in refusal(run)


@STAGES
@pytest.mark.parametrize("change", [lambda vector: vector[:-1], lambda vector: torch.cat([vector, vector[:7]])])
def test_all_but_the_padding_must_be_used(stage, change, tmp_path):
    run, tensors = llama_run(tmp_path)
    path = masters_file(save_zero(run / "global_step2", tensors, stage, 3), 1)
    with editing(path) as saved:
        groups = saved["optimizer_state_dict"]["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
        groups[0] = change(groups[0])
    assert f"{path}: it holds" in refusal(run)


def test_masters_from_another_step_do_not_round_to_the_model(tmp_path):
    run, tensors = llama_run(tmp_path)
    earlier = save_zero(run / "global_step1", {key: 1.1 * tensor for key, tensor in tensors.items()}, 2, 3)
    step = save_zero(run / "global_step2", tensors, 2, 3)
    shutil.copy(masters_file(earlier, 1), step)
    assert f"{masters_file(step, 1)}: its masters of" in refusal(run)
    shutil.copy(model_file(step, 2), earlier)
    got = fastconv.load(earlier, src_options={"replicas": "first"})
    assert_same_tensors(got, {key: 1.1 * tensor for key, tensor in tensors.items()})


@STAGES
def test_16_bit_masters_stay_16_bit(stage, tmp_path):
    run, tensors = llama_run(tmp_path, torch.bfloat16)
    save_zero(run / "pytorch_model", tensors, stage, 2)
    assert_gives(run, tensors, tmp_path / "out")


def test_without_masters_only_the_rounded_weights_can_be_asked_for(tmp_path):
    run, tensors = llama_run(tmp_path)
    step, rounded = save_zero(run / "global_step2", tensors, 2, 1), {key: t.bfloat16() for key, t in tensors.items()}
    masters_file(step, 0).unlink()
    assert f"pass {step / MODEL} as SRC" in refusal(run)
    assert_gives(step / MODEL, rounded, tmp_path / "out", config=run / "config.json")
    with editing(step / MODEL) as model:
        model["param_shapes"] = None  # As without ZeRO, where there are none.
    assert_gives(run, rounded, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mp_rank_01_model_states.pt", "model parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", "from different saves"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "among the files of ZeRO 3"),
    ],
)
def test_files_of_other_parallelism_or_other_saves_are_refused(name, message, tmp_path):
    run, tensors = llama_run(tmp_path)
    (save_zero(run / "global_step2", tensors, 2, 2) / name).touch()
    assert message in refusal(run)


def test_automatic_expert_parallelism_is_refused(tmp_path):
    run, tensors = llama_run(tmp_path)
    with editing(model_file(save_zero(run / "global_step2", tensors, 3, 2), 3)) as model:
        model["ds_autoep_layers"] = [{"num_experts": 4}]
    assert "expert parallelism" in refusal(run)


@STAGES
def test_verify_checks_the_masters_and_does_not_read_the_moments(stage, tmp_path):
    run, tensors = llama_run(tmp_path)
    path = masters_file(save_zero(run / "global_step2", tensors, stage, 1), 0)
    path.write_bytes(path.read_bytes().replace(torch.tensor([7.0]).numpy().tobytes(), bytes(4)))
    assert_gives(run, tensors, tmp_path / "out", verify=True)
    path.write_bytes(path.read_bytes().replace(tensors[KEYS][0].numpy().tobytes(), bytes(96)))
    with pytest.raises(fastconv.FastconvError, match="CRC32"):
        fastconv.convert(run, tmp_path / "damaged", "hf", verify=True)
