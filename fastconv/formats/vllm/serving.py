"""How a folder of rank files must be served. Without the right flags, vLLM starts and answers nonsense."""

from __future__ import annotations

import shlex

from fastconv.formats.base import Options
from fastconv.io.json_files import json_bytes
from fastconv.planning.layout import Layout
from fastconv.planning.plan import Document

INDEX = "model.safetensors.index.json"


def serve_flags(layout: Layout, options: Options) -> list[str]:
    flags = ["--load-format", "sharded_state"]
    if layout.tp > 1:
        flags += ["--tensor-parallel-size", str(layout.tp)]
    if layout.pp > 1:
        flags += ["--pipeline-parallel-size", str(layout.pp)]
    if options["enable_expert_parallel"]:
        flags.append("--enable-expert-parallel")
    if options["moe_backend"]:
        flags += ["--moe-backend", options["moe_backend"]]
    return flags


def serve_command(folder: str, layout: Layout, options: Options) -> str:
    return shlex.join(["vllm", "serve", folder, *serve_flags(layout, options)])


def default_loader_guard(layout: Layout, options: Options) -> Document:
    """`sharded_state` ignores an index. Any other loader stops at the file that this one lacks, and prints its name."""
    advice = f"serve this folder with {' '.join(serve_flags(layout, options))}"
    return Document(INDEX, json_bytes({"metadata": {}, "weight_map": {"every tensor": advice}}))
