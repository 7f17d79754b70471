import shutil
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file

import fastconv
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_same_tensors,
    assert_valid_zips,
    edit_json,
    read_files,
    read_hf,
    read_json,
)
from tests.support.command import refusal, run
from tests.support.models import write_llama
from tests.support.video import copy_of, digests, load_rank, save_rank

MM = "mindspeed-mm"
WEIGHTS = "diffusion_pytorch_model.safetensors"
CASES = {path.parent.name: read_json(path)["digests"] for path in sorted(DATA.glob("mm-*/case.json"))}
REFERENCES = [pytest.param(case, CASES[case][name], id=f"{case}/{name}") for case in CASES for name in CASES[case]]


def layout_of(reference):
    return {"tp": reference["tp"], "pp_layers": reference["pp_layers"]}


def foreign(case, tmp_path, **layout):
    """A checkpoint as MindSpeed-MM leaves it: with no record, and so no config."""
    fastconv.convert(DATA / case / "hf", tmp_path / "mm", MM, **layout, sync=False)
    (tmp_path / "mm/fastconv.json").unlink()
    return tmp_path / "mm"


def edited_release(case, tmp_path, **changes):
    """A value of None removes the tensor."""
    folder = copy_of(f"{case}/hf", tmp_path)
    save_file({key: t for key, t in (read_hf(folder) | changes).items() if t is not None}, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(("case", "reference"), REFERENCES)
def test_writes_what_mindspeed_mm_saved_and_reads_it_back(case, reference, tmp_path):
    source = foreign(case, tmp_path, **layout_of(reference))
    assert digests(source) == reference["sha256"]
    assert (source / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert_valid_zips(source)

    report = fastconv.convert(source, tmp_path / "hf", "hf", config=DATA / case / "hf/config.json")

    assert_same_tensors(read_hf(tmp_path / "hf"), read_hf(DATA / case / "hf"))
    config = read_json(tmp_path / "hf/config.json")
    assert config == config | read_json(DATA / case / "hf/config.json")
    assert "dtype" not in config and not report.warnings


@pytest.mark.parametrize(("case", "reference"), REFERENCES)
def test_resplits_with_no_config(case, reference, tmp_path):
    source = foreign(case, tmp_path, **layout_of(list(CASES[case].values())[-1]))
    fastconv.convert(source, tmp_path / "out", MM, **layout_of(reference))
    assert digests(tmp_path / "out") == reference["sha256"]


@pytest.mark.parametrize("case", ["mm-cogvideox", "mm-stepvideo"])
def test_reads_mindspeed_mms_own_files(case, tmp_path, backend):
    config = DATA / case / "hf/config.json"
    fastconv.convert(DATA / case / "tp2pp2", tmp_path, "hf", config=config, device=backend.device)
    assert_same_tensors(read_hf(tmp_path), read_hf(DATA / case / "hf"))


@pytest.mark.parametrize(
    "pp_layers", [[[0, 2], [0, 4]], [[3, 0, 1], [2, 0, 0]], [[2], [4]], [[n % 2] for n in range(12)]], ids=str
)
def test_chunks_may_be_empty_and_number_their_blocks_from_zero(pp_layers, tmp_path):
    whole = load_rank(DATA / "mm-wan-t2v/tp1pp1")["model"]
    fastconv.convert(DATA / "mm-wan-t2v/tp1pp1", tmp_path / "mm", MM, pp_layers=pp_layers)

    block = 0
    for chunk, counts in enumerate(pp_layers):
        for stage, count in enumerate(counts):
            saved = load_rank(tmp_path / "mm", f"00_{stage:03d}" if len(counts) > 1 else "00")
            held = saved[f"model{chunk}"]
            assert saved["checkpoint_version"] == 3.0
            assert sum(key.endswith(".ffn.0.weight") for key in held) == count
            for local in range(count):
                assert_same_bits(held[f"blocks.{local}.ffn.0.weight"], whole[f"blocks.{block + local}.ffn.0.weight"])
            assert ("patch_embedding.weight" in held) == (chunk == stage == 0)
            assert ("head.modulation" in held) == (chunk == len(pp_layers) - 1 and stage == len(counts) - 1)
            block += count
    fastconv.convert(tmp_path / "mm", tmp_path / "whole", MM)
    assert_same_tensors(load_rank(tmp_path / "whole")["model"], whole)


def test_a_stage_may_hold_nothing_at_all(tmp_path):
    source = foreign("mm-cogvideox", tmp_path, tp=2, pp_layers=[0, 0, 4, 0])
    assert load_rank(source, "01_001") == {"model": {}}
    fastconv.convert(source, tmp_path / "out", MM)
    assert digests(tmp_path / "out") == CASES["mm-cogvideox"]["tp1pp1"]["sha256"]


def test_reads_a_training_checkpoint_at_its_latest_or_a_chosen_iteration(tmp_path):
    run_folder, whole = tmp_path / "run", load_rank(DATA / "mm-wan-t2v/tp1pp1")["model"]
    fastconv.convert(DATA / "mm-wan-t2v/hf", run_folder, MM, options={"iteration": 5})
    trained = {key: tensor * 2 for key, tensor in whole.items()}
    extra = {"blocks.0.ffn.0._extra_state": torch.zeros(3, dtype=torch.uint8), "head.head._extra_state": None}
    save_rank(run_folder, {"model": trained | extra, "args": Namespace(lr=0.1), "optimizer": {"step": 9}})
    (run_folder / "release").rename(run_folder / "iter_0000009")
    (run_folder / "latest_checkpointed_iteration.txt").write_text("9\n")

    report = fastconv.convert(run_folder, tmp_path / "latest", MM)
    fastconv.convert(run_folder, tmp_path / "chosen", MM, src_options={"iteration": 5})

    assert_same_tensors(load_rank(tmp_path / "latest")["model"], trained)
    assert_same_tensors(load_rank(tmp_path / "chosen")["model"], whole)
    assert "optimizer" in report.dropped


@pytest.mark.parametrize("case", ["mm-hunyuanvideo", "mm-stepvideo"])
def test_a_config_is_made_from_the_tensors_where_they_settle_it(case, tmp_path):
    report = fastconv.convert(foreign(case, tmp_path, tp=2), tmp_path / "hf", "hf")

    assert_same_tensors(read_hf(tmp_path / "hf"), read_hf(DATA / case / "hf"))
    want = {k: v for k, v in read_json(DATA / case / "hf/config.json").items() if k != "mlp_width_ratio"}
    assert {name: read_json(tmp_path / "hf/config.json")[name] for name in want} == want
    assert "only the sizes" in report.remarks[0]


@pytest.mark.parametrize("case", ["mm-wan-i2v", "mm-cogvideox", "mm-opensoraplan"])
def test_a_config_is_never_guessed_even_after_a_resplit(case, tmp_path):
    fastconv.convert(foreign(case, tmp_path), tmp_path / "resplit", MM, pp=2)
    assert "--config" in refusal(tmp_path / "resplit")


def test_splitting_an_unknown_number_of_heads_warns(tmp_path):
    assert "heads is unknown" in fastconv.plan(foreign("mm-opensoraplan", tmp_path), MM, tp=2).notes.warnings[0]


def test_a_config_that_leaves_sizes_out_gets_them_from_the_tensors(tmp_path):
    source = copy_of("mm-wan-i2v/hf", tmp_path)
    edit_json(source / "config.json", **dict.fromkeys(["num_layers", "patch_size", "image_dim", "ffn_dim"], ...))
    edit_json(source / "config.json", num_attention_heads=..., cross_attn_norm=..., _class_name=...)
    fastconv.convert(source, tmp_path / "out", "hf")
    assert read_json(tmp_path / "out/config.json") == read_json(DATA / "mm-wan-i2v/hf/config.json")


def test_a_config_of_an_unknown_class_is_kept_with_a_warning(tmp_path):
    source = copy_of("mm-opensoraplan/hf", tmp_path)
    edit_json(source / "config.json", _class_name="OpenSoraFork")
    report = fastconv.convert(source, tmp_path / "out", MM)
    assert digests(tmp_path / "out") == CASES["mm-opensoraplan"]["tp1pp1"]["sha256"]
    assert "OpenSoraFork" in report.warnings[0]


def test_a_pipeline_folder_means_its_transformer(tmp_path):
    shutil.copytree(DATA / "mm-wan-i2v/hf", tmp_path / "pipeline/transformer")
    shutil.copytree(DATA / "mm-cogvideox/hf", tmp_path / "pipeline/vae")
    (tmp_path / "pipeline/model_index.json").write_text("{}")
    fastconv.convert(tmp_path / "pipeline", tmp_path / "out", MM)
    assert digests(tmp_path / "out") == CASES["mm-wan-i2v"]["tp1pp1"]["sha256"]


def test_tencents_bare_torch_file_needs_no_config(tmp_path):
    torch.save({"module": read_hf(DATA / "mm-hunyuanvideo/hf")}, tmp_path / "mp_rank_00_model_states.pt")
    fastconv.convert(tmp_path / "mp_rank_00_model_states.pt", tmp_path / "out", MM, tp=2)
    assert digests(tmp_path / "out") == CASES["mm-hunyuanvideo"]["tp2pp1"]["sha256"]


def test_wans_unused_norm_passes_through_under_its_own_name(tmp_path):
    norms = {f"blocks.{n}.attn2.norm_added_q.weight": torch.arange(12.0) + n for n in range(2)}
    fastconv.convert(edited_release("mm-wan-i2v", tmp_path, **norms), tmp_path / "mm", MM, pp=2)
    held = load_rank(tmp_path / "mm", "00_001")["model"]["blocks.0.attn2.norm_added_q.weight"]
    assert_same_bits(held, norms["blocks.1.attn2.norm_added_q.weight"])


def test_cogvideoxs_sat_tensors_survive_a_resplit_and_only_derived_ones_are_dropped(tmp_path):
    source, config = foreign("mm-cogvideox", tmp_path), DATA / "mm-cogvideox/hf/config.json"
    derived = {"pos_embed.freqs_cos": torch.rand(3, 4, 5, 6), "pos_embed.freqs_sin": torch.rand(60, 6)}
    save_rank(source, {"model": load_rank(source)["model"] | derived})
    report = fastconv.convert(source, tmp_path / "hf", "hf", config=config)
    assert_same_tensors(read_hf(tmp_path / "hf"), read_hf(config.parent))
    assert sorted(report.dropped) == sorted(derived)

    extras = derived | {"pos_embed.pos_embedding": torch.rand(1, 7, 24)}
    save_rank(source, {"model": load_rank(source)["model"] | extras})
    fastconv.convert(source, tmp_path / "split", MM, tp=2, pp=2)
    assert_same_tensors({key: load_rank(tmp_path / "split", "01_000")["model"][key] for key in extras}, extras)
    assert "no place for pos_embed.pos_embedding" in refusal(source, config=config)


def test_cogvideoxs_learned_positions_are_refused(tmp_path):
    source = edited_release("mm-cogvideox", tmp_path, **{"patch_embed.pos_embedding": torch.rand(1, 7, 24)})
    edit_json(source / "config.json", use_learned_positional_embeddings=True)
    assert "no place for patch_embed.pos_embedding" in refusal(source, MM)


@pytest.mark.parametrize(
    ("case", "to", "keywords", "text"),
    [
        ("mm-wan-t2v", MM, {"tp": 2}, "no tensor parallelism for wan"),
        ("mm-hunyuanvideo", MM, {"pp": 2}, "cannot be split into stages"),
        ("mm-cogvideox", MM, {"tp": 3}, "these would work: 1, 2, 4."),
        ("mm-opensoraplan", MM, {"tp": 8}, "these would work: 1, 2, 4."),
        ("mm-cogvideox", MM, {"pp_layers": [1, 2]}, "add up to 4"),
        ("mm-cogvideox", MM, {"pp": 3}, "--pp-layers"),
        ("mm-cogvideox", "meta", {}, "meta does not hold cogvideox"),
        ("mm-cogvideox", "layerzero", {}, "only be read"),
        ("mm-cogvideox", MM, {"config": DATA / "mm-wan-t2v/hf/config.json"}, "tensors of a cogvideox model"),
    ],
)
def test_refuses_what_cannot_be_written(case, to, keywords, text, tmp_path):
    assert text in refusal(copy_of(f"{case}/hf", tmp_path), to, **keywords)


def test_refuses_a_language_model(tmp_path):
    write_llama(tmp_path / "hf")
    assert "does not hold llama" in refusal(tmp_path / "hf", MM)


@pytest.mark.parametrize(
    ("case", "changes", "text"),
    [
        ("mm-wan-i2v", {"num_layers": 3}, "num_layers is 3, but the tensors have 2"),
        ("mm-wan-i2v", {"num_layers": "2"}, "num_layers is '2'"),
        ("mm-wan-i2v", {"patch_size": [2, 2]}, "list of 3"),
        ("mm-wan-i2v", {"ffn_dim": 48}, "ffn.net.0.proj.weight has shape [40, 24]"),
        ("mm-wan-i2v", {"image_dim": None}, "image_embedder"),
        ("mm-wan-t2v", {"image_dim": 10}, "image_embedder.norm1.weight is missing"),
        ("mm-cogvideox", {"patch_size_t": 2}, "patch_size_t is 2"),
        ("mm-stepvideo", {"num_attention_heads": 2, "attention_head_dim": 8}, "q_norm.weight has shape [4]"),
    ],
)
def test_refuses_a_config_that_contradicts_the_tensors(case, changes, text, tmp_path):
    source = copy_of(f"{case}/hf", tmp_path)
    edit_json(source / "config.json", **changes)
    assert text in refusal(source, MM)


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("blocks.1.ffn.net.2.bias", None),
        ("proj_out.weight", None),
        ("condition_embedder.image_embedder.norm1.weight", None),
        ("blocks.0.control.weight", torch.zeros(3)),
        ("patch_embedding.bias", torch.zeros(25)),
        ("patch_embedding.weight", torch.zeros(24, 36)),
    ],
)
def test_names_a_missing_unknown_or_misshapen_tensor(key, tensor, with_config, tmp_path):
    source = edited_release("mm-wan-i2v", tmp_path, **{key: tensor})
    if not with_config:
        (source / "config.json").unlink()
    assert key in refusal(source, MM)


@pytest.mark.parametrize("case", ["mm-cogvideox", "mm-opensoraplan", "mm-stepvideo", "mm-hunyuanvideo"])
def test_a_missing_last_rank_shows_without_a_config(case, tmp_path):
    source = foreign(case, tmp_path, tp=2)
    shutil.rmtree(source / "release/mp_rank_01")
    assert "has shape" in refusal(source, MM)


def test_a_missing_last_stage_shows_without_a_config(tmp_path):
    source = foreign("mm-wan-t2v", tmp_path, pp=3)
    shutil.rmtree(source / "release/mp_rank_00_002")
    assert "head.modulation is missing" in refusal(source, MM)


def test_copies_that_differ_between_ranks_are_refused(tmp_path):
    source = copy_of("mm-cogvideox/tp2pp2", tmp_path)
    saved = load_rank(source, "01_001")
    saved["model"]["videodit_blocks.0.ff.net.2.bias"] += 1
    save_rank(source, saved, "01_001")
    assert "ff.net.2.bias" in refusal(source, MM)


def test_an_adapter_is_not_a_source(tmp_path):
    assert "--lora" in refusal(copy_of("mm-wan-t2v/lora", tmp_path), MM)


def test_the_command_resplits_without_torch_or_a_search_for_plugins(tmp_path):
    code = "import sys, fastconv; fastconv.convert(*sys.argv[1:], 'mindspeed-mm', pp=2); print(*sys.modules)"
    command = [sys.executable, "-c", code, DATA / "mm-wan-t2v/hf", tmp_path / "mm"]
    assert not {"torch", "importlib.metadata"} & set(subprocess.check_output(command, text=True).split())

    assert run("convert", tmp_path / "mm", tmp_path / "out", "--to", MM, "--pp-layers", "[[1,2],[2,1]]").returncode == 0
    assert digests(tmp_path / "out") == CASES["mm-wan-t2v"]["tp1pp2vpp2"]["sha256"]
    assert len(read_files(tmp_path / "out")) == len(read_hf(DATA / "mm-wan-t2v/hf"))


def test_the_formats_command_says_which_formats_hold_video_models():
    header, *lines = (line.split() for line in run("formats").stdout.split("\n\n")[0].splitlines())
    marks = {
        line[0]: {name: mark for name, mark in zip(header, line[1:], strict=True) if mark != "-"} for line in lines
    }
    assert marks["wan"] == {"hf": "yes", MM: "yes"} | dict.fromkeys(("layerzero", "dcp", "fsdp", "deepspeed"), "read")
    assert not {MM, "layerzero"} & set(marks["llama"])


def test_a_config_put_beside_the_record_wins(tmp_path):
    fastconv.convert(DATA / "mm-cogvideox/hf", folder := tmp_path / "mm", MM)
    shutil.copy(DATA / "mm-cogvideox/hf/config.json", folder)
    assert not fastconv.plan(folder, "hf").notes.warnings
    edit_json(folder / "config.json", norm_eps=0.5)
    fastconv.convert(folder, tmp_path / "hf", "hf")
    assert read_json(tmp_path / "hf/config.json")["norm_eps"] == 0.5
