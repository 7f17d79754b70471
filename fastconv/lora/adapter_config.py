"""The fields of `adapter_config.json`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from fastconv.errors import FastconvError, listed, naming
from fastconv.limits import MAX_ADAPTER_NAMES
from fastconv.lora.patterns import Budget, Patterns, tails
from fastconv.notes import Notes, Risk
from fastconv.settings.checks import flag_field, size_field

_READ = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "modules_to_save",
    "ensure_weight_tying", "target_parameters", "trainable_token_indices", "token_indices", "task_type", "auto_mapping",
    "base_model_name_or_path", "revision", "peft_version",
}  # fmt: skip
# They steer training, or the tensors say the same.
_IRRELEVANT = {
    "bias", "lora_bias", "inference_mode", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config", "init_weights",
    "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "modules_to_tie",
    "target_modules_to_tie", "merge_weights",
}  # fmt: skip
_OTHER_TOOLS = ("unsloth_", "loraplus_", "lorap_", "lora_dtype", "_")
# Variants of LoRA that compute something else.
_UNSUPPORTED = {
    "layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config",
    "monteclora_config", "velora_config", "enable_lora",
}  # fmt: skip
# Other initialisations alter the base model too, so the adapter does not fit the original.
_CHOICES = {
    "peft_type": ("LORA", "TRAINABLE_TOKENS"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_NEWEST_PEFT = (0, 22)  # All its fields are listed here.
_LIKE_A_VARIANT = re.compile(r"use_.*|.*_config")  # As peft and its forks name the switch for one.


class AdapterConfig:
    """`origin` is where `config` came from. `alpha` replaces that of every module."""

    def __init__(self, config: Mapping[str, Any], origin: object, alpha: float | None, notes: Notes) -> None:
        self.origin, self._config = origin, dict(config)
        self.alpha_is_given = alpha is not None
        self.peft_version = tuple(map(int, re.findall(r"\d{1,9}", str(config.get("peft_version")))))
        budget = Budget()
        with naming(self.origin):
            self._check_fields(notes)
            self.dora = flag_field(self._config, "use_dora")
            self.fan_in_fan_out = flag_field(self._config, "fan_in_fan_out")
            self.keeps_ties = flag_field(self._config, "ensure_weight_tying")
            self.modules_to_save = self._names("modules_to_save")
            self._targets: dict[str, set[str]] = defaultdict(set)  # Parameters, by the end of their module's name.
            for target in self._names("target_parameters"):
                module, _, parameter = target.rpartition(".")
                self._targets[module].add(parameter)
            self._ranks = Patterns("rank_pattern", config.get("rank_pattern"), config.get("r", 8), budget)
            self._alphas = Patterns("alpha_pattern", config.get("alpha_pattern"), config.get("lora_alpha", 8), budget)
        self.task = str(config.get("task_type"))
        mapping = config.get("auto_mapping")
        self.model_class = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
        if alpha is not None:
            self._alphas = Patterns("alpha_pattern", None, alpha, budget)
            if config.get("alpha_pattern"):
                notes.remarks.append(
                    f"--lora-alpha also replaces the alpha_pattern of {origin}, so every module gets {alpha:g}. "
                    "To keep different alphas, edit that file instead."
                )

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """`name` is a module's, or that of one of `target_parameters`."""
        with naming(self.origin):
            rank = size_field({"r": self._ranks.value_for(name)}, "r")
            alpha = self._alphas.value_for(name)
            if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
                raise FastconvError(f"the alpha of {name} is {alpha!r}, but must be a number.")
            return rank, alpha / (rank**0.5 if flag_field(self._config, "use_rslora") else rank)

    def targeted_parameters(self, module: str) -> set[str]:
        """The names of those of a module's parameters that `target_parameters` lists."""
        return {f"{module}.{name}" for end in ("", *tails(module)) for name in self._targets.get(end, ())}

    def token_indices(self, module: str) -> Sequence[int] | None:
        """None if they are given module by module, and not for this one."""
        indices = self._config.get("trainable_token_indices") or self._config.get("token_indices")
        if isinstance(indices, dict):
            self._check_length(f"{self.origin}: trainable_token_indices", indices)
            indices = next((own for name, own in indices.items() if module.endswith(name)), None)
        if indices is None:
            return None
        if not isinstance(indices, list) or not all(type(index) is int and index >= 0 for index in indices):
            raise FastconvError(f"{self.origin}: trainable_token_indices must list token ids.")
        return indices

    def _check_fields(self, notes: Notes) -> None:
        chosen = {name: value for name, value in self._config.items() if value}
        for name, value in chosen.items():
            if name in _UNSUPPORTED or (name in _CHOICES and value not in _CHOICES[name]):
                raise FastconvError(
                    f"{name}={value!r} is not supported. Merge this adapter with peft, and convert the result."
                )
        known = {*_READ, *_IRRELEVANT, *_CHOICES}
        unknown = [name for name in chosen if name not in known and not name.startswith(_OTHER_TOOLS)]
        if not unknown:
            return
        fact = f"{self.origin} sets {listed(unknown)}, which fastconv does not know and ignores"
        if self.peft_version[:2] > _NEWEST_PEFT or any(map(_LIKE_A_VARIANT.fullmatch, unknown)):
            advice = "That may select a variant of LoRA, so merge the adapter with the tool that trained it."
            notes.refuse_unless_accepted(Risk.GUESSES, f"{fact}. {advice}")
        else:
            notes.warnings.append(f"{fact}, as peft does.")

    def _names(self, field: str) -> list[str]:
        names = self._config.get(field) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise FastconvError(f"{field} must be a list of names.")
        self._check_length(field, names)
        return names

    def _check_length(self, field: str, names: Sized) -> None:
        if len(names) > MAX_ADAPTER_NAMES:
            raise FastconvError(f"{field} has more than the limit of {MAX_ADAPTER_NAMES:,} names.")
