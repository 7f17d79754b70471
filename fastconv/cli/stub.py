"""`fastconv stub`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastconv.arguments import Origin
from fastconv.cli.convert import ConfigFile, From, Revision, Src, SrcOpt, parse_options
from fastconv.cli.terminal import say, warn
from fastconv.integrations.stub import write_stub


def stub(
    src: Src,
    dst: Annotated[str, Argument(metavar="DST", help="The folder to create.")],
    source: From = None,
    revision: Revision = None,
    config: ConfigFile = None,
    src_opt: SrcOpt = None,
    tokenizer: Annotated[Path | None, Option(metavar="FOLDER", help="Where the tokenizer is. Default: in SRC.")] = None,
) -> None:
    """Write a folder that vLLM can serve: a config, a tokenizer and a pointer to SRC, but no weights."""
    origin = Origin(src, source, config, parse_options(src_opt, "--src-opt"), revision=revision)
    warn(write_stub(origin, Path(dst), tokenizer))
    say(f"{dst}: start it with `vllm serve {shlex.quote(dst)} --load-format fastconv`")
