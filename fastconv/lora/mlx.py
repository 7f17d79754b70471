"""Respells mlx-lm's adapters as peft's. Their `adapter_config.json` holds the arguments of training."""

from __future__ import annotations

from collections.abc import Mapping

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.notes import Notes, Risk
from fastconv.planning.model import Config
from fastconv.planning.plan import transposed

_FACTORS = {"lora_a": "lora_A", "lora_b": "lora_B"}  # MLX stores each the other way round.
_ADVICE = "Merge it with mlx_lm.fuse, and convert the result."


def peft_tensors(stored: Mapping[str, View], path: Location) -> dict[str, View]:
    tensors = {}
    for key, view in stored.items():
        module, _, leaf = key.rpartition(".")
        # MLX also applies an embedding's update to a tied head.
        if leaf in _FACTORS and len(view.shape) == 2 and "embed" not in module:
            tensors[f"{module}.{_FACTORS[leaf]}"] = transposed(view)
        elif leaf == "m":
            tensors[f"{module}.lora_magnitude_vector"] = view
        else:
            raise FastconvError(
                f"{path}: of an MLX adapter, fastconv merges only the updates of linear layers, not {key}. {_ADVICE}"
            )
    return tensors


def peft_config(config: Config, path: Location, alpha: float | None, notes: Notes) -> Config:
    given = config.get("lora_parameters")
    if not isinstance(given, dict) or not all(isinstance(given.get(name), int | float) for name in ("rank", "scale")):
        raise FastconvError(f"{path}: an MLX adapter needs the rank and the scale in lora_parameters. {_ADVICE}")
    rank, scale = given["rank"], given["scale"]
    if alpha is None and given.get("alpha", rank) != rank:
        notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{path}: early releases of MLX multiply the scale by alpha over the rank, and later ones ignore alpha, as "
            "is assumed. Pass --lora-alpha with scale times alpha for the former, or scale times rank for the latter.",
        )
    dora = config.get("fine_tune_type") == "dora" or bool(config.get("use_dora"))
    return {"r": rank, "lora_alpha": scale * rank, "use_dora": dora}
