"""`vllm serve s3://bucket/model --load-format fastconv`, with no stub of the user's.

vLLM would hand such a URL to Run:ai's streamer, and refuse every other loader. It has no hook before that. So the two
methods that turn its arguments into a config are wrapped, and put a stub from its cache in the URL's place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from fastconv.integrations import LOAD_FORMAT


def accept_urls(engine_args: type) -> None:
    """`engine_args` is vLLM's class of that name."""
    for name in ("create_engine_config", "create_model_config"):
        if hasattr(engine_args, name):
            setattr(engine_args, name, _with_stub(getattr(engine_args, name)))


def _with_stub(create: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create)
    def created(arguments: Any, *positional: Any, **keywords: Any) -> Any:
        if arguments.load_format == LOAD_FORMAT and "://" in arguments.model:
            url, arguments.model = arguments.model, str(_stub_of(arguments))
            arguments.served_model_name = arguments.served_model_name or url
            if arguments.tokenizer == url:
                arguments.tokenizer = arguments.model
        return create(arguments, *positional, **keywords)

    return created


def _stub_of(arguments: Any) -> Path:
    """It is written again whenever the source's config or tokenizer has changed."""
    from fastconv.arguments import Origin, make_request  # Only such a server should pay for these.
    from fastconv.integrations.stub import write_stub
    from fastconv.planning.model import HF
    from fastconv.run.to_files.local.folder import Folder

    settings = arguments.model_loader_extra_config or {}
    origin = Origin(arguments.model, revision=arguments.revision)
    if "src" not in settings:  # Otherwise these describe that.
        origin = origin._replace(format=settings.get("source"), options=settings.get("src_options") or {})
    request = make_request({"to": HF, "accept": settings.get("accept")})
    name = sha256(ascii((origin, settings.get("accept"))).encode()).hexdigest()[:16]
    folder = Path(import_module("vllm.envs").VLLM_CACHE_ROOT, "fastconv", name)
    write_stub(origin, request, Folder.at(folder, overwrite=True), if_needed=True)
    return folder
