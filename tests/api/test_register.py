"""`fastconv.register`, through the examples in the manual."""

import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fastconv
from fastconv import Row, blocks
from fastconv.families import REGISTERED
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_files, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import save_hf, write_llama
from tests.support.video import load_rank

PAGE = (Path(__file__).resolve().parents[2] / "docs/adding-a-format.md").read_text()
LANGUAGE_MODEL, EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def _forget_families():
    before = list(REGISTERED)
    yield
    REGISTERED[:] = before


def register_example():
    exec(f"{EXAMPLE}\nregister()", {})


@pytest.fixture
def release(tmp_path):
    layer = {"qkv": (4 * 3 * 5, 7), "gate": (6, 7), "up": (6, 7), "down": (7, 6)}
    shapes = {f"layers.{n}.{name}.weight": shape for n in range(3) for name, shape in layer.items()}
    shapes |= {"embed.weight": (7, 9), "class_token": (1, 1, 7), "out.weight": (9, 7), "rope.inv_freq": (2,)}
    generator, folder = torch.Generator().manual_seed(0), tmp_path / "release"
    folder.mkdir()
    tensors = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    (folder / "config.json").write_text('{"_class_name": "TinyDiT", "num_layers": 3, "num_heads": 4}')
    return folder


def assert_last_rank_is_right(folder, release):
    source = read_hf(release)
    want = {
        "blocks.0.proj_qkv.weight": source["layers.2.qkv.weight"].view(4, 3, 5, 7)[2:].transpose(0, 1).reshape(30, 7),
        "blocks.0.fc1.weight": torch.cat([source["layers.2.gate.weight"][3:], source["layers.2.up.weight"][3:]]),
        "blocks.0.fc2.weight": source["layers.2.down.weight"][:, 3:],
        "proj_out.weight": source["out.weight"],
    }
    assert_same_tensors(load_rank(folder, "01_001")["model"], want)


def test_the_example_converts_both_ways(release, tmp_path):
    assert "no table for TinyDiT" in refusal(release, "mindspeed-mm")
    register_example()
    register_example()

    fastconv.convert(release, tmp_path / "mm", "mindspeed-mm", tp=2, pp_layers=[2, 1])
    fastconv.convert(tmp_path / "mm", tmp_path / "back", "hf")

    assert_last_rank_is_right(tmp_path / "mm", release)
    kept = {key: tensor for key, tensor in read_hf(release).items() if key != "rope.inv_freq"}
    assert_same_tensors(read_hf(tmp_path / "back"), kept)


def test_a_language_model_with_mixed_layers_goes_to_vllm_and_back(tmp_path):
    case = DATA / "families/deepseek-v3"  # The same tensors, and so the same files from vLLM.
    tensors = {key.replace("model.norm.", "model.ln_f."): tensor for key, tensor in read_hf(case / "hf").items()}
    save_hf(tmp_path / "hf", read_json(case / "hf/config.json") | {"model_type": "my_moe"}, tensors)
    assert "no table for my_moe" in refusal(tmp_path / "hf", "vllm")
    assert len(LANGUAGE_MODEL.splitlines()) < 40
    exec(f"{LANGUAGE_MODEL}\nregister()\nregister()", {})

    fastconv.convert(tmp_path / "hf", tmp_path / "vllm", "vllm", tp=2)

    assert_same_tensors(read_files(tmp_path / "vllm"), read_files(case / "vllm-tp2"))
    assert_same_tensors(fastconv.load(tmp_path / "vllm"), tensors)


@pytest.mark.parametrize("to", ["meta", "mistral", "nanotron", "rtp-llm", "torchtune", "vllm", "megatron"])
def test_a_registered_language_model_brings_rows_to_any_format(to, tmp_path):
    tensors = write_llama(tmp_path / "hf", model_type="mine")
    write_llama(tmp_path / "llama")
    own = blocks.Dialect([Row("my_norm", "final_norm.weight", "dim")])
    fastconv.register(
        "mine",
        {to: own},
        blocks=lambda config: [blocks.norms(), blocks.attention(config), blocks.mlp(config)],
        defaults={"max_position_embeddings": 64},
    )

    got, usual = fastconv.load(tmp_path / "hf", to), fastconv.load(tmp_path / "llama", to)

    assert torch.equal(got.pop("my_norm"), tensors["model.norm.weight"])
    assert len(got) == len(usual) - 1
    assert_same_tensors(got, {key: usual[key] for key in got})


def usual_blocks(config):
    return [blocks.norms(), blocks.attention(config), blocks.mlp(config)]


def test_a_registered_family_inherits_neither_a_llamas_prefix_nor_its_settings(tmp_path):
    tensors = write_llama(tmp_path / "llama")
    sizes = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    config = {name: read_json(tmp_path / "llama/config.json")[name] for name in sizes.split()}
    renamed = {key.replace("model.", "backbone.", 1): tensor for key, tensor in tensors.items()}
    save_hf(tmp_path / "hf", config | {"model_type": "mine"}, renamed)
    fastconv.register("mine", {"hf": blocks.Dialect(renames={"model.": "backbone."})}, blocks=usual_blocks)

    fastconv.convert(tmp_path / "hf", tmp_path / "out", "hf", sync=False)

    assert_same_tensors(read_hf(tmp_path / "out"), renamed)
    assert not {"rope_theta", "rope_parameters", "hidden_act", "rms_norm_eps"} & set(
        read_json(tmp_path / "out/config.json")
    )
    assert "rms_norm_eps is missing" in refusal(tmp_path / "hf", "meta")


@pytest.mark.parametrize(
    "dialect",
    [
        blocks.dialects.InGguf(name="llama", interleaved=True),
        blocks.Dialect(settings={"name": "llama", "interleaved": True}),
    ],
)
def test_a_dialect_says_what_the_consumer_does_beside_the_rows_of_its_blocks(dialect, tmp_path):
    write_llama(tmp_path / "hf", model_type="mine", rms_norm_eps=1e-6, max_position_embeddings=64)
    write_llama(tmp_path / "llama")
    fastconv.register("mine", {"gguf": dialect}, blocks=usual_blocks)

    assert_same_tensors(fastconv.load(tmp_path / "hf", "gguf"), fastconv.load(tmp_path / "llama", "gguf"))


def test_a_blocks_dialect_for_another_format_is_refused(tmp_path):
    write_llama(tmp_path / "hf", model_type="mine")
    stray = blocks.Block(dialects={"megatron": blocks.dialects.InVllm(has_head=False)})
    fastconv.register("mine", {}, blocks=lambda config: [*usual_blocks(config), stray])

    assert "InVllm is a dialect for vllm, not for megatron" in refusal(tmp_path / "hf", "megatron")


def test_a_setting_of_its_own_goes_only_where_a_dialect_has_a_field_for_it(tmp_path):
    gain = blocks.Setting("gain", lambda entries, name: entries[name], usual=1)
    write_llama(tmp_path / "hf", model_type="mine", gain=3, rms_norm_eps=1e-5)
    fastconv.register(
        "mine",
        {"meta": blocks.Dialect(fields=[blocks.field("output_gain", gain)])},
        blocks=lambda config: [*usual_blocks(config), blocks.Block(fields=[blocks.field("gain", gain)])],
    )

    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", sync=False)

    assert read_json(tmp_path / "meta/params.json")["output_gain"] == 3
    assert "cannot hold gain=3" in refusal(tmp_path / "hf", "torchtune")


def test_a_feature_goes_only_where_a_dialect_has_it_built_in(tmp_path):
    write_llama(tmp_path / "hf", model_type="mine", rms_norm_eps=1e-5)
    fastconv.register(
        "mine",
        {"meta": blocks.Dialect(features=["scaled_logits", "absent"])},
        blocks=lambda config: [*usual_blocks(config), blocks.Block(features=["scaled_logits"])],
    )

    for to in ("hf", "vllm", "meta"):
        assert fastconv.convert(tmp_path / "hf", tmp_path / f"to-{to}", to, sync=False).warnings == []
    assert "cannot hold scaled_logits" in refusal(tmp_path / "hf", "torchtune")


def test_sizes_that_nothing_settles_are_not_guessed(release):
    register_example()
    edit_json(release / "config.json", num_heads=...)
    assert "do not settle channel, head" in refusal(release, "mindspeed-mm")


def run_with_plugin(tmp_path, code, *args):
    """Runs the command with `code` installed under the manual's entry point."""
    group, entry = re.search(r'```toml\n\[project.entry-points."(.*)"\]\n(.*)\n', PAGE).groups()
    info = tmp_path / "site/tiny_dit-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny-dit\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    (info.parent / "tiny_dit.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(info.parent), os.environ.get("PYTHONPATH")]))
    return run(*args, env=os.environ | {"PYTHONPATH": path})


def test_the_entry_point_reaches_the_command(release, tmp_path):
    flags = "--to", "mindspeed-mm", "--tp", 2, "--pp-layers", "2,1"
    result = run_with_plugin(tmp_path, EXAMPLE, "convert", release, tmp_path / "mm", *flags)
    assert result.returncode == 0, result.stderr
    assert_last_rank_is_right(tmp_path / "mm", release)
    assert "tiny-dit" in run_with_plugin(tmp_path, EXAMPLE, "formats").stdout


def test_a_broken_entry_point_is_named(tmp_path):
    result = run_with_plugin(tmp_path, "import not_installed", "formats")
    assert result.returncode == 2
    assert "tiny_dit:register" in result.stderr and "Traceback" not in result.stderr


W = Row("w", "w", "a b")


@pytest.mark.parametrize(
    ("tables", "keywords", "text"),
    [
        ({"mindspeed-mm": [W]}, {}, "expected a table for hf"),
        ({"hf": [W], "meta": [W]}, {}, "expected a table for hf"),
        ({"hf": [[W]]}, {}, "flat list"),
        ({"hf": [W, W]}, {}, "repeated"),
        ({"hf": [Row("w", "w", "(a b")]}, {}, "malformed"),
        ({"hf": [Row("w", "w", "dim dim")]}, {}, "axis twice"),
        ({"hf": [Row("w", "w", "(x: a | y: a)")]}, {}, "each part once"),
        ({"hf": [Row("w", "*", "a")]}, {}, "the part of w"),
        ({"hf": [Row("w.{local_layer}", "w", "a")]}, {}, "not allowed"),
        ({"hf": [Row("w.{layer}", "w", "a", "first")]}, {}, "stage"),
        ({"hf": [W], "mindspeed-mm": [Row("w", "w", "a c")]}, {}, "another row"),
        ({"hf": [W], "mindspeed-mm": [Row("w.{layer}", "w", "a b")]}, {}, "another row"),
        ({"hf": [W]}, {"settings": {"width": "c"}}, "no row uses"),
        ({"hf": [W]}, {"sizes": {"a": 0}}, "positive"),
        ({"hf": [W]}, {"optional": {"x.*": None}}, "matches no part"),
        ({"mindspeed-mm": [W]}, {"blocks": list}, "takes no rows for a language model"),
        ({"vllm": blocks.Dialect(settings={"has_heads": False})}, {"blocks": list}, "the setting has_heads"),
        ({"vllm": blocks.Dialect(settings={"has_head": "no"})}, {"blocks": list}, "must be a bool"),
        ({"meta": blocks.Dialect(settings={"ties": False})}, {"blocks": list}, "but meta has none"),
        ({"vllm": blocks.dialects.InGguf(name="mine")}, {"blocks": list}, "for gguf, not for vllm"),
        ({"vllm": blocks.dialects.InVllm(has_head="no")}, {"blocks": list}, "must be a bool"),
        ({}, {"blocks": list, "sizes": {"a": 1}}, "either blocks"),
        ({"hf": [W]}, {"name": "wan"}, "that name already"),
    ],
)
def test_a_faulty_table_is_refused_at_once(tables, keywords, text):
    with pytest.raises(fastconv.FastconvError, match=text):
        fastconv.register(**{"name": "faulty", "tables": tables, **keywords})
    assert "faulty" not in [family.name for family in REGISTERED]
