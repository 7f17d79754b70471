"""File-to-file conversions as other tools do them. Each runs as a process: `python -m` this, a name, then folders.

Each function imports what it needs and returns the work, so that the two are timed apart.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fastconv.bench.plain import Tensors, interleaved_pairs, llama_layers, quantize
from fastconv.bench.system import WORK_SECONDS

Work = Callable[[], object]


def _read(folder: Path) -> Tensors:
    return {key: tensor for file in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(file).items()}


def _head(tensors: Tensors) -> torch.Tensor:
    return tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])


def _to_meta(src: Path, dst: Path, tp: int = 2) -> None:
    config, tensors = json.loads((src / "config.json").read_text()), _read(src)
    heads = config["num_attention_heads"] // tp, config["num_key_value_heads"] // tp

    def share(weight: torch.Tensor, axis: int = 0) -> torch.Tensor:
        return weight.chunk(tp, axis)[rank].clone(memory_format=torch.contiguous_format)

    for rank in range(tp):
        shard = {"tok_embeddings": share(tensors["model.embed_tokens.weight"]), "output": share(_head(tensors))}
        shard["norm"] = tensors["model.norm.weight"].clone()
        for n, weight in llama_layers(tensors):
            rotated = (interleaved_pairs(weight(p).chunk(tp)[rank], h) for p, h in zip("qk", heads, strict=True))
            layer = {
                **{f"attention.w{p}": pairs.flatten(0, 2) for p, pairs in zip("qk", rotated, strict=True)},
                "attention.wv": share(weight("v")),
                "attention.wo": share(weight("o"), 1),
                "feed_forward.w1": share(weight("gate")),
                "feed_forward.w2": share(weight("down"), 1),
                "feed_forward.w3": share(weight("up")),
                "attention_norm": weight("input_layernorm").clone(),
                "ffn_norm": weight("post_attention_layernorm").clone(),
            }
            shard |= {f"layers.{n}.{name}": tensor for name, tensor in layer.items()}
        torch.save({f"{name}.weight": tensor for name, tensor in shard.items()}, dst / f"consolidated.{rank:02d}.pth")


def _to_rtp_llm(src: Path, dst: Path) -> None:
    tensors = _read(src)
    result = {
        "global.embedding": tensors["model.embed_tokens.weight"],
        "global.lm_head": _head(tensors).float(),
        "global.final_layernorm.gamma": tensors["model.norm.weight"],
        "global.final_layernorm.beta": torch.zeros_like(tensors["model.norm.weight"]),
    }
    for n, weight in llama_layers(tensors):
        kernels = {
            "self_attention_weights.query_weight": torch.cat([weight("q"), weight("k"), weight("v")]),
            "self_attention_weights.attention_output_weight": weight("o"),
            "ffn_weights.intermediate_weight13": torch.cat([weight("gate"), weight("up")]),
            "ffn_weights.intermediate_weight2": weight("down"),
        }
        result |= {f"layers.{n}.{name}.kernel": kernel.T.contiguous() for name, kernel in kernels.items()}
        result[f"layers.{n}.pre_layernorm_weights.gamma"] = weight("input_layernorm")
        result[f"layers.{n}.post_layernorm_weights.gamma"] = weight("post_attention_layernorm")
    save_file({f"rank_00_00_00.{key}": tensor for key, tensor in result.items()}, dst / "model.safetensors")


def _to_hf(src: Path, dst: Path, adapter: Path | None = None, *, scheme: str | None) -> None:
    result: Tensors = {}
    factors = _read(adapter) if adapter else {}
    config = json.loads((adapter / "adapter_config.json").read_text()) if adapter else {}
    for key, weight in _read(src).items():
        module = key.removesuffix(".weight")
        if (a := factors.get(f"base_model.model.{module}.lora_A.weight")) is not None:
            b, scale = factors[f"base_model.model.{module}.lora_B.weight"], config["lora_alpha"] / config["r"]
            weight = weight.float().addmm_(b.float(), a.float(), alpha=scale).to(weight.dtype)
        if scheme and key.endswith("_proj.weight"):
            result |= {f"{module}.{name}": tensor for name, tensor in quantize(weight, scheme).items()}
        else:
            result[key] = weight
    save_file(result, dst / "model.safetensors")


def _llmcompressor(src: Path, dst: Path, *, preset: str) -> Work:
    ptq, spared = import_module("llmcompressor").model_free_ptq, ["lm_head", "model.embed_tokens"]
    workers = torch.get_num_threads()
    return partial(ptq, str(src), str(dst), scheme=preset, ignore=spared, max_workers=workers, device="cpu")


def _peft(src: Path, dst: Path, adapter: Path) -> Work:
    name = json.loads((src / "config.json").read_text())["architectures"][0]
    model, adapted = getattr(import_module("transformers"), name), import_module("peft").PeftModel

    def merge() -> None:
        base = model.from_pretrained(src, dtype="auto")
        adapted.from_pretrained(base, adapter).merge_and_unload().save_pretrained(dst)

    return merge


def _accelerate(src: Path, dst: Path) -> Work:
    return partial(import_module("accelerate.utils").merge_fsdp_weights, str(src), str(dst))


SCRIPTS: dict[str, Callable[..., Work]] = {
    "meta": partial(partial, _to_meta),
    "rtp-llm": partial(partial, _to_rtp_llm),
    "merge": partial(partial, _to_hf, scheme=None),
    "fp8": partial(partial, _to_hf, scheme="fp8"),
    "llmcompressor": partial(_llmcompressor, preset="FP8_DYNAMIC"),
    "llmcompressor-nvfp4": partial(_llmcompressor, preset="NVFP4A16"),
    "peft": _peft,
    "accelerate": _accelerate,
}

if __name__ == "__main__":
    folders = list(map(Path, sys.argv[2:]))
    work = SCRIPTS[sys.argv[1]](*folders)
    folders[1].mkdir()
    started = time.perf_counter()
    work()
    print(f"\n{WORK_SECONDS} {time.perf_counter() - started}")
