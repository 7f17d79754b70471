"""HunyuanVideo under Tencent's own names. It has two kinds of block, and no pipeline parallelism."""

from fastconv.families.measured import Measured
from fastconv.families.video.axes import FACTORS, HEADS, HIDDEN
from fastconv.families.video.rows import SAME, Rows, blocks, joined, module, tables, tensor
from fastconv.planning.table import Row, linear

_QKV = "(three [head] channel)"


def _timestep(key: str) -> Rows:
    return joined(
        module(f"{key}.mlp.0", f"{key}.time_embed.0", "dim", "freq"),
        module(f"{key}.mlp.2", f"{key}.time_embed.2", "dim", HIDDEN),
    )


def _stream(name: str) -> Rows:
    return joined(
        module(f"{name}_mod.linear",         SAME, "[six dim]", HIDDEN),
        module(f"{name}_attn_qkv",           SAME, _QKV, "dim"),
        tensor(f"{name}_attn_q_norm.weight", SAME, "channel"),
        tensor(f"{name}_attn_k_norm.weight", SAME, "channel"),
        module(f"{name}_attn_proj",          SAME, "dim", HEADS),
        module(f"{name}_mlp.fc1",            SAME, "[ffn]", "dim"),
        module(f"{name}_mlp.fc2",            SAME, "dim", "[ffn]"),
    )  # fmt: skip


_SINGLE_OUT = [Row("linear2.weight", "linear2_*.weight", "dim (attn: [head] channel | mlp: [ffn])")]

_TABLES = tables(
    module("img_in.proj", SAME, "dim", "in patch_t patch_h patch_w"),
    _timestep("time_in"),
    _timestep("guidance_in"),
    _timestep("txt_in.t_embedder"),
    module("vector_in.in_layer",         "vector_in.fc1", "[head channel]", "vector"),
    module("vector_in.out_layer",        "vector_in.fc2", "dim", "[head channel]"),
    module("txt_in.input_embedder",      SAME,            "dim", "text"),
    module("txt_in.c_embedder.linear_1", SAME,            "dim", "text"),
    module("txt_in.c_embedder.linear_2", SAME,            "dim", HIDDEN),
    blocks(
        "txt_in.individual_token_refiner.blocks.{refiner}", SAME,
        module("norm1",              SAME, "dim"),
        module("self_attn_qkv",      SAME, "(three head channel)", "dim"),
        module("self_attn_proj",     SAME, "dim", HIDDEN),
        module("norm2",              SAME, "dim"),
        module("mlp.fc1",            SAME, "refiner_ffn", "dim"),
        module("mlp.fc2",            SAME, "dim", "refiner_ffn"),
        module("adaLN_modulation.1", SAME, "(two dim)", HIDDEN),
    ),
    blocks("double_blocks.{double}", SAME, _stream("img"), _stream("txt")),
    blocks(
        "single_blocks.{single}", SAME,
        Rows(linear("linear1", "linear1_*", "(qkv: three head channel | mlp: ffn)", "dim")),
        Rows(mm=linear("linear1_qkv", "linear1_qkv", _QKV, "dim")),
        Rows(mm=linear("linear1_mlp", "linear1_mlp", "[ffn]", "dim")),
        Rows(_SINGLE_OUT, _SINGLE_OUT),
        tensor("linear2.bias",      SAME, "dim"),
        tensor("q_norm.weight",     SAME, "channel"),
        tensor("k_norm.weight",     SAME, "channel"),
        module("modulation.linear", SAME, "[three dim]", HIDDEN),
    ),
    module("final_layer.linear",             "proj_out",           "[patch_t patch_h patch_w out]", "dim"),
    module("final_layer.adaLN_modulation.1", "adaLN_modulation.1", "[two dim]", HIDDEN),
)  # fmt: skip

FAMILY = Measured(
    "hunyuanvideo",
    model_types=("HYVideoDiffusionTransformer",),
    tables=_TABLES,
    settings={
        "hidden_size": "dim",
        "heads_num": "head",
        "mm_double_blocks_depth": "double",
        "mm_single_blocks_depth": "single",
        "in_channels": "in",
        "out_channels": "out",
        "patch_size": ("patch_t", "patch_h", "patch_w"),
    },
    sizes=FACTORS,
    optional={"guidance_in.*": "guidance_embed"},
    needs_config=False,
)
