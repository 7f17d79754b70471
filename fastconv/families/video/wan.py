"""Wan 2.1, text to video and image to video. MindSpeed-MM only renames, and has no tensor parallelism for it."""

from fastconv.families.measured import Measured
from fastconv.families.video.axes import FACTORS, HIDDEN, SETTINGS
from fastconv.families.video.rows import SAME, Rows, blocks, joined, module, on_stage, tables, tensor

_TEXT, _TIME, _IMAGE = (f"condition_embedder.{kind}_embedder" for kind in ("text", "time", "image"))


def _attention(key: str, mm_key: str) -> Rows:
    return joined(
        *(module(f"{key}.to_{name}", f"{mm_key}.proj_{name}", HIDDEN, "dim") for name in "qkv"),
        module(f"{key}.to_out.0", f"{mm_key}.proj_out", "dim", HIDDEN),
        *(tensor(f"{key}.norm_{name}.weight", f"{mm_key}.{name}_norm.weight", HIDDEN) for name in "qk"),
    )


_TABLES = tables(
    on_stage(
        "first",
        module("patch_embedding",              SAME,                      "dim", "in patch_t patch_h patch_w"),
        module(f"{_TEXT}.linear_1",            "text_embedding.linear_1", "dim", "text"),
        module(f"{_TEXT}.linear_2",            "text_embedding.linear_2", "dim", HIDDEN),
        module(f"{_TIME}.linear_1",            "time_embedding.0",        "dim", "freq"),
        module(f"{_TIME}.linear_2",            "time_embedding.2",        "dim", HIDDEN),
        module("condition_embedder.time_proj", "time_projection.1",       "(six dim)", HIDDEN),
        module(f"{_IMAGE}.norm1",              "img_emb.proj.0",          "image"),
        module(f"{_IMAGE}.ff.net.0.proj",      "img_emb.proj.1",          "image_ffn", "image"),
        module(f"{_IMAGE}.ff.net.2",           "img_emb.proj.3",          "dim", "image_ffn"),
        module(f"{_IMAGE}.norm2",              "img_emb.proj.4",          "dim"),
        tensor(f"{_IMAGE}.pos_embed",          "img_emb.emb_pos",         "1 image_token image"),
    ),
    blocks(
        "blocks.{layer}", "blocks.{local_layer}",
        tensor("scale_shift_table",         "modulation",                   "1 six dim"),
        _attention("attn1", "self_attn"),
        _attention("attn2", "cross_attn"),
        module("attn2.add_k_proj",          "cross_attn.k_img",             HIDDEN, "added"),
        module("attn2.add_v_proj",          "cross_attn.v_img",             HIDDEN, "added"),
        tensor("attn2.norm_added_k.weight", "cross_attn.k_norm_img.weight", HIDDEN),
        tensor("attn2.norm_added_q.weight", SAME,                           "..."),  # In some releases; unused.
        module("norm2",                     "norm3",                        "dim"),
        module("ffn.net.0.proj",            "ffn.0",                        "ffn", "dim"),
        module("ffn.net.2",                 "ffn.2",                        "dim", "ffn"),
    ),
    on_stage(
        "last",
        tensor("scale_shift_table", "head.modulation", "1 two dim"),
        module("proj_out",          "head.head",       "(patch_t patch_h patch_w out)", "dim"),
    ),
)  # fmt: skip

FAMILY = Measured(
    "wan",
    model_types=("WanTransformer3DModel",),
    tables=_TABLES,
    settings={
        **SETTINGS,
        "patch_size": ("patch_t", "patch_h", "patch_w"),
        "ffn_dim": "ffn",
        "text_dim": "text",
        "freq_dim": "freq",
        "image_dim": "image",
        "added_kv_proj_dim": "added",
        "pos_embed_seq_len": "image_token",
    },
    sizes=FACTORS,
    optional={
        f"{_IMAGE}.norm* {_IMAGE}.ff.*": "image_dim",
        f"{_IMAGE}.pos_embed": "pos_embed_seq_len",
        "*.add_?_proj.* *.norm_added_k.*": "added_kv_proj_dim",
        "*.norm_added_q.*": None,
        "blocks.norm2.*": "cross_attn_norm",
    },
    guesses=("channel",),
)
