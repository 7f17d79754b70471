"""Finds the settings that change what a model computes and that a format does not carry.

The harmless ones are known by name, and all others are reported. So a field that a new release adds is not missed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterator, Mapping
from functools import cached_property
from typing import Any

from fastconv.settings.checks import Config
from fastconv.settings.windows import FULL, SLIDING, WINDOW_NAMES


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
# What every format holds of a decoder, or its tensors show. Each compares the rope scaling for itself.
_HELD = Names("""
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size
    rms_norm_eps tie_word_embeddings attention_bias mlp_bias rope_theta rope_scaling rope_parameters
""")
# Those that are not simply off when a config leaves them out.
_USUAL = {"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True, "moe_layer_freq": 1}
_LONGEST = 100
_ROPE_BASICS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")


def switched_on(settings: Mapping[Any, Any], *known: Container[str]) -> list[str]:
    """`name=value` for each setting that is on and is not among the `known`."""
    found = {name: value for name, value in settings.items() if value and not any(name in names for names in known)}
    return [shown(name, value) for name, value in found.items()]


def unusual_settings(config: Config, held: Config | None = None, respelled: Collection[str] = ()) -> list[str]:
    """`name=value` for whatever sets a decoder apart from a plain Llama, but for its rope scaling.

    held: The config that a format's own settings stand for, if they can say more than that.
    respelled: Fields that the format carries in full, although `held` may spell them otherwise.
    """
    expected = _USUAL | (held or {})
    found = []
    for name, value in _in_effect(config).items():
        if name in HARMLESS or name in _HELD or name in respelled or value is None:
            continue
        both_off = not value and not expected.get(name)
        if value != expected.get(name) and not both_off:
            found.append(shown(name, value))
    return found


def _in_effect(config: Config) -> Config:
    """Without a window that no layer has, and with what hides among the settings of an unscaled rope."""
    found = {name: value for name, value in config.items() if name not in WINDOW_NAMES.split()}
    kinds = config.get("layer_types")
    every_layer_is_full = isinstance(kinds, list) and all(kind == FULL for kind in kinds)
    if config.get("use_sliding_window", True) and not every_layer_is_full:
        found["sliding_window"] = config.get("sliding_window")
    if isinstance(kinds, list) and any(kind not in (FULL, SLIDING) for kind in kinds):
        found["layer_types"] = kinds
    if found.get("hidden_act") == "swish":
        found["hidden_act"] = "silu"
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("rope_type") == "default":
        found |= {name: value for name, value in rope.items() if name not in _ROPE_BASICS}
    return found


def shown(name: object, value: object) -> str:
    text = f"{name}={value}" if name else str(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
