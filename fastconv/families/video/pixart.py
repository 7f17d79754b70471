"""Open-Sora-Plan 1.3 and StepVideo, which keep PixArt's embeddings and output layer."""

from fastconv.families.measured import Measured
from fastconv.families.video.axes import FACTORS, HEADS, HIDDEN, SETTINGS
from fastconv.families.video.rows import SAME, Rows, blocks, joined, module, on_stage, tables, tensor

_SETTINGS = {**SETTINGS, "patch_size": "patch_h patch_w"}
_EMBEDDINGS = joined(
    module("pos_embed.proj",                              SAME, "dim", "in patch_h patch_w"),
    module("adaln_single.emb.timestep_embedder.linear_1", SAME, "dim", "freq"),
    module("adaln_single.emb.timestep_embedder.linear_2", SAME, "dim", HIDDEN),
    module("caption_projection.linear_1",                 SAME, "dim", "caption"),
    module("caption_projection.linear_2",                 SAME, "dim", HIDDEN),
)  # fmt: skip
_BLOCK_END = joined(
    module("ff.net.0.proj",     SAME, "[ffn]", "dim"),
    module("ff.net.2",          SAME, "dim", "[ffn]"),
    tensor("scale_shift_table", SAME, "six dim"),
)  # fmt: skip


def _output(rows: str) -> Rows:
    return on_stage("last", tensor("scale_shift_table", SAME, "two dim"), module("proj_out", SAME, rows, "dim"))


def _attention(key: str, mm_key: str, context: str) -> Rows:
    return joined(
        module(f"{key}.to_q",     f"{mm_key}.proj_q",   HEADS, "dim"),
        module(f"{key}.to_k",     f"{mm_key}.proj_k",   HEADS, context),
        module(f"{key}.to_v",     f"{mm_key}.proj_v",   HEADS, context),
        module(f"{key}.to_out.0", f"{mm_key}.proj_out", "dim", HEADS),
    )  # fmt: skip


OPEN_SORA_PLAN = Measured(
    "opensoraplan-v1.3",
    model_types=("OpenSoraT2V_v1_3",),
    tables=tables(
        on_stage("first", _EMBEDDINGS, module("adaln_single.linear", SAME, "(six dim)", HIDDEN)),
        blocks(
            "transformer_blocks.{layer}",
            "videodit_sparse_blocks.{local_layer}",
            _attention("attn1", "self_atten", "dim"),
            _attention("attn2", "cross_atten", "context"),
            _BLOCK_END,
        ),
        _output("(patch_t patch_h patch_w out)"),
    ),
    settings={**_SETTINGS, "patch_size_t": "patch_t", "cross_attention_dim": "context", "caption_channels": "caption"},
    sizes=FACTORS,
    optional={"*.to_[qkv].bias": "attention_bias"},
    guesses=("channel", "patch_t"),
)

# The release interleaves its fused projections by head, and MindSpeed-MM stacks them on each rank.
_STEP_BLOCKS = blocks(
    "transformer_blocks.{layer}", "transformer_blocks.{local_layer}",
    module("attn1.wqkv", "attn1.proj_qkv", "(head three channel)", "dim", mm_rows="(three [head] channel)"),
    module("attn2.wq",   "attn2.proj_q",   HEADS, "dim"),
    module("attn2.wkv",  "attn2.proj_kv",  "(head two channel)", "dim", mm_rows="(two [head] channel)"),
    *(module(f"attn{n}.wo", f"attn{n}.proj_out", "dim", HEADS) for n in "12"),
    *(tensor(f"attn{n}.{name}_norm.weight", SAME, "channel") for n in "12" for name in "qk"),
    *(module(f"norm{n}", SAME, "dim") for n in "12"),
    _BLOCK_END,
)  # fmt: skip

STEP_VIDEO = Measured(
    "stepvideo",
    model_types=("StepVideoModel",),
    tables=tables(
        on_stage(
            "first",
            _EMBEDDINGS,
            module("adaln_single.linear", SAME, "[six dim]", HIDDEN),
            module("clip_projection", SAME, "dim", "clip"),
        ),
        _STEP_BLOCKS,
        _output("(patch_h patch_w out)"),
    ),
    settings={**_SETTINGS, "caption_channels": ("caption", "clip")},
    sizes=FACTORS,
    optional=dict.fromkeys(["*.attn1.w*.bias", "*.attn2.w*.bias", "*.ff.*.bias"]),
    needs_config=False,
)
