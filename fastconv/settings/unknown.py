"""Finds the entries of a config, or of a format's own settings, that no field accounts for.

The harmless ones are known by name, and all others are reported. So a field that a new release adds is not missed.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from functools import cached_property
from typing import Any

from fastconv.settings.checks import Config
from fastconv.settings.fields import Statement, names_in
from fastconv.settings.rope import BASICS, DETAILS
from fastconv.settings.windows import FULL, SLIDING
from fastconv.text import one_line


class Names:
    """A set of names, given as words in which `*` stands for any text."""

    def __init__(self, words: str) -> None:
        self.words = words

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(word).replace(r"\*", ".*") for word in self))

    def __iter__(self) -> Iterator[str]:
        return iter(self.words.split())

    def __contains__(self, name: object) -> bool:
        return self._pattern.fullmatch(str(name)[:200]) is not None


# Labels, token ids, and what matters only to training or generation.
HARMLESS = Names("""
    _* model_type architectures auto_map custom_pipelines *dtype *version transformers* unsloth* is_llama_config
    name_or_path model_name id2label label2id num_labels problem_type finetuning_task task_specific_params
    *tokenizer* prefix *token_id *token_ids *max_position_embeddings max_seq_len max_sequence_length model_max_length
    quantization_config pretraining_tp ep_size use_cache cache_implementation *attn_implementation use_flash_attn*
    output_attentions output_hidden_states output_router_logits output_scores output_past return_dict* torchscript
    use_bfloat16 tf_legacy_loss chunk_size_feed_forward gradient_checkpointing
    initializer_range *dropout *pdrop *loss_coef aux_loss_alpha seq_aux router_jitter_noise
    do_sample temperature top_k top_p typical_p min_length max_length max_new_tokens early_stopping num_beam*
    num_return_sequences *_penalty *no_repeat_ngram_size bad_words_ids *suppress_tokens remove_invalid_values
""")
# Some consumers heed these in any model, and others only in families whose own code does.
AMBIGUOUS = ("sliding_window", "partial_rotary_factor")
_LONGEST = 100


def switched_on(settings: Mapping[Any, Any], *known: Container[str]) -> list[str]:
    """`name=value` for each setting that is on and is not among the `known`."""
    found = {name: value for name, value in settings.items() if value and not any(name in names for names in known)}
    return [shortened(f"{name}={value}") for name, value in found.items()]


def unknown_entries(statement: Statement) -> Config:
    """Those of a config that are switched on, and that its family has no field for."""
    config, named = dict(statement.config), names_in(statement.fields)
    ropes = config.get("rope_parameters")
    if isinstance(ropes, dict) and "rope_parameters" in named and SLIDING not in ropes:
        own = {name: value for name, value in ropes.items() if not isinstance(value, dict)}  # Others are whole ropes.
        config |= {name: value for name, value in own.items() if name not in (*BASICS, *DETAILS)}
    idle = idle_names(config)
    return {
        name: value
        for name, value in config.items()
        if value and name not in named and name not in idle and name not in HARMLESS
    }


def idle_names(config: Config) -> set[str]:
    """Entries that are set, but to what a config without them means."""
    idle = {"use_sliding_window", "max_window_layers"}
    idle |= {name for name in ("partial_rotary_factor", "moe_layer_freq") if config.get(name) == 1}
    kinds, window, context = (config.get(n) for n in ("layer_types", "sliding_window", "max_position_embeddings"))
    if isinstance(kinds, list) and all(kind in (FULL, SLIDING) for kind in kinds):
        idle |= {"layer_types"} if SLIDING in kinds else {"layer_types", "sliding_window"}
    spans_context = isinstance(window, int) and isinstance(context, int) and window >= context
    if spans_context or not config.get("use_sliding_window", True):
        idle.add("sliding_window")
    return idle


def shortened(value: object) -> str:
    text = one_line(str(value))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
