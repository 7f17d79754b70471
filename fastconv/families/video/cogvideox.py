"""CogVideoX. Version 1.5 differs in its patch embedding, which is a linear layer that also spans time."""

from collections.abc import Mapping

from fastconv.families.base import Family
from fastconv.families.measured import Measured
from fastconv.families.video.axes import FACTORS, HEADS, HIDDEN, SETTINGS
from fastconv.families.video.rows import SAME, Rows, blocks, module, on_stage, tables
from fastconv.planning.table import Drop, Row, linear

_QKV = "(to_q: [head] channel | to_k: [head] channel | to_v: [head] channel)"
# Each norm's shift, scale and gate for the video, then each one's for the text.
_MODULATION = "[two (norm1: three dim | norm2: three dim)]"

_BLOCKS = blocks(
    "transformer_blocks.{layer}", "videodit_blocks.{local_layer}",
    *(Rows(linear(f"norm{n}.linear", f"norm{n}.linear", "(two three dim)", "time")) for n in "12"),
    Rows(mm=linear("scale_shift_table.1", "*.linear", _MODULATION, "time")),
    *(Rows(linear(f"attn1.to_{name}", f"attn1.to_{name}", HIDDEN, "dim")) for name in "qkv"),
    Rows(mm=linear("self_atten.proj_qkv", "attn1.*", _QKV, "dim")),
    module("attn1.to_out.0", "self_atten.proj_out", "dim", HEADS),
    module("attn1.norm_q",   "self_atten.q_norm",   "channel"),
    module("attn1.norm_k",   "self_atten.k_norm",   "channel"),
    module("norm1.norm",     "norm1",               "dim"),
    module("norm2.norm",     "norm2",               "dim"),
    module("ff.net.0.proj",  SAME,                  "[ffn]", "dim"),
    module("ff.net.2",       SAME,                  "dim", "[ffn]"),
)  # fmt: skip

# Checkpoints made from the authors' SAT release may have these. Nothing confirms that their `pos_embedding` is laid
# out as diffusers' learned one, so the two are different parts, and neither crosses to the other format.
_SAT_TENSORS = ("pos_embed.freqs_cos", "pos_embed.freqs_sin", "pos_embed.pos_embedding")
_LEARNED = "patch_embed.pos_embedding"


def _family(name: str, patch: str, sizes: Mapping[str, int], optional: Mapping[str, str]) -> Family:
    first = on_stage(
        "first",
        module("patch_embed.proj",        SAME,                      "dim", patch),
        module("patch_embed.text_proj",   "caption_projection",      "dim", "text"),
        module("time_embedding.linear_1", "time_embed.time_embed.0", "time", HIDDEN),
        module("time_embedding.linear_2", "time_embed.time_embed.2", "time", "time_in"),
        module("ofs_embedding.linear_1",  "ofs_embed.0",             "ofs", "ofs_in"),
        module("ofs_embedding.linear_2",  "ofs_embed.2",             "ofs", "ofs_in"),
        Rows([Row(_LEARNED, _LEARNED, "...")]),
        Rows(mm=[Row(key, key, "...") for key in _SAT_TENSORS]),
    )  # fmt: skip
    last = on_stage(
        "last",
        module("norm_final",      SAME,                 "dim"),
        module("norm_out.linear", "adaLN_modulation.1", "[two dim]", "time"),
        module("norm_out.norm",   "norm_out",           "dim"),
        module("proj_out",        "proj_out_linear",    "(patch_t patch_h patch_w out)", "dim"),
    )  # fmt: skip
    return Measured(
        name,
        model_types=("CogVideoXTransformer3DModel",),
        tables=tables(first, _BLOCKS, last, drops=[Drop("pos_embed.freqs_*", "follows from the config")]),
        settings={
            **SETTINGS,
            "patch_size": "patch_h patch_w",
            "patch_size_t": "patch_t",
            "text_embed_dim": "text",
            "time_embed_dim": "time",
            "ofs_embed_dim": "ofs",
        },
        sizes={**FACTORS, **sizes},
        optional={
            "ofs_embedding.*": "ofs_embed_dim",
            _LEARNED: "use_learned_positional_embeddings",
            "*.to_[qkv].bias": "attention_bias",
            "*.norm.* norm_final.*": "norm_elementwise_affine",
            **dict.fromkeys(_SAT_TENSORS),
            **optional,
        },
        guesses=("patch_t", "patch_h", "patch_w"),
    )


COGVIDEOX = _family("cogvideox", "in patch_h patch_w", {"patch_t": 1}, {"patch_embed.proj.bias": "patch_bias"})
COGVIDEOX_1_5 = _family("cogvideox-1.5", "(in patch_t patch_h patch_w)", {}, {"patch_embed.proj.*": "patch_size_t"})
