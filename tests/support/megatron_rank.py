"""One of two ranks of real megatron-core models on the CPU: `python -m tests.support.megatron_rank RANK FOLDER`.

For each checkpoint in FOLDER, it builds the model that the saved `args` describe and loads the weights strictly.
Rank 0 saves the logits as `logits.pt` in the checkpoint's folder. A pipeline is not run: its ranks save `same-N.pt`,
which says whether they hold what Megatron itself cuts from the checkpoint in `reference`.
"""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path
from unittest import mock

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_transformer_block_with_experimental_attention_variant_spec,
)
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.moe import moe_utils

from tests.support import transformer_engine

LAYOUT = ("tensor", "pipeline", "virtual_pipeline", "expert")


def run_without_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    torch.cuda.Stream = torch.cuda.stream = torch.cuda.current_stream = mock.MagicMock()
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
    ones = torch.ones  # The mask of a sliding window is made on "cuda" by name.
    torch.ones = lambda *args, device=None, **keywords: ones(*args, **keywords)
    transformer_engine.install()


def transformer_config(args):
    """As Megatron-LM's training script makes it."""
    given = vars(args)
    kind = MLATransformerConfig if given.get("multi_latent_attention") else TransformerConfig
    fields = {field.name for field in dataclasses.fields(kind)} - {"params_dtype", "bf16", "fp16"}
    config = kind(
        **{name: value for name, value in given.items() if name in fields},
        num_moe_experts=args.num_experts,
        num_layers_in_first_pipeline_stage=given.get("decoder_first_pipeline_num_layers"),
        num_layers_in_last_pipeline_stage=given.get("decoder_last_pipeline_num_layers"),
        gated_linear_unit=True,
        activation_func=quick_gelu if given.get("quick_geglu") else torch.nn.functional.silu,
        use_cpu_initialization=True,
        deterministic_mode=True,  # For the delta net in plain torch.
        pipeline_dtype=torch.float32,
    )
    if args.position_embedding_type == "yarn":
        vars(config).update(
            {f"yarn_{name}": given[name] for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
        )
        vars(config).update({name: value for name, value in given.items() if name.startswith("yarn_")})
    return config


def build(args, chunk):
    config, te = transformer_config(args), args.transformer_impl != "local"
    if config.experimental_attention_variant:
        spec = get_transformer_block_with_experimental_attention_variant_spec(config, vp_stage=chunk)
    else:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, te, args.normalization, vp_stage=chunk)
    prediction = None
    if args.mtp_num_layers and spec.layer_specs:
        prediction = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, te, vp_stage=chunk)
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        seq_len_interpolation_factor=getattr(args, "rotary_seq_len_interpolation_factor", None),
        mtp_block_spec=prediction,
        vp_stage=chunk,
    ).eval()


def saved_args(folder):
    return torch.load(min(folder.glob("release/**/*.pt")), weights_only=True)["args"]


def layout_of(args):
    sizes = {f"{kind}_model_parallel_size": getattr(args, f"{kind}_model_parallel_size") for kind in LAYOUT}
    return sizes | {"expert_tensor_parallel_size": args.expert_tensor_parallel_size}


def load(folder, args, rank):
    """The rank's model chunks."""
    virtual = args.virtual_pipeline_model_parallel_size
    chunks = {f"model{n}": build(args, n) for n in range(virtual)} if virtual else {"model": build(args, None)}
    if (folder / "release/.metadata").exists():
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        wanted = {name: chunk.sharded_state_dict(metadata=metadata) for name, chunk in chunks.items()}
        saved = dist_checkpointing.load(wanted, str(folder / "release"))
    else:
        saved = torch.load(sorted(folder.glob("release/*/*.pt"))[rank], weights_only=True)
    for name, chunk in chunks.items():
        # The torch format has no extra state, which Megatron's loader forgives.
        missing, unexpected = chunk.load_state_dict(saved.get(name, {}), strict=False)
        loaded = {
            saved[name][key].data_ptr() for key in chunk.state_dict().keys() - missing if "_extra_state" not in key
        }
        unexpected = [key for key in unexpected if saved[name][key].data_ptr() not in loaded]  # Not just another name.
        assert not unexpected and all(key.endswith("_extra_state") for key in missing), (folder, missing, unexpected)
    return list(chunks.values())


def run(folder, args, rank):
    chunks = load(folder, args, rank)
    if args.pipeline_model_parallel_size > 1:
        ours, theirs = (
            [tensor for chunk in model for key, tensor in chunk.state_dict().items() if "_extra_state" not in key]
            for model in (chunks, load(folder / "reference", args, rank))
        )
        torch.save(all(map(torch.equal, ours, theirs)), folder / f"same-{rank}.pt")
        return
    future = torch.ones(1, 1, 17, 17).triu(1).bool()
    with torch.no_grad():
        logits = chunks[0](torch.arange(3, 20)[None], torch.arange(17)[None], future, runtime_gather_output=True)
    if rank == 0:
        torch.save(logits[..., : args.vocab_size].clone(), folder / "logits.pt")


def main(rank, root):
    run_without_cuda()
    torch.serialization.add_safe_globals([argparse.Namespace])
    torch.distributed.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
    checkpoints = [(folder.parent, saved_args(folder.parent)) for folder in sorted(root.glob("*/release"))]
    layout = None
    for folder, args in sorted(checkpoints, key=lambda pair: str(layout_of(pair[1]))):
        if layout != layout_of(args):
            layout = layout_of(args)
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(**layout)
        run(folder, args, rank)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
