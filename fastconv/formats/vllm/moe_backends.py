"""vLLM picks a kernel for experts by the GPU. Some pad or reorder the weights, which rank files do not show."""

from __future__ import annotations

import re
from collections.abc import Collection

from fastconv.formats.base import Option, Source, Target, one_of
from fastconv.io.dtypes import CASTABLE
from fastconv.notes import Risk
from fastconv.planning.table import Table

MOE_BACKEND = Option("moe_backend", None, "triton: vLLM runs experts with this plain back end", one_of("triton"))

_GATE_UP = ".w13_weight"
_TILE = 128  # Blackwell's default back end rounds a rank's width up to this, Hopper's and ROCm's to a divisor of it.


def check_kernel_order(source: Source, keys: Collection[str]) -> None:
    """For a file that vLLM saved itself, which it does after its kernel has prepared the weights."""
    if source.options[MOE_BACKEND.name] is None and any(key.endswith(_GATE_UP) for key in keys):
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{source.folder}: vLLM saves experts in the order of its kernel, and no file shows which that was. "
            "The defaults for Hopper, Blackwell and ROCm reorder them. If it ran with the Triton back end, pass "
            "--src-opt moe_backend=triton. Otherwise start from the checkpoint that it loaded.",
        )


def check_padding(target: Target, table: Table) -> None:
    """`sharded_state` fills a padded parameter from its corner, so rows of up would land in the padding of gate."""
    model, options = target.model, target.options
    if options[MOE_BACKEND.name] is not None or "expert" not in model.counts:
        return
    if not any(row.key.endswith(_GATE_UP) and re.search(r"gate: .?expert_ffn", row.pattern) for row in table.rows):
        return  # Without a gate, or where its rows alternate with those of up, the corner is their place.
    outputs = (output for rank in target.outputs.values() for output in rank)
    if not any(output.key.endswith(_GATE_UP) and output.dtype in CASTABLE for output in outputs):
        return  # Quantized experts are padded only after they are loaded.
    whole = model.size("expert_ffn")
    width = whole if options["enable_expert_parallel"] else whole // target.layout.tp
    if width % _TILE == 0:
        return
    fault = (
        f"each rank's experts are {width} wide, which vLLM pads on some GPUs, and then fills wrongly from rank files."
    )
    if whole < _TILE:  # Only models for tests are this narrow.
        target.notes.remarks.append(f"{fault} On a GPU, serve them with --moe-backend triton.")
        return
    remedies = ["Pass --opt moe_backend=triton, and serve with --moe-backend triton."]
    if whole % _TILE == 0:
        remedies.append("Or keep experts whole, with --opt enable_expert_parallel=true.")
    remedies.append("The plug-in needs no rank files, and suits every back end.")
    target.notes.refuse_unless_accepted(Risk.GUESSES, " ".join([fault, *remedies]))
