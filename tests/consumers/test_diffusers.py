"""Models that diffusers saved go through MindSpeed-MM's layouts, and must then compute the same in diffusers."""

import pytest
import torch

import fastconv
from tests.support.checkpoints import assert_same_bits, read_json
from tests.support.video import load_rank

SHARED = {"num_attention_heads": 4, "attention_head_dim": 12, "in_channels": 3, "out_channels": 5, "num_layers": 4}
WAN = SHARED | {"text_dim": 20, "freq_dim": 16, "ffn_dim": 40, "rope_max_seq_len": 32}
COG = SHARED | {"text_embed_dim": 20, "time_embed_dim": 10, "sample_frames": 5, "max_text_seq_length": 7}
COG |= {"sample_height": 4, "sample_width": 4}


def forward(model):
    for parameter in model.parameters():  # Loaded weights lie in the mapped file, and BLAS rounds by their alignment.
        parameter.data = parameter.data.clone()
    torch.manual_seed(1)
    video, keywords = torch.randn(1, 3, 2, 4, 4), {"encoder_hidden_states": torch.randn(1, 7, 20)}
    if "CogVideoX" in type(model).__name__:
        video = video.transpose(1, 2)
        keywords["ofs"] = torch.tensor([2.0])
    elif model.config.image_dim:  # The model takes the last 512 tokens for text.
        keywords = {
            "encoder_hidden_states": torch.randn(1, 512, 20),
            "encoder_hidden_states_image": torch.randn(2, 3, 10),
        }
    with torch.no_grad():
        return model(video, timestep=torch.tensor([500]), **keywords).sample


@pytest.mark.parametrize(
    ("name", "settings", "tp", "first_stage"),
    [
        ("Wan", WAN | {"cross_attn_norm": False}, (1, 1), "time_projection.1.weight"),
        ("Wan", WAN | {"image_dim": 10, "added_kv_proj_dim": 48, "pos_embed_seq_len": 6}, (1, 1), "img_emb.emb_pos"),
        ("CogVideoX", COG, (2, 4), "caption_projection.weight"),
        (
            "CogVideoX",
            COG | {"attention_bias": False, "norm_elementwise_affine": False, "patch_bias": False},
            (4, 1),
            "patch_embed.proj.weight",
        ),
        (
            "CogVideoX",
            COG
            | {"patch_size_t": 2, "ofs_embed_dim": 10, "patch_bias": False, "use_rotary_positional_embeddings": True},
            (4, 2),
            "ofs_embed.2.weight",
        ),
    ],
    ids=["wan-t2v", "wan-first-last-frame", "cogvideox", "cogvideox-no-biases", "cogvideox-1.5-i2v"],
)
def test_a_resplit_model_computes_the_same_in_diffusers(name, settings, tp, first_stage, tmp_path):
    import diffusers

    kind = getattr(diffusers, f"{name}Transformer3DModel")
    torch.manual_seed(0)
    original = kind(**settings).eval()
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    original.save_pretrained(tmp_path / "hf", max_shard_size="200KB")
    config = tmp_path / "hf/config.json"

    fastconv.convert(tmp_path / "hf", tmp_path / "a", "mindspeed-mm", tp=tp[0], pp_layers=[3, 1])
    assert first_stage in load_rank(tmp_path / "a", "00_000")["model"]
    (tmp_path / "a/fastconv.json").unlink()
    fastconv.convert(tmp_path / "a", tmp_path / "b", "mindspeed-mm", tp=tp[1], pp_layers=[[1, 0], [2, 1]])
    fastconv.convert(tmp_path / "b", tmp_path / "back", "hf", config=config, max_shard_size="150KB")

    loaded, info = kind.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(info.values()), info
    assert read_json(tmp_path / "back/config.json") == read_json(config)
    assert (tmp_path / "back/diffusion_pytorch_model.safetensors.index.json").exists()
    assert forward(original).isfinite().all()
    assert_same_bits(forward(loaded), forward(original))
