"""`--load-format fastconv` for SGLang.

SGLang calls `register` in each of its processes, whichever loader is chosen, so nothing heavy is imported here.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from fastconv.integrations import LOAD_FORMAT, check_release

OLDEST = "0.5.23"


def register() -> None:
    """SGLang logs what this raises, and goes on."""
    check_release("SGLang", import_module("sglang").__version__, OLDEST)
    import_module("sglang.srt.arg_groups.choices").add_load_format_choices([LOAD_FORMAT])
    hooks = import_module("sglang.srt.plugins.hook_registry")
    target = "sglang.srt.configs.load_config.LoadConfig._verify_load_format"
    hooks.HookRegistry.register(target, _with_class_for_name, hooks.HookType.AROUND)


def _with_class_for_name(verify: Callable[[Any], None], load_config: Any) -> None:
    """SGLang's names of loaders are a closed set, but it also takes a loader's class."""
    if load_config.load_format == LOAD_FORMAT:
        load_config.load_format = import_module("fastconv.integrations.sglang.loader").loader_class()
    verify(load_config)
