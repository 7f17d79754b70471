"""Adapters and runs in the folders that tools leave, and what comes along with a merge."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf
from tests.support.command import refusal
from tests.support.models import write_adapter, write_llama

MODULE = "model.layers.0.self_attn.o_proj"
WEIGHT = f"{MODULE}.weight"


@pytest.fixture
def base(tmp_path):
    write_llama(tmp_path / "hf", torch.float32)
    return tmp_path / "hf"


def update_of(adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    return 2 * tensors[f"base_model.model.{MODULE}.lora_B.weight"] @ tensors[f"base_model.model.{MODULE}.lora_A.weight"]


def assert_merged(tensors, base, *updates):
    want = read_hf(base)
    torch.testing.assert_close(tensors, want | {WEIGHT: want[WEIGHT] + sum(updates)})


def inspect(*arguments):
    done = CliRunner().invoke(app, ["inspect", *map(str, arguments)])
    assert done.exit_code == 0, done.exception
    return done.stdout


def test_a_folders_own_adapter_is_merged_as_transformers_applies_it(base, tmp_path):
    write_adapter(base)
    edit_json(base / "adapter_config.json", target_modules=[MODULE])
    (base / "README.md").write_text("The base model.")

    report = fastconv.convert(base, tmp_path / "out", "hf", verify=True)

    ids = torch.arange(9)[None]
    want, got = (transformers.AutoModelForCausalLM.from_pretrained(path)(ids) for path in (base, tmp_path / "out"))
    torch.testing.assert_close(got.logits, want.logits, atol=1e-2, rtol=1e-3)
    assert report.remarks == [f"the adapter in {base} is merged."]
    assert "README.md" in report.dropped and not (tmp_path / "out/README.md").exists()


def test_a_folders_own_adapter_is_merged_once_or_on_request_not_at_all(base):
    plain = read_hf(base)
    update = update_of(write_adapter(base))
    torch.testing.assert_close(fastconv.load(base, lora=base)[WEIGHT], plain[WEIGHT] + update)
    assert_same_tensors(fastconv.load(base, src_options={"adapter": "ignore"}), plain)


def test_an_adapter_that_the_weights_may_include_is_asked_about(base):
    plain = read_hf(base)
    update = update_of(write_adapter(base))
    (base / "adapter_model.pt").touch()  # As torchtune leaves it, beside merged weights.
    assert "--src-opt adapter=ignore" in refusal(base)
    torch.testing.assert_close(fastconv.load(base, src_options={"adapter": "merge"})[WEIGHT], plain[WEIGHT] + update)


def test_several_adapters_merge_in_order(base, tmp_path):
    first, second = write_adapter(tmp_path / "first", 1), write_adapter(tmp_path / "second", 2)
    updates = update_of(first), update_of(second)
    assert_merged(fastconv.load(base, lora=[first, second, first]), base, *updates, updates[0])
    assert "several --lora" in refusal(base, lora=[first, second], lora_alpha=3)

    for adapter, value in ((first, 1.0), (second, 2.0)):
        tensors = {key: tensor.clone() for key, tensor in load_file(adapter / "adapter_model.safetensors").items()}
        tensors["base_model.model.model.norm.weight"] = torch.full((48,), value)
        save_file(tensors, adapter / "adapter_model.safetensors")
    flags = ["--to", "hf", "--lora", str(second), "--lora", str(first)]
    assert CliRunner().invoke(app, ["convert", str(base), str(tmp_path / "out"), *flags]).exit_code == 0
    merged = read_hf(tmp_path / "out")
    torch.testing.assert_close(merged[WEIGHT], read_hf(base)[WEIGHT] + sum(updates))
    assert merged["model.norm.weight"].tolist() == [1.0] * 48


def test_trainers_output_folder_stands_for_its_highest_step_until_it_has_a_final_model(tmp_path):
    run = tmp_path / "run"
    steps = {step: write_llama(run / f"checkpoint-{step}", seed=step) for step in (900, 1000)}
    assert_same_tensors(fastconv.load(run), steps[1000])

    (run / "checkpoint-1100").mkdir()
    assert "checkpoint-1000 itself" in refusal(run)

    final = write_llama(run)
    assert_same_tensors(fastconv.load(run), final)


def test_trainers_output_folder_of_adapters_is_a_source_and_an_adapter(base, tmp_path):
    (run := tmp_path / "run").mkdir()
    for step in (900, 1000):
        last = write_adapter(run / f"checkpoint-{step}", step)
        edit_json(last / "adapter_config.json", base_model_name_or_path=str(base))
    assert_merged(fastconv.load(run), base, update_of(last))
    assert_merged(fastconv.load(base, lora=run), base, update_of(last))


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<end>", "added_tokens_decoder": {"7": {"content": "<end>"}}}},
        {
            "tokenizer_config.json": {"eos_token": {"content": "<end>"}},
            "tokenizer.json": {"added_tokens": [{"id": 7, "content": "<end>"}]},
        },
        {"special_tokens_map.json": {"eos_token": "<end>"}, "tokenizer.json": {"model": {"vocab": {"<end>": 7}}}},
    ],
)
@pytest.mark.parametrize(("stops", "want"), [(None, [7, 2]), (3, [7, 3]), ([3, 7], [3, 7])])
def test_the_merged_model_also_stops_where_the_adapters_tokenizer_ends(files, stops, want, base, tmp_path):
    edit_json(base / "config.json", eos_token_id=2)
    if stops is not None:
        (base / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    adapter = write_adapter(tmp_path / "adapter")
    for name, content in files.items():
        (adapter / name).write_text(json.dumps(content))

    fastconv.convert(base, tmp_path / "out", "hf", lora=adapter, sync=False)

    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == want


def write_mlx(folder, base, tensors, kind="lora", **parameters):
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    parameters = {"rank": 2, "scale": 20.0, "dropout": 0.0} | parameters
    settings = {"model": str(base), "fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def test_mlxs_adapters_are_merged(base, tmp_path):
    a, b, lengths = torch.randn(48, 2) / 8, torch.randn(2, 48) / 8, torch.rand(48)
    factors = {f"{MODULE}.lora_a": a, f"{MODULE}.lora_b": b}
    assert_merged(fastconv.load(write_mlx(tmp_path / "lora", base, factors)), base, 20 * (a @ b).T)

    dora = write_mlx(tmp_path / "dora", base, factors | {f"{MODULE}.m": lengths}, "dora")
    total = read_hf(base)[WEIGHT] + 20 * (a @ b).T
    torch.testing.assert_close(fastconv.load(base, lora=dora)[WEIGHT], total * (lengths / total.norm(dim=1))[:, None])

    assert "--lora-alpha" in refusal(write_mlx(tmp_path / "early", base, factors, alpha=16))
    assert "mlx_lm.fuse" in refusal(write_mlx(tmp_path / "full", base, {WEIGHT: total}, "full"))


@pytest.mark.parametrize(
    ("name", "tool"), [("adapter_model.pt", "torchtune"), ("pytorch_lora_weights.safetensors", "diffusers")]
)
def test_adapters_that_are_not_read_are_named_for_their_tool(name, tool, base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").rename(adapter / name)
    assert tool in refusal(adapter)
    assert tool in refusal(base, lora=adapter)
    assert tool in refusal(base, lora=adapter / name)


def test_inspect_describes_an_adapter_with_or_without_its_base(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    assert "o_proj (1)" in inspect(adapter)

    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    facts = json.loads(inspect(adapter, "--json"))
    assert facts["family"] == "llama"
    want = {"base": str(base), "ranks": [2], "scales": [2.0], "updates": {"o_proj": 1}, "parameters": 192}
    assert want.items() <= facts["adapter"].items()


def test_mlxs_quantized_weights_are_named(base):
    edit_json(base / "config.json", quantization_config={"group_size": 32, "bits": 4, "mode": "affine"})
    assert "MLX" in refusal(base, dtype="bf16")


def test_a_model_with_code_of_its_own_is_merged_unless_a_guessed_tie_would_matter(base, tmp_path):
    edit_json(base / "config.json", model_type="own_code", architectures=["OwnForCausalLM"])
    adapter = write_adapter(tmp_path / "adapter")
    assert_merged(fastconv.load(base, lora=adapter), base, update_of(adapter))

    save_file({"base_model.model.lm_head.weight": torch.ones(104, 48)}, adapter / "adapter_model.safetensors")
    assert "--accept guesses" in refusal(base, lora=adapter)
