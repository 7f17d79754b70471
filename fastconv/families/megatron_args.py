"""How a family's config is said in Megatron's arguments.

The format works out for itself what the tensors show, and the settings that every decoder has. A family lists
translations for the rest. Arguments name no model type, so they are read as the first family that can say them all.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from fastconv.families.windows import WINDOW_FIELDS, Window, WindowRule
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import Config
from fastconv.settings.checks import flag_field, number_field, size_field

MEGATRON = "megatron"

Args = Mapping[str, Any]


class Translation(NamedTuple):
    """Writing warns of every field of a config that does not come back from `to_config`.

    to_config: Is given every argument, with its default if it is not set, and a period as a flag for each layer.
    to_args: Those that the tensors do not show.
    respelled: Fields that are carried in full, although they may come back in another spelling.
    """

    to_config: Callable[[Args], Config]
    to_args: Callable[[Config], Args] = lambda config: {}
    respelled: Collection[str] = ()


def dialect(*translations: Translation, features: Collection[str] = ()) -> Dialect:
    """It serves both Megatron formats, under the name `megatron`."""
    return Dialect(settings={"translations": translations}, features=features)


def shown(**args: str) -> Translation:
    """For each field of the config, the argument that holds it and that the tensors show."""
    return Translation(lambda given: {field: given[name] for field, name in args.items()})


def fixed(args: Args, fields: Config | None = None) -> Translation:
    """Arguments that every model of the family has, and the fields of its config that mean the same."""
    return Translation(lambda _: fields or {}, lambda _: args)


def period(layers: Collection[int], count: int) -> int | list[int]:
    """Megatron's short form for a feature of all layers but every nth, which is n. Otherwise a flag for each."""
    flags = [int(layer in layers) for layer in range(count)]
    step = flags.index(0) + 1 if 0 in flags else count + 1
    return step if flags == [int((layer + 1) % step > 0) for layer in range(count)] else flags


def window(rule: WindowRule) -> Translation:
    """Megatron counts the tokens before the current one, and transformers includes it."""

    def to_config(args: Args) -> Config:
        if args["window_size"] is None:
            return rule.fields(None)
        flags = args["window_attn_skip_freq"] or [1] * args["num_layers"]
        return rule.fields(Window(args["window_size"][0] + 1, [bool(flag) for flag in flags]))

    def to_args(config: Config) -> Args:
        found = rule.window(config)
        if found is None:
            return {}
        args: dict[str, Any] = {"window_size": (found.size - 1, 0)}
        if not all(found.layers):
            layers = {layer for layer, has in enumerate(found.layers) if has}
            args["window_attn_skip_freq"] = period(layers, len(found.layers))
        return args

    return Translation(to_config, to_args, WINDOW_FIELDS)


def experts(count: str, width: str = "moe_intermediate_size") -> Translation:
    """The arguments name the config's fields."""

    def to_config(args: Args) -> Config:
        sizes = {count: args["num_experts"], width: args["moe_ffn_hidden_size"]}
        return sizes | {"num_experts_per_tok": args["moe_router_topk"]}

    def to_args(config: Config) -> Args:
        return {"moe_router_topk": size_field(config, "num_experts_per_tok")}

    return Translation(to_config, to_args, ("num_local_experts", "num_experts", "n_routed_experts"))


def dense_layers(args: Args) -> list[int]:
    return [layer for layer, has_experts in enumerate(args["moe_layer_freq"] or ()) if not has_experts]


# A softmax over the chosen experts alone is the same as normalizing their shares of a softmax over all.
SOFTMAX_ROUTER = Translation(
    lambda args: {"norm_topk_prob": not args["moe_router_pre_softmax"]},
    lambda config: {"moe_router_pre_softmax": not flag_field({"norm_topk_prob": True} | config, "norm_topk_prob")},
)


def _sigmoid_router_config(args: Args) -> Config:
    return {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": args["moe_router_topk"] > 1,  # Megatron has no switch for it.
        "routed_scaling_factor": args["moe_router_topk_scaling_factor"] or 1.0,
        "n_group": args["moe_router_num_groups"] or 1,
        "topk_group": args["moe_router_group_topk"] or 1,
    }


def _sigmoid_router_args(config: Config) -> Args:
    args = {
        "moe_router_score_function": "sigmoid",
        "moe_router_dtype": "fp32",
        "moe_router_topk_scaling_factor": number_field(config, "routed_scaling_factor"),
    }
    groups, chosen = size_field(config, "n_group"), size_field(config, "topk_group")
    return args | ({"moe_router_num_groups": groups, "moe_router_group_topk": chosen} if chosen < groups else {})


SIGMOID_ROUTER = Translation(_sigmoid_router_config, _sigmoid_router_args, ("n_group", "topk_group"))


def _shared_expert_count(args: Args) -> Config:
    width, each = args["moe_shared_expert_intermediate_size"], args["moe_ffn_hidden_size"]
    return {"n_shared_experts": width // each if width and each else 0}


SHARED_EXPERT_COUNT = Translation(_shared_expert_count)
DENSE_LAYERS_FIRST = Translation(
    lambda args: {"first_k_dense_replace": len(dense_layers(args))}, respelled=["first_k_dense_replace"]
)
PREDICTION_LAYERS = Translation(
    lambda args: {"num_nextn_predict_layers": args["mtp_num_layers"] or 0}, respelled=["num_nextn_predict_layers"]
)
PARTIAL_ROTARY = Translation(
    lambda args: {"partial_rotary_factor": args["rotary_percent"]},
    lambda config: {"rotary_percent": number_field({"partial_rotary_factor": 1.0} | config, "partial_rotary_factor")},
)
