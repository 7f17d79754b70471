"""`fastconv stub`."""

import shlex
from typing import Annotated

from typer import Argument, Option

from fastconv.arguments import Origin, make_request
from fastconv.cli.convert import Accept, ConfigFile, From, Revision, Src, SrcOpt, parse_options
from fastconv.cli.terminal import say
from fastconv.integrations.stub import write_stub
from fastconv.planning.model import HF
from fastconv.run.to_files.local.folder import Folder


def stub(
    src: Src,
    dst: Annotated[str, Argument(metavar="DST", help="The folder to create.")],
    source: From = None,
    revision: Revision = None,
    config: ConfigFile = None,
    src_opt: SrcOpt = None,
    dtype: Annotated[str | None, Option(metavar="bf16|fp16|fp32", help="Default: each tensor keeps its own.")] = None,
    quant: Annotated[str | None, Option(metavar="SCHEME", help="Quantize while loading, as convert does.")] = None,
    skip: Annotated[str | None, Option(metavar="REGEX", help="Modules that --quant leaves alone.")] = None,
    lora: Annotated[list[str] | None, Option(metavar="PATH", help="An adapter to merge, or its model id.")] = None,
    lora_alpha: Annotated[float | None, Option(metavar="A", help="Its alpha, instead of the recorded one.")] = None,
    tokenizer: Annotated[str | None, Option(metavar="FOLDER", help="Where the tokenizer is. Default: in SRC.")] = None,
    accept: Accept = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the stub or checkpoint at DST.")] = False,
    if_needed: Annotated[bool, Option("--if-needed", help="Do nothing if DST already is this stub.")] = False,
) -> None:
    """Write a folder that a server can start from: a config, a tokenizer and a pointer to SRC, but no weights."""
    flags = locals() | {"to": HF, "src_options": parse_options(src_opt, "--src-opt")}
    is_written = write_stub(Origin.of(flags), make_request(flags), Folder.at(dst, overwrite), if_needed)
    state = "" if is_written else "it already is this stub; "
    say(f"{dst}: {state}start it with `vllm serve {shlex.quote(dst)} --load-format fastconv`, or with SGLang")
