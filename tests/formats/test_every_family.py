"""Every family, a registered one included, goes through every format that holds it and comes back bit for bit."""

import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastconv
from fastconv import Row, families
from fastconv.arguments import Origin
from fastconv.blocks import Block, Kind, Transform, attention, mlp, norms
from fastconv.formats import all_formats
from fastconv.pipeline.target import holds
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.families import tiny_model
from tests.support.models import save_hf, write_llama, write_with_transformers

OPTIONS = {"gguf": {"no_vocab": True}}
VIDEO = {
    "cogvideox": "mm-cogvideox",
    "hunyuanvideo": "mm-hunyuanvideo",
    "opensoraplan-v1.3": "mm-opensoraplan",
    "stepvideo": "mm-stepvideo",
    "wan": "mm-wan-i2v",
}
NOT_IN_GGUF = re.compile("vision|visual|projector|pooler")
GAIN = "model.layers.{layer}.gain.weight"


@pytest.fixture
def registered():
    """A Llama with one more matrix in each layer, of which Megatron stores the double."""
    gain = Block([Row(GAIN, "gain.weight", "two dim", kind=Kind.OTHER)], {"two": 2})
    double = Transform("2x", lambda value: value * 2, lambda value: value / 2)
    rows = {
        "megatron": [Row("decoder.layers.{local_layer}.gain", "gain.weight", "two dim", transform=double)],
        "vllm": [Row(GAIN, "gain.weight", "two [dim]")],
    }
    fastconv.register("gained", rows, blocks=lambda config: [norms(), attention(config), mlp(config), gain])
    yield
    families.REGISTERED.pop()


def write_gained(folder):
    tensors = write_llama(folder, model_type="gained", max_position_embeddings=64, rms_norm_eps=1e-6, rope_theta=1e4)
    tensors |= {GAIN.format(layer=layer): torch.rand(2, 48).bfloat16() for layer in range(2)}
    save_hf(folder, read_json(folder / "config.json"), tensors)
    return tensors


def released(family, folder):
    if family in VIDEO:
        return DATA / VIDEO[family] / "hf"
    saved = folder / "saved"
    if family == "gained":
        write_gained(saved)
    elif family == "cogvideox-1.5":  # Its patches also span time, and pass through a linear layer.
        older = DATA / "mm-cogvideox/hf"
        tensors = {key: tensor.flatten(1) if tensor.ndim == 4 else tensor for key, tensor in read_hf(older).items()}
        save_hf(saved, read_json(older / "config.json") | {"patch_size_t": 1}, tensors)
    elif family == "bloom":
        write_with_transformers(saved, family)
    elif family == "kimi_k2":
        tiny_model("deepseek_v3").save_pretrained(saved)
        edit_json(saved / "config.json", model_type=family)
    else:
        tiny_model(family).save_pretrained(saved)
    fastconv.convert(saved, folder / "released", "hf", sync=False)
    return folder / "released"


def text_only(tensors):
    """What is left without a tower, or BERT's pooler."""
    return {key.replace("language_model.", ""): t for key, t in tensors.items() if not NOT_IN_GGUF.search(key)}


@pytest.mark.parametrize("name", [*families.FAMILIES, "gained"])
def test_a_family_comes_back_from_every_format_that_holds_it(name, registered, tmp_path):
    source, family = released(name, tmp_path), families.family_named(name)
    formats = [format for format in all_formats() if format.writable and holds(format, family)]
    wanted, layers = read_hf(source), Origin(source).open(None, None).weights.model.counts.get("layer", 1)

    assert len(formats) > 1
    for format in formats:
        layout = {"pp": layers} if "pp" in format.axes and name != "gemma4" else {}  # Megatron cannot stage it.
        folder = tmp_path / format.name
        # The tiny models have odd settings, which only the record can carry.
        keywords = {"options": OPTIONS.get(format.name), "accept": "lost-settings", "sync": False}
        fastconv.convert(source, folder, format.name, **layout, **keywords)

        is_partial = format.name == "gguf" and not any(folder.glob("mmproj*"))
        assert_same_tensors(fastconv.load(folder), text_only(wanted) if is_partial else wanted)


def test_a_registered_row_is_stacked_and_transformed_for_torch_dist(registered, tmp_path):
    from torch.distributed.checkpoint import load

    tensors = write_gained(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "dist", "megatron-dist", pp=2, verify=True)

    stored = {"decoder.layers.gain": torch.zeros(2, 2, 48, dtype=torch.bfloat16)}
    load(stored, checkpoint_id=tmp_path / "dist/release", no_dist=True)
    assert_same_bits(stored["decoder.layers.gain"], torch.stack([tensors[GAIN.format(layer=n)] * 2 for n in range(2)]))


def test_a_transform_of_a_state_dict_gives_fp32_where_it_would_round(registered, tmp_path):
    tensors = {key: tensor.half() for key, tensor in write_gained(tmp_path).items()}
    tensors[GAIN.format(layer=0)] = torch.full((2, 48), 60_000.0).half()

    stored = fastconv.convert_state_dict(tensors, tmp_path / "config.json", to="megatron")

    assert_same_bits(stored["decoder.layers.0.gain"], torch.full((2, 48), 120_000.0))


def test_a_row_that_states_another_role_is_not_quantized(registered, tmp_path):
    write_gained(tmp_path / "hf")

    stored = fastconv.load(tmp_path / "hf", quant="fp8")

    assert stored[GAIN.format(layer=0)].dtype == torch.bfloat16
    assert stored["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


def test_mambas_decay_is_stored_as_vllm_holds_it_and_a_damaged_one_is_refused(tmp_path):
    source, key = released("nemotron_h", tmp_path), "model.layers.0.mixer.A"
    fastconv.convert(source, tmp_path / "vllm", "vllm", tp=2, verify=True)
    file = tmp_path / "vllm/model-rank-1-part-0.safetensors"
    stored = load_file(file)

    trained = read_hf(source)["backbone.layers.0.mixer.A_log"]
    assert_same_bits(stored[key], -trained[6:].double().exp().float())
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file(
        {name: tensor.abs() if name == key else tensor.clone() for name, tensor in stored.items()}, file, metadata
    )
    with pytest.raises(fastconv.FastconvError, match=r"mixer.A is stored as -exp\(x\)"):
        fastconv.convert(tmp_path / "vllm", tmp_path / "back", "hf")
    assert not (tmp_path / "back").exists()
